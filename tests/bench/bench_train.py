"""Samples per second and peak memory beside PyTorch, at one core a rank."""

import json
import os
import random
import re
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness import bench
from harness.paths import BUILD, FASHION
from harness.workspace import Workspace

BATCH = {"mlp": 64, "cnn": 64, "bert": 8}
ROUNDS = 3
SECONDS = 7


class Case(NamedTuple):
    model: str
    ranks: int
    target: float
    precision: str = "fp32"


CASES = {
    "mlp-1": Case("mlp", 1, 1.4),
    "mlp-2": Case("mlp", 2, 3),
    "cnn-1": Case("cnn", 1, 1.6),
    "cnn-2": Case("cnn", 2, 2),
    "bert-1": Case("bert", 1, 1.4),
    "bert-2": Case("bert", 2, 1.6),
    "bert-bf16-1": Case("bert", 1, 1.6, "bf16"),
}


class Run(NamedTuple):
    rate: float
    mebibytes: float


def rates(runs: list[Run]) -> list[float]:
    return [run.rate for run in runs]


def finish(process: subprocess.Popen[str]) -> tuple[str, float]:
    """Its output, and the peak resident memory of the largest process in it."""
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{process.args!r} failed:\n{output}")
    return output, usage.ru_maxrss / 1024


def write_text(directory: Path) -> None:
    """Random words from a vocabulary of BERT's size."""
    words = [f"w{number}" for number in range(30522 - 5)]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (directory / "vocab.txt").write_text("\n".join(special + words))
    (directory / "text.txt").write_text(" ".join(random.Random(1).choices(words, k=126 * 4096)))


def ours(workspace: Workspace, case: Case, cores: list[int], steps: int) -> Run:
    text = {"data": "text.txt", "bert": {"vocabulary": "vocab.txt"}}
    job = workspace.write_job(
        train=(text if case.model == "bert" else {"data": str(FASHION)})
        | {
            "model": case.model,
            "precision": case.precision,
            "batch": BATCH[case.model] * case.ranks,
        }
        | {"steps": steps, "evaluate_every": steps}
    )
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
    found = re.findall(r"step (\d+)/\d+: .* ([\d.]+) samples/s", output)
    lines = [(int(step), float(rate)) for step, rate in found]
    del lines[0]
    seconds_over_batch = sum((step - last) / rate for (last, _), (step, rate) in pairwise(lines))
    return Run((lines[-1][0] - lines[0][0]) / seconds_over_batch, memory)


def peers(case: Case) -> dict[str, list[str]]:
    here = Path(__file__).parent
    name = "PyTorch" if case.ranks == 1 else "PyTorch DDP on gloo"
    if case.model != "bert":
        return {name: [bench.peer_python(), f"{here}/pytorch_train.py", case.model, str(FASHION)]}
    bert = [f"{os.environ['SGANG_ENVIRONMENTS']}/frameworks/bin/python", f"{here}/pytorch_bert.py"]
    return {name: [*bert, "ddp", case.precision], "DeepSpeed": [*bert, "deepspeed", case.precision]}


def theirs(command: list[str], case: Case, cores: list[int], steps: int) -> Run:
    options = [f"--batch={BATCH[case.model]}", f"--warmup={steps // 4}", f"--steps={steps}"]
    shared = bench.peer_environment() | {
        "WORLD_SIZE": str(len(cores)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(bench.free_port()),
    }
    ranks = [
        subprocess.Popen(
            ["taskset", "-c", str(core), *command, *options],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, core in enumerate(cores)
    ]
    results = [finish(process) for process in ranks]
    report = next(line for line in results[0][0].splitlines() if "samples_per_second" in line)
    return Run(json.loads(report)["samples_per_second"], max(peak for _, peak in results))


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    options = parser.parse_args()
    cores = bench.two_cores()
    floor_command = ["taskset", "-c", str(cores[0]), str(BUILD / "tests/bench-floor")]
    floor_ms = json.loads(subprocess.check_output(floor_command))
    rows = []
    memory = []
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory))
        write_text(workspace.path)
        for name in options.case or CASES:
            case = CASES[name]
            floor = floor_ms[case.model]
            steps = max(int(SECONDS * 1000 / floor / 1.5), 24) * (
                2 if case.precision == "bf16" else 1
            )
            mine = []
            others: dict[str, list[Run]] = {peer: [] for peer in peers(case)}
            for _ in range(ROUNDS):
                mine.append(ours(workspace, case, cores[: case.ranks], steps))
                for peer, command in peers(case).items():
                    others[peer].append(theirs(command, case, cores[: case.ranks], steps // 3))
                    rate = others[peer][-1].rate
                    bench.note(f"{name}: {mine[-1].rate:.1f} against {rate:.1f} samples/s ({peer})")
            row = min(
                (
                    bench.compare(
                        name, peer, rates(mine), rates(runs), "samples/s", target=case.target
                    )
                    for peer, runs in others.items()
                ),
                key=lambda each: each["ratio"],
            )
            if case.precision == "fp32":
                steps_per_ms = row["ours"] / BATCH[case.model] / case.ranks / 1000
                row |= {
                    "floor_ms": round(floor, 3),
                    "share_of_floor": round(floor * steps_per_ms, 3),
                }
            rows.append(row)
            if case.model == "mlp":
                peaks = [[run.mebibytes for run in runs] for runs in (mine, others[row["peer"]])]
                memory.append(
                    bench.compare("mlp-memory", row["peer"], peaks[0], peaks[1], "MiB", target=3)
                )
    bench.report(rows + sorted(memory, key=lambda row: row["ratio"])[:1], options.json)


if __name__ == "__main__":
    main()
