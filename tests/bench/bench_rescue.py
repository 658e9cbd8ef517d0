"""What a death costs a rescued program, and what rescue costs without one, on two pinned ranks."""

import itertools
import math
import os
import random
import re
import shlex
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.bench_recovery import kill

from harness import bench
from harness.cluster import ENDED, Cluster
from harness.faults import pids
from harness.paths import BUILD
from harness.workspace import Argument, wait_for

HERE = Path(__file__).resolve().parent
CORES = bench.two_cores()
ENVIRONMENTS = Path(bench.peer_python()).parents[2]
FRAMEWORKS = ENVIRONMENTS / "frameworks/bin/python"
TORCHFT = ENVIRONMENTS / "torchft/bin"
SECONDS_BETWEEN_KILLS = 30
# A block has as many steps as lie between two copies of sharded state, so each pays for one.
BLOCK = 10
BLOCKS = 5  # of each side, in one launch
# Untimed steps after a pause, in which the caches warm and the other side's copies end.
LEAD_IN = 2


class Step(NamedTuple):
    rank: int
    pid: int
    number: int
    time: float


class Side:
    """Two ranks that record their steps in a folder. They are paused during the other's turn."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name
        self.folder = cluster.path / name
        self.folder.mkdir()

    def output(self) -> str:
        raise NotImplementedError

    def read(self, name: str = "steps") -> list[Step]:
        path = self.folder / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Step(int(r), int(p), int(n), float(t)) for r, p, n, t in map(str.split, lines)]

    def steps(self, after: float = 0) -> list[Step]:
        return [step for step in self.read() if step.rank == 0 and step.time > after]

    def wait(self, condition: Callable[[], object], what: str, interval: float = 0.1) -> None:
        try:
            wait_for(condition, f"{what} of {self.name}", 90, interval)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output()}") from None

    def next_steps(self, count: int) -> list[Step]:
        now = time.time()
        self.wait(lambda: len(self.steps(now)) >= count, "steps")
        return self.steps(now)[:count]

    def pids(self) -> list[int]:
        latest = {step.rank: step.pid for step in self.read()}
        return [latest[0], latest[1]]

    def signal(self, name: str) -> None:
        self.cluster.kill(" ".join(map(str, self.pids())), name)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.signal("CONT")
        yield
        self.signal("STOP")

    def kill(self, rank: int) -> float:
        return kill(self.cluster, self.pids()[rank])

    def restart(self, victim: int) -> float:
        """Gives the time of the kill, once two new processes have taken a step."""
        old, killed = set(self.pids()), self.kill(victim)
        self.wait(lambda: not old & set(self.pids()), "the restart")
        return killed

    def step_seconds(self) -> float:
        steps = self.next_steps(6)
        return (steps[-1].time - steps[0].time) / 5


class Job(Side):
    def __init__(
        self,
        cluster: Cluster,
        python: Argument,
        script: str,
        argument: Argument,
        rescue: bool = True,
    ) -> None:
        super().__init__(cluster, "rescued" if rescue else "plain")
        job = cluster.write_job(
            self.name,
            roles={"worker": {"nodes": 2, "per_node": 1}},
            framework="lightning" if script == "lightning" else "pytorch",
            command=[*map(str, (python, HERE / f"rescue_{script}.py", self.folder, argument))],
            # A paused rank would otherwise be evicted as frozen.
            restart={"max": 100, "silence": "10m"} | ({} if rescue else {"rescue": False}),
        )
        cluster.run("sgang", "submit", job, env=environment())
        self.wait(partial(self.ready, 2 if rescue else 0), "the start", interval=0.5)
        self.next_steps(3)
        self.signal("STOP")

    def ready(self, standbys: int) -> bool:
        job = self.cluster.get(self.name)
        assert job["state"] not in ENDED, job["reason"]
        return bool(self.steps()) and self.output().count("standby is ready") >= standbys

    def output(self) -> str:
        return self.cluster.logs(self.name)


class Torchrun(Side):
    def __init__(self, cluster: Cluster, script: str, every: int, start_method: str) -> None:
        super().__init__(cluster, "torchrun")
        start(
            cluster,
            self.name,
            # In a store that outlives a restart, gloo finds the addresses of the dead ranks.
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
            *(FRAMEWORKS, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"),
            *("--local-addr=127.0.0.1", "--max-restarts=100", "--monitor-interval=0.01"),
            # Forked ranks inherit torchrun's own import of PyTorch.
            *(("--start-method=fork", "--run-path") if start_method == "fork" else ()),
            *(HERE / f"rescue_{script}.py", self.folder, every),
        )
        self.next_steps(3)
        # Its first restart is slower than the rest, and is not held against it.
        self.restart(1)
        self.signal("STOP")

    def output(self) -> str:
        return (self.cluster.path / f"{self.name}.err").read_text()


def environment() -> dict[str, str]:
    tuned = bench.peer_environment().items()
    return {name: value for name, value in tuned if name.startswith(("MALLOC_", "OMP_"))} | {
        "BENCH_CORES": ",".join(map(str, CORES)),
        "PYTHONPATH": str(HERE.parent),
    }


def start(cluster: Cluster, name: str, *command: Argument) -> None:
    """Peers run on the sandbox's login node, over loopback, so that they end with the sandbox."""
    variables = [f"{key}={value}" for key, value in environment().items()]
    words = shlex.join(["env", *variables, "GLOO_SOCKET_IFNAME=lo", *map(str, command)])
    cluster.start(f"(echo $BASHPID >{name}.pid; exec {words})", name)


@contextmanager
def sandbox() -> Iterator[Cluster]:
    # In the build tree, since /tmp may be memory.
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as directory,
        Cluster(Path(directory), "--nodes", 2) as cluster,
    ):
        yield cluster


def extremes(values: list[float]) -> list[int]:
    return [round(min(values)), round(max(values))]


def recovery_ms(side: Side, victim: int) -> float:
    """Kills a rank in mid-step, when a side that saves has a checkpoint of its last step."""
    old, saves = side.pids(), bool(side.read("saves"))
    side.next_steps(LEAD_IN)
    watched = "saves" if saves else "steps"
    count = len(side.read(watched))
    side.wait(lambda: len(side.read(watched)) > count, "a step", interval=0.005)
    time.sleep(random.uniform(0, 0.06))
    killed = side.kill(victim)

    def new_steps() -> list[Step]:
        steps = side.read()
        # The survivor may finish a step after the kill, and that is no recovery.
        highest = max(step.number for step in steps if step.pid in old)
        return [step for step in steps if step.number > highest]

    side.wait(new_steps, "a new step")
    side.next_steps(LEAD_IN)
    return 1000 * (new_steps()[0].time - killed)


def recovery(script: str, target: float, rounds: int, start_method: str) -> bench.Row:
    ours: list[float] = []
    theirs: list[float] = []
    with sandbox() as cluster:
        job, peer = Job(cluster, FRAMEWORKS, script, 0), Torchrun(cluster, script, 1, start_method)
        for index in range(rounds):
            for side, times in (job, ours), (peer, theirs):
                with side.turn():
                    times.append(recovery_ms(side, 1 - index % 2))
    spreads = {"our_range": extremes(ours), "their_range": extremes(theirs)}
    return bench.compare(
        script, f"torchrun, {start_method}", ours, theirs, "ms", target=target, **spreads
    )


def best_interval(start_method: str) -> int:
    """Young's interval, in steps, for the time that a restart leaves between two kills."""
    with sandbox() as cluster:
        side = Torchrun(cluster, "trainer", 1, start_method)
        with side.turn():
            cycle = side.step_seconds()
            stepped = {step.number: step.time for step in side.steps()}
            saved = [save for save in side.read("saves") if save.number in stepped]
            save = statistics.median(each.time - stepped[each.number] for each in saved)
            restart = recovery_ms(side, 1) / 1000
    step = cycle - save
    every = max(1, round(math.sqrt(2 * save * max(0, SECONDS_BETWEEN_KILLS - restart)) / step))
    bench.note(f"torchrun: step {step:.3f} s, save {save:.3f} s, restart {restart:.1f} s")
    return every


def kept_rates(side: Side, since: float) -> list[float]:
    """What a window has kept is the distance between the steps at which two starts went on."""
    firsts: dict[int, Step] = {}
    for step in side.steps():
        firsts.setdefault(step.pid, step)
    resumed = [step.number for step in firsts.values() if step.time > since]
    return [(b - a) / SECONDS_BETWEEN_KILLS for a, b in itertools.pairwise(resumed)]


def goodput(rounds: int, start_method: str) -> bench.Row:
    every = best_interval(start_method)
    with sandbox() as cluster:
        job = Job(cluster, FRAMEWORKS, "trainer", 0)
        peer = Torchrun(cluster, "trainer", every, start_method)
        began = time.time()
        for index in range(rounds + 1):
            for side in job, peer:
                with side.turn():
                    killed = side.restart(1 - index % 2)
                    # The last kill only shows how much of the window before it is kept.
                    if index < rounds:
                        time.sleep(max(0, killed + SECONDS_BETWEEN_KILLS - time.time()))
        ours, theirs = kept_rates(job, began), kept_rates(peer, began)
    assert len(ours) == len(theirs) == rounds, "a side has restarted without a kill"
    ratios = [round(a / b, 2) for a, b in zip(ours, theirs, strict=True)]
    more = {"target": 1.3, "ratio_range": [min(ratios), max(ratios)], "saves_every": every}
    mine, other = [statistics.mean(ours)], [statistics.mean(theirs)]
    return bench.compare("goodput", f"torchrun, {start_method}", mine, other, "steps/s") | more


def block_rate(side: Side) -> float:
    with side.turn():
        steps = side.next_steps(LEAD_IN + BLOCK)
    return BLOCK / (steps[-1].time - steps[-1 - BLOCK].time)


def overhead(case: str, parallelism: str, target: float, launches: int) -> bench.Row:
    """The machine drifts by more than rescue costs, so a block is held against both neighbours.
    Two launches of one job differ by as much, so there are several."""
    ours: list[float] = []
    theirs: list[float] = []
    ratios: list[float] = []
    for launch in range(launches):
        rates: dict[bool, list[float]] = {on: [] for on in (launch % 2 == 0, launch % 2 != 0)}
        with sandbox() as cluster:
            jobs = {on: Job(cluster, bench.peer_python(), "loop", parallelism, on) for on in rates}
            for _ in range(BLOCKS):
                for on, job in jobs.items():
                    rates[on].append(block_rate(job))
        first, second = rates.values()
        pairs = zip(first + first[1:], second + second[:-1], strict=True)
        own = [a / b if first is rates[True] else b / a for a, b in pairs]
        bench.note(f"{case}: {statistics.median(own):.3f}")
        ours, theirs, ratios = ours + rates[True], theirs + rates[False], ratios + own
    low, middle, high = (round(cut, 3) for cut in statistics.quantiles(ratios))
    return bench.compare(case, "rescue off", ours, theirs, "steps/s", target=target) | {
        "ratio": middle,
        "quartiles": [low, high],
        "ratio_of_totals": round(
            statistics.harmonic_mean(ours) / statistics.harmonic_mean(theirs), 3
        ),
    }


def size_changes(output: str) -> list[tuple[float, int]]:
    found = re.findall(r"stepped on (\d+) at (\S+)\n", output)
    return sorted((float(when), int(ranks)) for ranks, when in found)


def survivor_ms(cluster: Cluster, output: Callable[[], str], victim: Callable[[], int]) -> float:
    """From a kill, once two ranks are training, to the first step on one."""

    def whole() -> bool:
        changes = size_changes(output())
        return bool(changes) and changes[-1][1] == 2 and changes[-1][0] < time.time() - 0.5

    def alone() -> float | None:
        changes = size_changes(output())
        return next((when for when, ranks in changes if ranks == 1 and when > killed), None)

    wait_for(whole, "a step on two ranks", interval=0.3)
    killed = kill(cluster, victim())
    # Looking would take a core from the survivor.
    time.sleep(0.5)
    return 1000 * (wait_for(alone, "the survivor's step", interval=0.3) - killed)


def run_survivals(rounds: int) -> list[float]:
    with sandbox() as cluster:
        job = cluster.write_job(
            roles={"worker": {"replicas": {"min": 1, "max": 2}, "per_node": 1}},
            command=[bench.peer_python(), str(HERE / "pytorch_elastic.py"), *map(str, CORES)],
        )
        cluster.run("sgang", "submit", job, env=environment())
        # Never rank 0, whose replacement the survivor would wait for.
        return [
            survivor_ms(cluster, cluster.logs, lambda: pids(cluster.get())[1])
            for _ in range(rounds)
        ]


def torchft_survivals(rounds: int) -> list[float]:
    address = "127.0.0.1:29510"
    replica = (TORCHFT / "python", HERE / "rescue_torchft.py")
    times = []
    with sandbox() as cluster:
        start(
            cluster,
            "lighthouse",
            *(TORCHFT / "torchft_lighthouse", f"--bind={address}", "--min_replicas=1"),
            *("--quorum_tick_ms=5", "--join_timeout_ms=50", "--heartbeat_timeout_ms=100"),
        )
        start(cluster, "survivor", *replica, 0, f"http://{address}")
        output, pid = cluster.path / "survivor.out", cluster.path / "victim.pid"
        wait_for(output.exists, "the first replica")
        for _ in range(rounds):
            start(cluster, "victim", *replica, 1, f"http://{address}")
            times.append(survivor_ms(cluster, output.read_text, lambda: int(pid.read_text())))
    return times


def torchft(rounds: int) -> bench.Row:
    ours, theirs = run_survivals(rounds), torchft_survivals(rounds)
    spreads = {"our_range": extremes(ours), "their_range": extremes(theirs)}
    return bench.compare("torchft", "torchft", ours, theirs, "ms", target=2, **spreads)


def main() -> None:
    cases: dict[str, Callable[[], bench.Row]] = {
        "trainer": lambda: recovery("trainer", 6, options.rounds or 5, options.start_method),
        "lightning": lambda: recovery("lightning", 5, options.rounds or 5, options.start_method),
        "goodput": lambda: goodput(options.rounds or 3, options.start_method),
        "overhead": lambda: overhead("overhead", "ddp", 0.99, options.rounds or 8),
        "overhead-sharded": lambda: overhead(
            "overhead-sharded", "fsdp2", 0.97, options.rounds or 4
        ),
        "torchft": lambda: torchft(options.rounds or 5),
    }
    parser = bench.arguments(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    parser.add_argument(
        "--rounds", type=int, help="turns or launches for each side, in place of a case's own"
    )
    parser.add_argument(
        "--start-method",
        choices=["fork", "spawn"],
        default="fork",
        help="how torchrun starts its ranks: fork is its fastest, and spawn its default",
    )
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in cases]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(cases)}")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2")
    # Agents, standbys and the peers' launchers get no core that the ranks do not have.
    os.sched_setaffinity(0, CORES)
    rows = []
    for case in options.cases or cases:
        rows.append(cases[case]())
        bench.note(str(rows[-1]))
    bench.report(rows, options.json)


if __name__ == "__main__":
    main()
