"""What a rank and the supervisor cost, by the number of ranks. There is no peer."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import bench
from harness.cluster import Cluster
from harness.paths import BUILD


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


def supervisor(cluster: Cluster, count: int) -> bench.Row:
    """In no allocation: it is only told that it has one, and its srun is the simulation."""
    simulation = Path(__file__).parent / "simulated_agents.py"
    cluster.write_program("bin/srun", f'#!/bin/sh\nexec "{sys.executable}" "{simulation}" "$@"\n')
    job = cluster.write_train_job(worker={"replicas": count}, restart={"policy": "never"})
    pretend = cluster.path_with("bin") | {"SLURM_JOB_ID": "999999"}
    out = cluster.run("sgang", "run", job, env=pretend, status=1, seconds=600).out
    figures: bench.Row = json.loads(out)
    return {"case": f"supervisor-{count}"} | figures


def main() -> None:
    options = bench.arguments(__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), "--nodes", 16) as cluster,
    ):
        rows = [ranks(cluster, count) for count in (4, 8, 16, 32, 64)]
        rows += [supervisor(cluster, count) for count in (64, 512, 4096)]
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
