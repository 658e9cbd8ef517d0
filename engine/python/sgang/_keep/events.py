"""Tells a loop's keeper of its backward passes and its updates, which the script does by itself."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from sgang._keep.patches import Patches
from sgang._keep.state import State


class Listener(Protocol):
    def before_backward(self, loss: Tensor, weight: float) -> None: ...
    def before_update(self) -> None: ...
    def after_update(self) -> None: ...


def uncompiled(function: Callable[..., Any]) -> Any:
    compiler = getattr(torch, "compiler", None)
    return function if compiler is None else compiler.disable(function)


class Events:
    def __init__(self, listener: Listener, state: State, patches: Patches) -> None:
        self._listener, self._state, self._patches = listener, state, patches
        self._thread = threading.get_ident()
        self._in_backward = False
        self._steps = 0  # an optimizer's step() may call its base class's
        self._updating = False
        self._scaled: Tensor | None = None
        # By what the losses of a step are multiplied, for their sum to be the step's.
        self.weight: float | None = None
        # The loss is told of by someone else.
        self.hears_backward = True
        # Only the loop's own, and not one that a callback makes for a figure.
        self.hears_any_backward = True

    def listen(self) -> None:
        patches = self._patches
        if self.hears_backward and self.hears_any_backward:
            patches.wrap(Tensor, "backward", uncompiled(self._backward))
        for accelerator in self._state.accelerators:
            self._wrap_backward(accelerator, accelerator.gradient_accumulation_steps)
        for scaler in self._state.scalers:
            patches.wrap(scaler, "scale", self._scale)
        for item in self._state.engines:
            self._wrap_backward(item.engine, item.engine.gradient_accumulation_steps())
            patches.wrap(item.engine, "_take_model_step", self._step)
        for each in self._state.optimizers:
            optimizer = each.optimizer
            if not hasattr(optimizer, "register_step_pre_hook"):
                patches.wrap(optimizer, "step", self._step)
                continue
            # Accelerate keeps the method that it has found, and so would pass a wrapper by.
            patches.on_undo(optimizer.register_step_pre_hook(uncompiled(self._before)).remove)
            patches.on_undo(optimizer.register_step_post_hook(uncompiled(self._after)).remove)

    def is_left_in_update(self) -> bool:
        """Between steps. An exception that the script has caught may have left step()."""
        is_left, self._updating, self._steps = self._updating, False, 0
        return is_left

    def _wrap_backward(self, owner: Any, accumulated: int) -> None:
        def around(backward: Callable[..., Any], loss: Tensor, *more: Any, **options: Any) -> Any:
            with self._telling(loss, 1 / accumulated):
                return backward(loss, *more, **options)

        self._patches.wrap(owner, "backward", around)

    def _scale(self, scale: Callable[[Any], Any], loss: Any) -> Any:
        if isinstance(loss, Tensor):
            with self._telling(loss, 1):
                self._scaled = scale(loss)
            return self._scaled
        return scale(loss)

    def _backward(
        self, backward: Callable[..., Any], loss: Tensor, *more: Any, **options: Any
    ) -> Any:
        scaled, self._scaled = self._scaled, None
        with self._telling(None if loss is scaled else loss, 1):
            return backward(loss, *more, **options)

    @contextlib.contextmanager
    def _telling(self, loss: Tensor | None, weight: float) -> Iterator[None]:
        if self._in_backward or threading.get_ident() != self._thread:
            yield
            return
        if self.hears_backward and isinstance(loss, Tensor):
            self._listener.before_backward(loss, self.weight or weight)
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        (_, *changed), options = self._before(None, (None, *arguments), options)
        result = step(*changed, **options)
        self._after()
        return result

    def _before(
        self, _: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._steps += 1
        closure = options.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            self._begin_update()
            return arguments, options

        # Lightning's has the forward and backward passes.
        def then_update() -> Any:
            loss = closure()
            self._begin_update()
            return loss

        if "closure" in options:
            return arguments, {**options, "closure": then_update}
        return (arguments[0], then_update, *arguments[2:]), options

    def _begin_update(self) -> None:
        if not self._updating:
            self._listener.before_update()
            self._updating = True

    def _after(self, *_: Any) -> None:
        self._steps -= 1
        if self._steps == 0:
            self._begin_update()
            self._updating = False
            self._listener.after_update()
