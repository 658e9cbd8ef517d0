"""Notices an evaluation inside a pass: forward passes, of any module, without gradients."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_module

# A compiled model checks the keys of the hooks, and would be compiled again for each new handle.
_KEY = -1
_is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", getattr(torch._utils, "is_compiling", bool)
)


def _nothing() -> None:
    pass


class EvaluationWatch:
    """Its hook is a global one. One on the model would go into the script's copies and pickles."""

    def __init__(self) -> None:
        self._thread = os.getpid(), threading.get_ident()
        self._since: float | None = None
        self._begun = self._long = _nothing
        self.patience = 0.5
        """The seconds after which an evaluation is long."""
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")

        def hook(*_: Any) -> None:
            if not _is_compiling():
                self._forward()

        self._hook = hook

    @property
    def has_begun(self) -> bool:
        return self._since is not None

    def start(
        self, begun: Callable[[], None] = _nothing, long: Callable[[], None] = _nothing
    ) -> None:
        """It calls each at most once, and ends at a forward pass with gradients."""
        self._begun, self._long, self._since = begun, long, None
        torch_module._global_forward_pre_hooks[_KEY] = self._hook

    def stop(self) -> None:
        torch_module._global_forward_pre_hooks.pop(_KEY, None)

    def _forward(self) -> None:
        # A loader's worker has the hook too, and its transforms may be modules.
        if (os.getpid(), threading.get_ident()) != self._thread:
            return
        if torch.is_grad_enabled():
            # Within an evaluation it may be such a transform.
            return None if self.has_begun else self.stop()
        if self._since is None:
            self._since = time.monotonic()
            self._begun()
        elif time.monotonic() - self._since >= self.patience:
            self.stop()
            self._long()
