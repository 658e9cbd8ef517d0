"""An allreduce of float32 on two pinned ranks, beside the peers' best for each size."""

import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import bench
from harness.cluster import Cluster
from harness.paths import BUILD
from harness.workspace import Argument

Command = tuple[list[Argument], dict[str, str]]

# The machine's speed changes from second to second. So sizes that are quick to time get more
# turns, with no slow size between one side's turn and the other's.
BANDS = [(0, 1 << 20, 5), (1 << 20, 32 << 20, 5), (32 << 20, math.inf, 1)]

CORES = bench.two_cores()
PIN = [
    "bash",
    "-c",
    f'cores=({CORES[0]} {CORES[1]}); exec taskset -c "${{cores[SLURM_PROCID]}}" "$@"',
    "-",
]


def open_mpi(**settings: str | int) -> Command:
    # Each rank has a core, which Open MPI cannot tell in the sandbox.
    always = {"mpi_yield_when_idle": 0, "pml": "ob1", "btl_tcp_if_include": "eth0"}
    variables = {f"OMPI_MCA_{name}": str(value) for name, value in (always | settings).items()}
    return [BUILD / "tests/bench-mpi"], variables


def peers(medium: str) -> dict[str, Command]:
    def ring(segment: int) -> dict[str, str | int]:
        return {
            "coll_tuned_use_dynamic_rules": 1,
            "coll_tuned_allreduce_algorithm": 5,
            "coll_tuned_allreduce_algorithm_segmentsize": segment,
        }

    own: dict[str, str | int] = {"btl": "self,vader" if medium == "shm" else "self,tcp"}
    other: dict[str, str | int] = (
        {"btl_vader_single_copy_mechanism": "none"}
        if medium == "shm"
        else {"btl_tcp_eager_limit": 4 << 20, "btl_tcp_max_send_size": 4 << 20}
    )
    tuned = "no single copy" if medium == "shm" else "eager"
    return {
        "Open MPI": open_mpi(**own),
        f"Open MPI, {tuned}": open_mpi(**own, **other),
        "Open MPI, ring of 256K": open_mpi(**own, **ring(256 << 10)),
        f"Open MPI, ring of 64K, {tuned}": open_mpi(**own, **other, **ring(64 << 10)),
        f"Open MPI, ring of 256K, {tuned}": open_mpi(**own, **other, **ring(256 << 10)),
        "Open MPI on UCX": open_mpi(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any"),
        "gloo": (
            [bench.peer_python(), Path(__file__).parent / "gloo_allreduce.py"],
            {"OMP_NUM_THREADS": "1"},
        ),
    }


def measure(cluster: Cluster, medium: str, sizes: list[int], rounds: int) -> list[bench.Row]:
    sides: dict[str, Command] = {
        "sgang": ([BUILD / "tests/comm-rank", "ucx", "time"], {}),
        **peers(medium),
    }
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    start = [
        "sgang",
        "run",
        "--framework=pytorch",
        "--mpi=pmix",
        "-n2",
        "-N1" if medium == "shm" else "-N2",
    ]
    for turn in range(rounds):
        for name, (command, variables) in sides.items():
            # After the first round, a setting is measured only where it may be the best.
            wanted = [
                size
                for size in sizes
                if turn == 0
                or name == "sgang"
                or min(times[name, size])
                < 1.5 * min(min(times[other, size]) for other in peers(medium))
            ]
            if not wanted:
                continue
            bench.note(f"{medium}, round {turn + 1}: {name}")
            listed = {"SIZES": " ".join(map(str, wanted))}
            for line in cluster.run(
                *start, *PIN, *command, env=variables | listed, seconds=600
            ).out.splitlines():
                size, reduced, copied = line.split()
                times[name, int(size)].append(float(reduced))
                if name == "sgang":
                    times["memcpy", int(size)].append(float(copied))

    def row(size: int) -> bench.Row:
        finalists = [name for name in peers(medium) if len(times[name, size]) == rounds]
        best = min(
            finalists or peers(medium), key=lambda name: statistics.median(times[name, size])
        )
        return bench.compare(
            f"{medium}-{size}",
            best,
            times["sgang", size],
            times[best, size],
            "us",
            target=1.5 if medium == "shm" and size >= 1 << 20 else 0.9,
            memcpy=round(statistics.median(times["memcpy", size]), 2),
        )

    return [row(size) for size in sizes]


def main() -> None:
    parser = bench.arguments(__doc__)
    parser.add_argument("--medium", action="append", choices=["shm", "tcp"], help="only this")
    parser.add_argument("--bytes", action="append", type=int, help="only this size")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sizes = options.bytes or [1 << power for power in range(3, 29)]
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Cluster(Path(directory), "--nodes", 2) as cluster,
    ):
        for medium in options.medium or ["shm", "tcp"]:
            for least, most, factor in BANDS:
                if band := [size for size in sizes if least <= size < most]:
                    rows += measure(cluster, medium, band, factor * options.rounds)
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
