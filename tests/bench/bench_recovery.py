"""What failures, checkpoints and reproducibility cost, on two pinned ranks."""

import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from harness import bench
from harness.cluster import Cluster
from harness.faults import pids
from harness.paths import BUILD, FASHION
from harness.workspace import wait_for

PEER = Path(__file__).parent / "pytorch_recovery.py"
# Widths that give 100 MB and 1 GB of weights and Adam's moments.
HIDDEN = {100: [2520, 2520], 1000: [8740, 8740]}
CORES = bench.two_cores()


@contextmanager
def training(train: dict[str, Any], every: int | str = "1d") -> Iterator[Cluster]:
    # In the build tree, since /tmp may be memory.
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as directory,
        Cluster(Path(directory), "--nodes", 1) as cluster,
    ):
        job = cluster.write_job(
            roles={"worker": {"replicas": {"min": 1, "max": 2}}},
            train={"data": str(FASHION), "steps": 10**9, "evaluate_every": 10**9} | train,
            checkpoint={"every": every, "keep": 1},
        )
        cluster.run("sgang", "submit", job)
        pin(cluster)
        yield cluster


def pin(cluster: Cluster) -> Any:
    job = cluster.training(2, seconds=300)
    for index, pid in pids(job).items():
        cluster.run("taskset", "--all-tasks", "--pid", "--cpu-list", CORES[index], pid)
    return job


def kill(cluster: Cluster, pid: int) -> float:
    return float(cluster.run("bash", "-c", f"echo $EPOCHREALTIME; kill -KILL {pid}").out)


def our_restarts() -> list[float]:
    times: list[float] = []
    with training({}) as cluster:
        for victim in (0, 1) * 3:
            job = pin(cluster)
            killed = kill(cluster, pids(job)[victim])
            wait_for(lambda: cluster.get()["replacements"] > len(times), "the replacement")
            pin(cluster)
            logs = Path(job["record"]).glob(f"logs/worker-{1 - victim}.*")
            text = "".join(path.read_text() for path in logs)
            stamps = re.findall(r" training .*\n(\S+) step ", text)
            finished = [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]
            times.append(1000 * (min(t for t in finished if t > killed) - killed))
    return times


def their_restarts() -> list[float]:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as directory:
        torchrun = subprocess.Popen(
            [
                *("taskset", "-c", ",".join(map(str, CORES)), bench.peer_python(), "-m"),
                *("torch.distributed.run", "--nproc-per-node=2", "--max-restarts=9"),
                *("--monitor-interval=0.01", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
                *(f"--master-port={bench.free_port()}", PEER, "restart", directory),
            ],
            env=bench.peer_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        assert torchrun.stdout
        try:
            _, pid = torchrun.stdout.readline().split()
            for _ in range(3):
                killed = time.time()
                os.kill(int(pid), signal.SIGKILL)
                finished, pid = torchrun.stdout.readline().split()
                times.append(1000 * (float(finished) - killed))
        finally:
            torchrun.terminate()
            torchrun.communicate()
    return times


def rate_over(cluster: Cluster, seconds: float, batch: int, victim: int | None = None) -> float:
    """Committed samples a second, with the victim killed one second in."""
    job, start = cluster.get(), time.monotonic()
    # The record is up to a second old, so the times are those at which it was written.
    status = Path(job["record"]) / "status.json"
    first = json.loads(status.read_text())
    time.sleep(1)
    if victim is not None:
        kill(cluster, pids(job)[victim])
    # A replacement gets its core late, since looking for it takes time from the ranks. So that this
    # is not counted against the kill, it is done without one too.
    time.sleep(1)
    pin(cluster)
    time.sleep(start + seconds - time.monotonic())
    last = json.loads(status.read_text())
    return float(
        1000
        * batch
        * (last["step"] - first["step"])
        / (last["heartbeat_ms"] - first["heartbeat_ms"])
    )


def goodput() -> bench.Row:
    """The machine's speed drifts by more than a kill costs, so each window with one is held against
    the calm ones on either side of it."""
    disturbed: list[float] = []
    with training({"hidden": HIDDEN[100]}) as cluster:
        calm = [rate_over(cluster, 10, 128)]
        for victim in (0, 1) * 5:
            disturbed.append(rate_over(cluster, 10, 128, victim))
            calm.append(rate_over(cluster, 10, 128))
    around = [(before + after) / 2 for before, after in itertools.pairwise(calm)]
    ratios = [ours / theirs for ours, theirs in zip(disturbed, around, strict=True)]
    low, middle, high = (round(cut, 3) for cut in statistics.quantiles(ratios))
    row = bench.compare("goodput", "undisturbed", disturbed, around, "samples/s", target=0.95)
    return row | {"ratio": middle, "quartiles": [low, high]}


def stall(case: str, megabytes: int) -> bench.Row:
    with training({"hidden": HIDDEN[megabytes]}, every=15) as cluster:
        first = cluster.get()["step"] // 15 + 1

        def pauses() -> list[float]:
            found = re.findall(r"saved step \d+; training paused ([\d.]+) ms", cluster.logs())
            return [float(ms) for ms in found[first:]]

        wait_for(lambda: len(pauses()) >= 3, "checkpoints", 300, interval=2)
        ours = pauses()
    with tempfile.TemporaryDirectory(dir=BUILD) as directory:
        command = ["taskset", "-c", CORES[0], bench.peer_python(), "-Wignore", PEER, "stall"]
        output = subprocess.check_output(
            [*map(str, command), directory, str(megabytes)], env=bench.peer_environment()
        )
    blocking, background = map(float, output.split())
    return bench.compare(
        case, "torch.save", ours, [blocking], "ms", target=20, async_save=round(background, 1)
    )


def reproducible() -> bench.Row:
    """One shard a rank, so that both make the same passes of 64 samples."""
    rates: dict[bool, list[float]] = {True: [], False: []}
    for fixed in (True, False) * 3:
        with training({"reproducible": fixed, "shards": 2}) as cluster:
            rates[fixed].append(rate_over(cluster, 4, 128))
    return bench.compare(
        "reproducible", "without it", rates[True], rates[False], "samples/s", target=0.85
    )


def main() -> None:
    cases = {
        "restart": lambda: bench.compare(
            "restart", "torchrun", our_restarts(), their_restarts(), "ms", target=20
        ),
        "goodput": goodput,
        "stall-100mb": lambda: stall("stall-100mb", 100),
        "stall-1gb": lambda: stall("stall-1gb", 1000),
        "reproducible": reproducible,
    }
    parser = bench.arguments(__doc__)
    parser.add_argument("--case", action="append", choices=cases, help="measure only this")
    options = parser.parse_args()
    rows = []
    for case in options.case or cases:
        rows.append(cases[case]())
        bench.note(str(rows[-1]))
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
