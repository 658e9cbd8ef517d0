"""Jobs drawn at random: their tensors, ranks and deaths. A seed gives the same job to the test of
sgang.Run and to that of the C API."""

import math
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.supervisor import Outcome, Supervisor

WIDTHS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# A sum packs small tensors into buckets. From a quarter of one, a tensor travels by itself.
BUCKET_BYTES = 1 << 20
# "sometimes" is for a few samples only, so that some ranks have a gradient and others have none.
USES = {"always": 12, "sometimes": 2, "tied": 2, "frozen": 2, "unused": 1}
BEFORE_THE_SUM = ("before-forward", "before-backward", "in-backward")
PHASES = (*BEFORE_THE_SUM, "after-backward", "before-update", "after-update", "between-epochs")
# One death can make a survivor skip the end of a step, so several leave this many to spare.
MARGIN = 3


@dataclass(frozen=True)
class Tensor:
    count: int
    dtype: str
    use: str


@dataclass(frozen=True)
class Death:
    """The member kills itself when it first comes to the phase in this step or a later one."""

    member: int
    step: int
    phase: str
    others_late: bool = False  # they start that step's backward pass only once it is dead


@dataclass(frozen=True)
class Fault:
    """A death inside the library, at a point of base/fault.h."""

    member: int
    point: str
    count: int


@dataclass
class Job:
    seed: int
    tensors: list[Tensor]
    epochs: int
    steps_in_epoch: int
    ranks: int
    least: int
    replace: bool
    shards: int
    every: int
    threads: int
    deaths: list[Death]
    fault: Fault | None = None

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_in_epoch

    def run(self, program: Callable[[], object], directory: Path) -> Outcome:
        """Asserts that the job succeeds, and that those die who should, and no others."""
        fault = self.fault
        faults = f"{fault.member}:{fault.point}:{fault.count}" if fault else ""
        outcome = Supervisor(
            program,
            directory,
            ranks=self.ranks,
            least=self.least,
            replace=self.replace,
            shards=self.shards,
            every=self.every,
            threads=self.threads,
            environment={"SGANG_FAULTS": faults},
        ).run()
        assert outcome.state == "succeeded", outcome
        doomed = {death.member for death in self.deaths} | ({fault.member} if fault else set())
        dead = {member for member, status in outcome.exits.items() if status == -signal.SIGKILL}
        assert dead == doomed, f"members {doomed} were to die: {outcome}"
        # While a rank lives that has the state, no checkpoint is read.
        if set(outcome.generations[0]) - dead and not outcome.restarted:
            assert not outcome.said("resumed"), outcome
        return outcome


def draw_job(seed: int) -> Job:
    draw = random.Random(f"job {seed}")
    ranks = draw.choice((1, 2, 2, 2, 3, 3, 4))
    job = Job(
        seed=seed,
        tensors=_draw_tensors(draw),
        epochs=draw.randint(2, 3),
        steps_in_epoch=draw.randint(4, 5),
        ranks=ranks,
        least=draw.choice((ranks, draw.randint(1, ranks))),
        replace=draw.random() < 0.7,
        shards=draw.choice((0, 0, 0, 0, ranks, draw.randint(ranks, 8))),
        every=draw.choice((0, 2, 3, 5)),
        threads=draw.choice((1, 2)),
        deaths=[],
    )
    kind = draw.choices(("none", "one", "several", "all", "library"), (1, 7, 4, 3, 5))[0]
    if kind == "one":
        job.deaths = [_draw_death(draw, draw.randint(1, ranks), draw.randrange(job.steps))]
    elif kind == "several":
        _draw_several(draw, job)
    elif kind == "all":
        job.every = job.every or 2
        step, phase = draw.randrange(job.steps - 1), draw.choice(PHASES)
        job.deaths = [Death(member, step, phase) for member in range(1, ranks + 1)]
    elif kind == "library":
        _draw_fault(draw, job)
    return job


def _draw_tensors(draw: random.Random) -> list[Tensor]:
    # The first is always trained, and precise enough to show one sample more or less.
    kinds = [(draw.choice(("float32", "float32", "float64")), "always")]
    for _ in range(draw.choice((0, 1, 2, 3, 4, 5, 7, 9))):
        dtype = draw.choices(list(WIDTHS), (1, 2, 10, 2))[0]
        kinds.append((dtype, draw.choices(list(USES), list(USES.values()))[0]))
    tensors = []
    for dtype, use in kinds:
        alone = BUCKET_BYTES // 4 // WIDTHS[dtype]
        sizes = {
            1: 10,
            round(math.exp(draw.uniform(0, 9))): 44,
            draw.randint(alone // 2, alone - 2): 16,
            alone + draw.randint(-1, 1): 12,
            draw.randint(alone + 2, 2 * alone): 11,
            4 * alone + draw.randint(-1, 1): 4,
            draw.randint(5 * alone, 13 * alone): 3,
        }
        tensors.append(Tensor(draw.choices(list(sizes), list(sizes.values()))[0], dtype, use))
    draw.shuffle(tensors)
    return tensors


def _draw_death(
    draw: random.Random, member: int, step: int, phases: tuple[str, ...] = PHASES
) -> Death:
    phase = draw.choice((*phases, *BEFORE_THE_SUM[:2]))
    return Death(member, step, phase, phase in BEFORE_THE_SUM and draw.random() < 0.7)


def _draw_several(draw: random.Random, job: Job) -> None:
    """A replacement may die too, if the others wait for it."""
    members = list(range(1, job.ranks + 1))
    waited_for = job.least == job.ranks
    # The end of an epoch may be the end of the job, and too late for a replacement to die.
    phases = PHASES[:-1] if waited_for else PHASES
    steps = sorted(draw.randint(0, job.steps - MARGIN) for _ in range(draw.randint(2, 3)))
    for step in steps[: None if waited_for else job.ranks]:
        member = members.pop(draw.randrange(len(members)))
        job.deaths.append(_draw_death(draw, member, step, phases))
        if waited_for:
            members.append(job.ranks + len(job.deaths))


def _draw_fault(draw: random.Random, job: Job) -> None:
    """Each count is one that the member is sure to reach."""
    member = draw.randint(1, job.ranks)
    joining = draw.choice(("join.issued", "join.compared", "join.caught_up"))
    job.every = job.every or 3
    faults = [
        Fault(member, "step.reduced", draw.randint(1, job.steps)),
        Fault(member, joining, 1),
        Fault(1, "checkpoint.committing", draw.randint(1, 2)),
        Fault(member, draw.choice(("file.written", "file.synced", "file.renamed")), 2),
    ]
    if job.ranks > 1:
        faults += [Fault(member, "round.posted", draw.randint(1, 2 * job.steps))] * 3
        faults.append(Fault(member, "round.gathering", draw.randint(1, 4)))
    if job.ranks % 2 == 0:
        faults += [Fault(member, "round.reducing", draw.randint(1, job.steps))] * 2
    if draw.random() < 0.65:
        job.fault = draw.choice(faults)
        return
    # In the recovery from another death: the replacement, or a survivor.
    job.least = job.ranks
    job.deaths = [_draw_death(draw, member, draw.randrange(job.steps - 1), PHASES[:-1])]
    faults = [Fault(job.ranks + 1, joining, 1)]
    if others := [other for other in range(1, job.ranks + 1) if other != member]:
        survivor = draw.choice(others)
        faults += [Fault(survivor, "join.asking", 1), Fault(survivor, joining, 2)]
        faults.append(Fault(job.ranks + 1, "round.pairwise", draw.randint(1, 2)))
    job.fault = draw.choice(faults)
