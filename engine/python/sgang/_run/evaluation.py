"""Notices that a pass has gone on from its update to a long evaluation."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_module

_LONG = 0.5  # seconds
# A compiled model checks the keys of the hooks, and would be compiled again for each new handle.
_KEY = -1
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


class EvaluationWatch:
    """An evaluation is forward passes of any module without gradients. A hook on the model itself
    would go into the script's copies and pickles of it."""

    def __init__(self) -> None:
        self._thread = os.getpid(), threading.get_ident()
        self._since: float | None = None
        self._patience = _LONG
        self._then: Callable[[], None] = lambda: None
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

        def hook(*_: Any) -> None:
            if not _is_compiling() and not torch.is_grad_enabled():
                self._forward()

        self._hook = hook

    @property
    def has_begun(self) -> bool:
        return self._since is not None

    def start(self, then: Callable[[], None], at_once: bool = False) -> None:
        """Calls it, once, when an evaluation has lasted long."""
        self._then, self._patience, self._since = then, 0 if at_once else _LONG, None
        torch_module._global_forward_pre_hooks[_KEY] = self._hook

    def stop(self) -> None:
        torch_module._global_forward_pre_hooks.pop(_KEY, None)

    def _forward(self) -> None:
        # A loader's worker has the hook too, and its transforms may be modules.
        if (os.getpid(), threading.get_ident()) != self._thread:
            return
        now = time.monotonic()
        self._since = now if self._since is None else self._since
        if now - self._since >= self._patience:
            self.stop()
            self._then()
