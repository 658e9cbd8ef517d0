"""Decides what becomes of the script's calls to run.backward() and to the objects that it has
given, by where the loop is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sgang._run.evaluation import EvaluationWatch
from sgang._run.handle import RunHandle
from sgang._run.pause import Pauses
from sgang._run.state import is_scaler
from sgang._run.step import Step
from sgang._run.undo import Restore


class StandIn:
    """A pass that takes no step, for a state that was saved after its epoch's last batch, or in the
    middle of a pass. Its changes are undone as far as the state has them, and the rest stay."""

    def __init__(self, restore: Restore, note: dict[str, Any] | None, shows_step: bool) -> None:
        """`note` is that of Pauses. With `shows_step`, the script sees the last step once more."""
        self._restore: Restore | None = restore
        self._calls_left = note["calls"] if note else -1
        self._evaluates = bool(note and note["evaluating"])
        self._watch = EvaluationWatch()
        self.shows_step = shows_step
        self.past_backward = False

    @property
    def caught_up(self) -> bool:
        return self._restore is None

    def catch_up(self) -> None:
        self._watch.stop()
        restore, self._restore = self._restore, None
        if restore is not None:
            restore()

    def lets_act(self) -> bool:
        """For each call to an object, whether it is one that the state does not have yet."""
        if self._calls_left == 0:
            self.catch_up()
            return True
        self._calls_left -= 1
        if self._calls_left == 0 and self._evaluates:
            self._watch.start(begun=self.catch_up)
        return False


class Dispatch:
    def __init__(self, handle: RunHandle, step: Step, pauses: Pauses) -> None:
        self._handle, self._step, self._pauses = handle, step, pauses
        self.outer: Any = None
        """The object whose call is under way."""
        self.held = False
        """While the script runs lines whose work is in the state already."""
        self.stand_in: StandIn | None = None

    @property
    def in_pass(self) -> bool:
        return self._step.now.this is not None or self.stand_in is not None

    def backward(self, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        if (stand_in := self.stand_in) is not None:
            if stand_in.caught_up:
                self._handle.fail("the checkpoint was saved between two backward passes of a step")
            self._step.hide_gradients()
            stand_in.past_backward = True
            return
        if self._step.now.this is None:
            self._handle.fail(
                "call run.backward() inside `for batch in run`, in place of the loader"
            )
        self._pauses.backward()
        self._step.backward(loss, count, options)

    def call(self, holder: Any, name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        if self.outer is None:
            return self._call_by_script(holder, name, args, call)
        if self._step.now.this is None or not isinstance(holder, Optimizer):
            return call()
        self._step.before_update(holder, is_scaler(self.outer) and self.outer.is_enabled())
        result = call()
        self._pauses.updated(holder)
        return result

    def _call_by_script(
        self, holder: Any, name: str, args: tuple[Any, ...], call: Callable[[], Any]
    ) -> Any:
        if self.held or (self.stand_in and not self.stand_in.lets_act()):
            return None
        in_step, updates = self._step.now.this is not None, isinstance(holder, Optimizer)
        if updates and not self.in_pass:
            self._step.require_own_gradients(holder)
        self.outer = holder
        try:
            result = self._step.act(holder, name, args, call) if in_step else call()
        finally:
            self.outer = None
        if in_step:
            if updates and self._step.now.stepping:
                self._pauses.updated(holder)
            self._pauses.called()
        return result

    def end_stand_in(self) -> None:
        stand_in, self.stand_in = self.stand_in, None
        if stand_in is not None:
            stand_in.catch_up()
