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
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sgang import _library as c
from sgang._group import Group
from sgang._run import leftovers
from sgang._run.buffers import Buffers, Values
from sgang._run.handle import RunHandle
from sgang._run.order import Pass, Plan
from sgang._run.seeds import Seeds
from sgang._run.state import State, is_scaler
from sgang._run.sums import Sums
from sgang._run.undo import Undo
from sgang._run.updates import UpdateChecks

STRAY = (
    "a backward pass other than run.backward() has left gradients, which no other rank has; use "
    "run.backward() for each loss, or torch.autograd.grad()"
)
_UNEVEN = (
    "the passes of a step have called run.backward() in different ways; before the last call, "
    "decide by nothing that differs among them, such as their batches or run.stepping"
)


class _Sum(NamedTuple):
    loss: float
    gradients: dict[Tensor, Tensor]
    buffers: Values


class Step:
    def __init__(
        self,
        ranks: Group,
        handle: RunHandle,
        state: State,
        seeds: Seeds,
        checks: UpdateChecks,
        overlap: bool,
    ) -> None:
        self._supervised, self._handle = ranks.supervised, handle
        self._state, self._seeds, self._checks = state, seeds, checks
        self.buffers = Buffers(state.models, state.device)
        self._sums = Sums(ranks, handle, state, self.buffers, overlap)
        self._undo = Undo(state, self.buffers)
        self._numbers = {id(holder): number for number, holder in enumerate(state.holders)}
        self._decoys: dict[Tensor, Tensor] = {}
        self._decoys_for: object = None

        # What the script has shown of itself.
        self._several = False  # a step has several backward passes
        self._interleaved = False  # an update may come before one of them
        self._shares_draws = len(state.optimizers) == 1
        self._last_calls = 0

        # Of this step.
        self.loss = math.nan
        self.samples = 0
        self.uncommitted = False
        self._order = 0
        self._first: Pass | None = None
        self._repeats = False  # it has several passes
        self._keeps_batches = False
        self._done: list[_Sum | None] = []  # None for one that need not be handed out again
        self._found: leftovers.Found | None = None
        self._broken = False

        # Of this pass.
        self.this: Pass | None = None
        self.stepping = False
        self.backwards = 0
        self.calls: list[int] = []
        """The objects that have acted, by their numbers."""
        self._wanted = 0  # the sum that this pass adds to
        self._whole = self._asked = self._uncovered = False

    def save(self) -> dict[str, Any]:
        return {
            "loss": self.loss,
            "several": self._several,
            "interleaved": self._interleaved,
            "shares_draws": self._shares_draws,
            "last_calls": self._last_calls,
            "usual_counts": self._sums.usual_counts,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.loss, self._several = state["loss"], state["several"]
        self._interleaved, self._shares_draws = state["interleaved"], state["shares_draws"]
        self._last_calls, self._sums.usual_counts = state["last_calls"], state["usual_counts"]

    def begin_generation(self) -> None:
        self._sums.end_step(finished=False)

    def own_parts(self) -> range:
        """Those of each batch that this rank takes."""
        return self._sums.own_terms()

    def close(self) -> None:
        self._sums.close()

    def passes(self, plan: Plan, batches: Iterator[Any], order: int) -> Generator[Any, None, None]:
        """Afterwards the step is `uncommitted`, or all is as before it. `order` is a digest."""
        self.samples, self._order, self._first = plan.samples, order, plan.passes[0]
        self._repeats, self._keeps_batches = len(plan.passes) > 1, self._several
        self._done, self._found, self._broken = [], None, False
        self._seeds.active |= self._repeats and self._several
        self._undo.begin_step(self._repeats, self._supervised)
        self._checks.begin_step()
        step = self._handle.progress.step
        kept: list[Any] = []
        try:
            while True:
                self._wanted = len(self._done)
                for number, this in enumerate(plan.passes):
                    if self._wanted:
                        batch = copy.deepcopy(kept[number])
                    else:
                        if not self._seeds.reproducible:
                            self._seeds.set_in_step(step, this.part, this.batch, 0)
                        batch = next(batches)
                        if self._repeats and self._keeps_batches:
                            kept.append(copy.deepcopy(batch))
                    if self._seeds.reproducible or self._several:
                        self._seeds.set_in_step(step, this.part, this.batch)
                    self.this, self.backwards, self.calls = this, 0, []
                    self.stepping = self._whole = self._asked = self._uncovered = False
                    yield batch
                    if self.this is None or not self._end_pass(this):
                        return
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Ends the pass that is under way, if one is. What it has changed stays only if it has
        finished its step."""
        if self.this is not None:
            self.this = None
            if not self._whole:
                self._take_back(whole=True)
            self._undo.end_step(finished=self._whole)

    def _end_pass(self, this: Pass) -> bool:
        """Whether another follows."""
        if not self.backwards:
            self._handle.fail("a pass has ended without run.backward(); to skip it, pass loss * 0")
        if self.stepping:
            if not self.uncommitted:
                self._handle.fail(_UNEVEN)
            return False
        if self._broken or (self._several and not self._keeps_batches):
            return False
        self._checks.end_closed_pass(this.ends_part and not self._several)
        self._take_back(whole=False)
        self._undo.restore(this.ends_part)
        return True

    def _take_back(self, whole: bool) -> None:
        self.stepping = False
        leftovers.clear(self._state.parameters)
        if whole:
            self._undo.restore(ends_part=True)
            leftovers.add_back(self._found or {})

    def commit(self) -> None:
        self.uncommitted = False
        self._last_calls = hash(tuple(self.calls))
        self._shares_draws &= self.backwards == 1
        self._sums.end_step(finished=True)
        self._done, self._found = [], None
        lr = float(self._state.optimizers[0].param_groups[0].get("lr") or 0)
        c.check(c.library().sgang_step_commit(self._handle.pointer, self.samples, self.loss, lr))
        self._handle.refresh()
        self._checks.committed(self.loss)

    def backward(self, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        this, number = self.this, self.backwards
        assert this is not None
        self.backwards += 1
        self.uncommitted = self._whole = False
        if self._sums.stray:
            self._require_no_stray()
        if number == 0:
            self._undo.learn()
        else:
            self._note_further_backward()
        if number < self._wanted:
            self._hand_out_again(number)
        elif (number and not self.stepping) or (number > self._wanted and self._repeats):
            self.hide_gradients()
        else:
            self._add(this, number, loss, count, options)
        self._checks.looked = False
        if self.stepping and self._shares_draws:
            self._seeds.set_in_step(self._handle.progress.step, number)

    def _require_no_stray(self) -> None:
        self._sums.stray, self._decoys_for = False, None
        if leftovers.not_zero([each for each in self._state.parameters if each.grad is not None]):
            self._handle.fail(STRAY)

    def _note_further_backward(self) -> None:
        self._several = True
        self._interleaved |= self._asked
        self._uncovered = self.stepping and self._asked and not self._undo.covers_updates
        if self.stepping and self._repeats and (self._uncovered or not self._keeps_batches):
            self._handle.fail(_UNEVEN)

    def _add(
        self, this: Pass, number: int, loss: Tensor, count: float | None, options: dict[str, Any]
    ) -> None:
        found = self._checks.take_gradients(number, first_pass=self._found is None)
        self._found = found if self._found is None else self._found
        if this is self._first:
            self._sums.begin(number, count is not None)
        self._sums.add(this, loss, count, options)
        if this.ends_part:
            calls = hash((self._last_calls, *self.calls))
            self._sums.end_term(this, self._handle.progress.step, self._order, calls)
        if not this.ends_step:
            return self.hide_gradients()
        if (total := self._sums.finish()) is None:
            return self._break()
        leftovers.add_back(found if number else self._found)
        self._done.append(self._keep(total) if self._repeats and self._several else None)
        self._open(total)
        self.uncommitted = self._whole = True

    def _break(self) -> None:
        if self._uncovered:
            raise c.Broken("a rank was lost between two updates, and the first cannot be undone")
        self._broken = True
        self._undo.keep_more()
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
        self.loss, self.stepping = loss, True
        self._checks.summed(loss)

    def hide_gradients(self) -> None:
        self.stepping = False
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
        if not self.backwards:
            if updates:
                self._handle.fail(
                    "optimizer.step() comes before run.backward() in its pass; call it afterwards, "
                    "and with no closure"
                )
            self._undo.keep_holder(holder)
            self.calls.append(self._numbers[id(holder)])
            return call()
        first, self._asked = not self._asked, True
        if updates:
            self._checks.asked((id(holder), *map(id, args[:1])), self.stepping)
        if not self.stepping:
            return None
        if first and (self._supervised or self._repeats):
            self._prepare_to_undo()
        self.calls.append(self._numbers[id(holder)])
        if isinstance(holder, Optimizer):
            self.before_update(holder, guarded=False)
        if self._shares_draws or not updates:
            return call()
        assert self.this is not None
        step = self._handle.progress.step
        self._seeds.set_in_step(step, len(self.calls))
        try:
            return call()
        finally:
            self._seeds.set_in_step(step, self.this.part, self.this.batch, len(self.calls))

    def _prepare_to_undo(self) -> None:
        """Nothing says whether a further backward pass will follow, so it goes by the signs."""
        optimizers = self._state.optimizers
        if len(optimizers) > 1 and not self._interleaved:
            self._interleaved = not all(
                any(each.grad is not None for group in one.param_groups for each in group["params"])
                for one in optimizers
            )
        if not self._undo.covers_updates and (self._interleaved or not self._handle.progress.step):
            self._undo.keep_for_updates(seldom=not self._interleaved)

    def before_update(self, optimizer: Optimizer, guarded: bool) -> None:
        """With `guarded`, a loss scaler has looked at the gradients."""
        if self._sums.stray:
            self._handle.fail(STRAY)
        self._checks.before_update(optimizer, guarded)
