"""Runs the programs of tests/rescue through faults, beside an undisturbed run with no sgang."""

import itertools
import json
import random
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.bench import free_port
from harness.cluster import ENDED, Cluster
from harness.paths import BUILD, ROOT
from harness.workspace import wait_for

PROGRAMS = ROOT / "tests/rescue/programs"
PHASES = ("loaded", "forward", "backward", "reduced", "updated", "evaluating", "end")
# The step, the phase, the ranks, and one of: kill, raise, agent, node, preempt.
Fault = tuple[int, str, list[int], str]


@dataclass
class Outcome:
    job: Any
    results: list[Any]
    # For each start of the programs after the first, how many finished steps were taken again.
    repeated: list[int]
    events: list[list[Any]]  # rank 0's
    # Those of `repeated` where some rank had outlived the fault.
    repeated_with_a_survivor: list[int]

    def most_repeated_with_a_survivor(self) -> int:
        return max(self.repeated_with_a_survivor, default=0)


def draw_faults(seed: int, count: int, gap: int, costly: int, ranks: int = 2) -> list[Fault]:
    """Kills in every phase, some of them two at once or during a rescue, and `costly` each of lost
    nodes and preemptions. They lie about `gap` steps apart."""
    draw = random.Random(seed)
    kinds = ["node", "preempt"] * costly
    kinds += ["kill"] * (count - len(kinds))
    draw.shuffle(kinds)
    phases = [PHASES[number % len(PHASES)] for number in range(count)]
    draw.shuffle(phases)
    faults: list[Fault] = []
    step = 2
    for kind, phase in zip(kinds, phases, strict=True):
        victims = [draw.randrange(ranks)]
        follows = faults and faults[-1][1] != "start" and faults[-1][3] == "kill"
        if kind == "kill" and follows and draw.random() < 0.2:
            faults.append((len(faults) - 1, "start", victims, kind))
            continue
        if kind == "kill" and ranks > 1 and draw.random() < 0.15:
            victims = draw.sample(range(ranks), 2)
        step += draw.randint(1, 2 * gap - 1)
        faults.append((step, phase, victims, kind))
    return faults


class Trial:
    def __init__(
        self, cluster: Cluster, python: str, program: str, ranks: int = 2, **options: Any
    ) -> None:
        self.cluster, self.python, self.program, self.ranks = cluster, python, program, ranks
        self.options = options
        self.env: dict[str, str] = {}
        self.folder = cluster.path / "trial"
        shutil.copytree(PROGRAMS, cluster.path, dirs_exist_ok=True)

    def _prepare(self, folder: Path, faults: Sequence[Fault]) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "trial.json").write_text(json.dumps({**self.options, "faults": faults}))

    def _results(self, folder: Path) -> list[Any]:
        return [json.loads((folder / f"result.{n}").read_text()) for n in range(self.ranks)]

    def undisturbed(self) -> list[Any]:
        """With the variables that torchrun would give, and no job."""
        folder = self.cluster.path / "undisturbed"
        self._prepare(folder, [])
        packages = [self.env.get("PYTHONPATH"), str(BUILD / "share/sgang/python")]
        shared = self.cluster.env | {
            **self.env,
            "TRIAL": str(folder),
            "PYTHONPATH": ":".join(filter(None, packages)),
            "PATH": f"{Path(self.python).parent}:{self.cluster.env['PATH']}",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_WORLD_SIZE": "1",
            "LOCAL_RANK": "0",
            "TORCHELASTIC_RUN_ID": "none",
        }
        with (folder / "log").open("w") as log:
            ranks = [
                subprocess.Popen(
                    [self.python, self.program],
                    cwd=self.cluster.path,
                    # NCCL lets ranks share a GPU if they seem to be on different hosts.
                    env=shared | dict.fromkeys(("RANK", "GROUP_RANK", "NCCL_HOSTID"), str(rank)),
                    stdout=log,
                    stderr=log,
                )
                for rank in range(self.ranks)
            ]
        try:
            assert not any(rank.wait(600) for rank in ranks), (folder / "log").read_text()
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        return self._results(folder)

    def submit(self, faults: Sequence[Fault] = (), *flags: str, **sections: Any) -> None:
        self._prepare(self.folder, faults)
        self.faults = faults
        path = f"{Path(self.python).parent}:{self.cluster.env['PATH']}"
        gpus = {"gpus": 1} if self.options.get("gpus") else {}
        job = {
            "roles": {"worker": {"nodes": self.ranks, "per_node": 1} | gpus},
            "framework": "lightning" if "lightning" in self.program else "pytorch",
            "command": [self.python, self.program],
            "env": {"TRIAL": str(self.folder), "PATH": path} | self.env,
            "checkpoint": {"dir": "job.ckpt"},
            **sections,
            "restart": {"silence": "5s", "max": 4, **sections.get("restart", {})},
        }
        self.cluster.run("sgang", "submit", self.cluster.write_job(**job), *flags)

    def _inflict(self) -> None:
        """The faults that a rank waits for."""
        for number, (_, _, ranks, kind) in enumerate(self.faults):
            mark, done = self.folder / f"fault.{number}.{ranks[0]}", self.folder / f"done.{number}"
            if kind not in ("node", "preempt", "cancel") or done.exists():
                continue
            if not (node := mark.read_text() if mark.exists() else ""):
                continue
            if kind == "node":
                self.cluster.node("kill", node)
            elif kind == "cancel":
                self.cluster.start("sgang cancel job", "cancel")
                self._await_warning(0)
            else:
                warnings = self._warnings()
                urgent = ("--partition=urgent", f"--nodelist={node}", "--exclusive", "--wrap=true")
                self.cluster.run("sbatch", "--output=/dev/null", *urgent)
                self._await_warning(warnings)
            done.touch()

    def _warnings(self) -> int:
        return self.cluster.logs().count("stopping the ranks")

    def _await_warning(self, before: int) -> None:
        wait_for(lambda: self._warnings() > before, "the warning")

    def finish(self, seconds: float = 300) -> Outcome:
        def has_ended() -> Any:
            self._inflict()
            return job if (job := self.cluster.get())["state"] in ENDED else None

        try:
            job = wait_for(has_ended, "the job's end", seconds, interval=0.2)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.cluster.logs()[-8000:]}") from None
        events = [self._events(rank) for rank in range(self.ranks)]
        results = self._results(self.folder) if job["state"] == "Succeeded" else []
        repeated = _repeated(events)
        deadly = [
            attempt for attempt, _ in repeated if all(_dies(each, attempt) for each in events)
        ]
        survived = [count for attempt, count in repeated if attempt not in deadly]
        return Outcome(job, results, [count for _, count in repeated], events[0], survived)

    def _events(self, rank: int) -> list[list[Any]]:
        path = self.folder / f"events.{rank}"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def run(self, faults: Sequence[Fault], seconds: float = 300, **sections: Any) -> Outcome:
        """Asserts that the job ends as the undisturbed run does, in all that a rank reports."""
        expected = self.undisturbed()
        self.submit(faults, **sections)
        outcome = self.finish(seconds)
        log = self.cluster.logs()[-8000:]
        assert outcome.job["state"] == "Succeeded", log
        assert outcome.results == expected, log
        return outcome

    def struck(self) -> int:
        return sum((self.folder / f"fault.{n}").exists() for n in range(len(self.faults)))


def _dies(events: list[list[Any]], attempt: int) -> bool:
    return [attempt, "fault", "kill"] in events


def _repeated(events: list[list[list[Any]]]) -> list[tuple[int, int]]:
    """How many finished steps were taken again, after each attempt that took any."""
    steps: dict[int, list[list[int]]] = {}
    for rank, of_rank in enumerate(events):
        for attempt, kind, step in of_rank:
            if kind == "step":
                steps.setdefault(attempt, [[] for _ in events])[rank].append(step)
    repeated = []
    for attempt, following in itertools.pairwise(sorted(steps)):
        # A step is finished when every rank has finished it.
        finished = min(max(each, default=0) for each in steps[attempt])
        first = min(each[0] for each in steps[following] if each)
        repeated.append((attempt, max(finished + 1 - first, 0)))
    return repeated
