"""Refuses an update that would not be plain PyTorch's, or that would ruin the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from sgang._run import leftovers
from sgang._run.handle import RunHandle
from sgang._run.settings import Settings
from sgang._run.state import State

# A loss scaler skips a few steps as it finds its scale. So many in a row mean that it never will.
_MOST_SKIPPED = 100

ACCUMULATES = "To add up several batches, give sgang.Run accumulate=N, and step in every pass."


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    groups = optimizer.param_groups
    return [each for group in groups for each in group["params"] if each.grad is not None]


def _is_finite(gradient: Tensor) -> bool:
    return bool((gradient.coalesce().values() if gradient.is_sparse else gradient).isfinite().all())


class UpdateChecks:
    def __init__(self, handle: RunHandle, state: State, settings: Sequence[Settings]) -> None:
        self._handle, self._state = handle, state
        self._settings = {id(one): each for one, each in zip(state.optimizers, settings)}
        self._stale: set[Tensor] = set()  # with a gradient from an earlier step
        self._versions: dict[Tensor, tuple[Tensor, int]] = {}  # gradients that no optimizer has
        self._bad_loss: float | None = None
        self._skipped = 0
        self._asked: set[object] = set()
        self._asked_in_part: set[object] | None = None
        self.looked = False
        """Whether the script has asked how far the run is, since the last backward pass."""

    def begin_step(self) -> None:
        self._bad_loss = self._asked_in_part = None
        self._asked.clear()

    def take_gradients(self, number: int, first_pass: bool) -> leftovers.Found:
        """Before the backward pass of that number in its step."""
        found = leftovers.take(self._state.parameters)
        if not (found or self._stale):
            return found
        if number:
            self._stale = {each for each in self._stale if found.get(each) is not None}
        elif first_pass:
            self._stale = {each for each, gradient in found.items() if gradient is not None}
            for parameter in self._stale - self._state.optimized.keys():
                self._require_untouched(parameter)
                found[parameter] = None
        return found

    def _require_untouched(self, parameter: Tensor) -> None:
        """Such a gradient grows for ever in plain PyTorch, which matters only if it is read."""
        gradient, version = self._versions.get(parameter, (None, 0))
        if gradient is not None and gradient._version != version:
            self._handle.fail(
                "the script clips or scales the gradient of a parameter that no optimizer has, and "
                "never zeroes it; freeze that parameter with requires_grad_(False)"
            )

    def summed(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._bad_loss = loss
        optimized = self._state.optimized
        if len(optimized) < len(self._state.parameters):
            others = (each for each in self._state.parameters if each.grad is not None)
            self._versions = {p: (p.grad, p.grad._version) for p in others if p not in optimized}

    def not_finite(self) -> str | None:
        """Says so, if a loss of the step that is under way is not."""
        step = self._handle.progress.step + 1
        bad = self._bad_loss is not None
        return f"the loss of step {step} is not finite ({self._bad_loss})" if bad else None

    def require_sound_weights(self) -> None:
        """At the end, where no further loss would show it."""
        if any(each.isnan().any() for each in self._state.optimized):
            step = self._handle.progress.step
            self._handle.fail(f"the update of step {step} has left weights that are not finite")

    def asked(self, update: object, stepping: bool) -> None:
        """A script that counts its passes takes the parts of one batch for several batches."""
        earlier = self._asked_in_part
        if stepping and earlier is not None and update not in earlier and not self.looked:
            self._handle.fail(
                f"the script steps its optimizer in only some passes of a batch. {ACCUMULATES}"
            )
        self._asked.add(update)

    def end_closed_pass(self, ends_part: bool) -> None:
        if ends_part:
            self._asked_in_part = set(self._asked)
        self._asked.clear()

    def before_update(self, optimizer: Optimizer, guarded: bool) -> None:
        if self._stale and leftovers.not_zero(
            [each for each in with_gradients(optimizer) if each in self._stale]
        ):
            self._handle.fail(
                "the gradients of an earlier step were never zeroed, and would be part of this "
                f"update; call optimizer.zero_grad() in each pass. {ACCUMULATES}"
            )
        suspect = self._bad_loss is not None and not guarded
        if suspect and not all(_is_finite(each.grad) for each in with_gradients(optimizer)):
            self._handle.fail(
                f"{self.not_finite()}, and its update was not made; the checkpoints before it "
                "stay, so mend the data or lower the rate, and submit again with --resume"
            )
        if key := self._settings[id(optimizer)].unset():
            self._handle.fail(
                f"the script's {key} is not the one that the checkpoint's run began with, and that "
                "run changed it by hand; assign it as a function of run.step or the epoch, or "
                "start again with --fresh"
            )

    def committed(self, loss: float) -> None:
        self._bad_loss = None
        self._skipped = 0 if math.isfinite(loss) else self._skipped + 1
        if self._skipped == _MOST_SKIPPED:
            first = self._handle.progress.step - _MOST_SKIPPED + 1
            self._handle.fail(f"the loss of step {first} is not finite, nor of any step since")
