"""Seeded runs of one job through faults, each checked against an undisturbed run."""

import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.cluster import Cluster
from harness.workspace import wait_for

NODES, LEAST, MOST, SERVERS = 6, 2, 4, 2
STRATEGIES = ["allreduce", "zero1", "zero2", "zero3", "ps"]
IN_A_STEP = [
    "round.reducing",
    "round.pairwise",
    "round.gathering",
    "round.posted",
    "step.reduced",
    "step.updating",
]
IN_A_JOIN = ["join.asking", "join.issued", "join.compared", "join.caught_up"]
FROM_OUTSIDE = ["kill", "freeze", "node loss", "partition", "preemption", "resize"]
TOGETHER = ["kill", "freeze", "agent", "takeover", "resize", "preemption", "suspend"]
URGENT = ("--partition=urgent", f"--nodes={NODES}", "--exclusive", "--wrap=true")


def number(rank: Any) -> int:
    return int(rank["index"]) + (MOST if rank["role"] == "ps" else 0)


def pids(job: Any) -> dict[int, int]:
    return {number(rank): rank["pid"] for rank in job["ranks"]}


class Run:
    """`tally` counts the faults by kind, and the times that survivors disagreed on the step."""

    def __init__(self, cluster: Cluster, seed: int, strategy: str) -> None:
        self.cluster = cluster
        self.strategy = strategy
        self.servers = SERVERS if strategy == "ps" else 0
        self.random = random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.size = MOST
        self.down: list[str] = []

    def training(self) -> Any:
        return self.cluster.training(self.size + self.servers)

    def submit(self, injected: list[str]) -> None:
        per_node = self.random.choice([1, 2])
        job = self.cluster.write_train_job(
            worker={"replicas": {"min": LEAST, "max": MOST}, "per_node": per_node, "cpus": 1},
            train={
                "steps": 10**9,
                "strategy": self.strategy,
                "reproducible": True,
                # Small gradients travel in one piece, and large ones in many.
                "hidden": self.random.choice([16, 400]),
                "seed": self.random.randrange(1000),
                "evaluate_every": 150,
            },
            servers=self.servers,
            checkpoint={"every": 100},
            restart={"silence": "3s", "max": 20},
            env={"SGANG_FAULTS": ",".join(injected)},
        )
        self.cluster.run("sgang", "submit", job)

    def finish(self) -> None:
        cluster = self.cluster
        self.training()
        cluster.run("sgang", "cancel", "job")
        job = cluster.get()
        assert job["saved_step"] == job["step"], cluster.logs()
        assert cluster.export() == cluster.undisturbed("job.yaml", job["step"]), cluster.logs()
        self.tally["disagreements"] += cluster.logs().count("caught up from step")

    def inside(self, faults: int) -> None:
        """Ranks kill themselves at chosen points. Members are numbered as they start, from 1."""
        ranks = MOST + self.servers
        # With servers it starts with its fewest workers, and the others come at any time.
        founders = [*range(LEAST if self.servers else MOST), *range(MOST, ranks)]
        first, second, *_ = self.random.sample(range(1, len(founders) + 1), len(founders))
        plan = [
            (first, self.random.choice(IN_A_STEP), self.random.randrange(100, 300)),
            (second, self.random.choice(IN_A_JOIN), self.random.randrange(2, 5)),
        ]
        for member in range(ranks + 1, ranks + faults - 1):
            if self.random.random() < 0.25:
                plan.append((member, self.random.choice([*IN_A_JOIN, "round.posted"]), 1))
            else:
                point = self.random.choice([*IN_A_STEP, "round.gathering"])
                plan.append((member, point, self.random.randrange(20, 120)))
        # Some algorithms never take a rank past some points, as when its leader adds up for it.
        otherwise = "round.posted" if self.servers else "step.reduced"
        self.submit(
            [f"{member}:{point}:{count}" for member, point, count in plan]
            + [f"{member}:{otherwise}:{count + 500}" for member, _, count in plan]
        )
        spared = [rank for i, rank in enumerate(founders) if i + 1 not in (first, second)]
        before = pids(self.cluster.wait_until(lambda job: all(pids(job).get(i) for i in spared)))

        after = self.cluster.wait_until(lambda job: job["replacements"] >= faults, seconds=180)
        wait_for(lambda: self.cluster.logs().count("injected fault") >= faults, "their last lines")
        assert self.cluster.logs().count("injected fault") == faults, self.cluster.logs()
        assert all(pids(after)[index] == before[index] for index in spared), self.cluster.logs()
        self.finish()
        self.tally.update(re.findall(r"injected (fault at \S+)", self.cluster.logs()))
        if self.strategy == "allreduce":
            assert self.cluster.get()["resumed_from"] is None
            self.tally["first rung"] += faults

    def outside(self, kinds: list[str]) -> None:
        self.submit([])
        for kind in kinds:
            before = self.training()
            # Past a checkpoint, since a job that is requeued twice with none between gives up.
            self.cluster.wait_until(saved_beyond(before["step"]))
            reads = self.cluster.logs().count("resumed from")
            lost = self.inflict(kind, before)
            after = self.training()
            self.tally[kind] += 1
            if lost is None:
                continue
            kept = {i: pid for i, pid in pids(before).items() if i not in lost}
            assert kept.items() <= pids(after).items(), self.cluster.logs()
            if not self.strategy.startswith("zero") and all(i < MOST for i in lost):
                assert self.cluster.logs().count("resumed from") == reads, self.cluster.logs()
                self.tally["first rung"] += 1
        self.finish()

    def overlapping(self, bursts: int) -> None:
        """Each burst has three faults within a second, so none waits for another's recovery."""
        cluster = self.cluster
        self.submit([])
        for _ in range(bursts):
            before = self.training()
            kinds = self.random.sample(TOGETHER, 3)
            # Rank 1 is spared, so a copy of every step survives.
            victims = [pid for index, pid in pids(before).items() if index != 1]
            targets = {kind: self.random.choice(victims) for kind in ("kill", "freeze", "agent")}
            harmed = {targets[kind] for kind in kinds if kind in targets}
            targets |= {"agent": cluster.parent_of(targets["agent"])}
            targets |= {"takeover": cluster.supervisor()}
            for kind in kinds:
                self.strike(kind, targets.get(kind))
                time.sleep(self.random.choice([0, 0.02, 0.3]))
            if "suspend" in kinds:
                assert cluster.finish("suspend", 120).status == 0, cluster.logs()
                (cluster.path / "suspend.status").unlink()
                cluster.run("sgang", "resume", "job")
            moves = "suspend" in kinds or "preemption" in kinds
            cluster.wait_until(recovered(harmed, before["restarts"] + moves), seconds=120)
            after = self.training()
            if self.strategy == "allreduce" and after["resumed_from"] != before["resumed_from"]:
                # A node's only agent that dies during a takeover looks like a dead node.
                assert moves or {"agent", "takeover"} <= set(kinds), cluster.logs()
                assert after["resumed_from"] >= before["step"], cluster.logs()
            self.tally["overlapping"] += len(kinds)
        self.finish()

    def strike(self, kind: str, pid: int | None) -> None:
        """Does not wait for the effect."""
        cluster = self.cluster
        if pid is not None:
            # An earlier fault may have ended it.
            cluster.run("kill", "-STOP" if kind == "freeze" else "-KILL", pid, status=None)
        elif kind == "resize":
            self.size = self.random.choice([n for n in range(LEAST, MOST + 1) if n != self.size])
            cluster.run("sgang", "scale", "job", self.size, seconds=120)
        elif kind == "preemption":
            cluster.run("sbatch", "--output=/dev/null", *URGENT)
        else:
            cluster.start("sgang suspend job", "suspend")

    def inflict(self, kind: str, before: Any) -> set[int] | None:
        """Returns the ranks that it takes away, or None if the first rung does not apply."""
        cluster = self.cluster
        victim = self.random.choice(before["ranks"])

        def await_loss() -> None:
            cluster.wait_until(lambda job: pids(job).get(number(victim)) != victim["pid"])

        if kind in ("kill", "freeze"):
            cluster.kill(victim["pid"], "KILL" if kind == "kill" else "STOP")
            await_loss()
            return {number(victim)}
        if kind == "resize":
            self.size = self.random.choice([n for n in range(LEAST, MOST + 1) if n != self.size])
            cluster.run("sgang", "scale", "job", self.size)
            return set(pids(before)) - set(pids(self.training()))
        if kind == "preemption":
            while self.down:
                cluster.node("start", self.down.pop())
            cluster.run("sbatch", "--output=/dev/null", *URGENT)
            cluster.wait_until(lambda job: job["restarts"] > before["restarts"], seconds=120)
            return None

        node = victim["node"]
        batch_hosts = cluster.run("squeue", "--noheader", "--name=job", "-tR", "--format=%B").out
        lost = {number(rank) for rank in before["ranks"] if rank["node"] == node}

        def enough(ranks: set[int]) -> bool:
            servers = sum(rank >= MOST for rank in ranks)
            return servers == self.servers and len(ranks) - servers >= LEAST

        first_rung = node not in batch_hosts.split() and enough(set(pids(before)) - lost)
        if kind == "partition" and node in batch_hosts.split() and enough(lost):
            # The supervisor is cut off with enough ranks to go on, so it loses the others.
            lost, first_rung = set(pids(before)) - lost, True
            if not lost:
                return lost
            victim = next(rank for rank in before["ranks"] if number(rank) in lost)
        cluster.node("kill" if kind == "node loss" else "cut", node)
        if first_rung:
            await_loss()
        else:
            cluster.wait_until(lambda job: job["restarts"] > before["restarts"], seconds=120)
        if kind == "partition":
            cluster.node("mend", node)
        else:
            # Slurm ends the whole step if a node boots while it is still in it, so it stays down.
            self.down.append(node)
        wait_for(lambda: cluster.run("kill", "-0", victim["pid"], status=None).status, "its end")
        return lost if first_rung else None


def saved_beyond(step: int) -> Callable[[Any], bool]:
    return lambda job: bool((job["saved_step"] or 0) > step)


def recovered(harmed: set[int], restarts: int) -> Callable[[Any], bool]:
    return lambda job: job["restarts"] >= restarts and not harmed & set(pids(job).values())


def run_overlapping(
    seed: int, bursts: int, directory: Path | None = None, strategy: str = "allreduce"
) -> Counter[str]:
    with (
        tempfile.TemporaryDirectory() as temporary,
        Cluster(directory or Path(temporary), "--nodes", NODES) as cluster,
    ):
        run = Run(cluster, seed, strategy)
        run.overlapping(bursts)
        return run.tally


def run_faults(
    seed: int, faults: int | list[str], directory: Path | None = None, strategy: str = "allreduce"
) -> Counter[str]:
    """So many kills from inside, or these faults from outside."""
    with (
        tempfile.TemporaryDirectory() as temporary,
        Cluster(directory or Path(temporary), "--nodes", NODES) as cluster,
    ):
        run = Run(cluster, seed, strategy)
        if isinstance(faults, int):
            run.inside(faults)
        else:
            run.outside(faults)
        return run.tally


def committed_samples(log: str) -> dict[int, list[int]]:
    """By epoch, from a log made with SGANG_LOG_SAMPLES. A step is tried again only if no rank
    committed it, so the last generation to try it is the one that did."""
    tries = re.findall(r"samples of batch (\d+), generation (\d+), epoch (\d+): (.*)", log)
    last: dict[tuple[str, str], int] = {}
    for batch, generation, epoch, _ in tries:
        last[epoch, batch] = max(last.get((epoch, batch), 0), int(generation))
    epochs: dict[int, list[int]] = {}
    for batch, generation, epoch, ids in tries:
        if int(generation) == last[epoch, batch]:
            epochs.setdefault(int(epoch), []).extend(map(int, ids.split()))
    return epochs
