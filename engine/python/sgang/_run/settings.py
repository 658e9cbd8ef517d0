"""The rates and schedules that a script began with, against those of its checkpoint.

Loading a state dict would put the old ones back in silence. A change is refused, or if changes are
accepted, carried to the checkpoint's step.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from sgang import _library as c
from sgang._codec import Reader
from sgang._parts import copy_state, parts_of
from sgang._run.state import State

# These choose an implementation, or are not settings.
_IGNORED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "verbose"}
_MOST_NAMED = 5
_RATES = {"lr", "initial_lr"}
_SCHEDULED = _RATES | {"momentum", "betas"}


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    """The numbers and words in a state dict, by path."""
    if isinstance(value, Counter):
        value = sorted(value.elements())
    if isinstance(value, Tensor) or type(value).__module__ == "numpy":
        return _flat(value.tolist(), path) if math.prod(value.shape) <= 64 else {}
    if isinstance(value, (bool, int, float, str)):
        return {path: value}
    if isinstance(value, (list, tuple)) and all(isinstance(v, (int, float)) for v in value):
        return {path: list(value)}
    items = enumerate(value) if isinstance(value, (list, tuple)) else ()
    found: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else items:
        if key not in _IGNORED:
            found |= _flat(each, f"{path}.{key}" if path else str(key))
    return found


def _changed(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A key that only one has comes from another release of PyTorch."""
    return [key for key in now if key in was and was[key] != now[key] and now[key] == now[key]]


def _factors(scheduler: Any) -> list[float]:
    """What its functions give at this step, since a state dict does not hold them."""
    return [
        float(function(each.last_epoch))
        for _, each in parts_of(scheduler, depth=2)
        if hasattr(each, "lr_lambdas") and each.last_epoch > 0
        for function in each.lr_lambdas
    ]


def _steps_of(scheduler: Any) -> int:
    inner = (each for _, each in parts_of(scheduler, depth=2) if hasattr(each, "last_epoch"))
    return int(next(inner).last_epoch)


def _can_replay(scheduler: Any) -> bool:
    base = getattr(lr_scheduler, "LRScheduler", lr_scheduler._LRScheduler)
    return isinstance(scheduler, base) and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)


class Settings:
    """The settings of one optimizer and its schedulers."""

    def __init__(self, optimizer: Optimizer, state: State) -> None:
        self._optimizer = optimizer
        self.schedulers = [s for s in state.steppers if getattr(s, "optimizer", None) is optimizer]
        self.first_groups = [
            copy_state({key: each for key, each in group.items() if key != "params"})
            for group in optimizer.param_groups
        ]
        self._first_states = [copy_state(each.state_dict()) for each in self.schedulers]
        self.own = self._given = self.present()
        self._left_to_script: list[tuple[dict[str, Any], str]] = []

    def present(self) -> list[dict[str, Any]]:
        """The settings of each scheduler, and then of each parameter group."""
        states = [each.state_dict() for each in self.schedulers]
        return [_flat(each) for each in (*states, *self._optimizer.param_groups)]

    def save(self) -> dict[str, Any]:
        return {"given": self._given, "factors": [_factors(each) for each in self.schedulers]}

    def follow(self, stored: dict[str, Any]) -> None:
        """After loading another rank's state."""
        self._given = stored["given"]
        self._find_left_to_script()

    def differences(self, stored: dict[str, Any]) -> list[str]:
        """After loading a checkpoint."""
        lines = []
        names = [type(each).__name__ for each in self.schedulers]
        groups = len(self.first_groups)
        optimizer = type(self._optimizer).__name__
        names += [optimizer + (f" (group {i})" if groups > 1 else "") for i in range(groups)]
        # A second Run on the same objects begins where the first has ended.
        if any(map(_changed, self.present(), self.own)):
            for name, was, now in zip(names, stored["given"], self.own):
                shown = [key for key in _changed(was, now) if not key.startswith("_last")]
                lines += [f"{name}: {key} was {was[key]}, and is now {now[key]}" for key in shown]
        for name, scheduler, was in zip(names, self.schedulers, stored["factors"]):
            if not all(map(math.isclose, was, new := _factors(scheduler))):
                lines.append(f"{name}: its function gave {was} at this step, and now gives {new}")
        return lines

    def take_new(self, stored: dict[str, Any]) -> None:
        """Goes on with the settings that the script's own would have had by now."""
        count, groups = len(self.schedulers), self._optimizer.param_groups
        changed = list(map(_changed, stored["given"], self.own))
        loaded = self.present()
        replay = bool(count) and all(map(_can_replay, self.schedulers))
        plateaus = all(isinstance(s, lr_scheduler.ReduceLROnPlateau) for s in self.schedulers)
        for number, (group, first) in enumerate(zip(groups, self.first_groups), count):
            was = stored["given"][number]
            for key in changed[number]:
                if loaded[number][key] == was[key] or (replay and key in _SCHEDULED):
                    group[key] = first[key]
                elif key == "lr" and count and plateaus and was[key]:
                    group[key] = group[key] * first[key] / was[key]
                elif isinstance(first.get(key), float):
                    group[key] = math.nan
                else:
                    self._cannot(f"{key} has changed in training too")
        rescheduled = any(changed[:count]) or any(_RATES & set(keys) for keys in changed[count:])
        if replay and (rescheduled or stored["factors"] != self.save()["factors"]):
            self._replay()
        elif plateaus:
            for scheduler, first, keys in zip(self.schedulers, self._first_states, changed):
                vars(scheduler).update({key: first[key] for key in keys if key in first})
        elif rescheduled:
            self._cannot("its scheduler cannot be run again from the start")
        self._given = self.own
        self._find_left_to_script()

    def _cannot(self, why: str) -> None:
        raise c.Error(
            f"the new settings of {type(self._optimizer).__name__} cannot take over from the "
            f"checkpoint's, since {why}; go back to the old ones, or start again with --fresh"
        )

    def _replay(self) -> None:
        if len(self._optimizer.param_groups) != len(self.first_groups):
            self._cannot("groups have been added in training")
        for group, first in zip(self._optimizer.param_groups, self.first_groups):
            group.update(copy_state({key: first[key] for key in _RATES & first.keys()}))
        counts = [_steps_of(each) for each in self.schedulers]
        for number, (scheduler, first) in enumerate(zip(self.schedulers, self._first_states)):
            scheduler.load_state_dict(copy_state(first))
            counts[number] -= _steps_of(scheduler)
        # One that steps each epoch takes its turns evenly among those of one that steps more often.
        most = max(counts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a scheduler that steps before its optimizer
            for turn in range(most):
                for scheduler, count in zip(self.schedulers, counts):
                    if (turn + 1) * count // most > turn * count // most:
                        scheduler.step()

    def _find_left_to_script(self) -> None:
        self._left_to_script = [
            (group, key)
            for group in self._optimizer.param_groups
            for key, each in group.items()
            if isinstance(each, float) and math.isnan(each)
        ]

    def unset(self) -> str | None:
        """Before an update. A setting that the script has changed, both at its start and by hand in
        training, is NaN until it assigns a value. This names one that still is."""
        keys = [key for group, key in self._left_to_script if math.isnan(group[key])]
        return keys[0] if keys else None


def resume(state: State, settings: list[Settings], reader: Reader, accept_changes: bool) -> bool:
    """Call it after loading a checkpoint. Returns whether the script has changed its settings."""
    stored = reader.read("settings")
    differences = [each.differences(was) for each, was in zip(settings, stored)]
    trained = state.newly_frozen_or_thawed(reader)
    if (trained or any(differences)) and not accept_changes:
        names = {parameter: name for name, parameter in state.model.named_parameters()}
        lines = "".join(f"\n  {line}" for each in differences for line in each)
        for parameter, now in list(trained.items())[:_MOST_NAMED]:
            change = "frozen, and is now trained" if now else "trained, and is now frozen"
            lines += f"\n  {names.get(parameter, 'a parameter')} was {change}"
        raise c.Error(
            f"the script's settings differ from those of the checkpoint:{lines}\nSubmit the job "
            "with --resume to continue with the new ones, or with --fresh to move the old "
            "checkpoints aside and start again."
        )
    for parameter, now in trained.items():
        parameter.requires_grad_(now).grad = None
    for each, was, differs in zip(settings, stored, differences):
        if differs:
            each.take_new(was)
        else:
            each.follow(was)
    return bool(trained) or any(differences)
