"""Finds the schedulers, optimizers and the like that a script uses, and has not given to its Run.

They would act in passes that do not count, and start afresh after a resume or in a new worker.
"""

from __future__ import annotations

import gc
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, swa_utils

from sgang._parts import parts_of, same
from sgang._run.dispatch import Dispatch
from sgang._run.gates import Gates
from sgang._run.handle import RunHandle
from sgang._run.state import State, is_scaler
from sgang._run.undo import samples_of

_SAMPLE_EVERY = 64  # steps
_SCHEDULE = re.compile("[Ss]chedul|Noam|[Ww]arm[Uu]p")


def _message(each: Any) -> str:
    return (
        f"the script uses a {type(each).__name__} that sgang.Run was not given, and whose state "
        "would be lost with a worker; make it before the Run, and pass it after the loader"
    ) + ("" if hasattr(each, "state_dict") else ", with state_dict() and load_state_dict()")


def _may_have_state(kind: type) -> bool:
    methods = ("step", "state_dict", "load_state_dict")
    if issubclass(kind, nn.Module):
        return True
    has = [any(name in vars(base) for base in kind.__mro__) for name in methods]
    # A schedule of the script's own may have no state dict, and another name for its step.
    return all(has) or bool(_SCHEDULE.search(kind.__name__))


def _find(state: State) -> list[Any]:
    given = [state.model, *state.holders]
    # A scheduler may be made of others, and an object that averages has a model in it.
    inside = {id(each) for holder in state.steppers for _, each in parts_of(holder, 4)}
    models = [each for holder in state.steppers for _, each in parts_of(holder, 2)]
    models = [*state.models, *(each for each in models if isinstance(each, nn.Module))]
    inside |= {id(each) for model in models for each in model.modules()}
    inside |= set(map(id, given))
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _may_have_state(kind)}
    return [each for each in objects if type(each) in kinds and id(each) not in inside]


def _schedules(each: Any, state: State) -> bool:
    held = {id(value) for value in getattr(each, "__dict__", {}).values()}
    ours = any(id(optimizer) in held for optimizer in state.optimizers)
    return ours and not isinstance(each, (Optimizer, nn.Module))


def _unused_scheduler(found: list[Any], state: State) -> str | None:
    """One that has stepped may be an earlier Run's, and is an error only if it steps again."""
    for each in found:
        if _schedules(each, state) and getattr(each, "last_epoch", 0) <= 0:
            return _message(each)
    return None


def search(state: State) -> list[Any]:
    """Those that might be used. It raises TypeError for a scheduler that is sure to be."""
    if not _unused_scheduler(found := _find(state), state):
        return found
    del found
    gc.collect()
    if message := _unused_scheduler(found := _find(state), state):
        raise TypeError(message)
    return found


class LeftOut:
    """Makes them fail the job when they take a step."""

    def __init__(
        self, state: State, found: list[Any], gates: Gates, dispatch: Dispatch, handle: RunHandle
    ) -> None:
        self._state, self._gates, self._dispatch, self._handle = state, gates, dispatch, handle
        self._references = [0] * len(state.optimizers)
        self._made_in_pass: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._add_group = Optimizer.add_param_group

        # Every optimizer calls it as it is made.
        def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
            if any(optimizer is each for each in state.optimizers):
                return self._add_to_given(optimizer, group)
            if dispatch.in_pass and not optimizer.param_groups:
                self._made_in_pass.add(optimizer)
            self._trap(optimizer)
            self._add_group(optimizer, group)

        self._ours = Optimizer.add_param_group = add_param_group
        for each in found:
            self._trap(each)
        ours = {0, *(each.data_ptr() for each in state.parameters)}
        self._other_weights = [
            weakref.ref(weight)
            for module in found
            if isinstance(module, nn.Module)
            for weight in vars(module).get("_parameters", {}).values()
            if type(weight) is nn.Parameter and weight.data_ptr() not in ours
        ]
        self._samples: list[Tensor] = []
        self._changes = 0

    def skip_second_search(self) -> None:
        """It is for what the script makes between its Run and its loop. In a rank that joins
        others, it would only keep them waiting."""
        self._references = self._count_references()

    def _add_to_given(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        given = group["params"]
        group["params"] = [given] if isinstance(given, nn.Parameter) else list(given)
        tensors = [each[1] if isinstance(each, tuple) else each for each in group["params"]]
        # The line that adds it runs again in a repeated pass, or in a worker that has just joined.
        if any(
            list(map(id, tensors)) == list(map(id, g["params"])) for g in optimizer.param_groups
        ):
            return
        self.require_known(tensors)
        self._add_group(optimizer, group)
        self._state.optimized = self._state.find_optimized()

    def require_known(self, parameters: Iterable[Any]) -> None:
        rebuilt = any(each.is_rebuilt() for each in self._state.weights.values())
        if rebuilt or any(each not in self._state.numbers for each in parameters):
            self._handle.fail(
                "a layer or parameter has been made or replaced since sgang.Run began, and a new "
                "worker would not have it; make it before the Run, frozen until it is wanted"
            )

    def _count_references(self) -> list[int]:
        """A new scheduler adds one to its optimizer's. It may replace the gate, which has one."""
        return [
            sys.getrefcount(each) - isinstance(vars(each).get("step"), types.MethodType)
            for each in self._state.optimizers
        ]

    def _require_other_models_still(self, step: int) -> None:
        """One that changes in every step, such as a teacher that follows the model, is state."""
        if step % _SAMPLE_EVERY > 4:
            return
        weights = [weight for each in self._other_weights if (weight := each()) is not None]
        samples = samples_of(weights[:: len(weights) // 64 + 1])
        changed = step % _SAMPLE_EVERY and self._samples and not same(samples, self._samples)
        self._samples, self._changes = samples, self._changes + 1 if changed else 0
        if self._changes == 2:
            self._handle.fail(
                "the script changes a model in each step that sgang.Run was not given, and whose "
                "weights would be lost with a worker; pass it after the loader"
            )

    def check(self) -> None:
        """Before each step."""
        if self._other_weights:
            self._require_other_models_still(self._handle.progress.step)
        references = self._count_references()
        if references == self._references:
            return
        rose = any(map(int.__gt__, references, self._references))
        self._references = references
        if rose:
            for each in _find(self._state):
                self._trap(each)

    def _trap(self, each: Any) -> None:
        anywhere = _schedules(each, self._state) or isinstance(each, swa_utils.AveragedModel)
        wanted = anywhere or isinstance(each, Optimizer) or is_scaler(each)
        if wanted and each not in self._gates:
            self._gates.add(each, self._refuse)

    def _refuse(self, each: Any, _: str, __: Any, call: Callable[[], Any]) -> Any:
        # An object that was given may use another.
        if self._dispatch.outer is not None:
            return call()
        in_pass = self._dispatch.in_pass
        if isinstance(each, Optimizer):
            # One for inputs, as in an adversarial attack, or for a probe, belongs to its pass.
            tensors = [tensor for group in each.param_groups for tensor in group["params"]]
            ours = any(tensor in self._state.numbers for tensor in tensors)
            lasting = in_pass and each not in self._made_in_pass
            wrong = ours or (lasting and any(isinstance(one, nn.Parameter) for one in tensors))
        else:
            wrong = not is_scaler(each) or (in_pass and each.is_enabled())
        return self._handle.fail(_message(each)) if wrong else call()

    def close(self) -> None:
        if Optimizer.add_param_group is self._ours:
            Optimizer.add_param_group = self._add_group
