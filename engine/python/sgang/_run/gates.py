"""Intercepts the methods by which the script's objects take a step."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

# Those of optimizers, schedulers, loss scalers and averaged models.
_METHODS = ("step", "unscale_", "update", "update_parameters")

# It is given the object, the method's name, its arguments, and a function that makes the call.
Interceptor = Callable[[Any, str, tuple[Any, ...], Callable[[], Any]], Any]


class Gates:
    def __init__(self) -> None:
        self._removals: list[tuple[weakref.ref[Any], Callable[[Any], None]]] = []
        self._removed = False

    def __contains__(self, holder: Any) -> bool:
        return any(reference() is holder for reference, _ in self._removals)

    def add(self, holder: Any, intercept: Interceptor) -> None:
        def gate(name: str, method: Callable[..., Any], bound: bool) -> Callable[..., Any]:
            @functools.wraps(method)
            def gated(this: Any, *args: Any, **kwargs: Any) -> Any:
                call = functools.partial(method, *(() if bound else (this,)), *args, **kwargs)
                # A copy has the class too.
                if self._removed or this is not reference():
                    return call()
                return intercept(this, name, args, call)

            return gated

        kind = type(holder)
        names = [name for name in _METHODS if callable(getattr(kind, name, None))]
        if isinstance(holder, dict) or not names:
            return
        reference = weakref.ref(holder)
        self._removals = [each for each in self._removals if each[0]() is not None]
        if isinstance(holder, Optimizer):
            # On the object, since a scheduler's wrapper is there, and goes round the class.
            own = vars(holder).get("step")
            step = gate("step", own or _step_of_class, bound=own is not None)
            # GradScaler reads the signature.
            step.__wrapped__ = kind.step  # type: ignore[attr-defined]
            holder.step = types.MethodType(step, holder)
            self._removals.append((reference, functools.partial(_restore_step, step, own)))
        else:
            # On a subclass, since a scheduler's state_dict() is all of its own attributes.
            methods = {name: gate(name, getattr(kind, name), bound=False) for name in names}
            holder.__class__ = type(kind.__name__, (kind,), methods)
            self._removals.append((reference, lambda each: setattr(each, "__class__", kind)))

    def remove(self) -> None:
        self._removed = True
        while self._removals:
            reference, removal = self._removals.pop()
            if (holder := reference()) is not None:
                removal(holder)


def _step_of_class(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    return type(optimizer).step(optimizer, *args, **kwargs)


def _restore_step(ours: Any, earlier: Any, optimizer: Optimizer) -> None:
    """Puts back the optimizer's own step(), unless a scheduler has wrapped ours since."""
    if getattr(optimizer.step, "__func__", None) is ours:
        del optimizer.step
        if earlier is not None:
            optimizer.step = earlier
