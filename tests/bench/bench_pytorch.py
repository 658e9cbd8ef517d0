"""A PyTorch loop under sgang, beside DDP, Horovod and torchrun, on two pinned ranks."""

import os
import re
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from bench.bench_recovery import kill, their_restarts

from harness import bench
from harness.cluster import Cluster
from harness.faults import pids
from harness.paths import BUILD
from harness.workspace import wait_for

HERE = Path(__file__).parent
CORES = bench.two_cores()
HOROVOD = Path(bench.peer_python()).parents[2] / "horovod/bin"
ROUNDS = 15
# The steps of a round, the target, and Horovod's best cycle in milliseconds.
CASES = {"mlp": (200, 1.5, 0.5), "bert": (3, 1.05, 50)}


class Contender:
    """Two ranks that run only while round() is waiting for them."""

    def __init__(self, processes: list[subprocess.Popen[str]]) -> None:
        self.outputs = [process.stdout for process in processes if process.stdout]
        self.pids: list[int] = []

    def await_start(self) -> None:
        for output in (self.outputs * 2)[:2]:
            self.pids.append(int(output.readline()))
        self.await_stop()

    def await_stop(self) -> None:
        def stopped() -> bool:
            return all(") T " in Path(f"/proc/{pid}/stat").read_text() for pid in self.pids)

        wait_for(stopped, "the ranks to pause", interval=0.002)

    def round(self) -> float:
        for pid in self.pids:
            os.kill(pid, signal.SIGCONT)
        rate = float(self.outputs[0].readline())
        self.await_stop()
        return rate


@contextmanager
def started(name: str, model: str) -> Iterator[Contender]:
    steps, _, cycle = CASES[model]
    port = str(bench.free_port())
    env = bench.peer_environment() | {
        "PYTHONPATH": f"{BUILD}/share/sgang/python:{HERE.parent}",
        "PYTHONWARNINGS": "ignore",
        "HOROVOD_CYCLE_TIME": str(cycle),
    }
    python = HOROVOD / "python" if name == "horovod" else bench.peer_python()
    ranks = [
        ["taskset", "-c", str(core), python, HERE / "pytorch_loop.py", name, model, str(steps)]
        for core in CORES
    ]
    if name == "horovod":
        ranks = [[HOROVOD / "mpiexec", "-n", "1", *ranks[0], ":", "-n", "1", *ranks[1]]]
    processes = []
    for rank, command in enumerate(ranks):
        place = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        place |= {f"SGANG_{key}": value for key, value in place.items()}
        arguments = [str(word) for word in command]
        processes.append(
            subprocess.Popen(arguments, env=env | place, stdout=subprocess.PIPE, text=True)
        )
    contender = Contender(processes)
    try:
        contender.await_start()
        yield contender
    finally:
        for pid in [*contender.pids, *(process.pid for process in processes)]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in processes:
            process.communicate()


def throughput(model: str) -> bench.Row:
    names = {"sgang": "sgang", "ddp": "PyTorch DDP on gloo", "horovod": "Horovod on MPICH"}
    rates: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(started(name, model)) for name in names}
        for _ in range(ROUNDS):
            for name, contender in contenders.items():
                rates[name].append(contender.round())
            bench.note(f"{model}: " + ", ".join(f"{name} {r[-1]:.1f}" for name, r in rates.items()))
    peers = {name: round(statistics.median(rates[name]), 2) for name in ("ddp", "horovod")}
    best = max(peers, key=lambda name: peers[name])
    row = bench.compare(model, names[best], rates["sgang"], rates[best], "samples/s")
    return row | {"target": CASES[model][1], **peers}


def restart() -> bench.Row:
    """Ours is the survivor's next step. `whole_again` is the first with the replacement."""
    alone, together = [], []
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as directory,
        Cluster(Path(directory), "--nodes", 1) as cluster,
    ):
        job = cluster.write_job(
            roles={"worker": {"replicas": {"min": 1, "max": 2}}},
            command=[bench.peer_python(), str(HERE / "pytorch_elastic.py"), *map(str, CORES)],
        )
        settings = bench.peer_environment().items()
        cluster.run("sgang", "submit", job, env={k: v for k, v in settings if "MALLOC_" in k})

        def stepped(ranks: int, after: float) -> float | None:
            times = map(float, re.findall(rf"stepped on {ranks} at (\S+)\n", cluster.logs()))
            return min((1000 * (time - after) for time in times if time > after), default=None)

        # Never rank 0, whose replacement the survivor would wait for.
        for _ in range(4):
            killed = kill(cluster, pids(cluster.training(2))[1])
            together.append(wait_for(partial(stepped, 2, killed), "the replacement", interval=1))
            alone.append(stepped(1, killed) or together[-1])
    more = {"target": 10, "whole_again": round(statistics.median(together))}
    return bench.compare("restart", "torchrun", alone, their_restarts(), "ms", **more)


def main() -> None:
    parser = bench.arguments(__doc__)
    cases = [*CASES, "restart"]
    parser.add_argument("--case", action="append", choices=cases, help="measure only this")
    options = parser.parse_args()
    rows = [throughput(case) if case in CASES else restart() for case in options.case or cases]
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
