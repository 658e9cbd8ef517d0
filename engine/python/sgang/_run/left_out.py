"""Finds the schedulers, optimizers and the like that a script uses, and has not given to its Run.

They would act in passes that do not count, and start afresh after a resume or in a new worker.
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer, swa_utils

from sgang._run.gates import Gates
from sgang._run.objects import parts_of
from sgang._run.state import State, is_scaler


def _message(each: Any) -> str:
    return (
        f"the script uses a {type(each).__name__} that sgang.Run was not given, and whose state "
        "would be lost with a worker; make it before the Run, and pass it after the loader"
    )


def _may_step(kind: type) -> bool:
    methods = ("step", "state_dict", "load_state_dict")
    if issubclass(kind, nn.Module):
        return issubclass(kind, swa_utils.AveragedModel)
    return all(any(name in vars(base) for base in kind.__mro__) for name in methods)


class LeftOut:
    def __init__(self, state: State) -> None:
        self._state = state
        self._references = [0] * len(state.optimizers)
        self._gates: Gates | None = None
        self._found = self._find()
        if self._unused_scheduler():
            self._found = []
            gc.collect()
            self._found = self._find()
            if message := self._unused_scheduler():
                raise TypeError(message)

    def _find(self) -> list[Any]:
        given = [self._state.model, *self._state.holders]
        # A scheduler may be made of others, and a model may have an averaged one in it.
        inside = {id(each) for holder in self._state.steppers for _, each in parts_of(holder, 4)}
        inside |= {id(each) for model in self._state.models for each in model.modules()}
        inside |= set(map(id, given))
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if _may_step(kind)}
        return [each for each in objects if type(each) in kinds and id(each) not in inside]

    def _schedules(self, each: Any) -> bool:
        optimizer = getattr(each, "optimizer", None)
        ours = any(optimizer is one for one in self._state.optimizers)
        return ours and not isinstance(each, Optimizer)

    def _unused_scheduler(self) -> str | None:
        """One that has stepped may be an earlier Run's, and is an error only if it steps again."""
        for each in self._found:
            if self._schedules(each) and getattr(each, "last_epoch", 0) <= 0:
                return _message(each)
        return None

    def watch(
        self, gates: Gates, in_pass: Callable[[], bool | None], fail: Callable[[str], NoReturn]
    ) -> None:
        """`in_pass` gives None inside the step of a given object, which may use another."""
        self._gates, self._in_pass, self._fail = gates, in_pass, fail
        add_group = self._add_group = Optimizer.add_param_group

        # Every optimizer calls it as it is made.
        def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
            if not any(optimizer is each for each in self._state.optimizers):
                self._trap(optimizer)
                add_group(optimizer, group)
            else:
                self._add_to_given(optimizer, group)

        Optimizer.add_param_group = add_param_group
        while self._found:
            self._trap(self._found.pop())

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

    def require_known(self, parameters: Any) -> None:
        if any(each not in self._state.numbers for each in parameters):
            self._fail(
                "a parameter has been made or replaced since sgang.Run began, and a new worker "
                "would not have it; make every layer before the Run, frozen until it is wanted"
            )

    def _count_references(self) -> list[int]:
        """A new scheduler adds one to its optimizer's. It may replace the gate, which has one."""
        return [
            sys.getrefcount(each) - isinstance(vars(each).get("step"), types.MethodType)
            for each in self._state.optimizers
        ]

    def check(self) -> None:
        """Before each step."""
        references = self._count_references()
        if references == self._references:
            return
        rose = any(map(int.__gt__, references, self._references))
        self._references = references
        if rose:
            for each in self._find():
                self._trap(each)

    def _trap(self, each: Any) -> None:
        anywhere = self._schedules(each) or isinstance(each, nn.Module)
        wanted = anywhere or isinstance(each, Optimizer) or is_scaler(each)
        if wanted and self._gates is not None and each not in self._gates:
            self._gates.add(each, self._refuse)

    def _refuse(self, each: Any, _: str, __: Any, call: Callable[[], Any]) -> Any:
        if (in_pass := self._in_pass()) is None:
            return call()
        if isinstance(each, Optimizer):
            # One for inputs, as in an adversarial attack, belongs to its pass.
            tensors = [tensor for group in each.param_groups for tensor in group["params"]]
            ours = any(tensor in self._state.numbers for tensor in tensors)
            wrong = ours or (in_pass and any(isinstance(one, nn.Parameter) for one in tensors))
        else:
            wrong = not is_scaler(each) or (in_pass and each.is_enabled())
        return self._fail(_message(each)) if wrong else call()

    def close(self) -> None:
        if self._gates is not None:
            Optimizer.add_param_group = self._add_group
        self._gates = None
