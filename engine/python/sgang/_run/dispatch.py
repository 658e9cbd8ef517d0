"""Decides what becomes of the script's calls to its optimizers and to run.backward(), by where the
loop is, and has the state saved before an evaluation inside a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgang import _library as c
from sgang._group import rank
from sgang._run.evaluation import EvaluationWatch
from sgang._run.handle import RunHandle
from sgang._run.objects import sample_of
from sgang._run.state import State, is_scaler
from sgang._run.step import Step
from sgang._run.undo import Restore


class StandIn:
    """A pass that takes no step, for a state that was saved after its epoch's last batch, or in the
    middle of a pass. Its changes are undone as far as the state has them, and the rest stay."""

    def __init__(self, restore: Restore, unfinished: dict[str, Any] | None) -> None:
        self._restore: Restore | None = restore
        self.finishes = unfinished is not None
        self.calls_left = unfinished["calls"] if unfinished else -1
        self.evaluates = bool(unfinished and unfinished["evaluating"])
        self.stepping = False

    @property
    def caught_up(self) -> bool:
        return self._restore is None

    def catch_up(self) -> None:
        restore, self._restore = self._restore, None
        if restore is not None:
            restore()


class Dispatch:
    def __init__(self, handle: RunHandle, state: State, step: Step) -> None:
        self._handle, self._state, self._step = handle, state, step
        self._saves = bool(handle.get("checkpoint.dir"))
        self._watch = EvaluationWatch()
        self._outer: Any = None  # the object whose call is under way
        self.held = False
        """While the script runs lines whose work is in the state already."""
        self.stand_in: StandIn | None = None
        self.unfinished: dict[str, Any] | None = None
        """How far its pass had come, for a state from inside one."""
        self.paused_on_leaving = False
        self._paused = False
        self._calls = 0
        self._most_backwards = 1
        self._updated: dict[int, tuple[Tensor, Tensor] | None] = {}

    def in_pass(self) -> bool | None:
        """None inside a call to an object that was given."""
        if self._outer is not None:
            return None
        return self._step.this is not None or self.stand_in is not None

    def backward(self, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        if (stand_in := self.stand_in) is not None:
            if stand_in.caught_up:
                self._handle.fail("the checkpoint was saved between two backward passes of a step")
            self._step.hide_gradients()
            stand_in.stepping = stand_in.finishes
            return
        if self._step.this is None:
            raise RuntimeError("call run.backward() inside `for batch in run`")
        if self._paused:
            c.library().sgang_run_unpause(self._handle.pointer)
            self._paused = False
        self._step.backward(loss, count, options)

    def call(self, holder: Any, name: str, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        in_step = self._step.this is not None
        if self._outer is not None:
            if in_step and isinstance(holder, Optimizer):
                self._step.before_update(holder, guarded=is_scaler(self._outer))
                self._updated[id(holder)] = None
            return call()
        if self.held or (self.stand_in and not self._acts_in(self.stand_in)):
            return None
        self._outer = holder
        try:
            result = self._step.act(holder, name, args, call) if in_step else call()
        finally:
            self._outer = None
        if in_step and self._saves:
            self._after_call(holder)
        return result

    def _acts_in(self, stand_in: StandIn) -> bool:
        if stand_in.calls_left == 0:
            self._watch.stop()
            stand_in.catch_up()
            return True
        stand_in.calls_left -= 1
        if stand_in.calls_left == 0 and stand_in.evaluates:
            self._watch.start(stand_in.catch_up, at_once=True)
        return False

    def _after_call(self, holder: Any) -> None:
        self._calls += 1
        if not self._step.stepping or rank() != 0:
            return
        if isinstance(holder, Optimizer):
            self._updated[id(holder)] = None
        for optimizer in self._state.optimizers:
            if self._updated.get(id(optimizer), ()) is None:
                parameter = optimizer.param_groups[-1]["params"][-1]
                self._updated[id(optimizer)] = parameter, sample_of(parameter).clone()
        self._watch.start(self._pause)

    def _pause(self) -> None:
        """Only once the step's updates are all made, and with the weights as they left them: an
        evaluation may swap in averaged ones, and keep the real ones where sgang cannot see."""
        step, state = self._step, self._state
        whole = (
            step.uncommitted
            and step.backwards >= self._most_backwards
            and len(self._updated) == len(state.optimizers)
            and all(
                one and torch.equal(sample_of(one[0]), one[1]) for one in self._updated.values()
            )
            and not any(getattr(each, "_per_optimizer_states", None) for each in state.scalers)
        )
        if not whole or self._handle.failed:
            return
        self.unfinished = {"calls": self._calls, "evaluating": self._watch.has_begun}
        try:
            self._handle.call(c.library().sgang_run_pause, 1, step.samples)
        finally:
            self.unfinished = None
        self._paused = True

    def leave_loop(self) -> None:
        """The script has broken out, perhaps to evaluate, or has raised."""
        if self._saves and not self._paused:
            self._pause()
            self.paused_on_leaving = self._paused

    def begin_pass(self) -> None:
        self._calls, self._updated, self._paused = 0, {}, False

    def end_step(self) -> None:
        self._watch.stop()
        self._most_backwards = max(self._most_backwards, self._step.backwards)

    def end_stand_in(self) -> None:
        stand_in, self.stand_in = self.stand_in, None
        if stand_in is not None:
            self._watch.stop()
            stand_in.catch_up()
