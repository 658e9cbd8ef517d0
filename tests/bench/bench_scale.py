"""What a rank and the supervisor cost, by the number of ranks. The supervisor is its own peer: its
time for each of many agents stands beside twice its time for each of few."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import bench
from harness.cluster import Cluster
from harness.paths import BUILD

FEW, MANY = 1024, 16384
RUNS = 5


def ranks(cluster: Cluster, count: int) -> bench.Row:
    line = (
        f"echo $EPOCHREALTIME; exec srun --mpi=pmix -N{count // 4} --ntasks-per-node=4 $0 ucx costs"
    )
    times = []
    for _ in range(3):
        start, *lines = cluster.run("bash", "-c", line, BUILD / "tests/comm-rank").out.splitlines()
        costs = [json.loads(text) for text in lines]
        times.append(max(cost["met_ms"] for cost in costs) - 1000 * float(start))
    return {
        "case": f"ranks-{count}",
        "start_ms": round(statistics.median(times)),
        "sockets": max(cost["sockets"] for cost in costs),
        "peak_mib": round(max(cost["peak_kib"] for cost in costs) / 1024),
    }


def supervisor(cluster: Cluster, count: int) -> Any:
    """In no allocation: it is only told that it has one, and its srun is the simulation."""
    simulation = Path(__file__).parent / "simulated_agents.py"
    cluster.write_program("bin/srun", f'#!/bin/sh\nexec "{sys.executable}" "{simulation}" "$@"\n')
    job = cluster.write_train_job(worker={"replicas": count})
    pretend = cluster.path_with("bin") | {"SLURM_JOB_ID": "999999"}
    out = cluster.run("sgang", "run", job, env=pretend, status=1, seconds=600).out
    return json.loads(out)


def supervisor_rows(cluster: Cluster) -> list[bench.Row]:
    runs: dict[int, list[Any]] = {FEW: [], MANY: []}
    for _ in range(RUNS):
        for count, figures in runs.items():
            figures.append(supervisor(cluster, count))
    rows = []
    for phase in ("start", "recovery"):
        each = {count: [1e6 * run[phase][0] / count for run in runs[count]] for count in runs}
        row = bench.compare(
            f"{phase}-growth", f"2 x {FEW} agents", each[MANY], [2 * t for t in each[FEW]], "us"
        )
        sent = {count: statistics.median(run[phase][1] for run in runs[count]) for count in runs}
        rows.append(row | {f"bytes_sent_{count}": sent[count] for count in runs})
    for count, figures in runs.items():
        costs = ("idle_share_of_a_core", "peak_mib")
        medians = {key: round(statistics.median(run[key] for run in figures), 3) for key in costs}
        rows.append({"case": f"supervisor-{count}"} | medians)
    return rows


def main() -> None:
    options = bench.arguments(__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), "--nodes", 16) as cluster,
    ):
        rows = [ranks(cluster, count) for count in (4, 8, 16, 32, 64)]
        rows += supervisor_rows(cluster)
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
