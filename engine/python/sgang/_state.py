"""The objects whose state a Run keeps the same on every rank, and saves."""

from __future__ import annotations

import collections
import copy
import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgang._codec import Reader

# The methods by which optimizers, schedulers, loss scalers and averaged models take a step.
_GATED = ("step", "unscale_", "update", "update_parameters")


def _state_of(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else holder.state_dict()


def _undo_casts(optimizer: Optimizer, state: Any) -> None:
    """Loading gives every tensor its parameter's type, and this rank would round as no other."""
    for group, stored in zip(optimizer.param_groups, state["param_groups"]):
        for parameter, number in zip(group["params"], stored["params"]):
            for key, value in state["state"].get(number, {}).items():
                if (
                    isinstance(value, Tensor)
                    and optimizer.state[parameter][key].dtype != value.dtype
                ):
                    optimizer.state[parameter][key] = value


def _load_into(holder: Any, state: Any) -> None:
    if isinstance(holder, dict):
        holder.clear()
        holder.update(state)
    elif isinstance(holder, nn.Module):
        # Modules read their own versions from here.
        ordered: Any = collections.OrderedDict(state)
        ordered._metadata = getattr(holder.state_dict(), "_metadata", None)
        holder.load_state_dict(ordered)
    else:
        holder.load_state_dict(state)
        if isinstance(holder, Optimizer):
            _undo_casts(holder, state)


class State:
    def __init__(self, model: nn.Module, holders: Sequence[Any]) -> None:
        for holder in holders:
            if not isinstance(holder, dict) and not hasattr(holder, "load_state_dict"):
                raise TypeError(
                    f"sgang.Run cannot save a {type(holder).__name__}; it takes dicts, and objects "
                    "with state_dict() and load_state_dict()"
                )
        self.model, self.holders = model, holders
        self.optimizers = [each for each in holders if isinstance(each, Optimizer)]
        own = list(model.parameters())
        known = set(own)
        self._outside: list[Tensor] = [p for p in self.optimized() if p not in known]
        self.parameters: list[Tensor] = [*own, *self._outside]

        self.gates_open = True
        self.stepped = False
        self._ungate: list[Callable[[], None]] = []
        self._warn_of_missing_scheduler()

    def optimized(self) -> dict[Tensor, None]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return dict.fromkeys(parameter for group in groups for parameter in group["params"])

    def _warn_of_missing_scheduler(self) -> None:
        # A scheduler wraps its optimizer's step(), and marks the wrapper.
        marks = "_wrapped_by_lr_sched", "_with_counter"
        scheduled = [getattr(holder, "optimizer", None) for holder in self.holders]
        for each in self.optimizers:
            if each not in scheduled and any(hasattr(each.step, mark) for mark in marks):
                warnings.warn(
                    "the optimizer has a scheduler that sgang.Run was not given; it will not be "
                    "saved, and a worker that joins will train at another rate than the rest",
                    stacklevel=4,
                )

    def sections(self) -> dict[str, Any]:
        return {
            "weights": self.model.state_dict(),
            "outside": self._outside,
            "trained": [parameter.requires_grad for parameter in self.parameters],
            "kinds": self._kinds(),
            "state": [_state_of(holder) for holder in self.holders],
        }

    def _kinds(self) -> list[str]:
        return [type(holder).__name__ for holder in self.holders]

    def load(self, reader: Reader) -> Callable[[], None]:
        """Returns what sets everything but the tensors of models and optimizers once more."""
        if (stored := reader.read("kinds")) != self._kinds():
            raise ValueError(
                f"the checkpoint holds {', '.join(stored)}, and sgang.Run was given "
                f"{', '.join(self._kinds())}; start again with --fresh, or in another directory"
            )
        _load_into(self.model, reader.read("weights", borrow=True))
        with torch.no_grad():
            for parameter, values in zip(self._outside, reader.read("outside", borrow=True)):
                parameter.copy_(values)
        trained = reader.read("trained")
        small = []
        for holder, state in zip(self.holders, reader.read("state")):
            if isinstance(holder, Optimizer):
                small.append((holder, copy.deepcopy(state["param_groups"])))
            elif not isinstance(holder, nn.Module):
                small.append((holder, copy.deepcopy(state)))
            _load_into(holder, state)

        def thaw() -> None:
            for parameter, wanted in zip(self.parameters, trained):
                parameter.requires_grad_(wanted)

        def once_more() -> None:
            thaw()
            for holder, state in small:
                if not isinstance(holder, Optimizer):
                    _load_into(holder, state)
                    continue
                for group, stored in zip(holder.param_groups, state):
                    group.update({key: each for key, each in stored.items() if key != "params"})

        thaw()
        return once_more

    def _gated(
        self, method: Callable[..., Any], check: Callable[[], None] | None = None
    ) -> Callable[..., Any]:
        """With `check`, which comes first, the method is a bound one."""

        @functools.wraps(method)
        def gated(holder: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.gates_open:
                return None
            self.stepped = True
            if check is None:
                return method(holder, *args, **kwargs)
            check()
            return method(*args, **kwargs)

        return gated

    def gate(self, before_update: Callable[[], None]) -> None:
        """From now on the holders take a step only while `gates_open`."""
        for holder in self.holders:
            kind = type(holder)
            if isinstance(holder, Optimizer):
                # On the object, since a scheduler's wrapper is there, and goes round the class.
                step = holder.step
                holder.step = types.MethodType(self._gated(step, before_update), holder)
                self._ungate.append(functools.partial(setattr, holder, "step", step))
            elif not isinstance(holder, dict):
                # On a subclass, since a scheduler's state_dict() is all of its own attributes.
                names = [name for name in _GATED if callable(getattr(kind, name, None))]
                methods = {name: self._gated(getattr(kind, name)) for name in names}
                if methods:
                    holder.__class__ = type(kind.__name__, (kind,), methods)
                    self._ungate.append(functools.partial(setattr, holder, "__class__", kind))

    def ungate(self) -> None:
        self.gates_open = True
        while self._ungate:
            self._ungate.pop()()
