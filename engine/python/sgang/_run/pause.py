"""Has rank 0 hold a copy of the state when the script turns to an evaluation inside a pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sgang import _library as c
from sgang._group import rank
from sgang._parts import same
from sgang._run.evaluation import EvaluationWatch
from sgang._run.handle import RunHandle
from sgang._run.state import State
from sgang._run.step import Step
from sgang._run.undo import plain_values, samples_of
from sgang._run.updates import with_gradients


def _a_few(parameters: list[Tensor]) -> list[Tensor]:
    return parameters[:: -(-len(parameters) // 4) or 1]


class Pauses:
    """Before the first backward pass, the copy is of the state that the step began with. After the
    updates it is of the present one, with a note of how far the pass has come.

    An evaluation may first swap in averaged weights, and keep the real ones where sgang cannot see.
    So no copy is made unless some samples of the weights are unchanged.
    """

    def __init__(self, handle: RunHandle, state: State, step: Step) -> None:
        self._handle, self._state, self._step = handle, state, step
        self._saves = bool(handle.get("checkpoint.dir"))
        self._watch = EvaluationWatch()
        self._sampled: dict[int, list[Tensor]] = {}  # by optimizer
        self._sampled_for: object = None
        self._most_backwards = 0  # in any pass that this process has made
        self._last_paused = -2

        self._calls = 0
        self._updated: dict[int, list[Tensor]] = {}
        self._at_start: list[Tensor] = []
        self._at_evaluation: list[Any] | None = None
        self._holds = False
        self.pausing = False
        self.note: dict[str, Any] | None = None
        """While a copy from after the updates is being made."""
        self.on_leaving = False
        """Whether the copy that is held is from where the script left the loop."""

    def _samples(self) -> list[Tensor]:
        return samples_of(each for chosen in self._sampled.values() for each in chosen)

    def _begins_step(self) -> bool:
        now = self._step.now
        return bool(self._sampled) and now.this is self._step.plan.passes[0] and not now.wanted

    def begin_pass(self) -> None:
        if not self._saves:
            return
        self._calls, self._updated, self._at_evaluation, self._holds = 0, {}, None, False
        if self._begins_step():
            self._at_start = self._samples()
            self._watch.start(long=self._before_backward)

    def backward(self) -> None:
        if self._saves:
            self._watch.stop()
            if self._holds:
                c.library().sgang_run_unpause(self._handle.pointer)
                self._holds = False

    def updated(self, optimizer: Optimizer) -> None:
        if not self._saves or rank() != 0:
            return
        if self._sampled_for is not self._state.optimized:
            self._sampled, self._sampled_for = {}, self._state.optimized
        if not self._sampled.get(id(optimizer)):
            self._sampled[id(optimizer)] = _a_few(with_gradients(optimizer))
        self._updated[id(optimizer)] = samples_of(self._sampled[id(optimizer)])

    def called(self) -> None:
        self._calls += 1
        if self._updated:
            self._watch.start(self._note_evaluation, self._after_updates)

    def _present(self) -> list[Any]:
        others = (p for model in self._state.models for p in _a_few(list(model.parameters())))
        values = [kept for _, kept in plain_values(self._state)]
        return [
            [{k: v for k, v in each.items() if k != "params"} for each in values],
            samples_of(others),
        ]

    def _note_evaluation(self) -> None:
        self._at_evaluation = self._present()

    def _before_backward(self) -> None:
        if same(self._samples(), self._at_start):
            with self._step.undo.as_at_start():
                self._pause(in_step=False)

    def _after_updates(self) -> None:
        step, state = self._step, self._state
        # A rank 0 that has just joined has yet to see how many backward passes a step has.
        knows_count = self._most_backwards > 0 or not step.has_several_backwards
        whole = (
            step.uncommitted
            and knows_count
            and step.now.backwards >= self._most_backwards
            and len(self._updated) == len(state.optimizers)
            and all(same(samples_of(self._sampled[k]), v) for k, v in self._updated.items())
            and not any(getattr(each, "_per_optimizer_states", None) for each in state.scalers)
            # A resume takes up the state where the evaluation begins.
            and (self._at_evaluation is None or same(self._present(), self._at_evaluation))
        )
        if whole and not self._handle.failed:
            self.note = {"calls": self._calls, "evaluating": self._watch.has_begun}
            self._pause(in_step=True)
            self._holds = True

    def _pause(self, in_step: bool) -> None:
        # What comes in every step is no evaluation, but a teacher's forward pass or the like.
        step = self._handle.progress.step
        self._watch.patience *= 2 if step == self._last_paused + 1 else 1
        self._last_paused, self.pausing = step, True
        try:
            self._handle.call(c.library().sgang_run_pause, in_step, self._step.plan.samples)
        finally:
            self.pausing, self.note = False, None

    def leave_loop(self) -> None:
        """The script has broken out, perhaps to evaluate, or has raised."""
        if self._updated and not self._holds:
            self._after_updates()
            self.on_leaving = self._holds
        elif self._begins_step() and not self._step.now.backwards:
            self._before_backward()
            self.on_leaving = True

    def end_step(self) -> None:
        if self._saves:
            self._watch.stop()
            self._most_backwards = max(self._most_backwards, self._step.now.backwards)
