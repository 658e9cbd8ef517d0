"""A step, as the passes through the script's loop body that make it up.

Each run.backward() of a step is one sum over the ranks. After a sum that is whole, the script's
optimizers act. After one that is not, they do nothing for the rest of that pass, and what the pass
has changed is undone.

A rank with one pass for a step takes all of its sums in that pass. One with several goes through
them once for each sum. There the earlier sums are handed out again and their updates made again, so
that each line of the body sees the weights that it would in one process.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sgang import _library as c
from sgang._group import Group
from sgang._run import leftovers
from sgang._run.buffers import Buffers, Values
from sgang._run.handle import RunHandle
from sgang._run.order import Order, Pass, Plan
from sgang._run.seeds import Seeds
from sgang._run.state import State, is_scaler
from sgang._run.sums import Sums
from sgang._run.undo import Undo
from sgang._run.updates import ACCUMULATES, UpdateChecks, with_gradients

STRAY = (
    "a backward pass other than run.backward() has left gradients, which no other rank has; use "
    "run.backward() for each loss, or torch.autograd.grad()"
)
_BY_HAND = (
    "the script has begun to change a parameter by hand in passes that do not finish their step; "
    "do that after the update, under `if run.stepping:`"
)
_UNEVEN = (
    "the passes of a step have called run.backward() in different ways; before the last call, "
    "decide by nothing that differs among them, such as their batches or run.stepping"
)
_MISPREDICTED = (
    "run.stepping was read before run.backward(), but cannot be known there, since the passes of "
    "this step call run.backward() different numbers of times; read it after the last call"
)


class _Sum(NamedTuple):
    loss: float
    gradients: dict[Tensor, Tensor]
    buffers: Values


@dataclass
class _Habits:
    """What has been learnt about the script. It is the same on every rank after a step."""

    several: bool = False  # a step has several backward passes
    interleaved: bool = False  # an update may come before one of them
    shares_draws: bool = True  # all that follows a backward pass acts on the shared state
    last_calls: int = 0  # a digest of the last step's calls


@dataclass
class Progress:
    """How far a pass has come."""

    this: Pass | None = None  # until it ends
    wanted: int = 0  # the sum that it adds to
    backwards: int = 0
    calls: list[int] = field(default_factory=list)  # the objects that have acted, by their numbers
    stepping: bool = False
    whole: bool = False  # its last backward pass has finished a sum
    asked: bool = False  # it has called an object after a backward pass
    can_undo: bool = True
    predicted: bool | None = None  # what run.stepping has told the script before a backward pass


class Step:
    def __init__(
        self,
        ranks: Group,
        handle: RunHandle,
        state: State,
        seeds: Seeds,
        order: Order,
        checks: UpdateChecks,
        overlap: bool,
    ) -> None:
        self._supervised, self._handle = ranks.supervised, handle
        self._state, self._seeds, self._checks = state, seeds, checks
        self.buffers = Buffers(state.models, state.device)
        self._sums = Sums(ranks, handle, state, self.buffers, order, overlap)
        self.undo = Undo(state, self.buffers)
        self._numbers = {id(holder): number for number, holder in enumerate(state.holders)}
        self._decoys: dict[Tensor, Tensor] = {}
        self._decoys_for: object = None
        self._habits = _Habits(shares_draws=len(state.optimizers) == 1)
        self.now = Progress()

        # Of this step.
        self.loss = math.nan
        self._loss_before = math.nan
        self._backwards_before = 0  # in its previous pass
        self.plan = Plan(0, [])
        self.uncommitted = False
        self._repeats = False  # it has several passes
        self._keeps_batches = False
        self._done: list[_Sum | None] = []  # None for one that need not be handed out again
        self._found: leftovers.Found | None = None
        self._given_up = False

    def save(self) -> dict[str, Any]:
        return vars(self._habits) | {"loss": self.loss, "usual_counts": self._sums.usual_counts}

    def load(self, state: dict[str, Any]) -> None:
        self.loss, self._sums.usual_counts = state.pop("loss"), state.pop("usual_counts")
        self._habits = _Habits(**state)
        self.now = Progress(stepping=True)

    def begin_generation(self) -> None:
        self._sums.end_step(finished=False)

    @property
    def has_several_backwards(self) -> bool:
        return self._habits.several

    def own_parts(self) -> range:
        """The parts of each batch that this rank takes."""
        return self._sums.own_terms()

    def close(self) -> None:
        self._sums.close()

    def passes(self, plan: Plan, batches: Iterator[Any]) -> Generator[Any, None, None]:
        """Yields a batch for each pass. Afterwards the step is `uncommitted`, or is undone."""
        habits, seeds, step = self._habits, self._seeds, self._handle.progress.step
        self.plan, self._repeats, self._keeps_batches = plan, len(plan.passes) > 1, habits.several
        self._done, self._found, self._given_up = [], None, False
        self._loss_before, self._backwards_before = self.loss, 0
        seeds.active |= self._repeats and habits.several
        self.undo.begin_step(self._repeats, self._supervised, habits.several or habits.interleaved)
        self._checks.begin_step()
        self._sums.begin_step()
        kept: list[Any] = []
        try:
            while True:
                wanted = len(self._done)
                for number, this in enumerate(plan.passes):
                    if wanted:
                        batch = copy.deepcopy(kept[number])
                    else:
                        if not seeds.reproducible:
                            seeds.set_in_step(step, this.part, this.batch, 0)
                        batch = next(batches)
                        if self._repeats and self._keeps_batches:
                            kept.append(copy.deepcopy(batch))
                    if seeds.reproducible or habits.several:
                        seeds.set_in_step(step, this.part, this.batch)
                    self.now = Progress(this, wanted)
                    yield batch
                    if self.now.this is None or not self._end_pass(this):
                        return
        finally:
            self.abandon()

    def predict_stepping(self) -> bool:
        """Before a pass's first backward pass. Several passes are run once for each sum, and the
        previous pass has shown how many sums there are."""
        now = self.now
        assert now.this is not None
        now.predicted = now.this.ends_step and now.wanted + 1 >= self._backwards_before
        return now.predicted

    def abandon(self) -> None:
        """Ends the pass that is under way, if one is. What it has changed stays only if it has
        finished its step."""
        if self.now.this is None:
            return
        self.now.this = None
        if not self.now.whole:
            self._take_back(ends_part=True)
            leftovers.add_back(self._found or {})
        self.undo.end_step(finished=self.now.whole)

    def _end_pass(self, this: Pass) -> bool:
        """Returns whether another pass follows in this step."""
        if not self.now.backwards:
            self._handle.fail("a pass has ended without run.backward(); to skip it, pass loss * 0")
        if self.now.predicted not in (None, self.now.stepping) and not self._given_up:
            self._handle.fail(_MISPREDICTED)
        self._backwards_before = self.now.backwards
        if self.now.stepping:
            if not self.now.whole:
                self._handle.fail(_UNEVEN)
            return False
        # A step that turns out to need its batches again starts afresh, and keeps them.
        if self._given_up or (self._habits.several and not self._keeps_batches):
            return False
        self._checks.end_closed_pass(this.ends_part and not self._habits.several)
        self._take_back(this.ends_part)
        return True

    def _take_back(self, ends_part: bool) -> None:
        self.now.stepping, self.loss = False, self._loss_before
        leftovers.clear(self._state.parameters)
        self.undo.restore(ends_part)

    def commit(self) -> None:
        self.uncommitted = False
        self._habits.last_calls = hash(tuple(self.now.calls))
        self._habits.shares_draws &= self.now.backwards == 1
        self._sums.end_step(finished=True)
        self._done, self._found = [], None
        lr = float(self._state.optimizers[0].param_groups[0].get("lr") or 0)
        commit = c.library().sgang_step_commit
        c.check(commit(self._handle.pointer, self.plan.samples, self.loss, lr))
        self._handle.refresh()
        self._checks.committed(self.loss)

    def backward(self, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        now = self.now
        number = now.backwards
        now.backwards += 1
        self.uncommitted = now.whole = False
        if self._sums.stray:
            self._require_no_stray()
        if number:
            self._note_further_backward()
        elif not self.undo.before_first_backward():
            self._handle.fail(_BY_HAND)
        if number < now.wanted:
            self._hand_out_again(number)
        elif (number and not now.stepping) or (number > now.wanted and self._repeats):
            self.hide_gradients()
        else:
            self._add(number, loss, count, options)
        self._checks.looked = False
        if now.stepping and self._habits.shares_draws:
            self._seeds.set_in_step(self._handle.progress.step, number)

    def _require_no_stray(self) -> None:
        self._sums.stray, self._decoys_for = False, None
        if leftovers.not_zero([each for each in self._state.parameters if each.grad is not None]):
            self._handle.fail(STRAY)

    def _note_further_backward(self) -> None:
        now, undo = self.now, self.undo
        self._habits.several = True
        self._habits.interleaved |= now.asked
        if now.stepping:
            now.can_undo = undo.covers_hand and (undo.covers_updates or not now.asked)
            if self._repeats and not (now.can_undo and self._keeps_batches):
                self._handle.fail(_UNEVEN)

    def _add(self, number: int, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        this = self.now.this
        assert this is not None
        found = self._checks.take_gradients(number, first_pass=self._found is None)
        self._found = found if self._found is None else self._found
        if this is self.plan.passes[0]:
            self._sums.begin(number, count is not None)
        self._sums.add(this, loss, count, options)
        if this.ends_part:
            calls = hash((self._habits.last_calls, *self.now.calls))
            self._sums.end_term(this, self.plan.digest, calls)
        if not this.ends_step:
            return self.hide_gradients()
        if (total := self._sums.finish()) is None:
            return self._give_up()
        leftovers.add_back(found if number else self._found)
        self._done.append(self._keep(total) if self._repeats and self._habits.several else None)
        self._open(total)
        self.uncommitted = self.now.whole = True

    def _give_up(self) -> None:
        if not self.now.can_undo:
            raise c.Broken("a rank was lost between two backward passes, which cannot be undone")
        self._given_up = True
        self.undo.keep_for_lost_rank()
        self.hide_gradients()

    def _keep(self, loss: float) -> _Sum:
        present = (each for each in self._state.parameters if each.grad is not None)
        return _Sum(loss, {each: each.grad.clone() for each in present}, self.buffers.copy())

    def _hand_out_again(self, number: int) -> None:
        done = self._done[number]
        assert done is not None
        leftovers.clear(self._state.parameters)
        leftovers.add_back(dict(done.gradients))
        self.buffers.put(done.buffers)
        self._open(done.loss)

    def _open(self, loss: float) -> None:
        self.loss, self.now.stepping = loss, True
        self._checks.summed(loss)

    def hide_gradients(self) -> None:
        self.now.stepping = False
        leftovers.clear(self._state.parameters)
        if self._decoys_for is not self._state.optimized:
            self._decoys_for = self._state.optimized
            self._decoys = leftovers.decoys_for(self._state.optimized)
        for parameter, decoy in self._decoys.items():
            if parameter.requires_grad:
                parameter.grad = decoy

    def act(self, holder: Any, name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        """For a call in a pass, by the script itself, to one of the objects that it has given."""
        updates = isinstance(holder, Optimizer) or (is_scaler(holder) and name == "step")
        if updates and (self._sums.in_backward or not self.now.backwards):
            if self._sums.stray:
                self._handle.fail("replace loss.backward() with run.backward(loss)")
            self._handle.fail(
                "optimizer.step() comes before run.backward() has returned; call it afterwards, "
                "with no closure, and not from a hook"
            )
        if not self.now.backwards:
            self.undo.keep([holder])
            self.now.calls.append(self._numbers[id(holder)])
            return call()
        first, self.now.asked = not self.now.asked, True
        if updates:
            self._checks.asked((id(holder), *map(id, args[:1])), self.now.stepping)
        if not self.now.stepping:
            return None
        if first and (self._supervised or self._repeats):
            self._prepare_to_undo()
        self.now.calls.append(self._numbers[id(holder)])
        if isinstance(holder, Optimizer):
            self.before_update(holder, guarded=False)
        if self._habits.shares_draws or not updates:
            return call()
        assert self.now.this is not None
        step = self._handle.progress.step
        self._seeds.set_in_step(step, len(self.now.calls))
        try:
            return call()
        finally:
            self._seeds.set_in_step(
                step, self.now.this.part, self.now.this.batch, len(self.now.calls)
            )

    def _prepare_to_undo(self) -> None:
        """Copies what an update changes if another backward pass seems likely to follow it."""
        optimizers = self._state.optimizers
        if len(optimizers) > 1 and not self._habits.interleaved:
            self._habits.interleaved = not all(map(with_gradients, optimizers))
        if not self.undo.covers_updates and (
            self._habits.interleaved or not self._handle.progress.step
        ):
            self.undo.keep_for_updates(seldom=not self._habits.interleaved)

    def before_update(self, optimizer: Optimizer, guarded: bool) -> None:
        """With `guarded`, a loss scaler has looked at the gradients."""
        if self._sums.stray:
            self._handle.fail(STRAY)
        self._checks.before_update(optimizer, guarded)

    def require_own_gradients(self, optimizer: Optimizer) -> None:
        """Outside the loop. What run.backward() has left there would be gone after a resume."""
        if not self._sums.stray and leftovers.not_zero(with_gradients(optimizer)):
            self._handle.fail(f"optimizer.step() comes after the loop over batches. {ACCUMULATES}")
