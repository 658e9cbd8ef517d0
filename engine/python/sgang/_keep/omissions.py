"""Notices what a loop uses from step to step and has not given to sgang.keep."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader

from sgang._keep.events import uncompiled
from sgang._keep.keeper import Keeper
from sgang._keep.opening import fail


class Omissions:
    def __init__(self, keeper: Keeper, step: Callable[[], int]) -> None:
        self._keeper, self._step = keeper, step
        self._first_used: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._told = False
        state = keeper.state
        if hasattr(torch.optim.Optimizer, "register_step_post_hook") and not state.engines:
            from torch.optim.optimizer import register_optimizer_step_post_hook

            hook = register_optimizer_step_post_hook(uncompiled(self._stepped))
            keeper.patches.on_undo(hook.remove)
        if not state.positions:
            keeper.patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)

    def _is_carried_over(self, used: Any) -> bool:
        """One that serves a single step, as in an evaluation, needs no keeping."""
        step = self._step()
        return self._keeper.keeping and self._first_used.setdefault(used, step) != step

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        is_kept = any(optimizer is each.optimizer for each in self._keeper.state.optimizers)
        if not is_kept and self._is_carried_over(optimizer) and any(optimizer.state.values()):
            name = type(optimizer).__name__
            fail(
                self._keeper.agent,
                f"the loop's {name} has state that a rescue would lose; give it to sgang.keep",
            )

    def _next(self, take: Callable[[Any], Any], batches: Any) -> Any:
        if not self._told and self._is_carried_over(batches):
            self._told = True
            self._keeper.agent.say(
                "the loop reads a DataLoader that sgang.keep was not given, so its data begins "
                "anew after a rescue"
            )
        return take(batches)
