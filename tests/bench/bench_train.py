"""Samples per second and peak memory beside PyTorch, at 64 samples and one core a rank."""

import json
import os
import re
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness import bench
from harness.paths import BUILD, FASHION
from harness.workspace import Workspace

BATCH = 64
ROUNDS = 3
SECONDS = 7
TARGETS = {"mlp-1": 1.4, "mlp-2": 3, "cnn-1": 1.6, "cnn-2": 2}


class Run(NamedTuple):
    rate: float
    mebibytes: float


def finish(process: subprocess.Popen[str]) -> tuple[str, float]:
    """Its output, and the peak resident memory of the largest process in it."""
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{process.args!r} failed:\n{output}")
    return output, usage.ru_maxrss / 1024


def ours(workspace: Workspace, model: str, cores: list[int], steps: int) -> Run:
    train = {"model": model, "data": str(FASHION), "batch": BATCH * len(cores), "steps": steps}
    job = workspace.write_job(train=train | {"evaluate_every": steps})
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    for core in cores:
        command += ["-np", "1", "taskset", "-c", str(core), "sgang", "engine", job, "--fresh", ":"]
    process = subprocess.Popen(
        command[:-1],
        cwd=workspace.path,
        env=workspace.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    output, memory = finish(process)
    # Each line gives the rate since the line before. The steps up to the second are the warm-up.
    lines = [(int(s), int(r)) for s, r in re.findall(r"step (\d+)/\d+: .* (\d+) samples/s", output)]
    del lines[0]
    seconds_over_batch = sum((step - last) / rate for (last, _), (step, rate) in pairwise(lines))
    return Run((lines[-1][0] - lines[0][0]) / seconds_over_batch, memory)


def theirs(model: str, cores: list[int], steps: int) -> Run:
    script = Path(__file__).parent / "pytorch_train.py"
    options = [f"--batch={BATCH}", f"--warmup={steps // 4}", f"--steps={steps}"]
    shared = bench.peer_environment() | {
        "WORLD_SIZE": str(len(cores)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(bench.free_port()),
    }
    ranks = [
        subprocess.Popen(
            ["taskset", "-c", str(core), bench.peer_python(), script, model, FASHION, *options],
            env=shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, core in enumerate(cores)
    ]
    results = [finish(process) for process in ranks]
    return Run(json.loads(results[0][0])["samples_per_second"], max(peak for _, peak in results))


def main() -> None:
    as_json = bench.arguments(__doc__).parse_args().json
    cores = bench.two_cores()
    floor_command = ["taskset", "-c", str(cores[0]), str(BUILD / "tests/bench-floor")]
    floor_ms = json.loads(subprocess.check_output(floor_command))
    rows = []
    memory = []
    with tempfile.TemporaryDirectory() as directory:
        for case, target in TARGETS.items():
            model, ranks = case[:3], int(case[4:])
            peer = "PyTorch" if ranks == 1 else "PyTorch DDP on gloo"
            steps = int(SECONDS * 1000 / floor_ms[model] / 1.5)
            mine, other = [], []
            for _ in range(ROUNDS):
                mine.append(ours(Workspace(Path(directory)), model, cores[:ranks], steps))
                other.append(theirs(model, cores[:ranks], steps // 3))
                bench.note(f"{case}: {mine[-1].rate:.0f} against {other[-1].rate:.0f} samples/s")
            rates = [run.rate for run in mine], [run.rate for run in other]
            row = bench.compare(case, peer, *rates, "samples/s", target=target)
            row["floor_ms"] = round(floor_ms[model], 3)
            row["share_of_floor"] = round(floor_ms[model] / 1000 * row["ours"] / BATCH / ranks, 3)
            rows.append(row)
            if model == "mlp":
                peaks = [run.mebibytes for run in mine], [run.mebibytes for run in other]
                memory.append(bench.compare("mlp-memory", peer, *peaks, "MiB", target=3))
    bench.report([*rows, min(memory, key=lambda row: row["ratio"])], as_json)


if __name__ == "__main__":
    main()
