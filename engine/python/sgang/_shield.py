"""Keeps a DataLoader's workers alive when Slurm warns every process of a job with a signal, so that
their rank can finish its step and save. Importing this does not load PyTorch."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import signal
import sys
import threading
import time
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sgang import _library as c

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_SHIELDED = {signal.SIGTERM, *USER_SIGNALS}
_LOADER_MODULE = "torch.utils.data.dataloader"


def _end_with(parent: int) -> None:
    """An orphan would hold the rank's pipes open, and the rank's death would be noticed late."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _start_worker(parent: int, then: Any, worker: int) -> None:
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    # These are meant for the rank, and its handlers must not run here as well.
    for number in USER_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # Without the library there will be no Run to save.
    with contextlib.suppress(c.Error):
        c.library().sgang_shield(parent)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHIELDED)
    if then is not None:
        then(worker)


def _patch(module: ModuleType) -> None:
    import multiprocessing.forkserver
    import multiprocessing.resource_tracker

    start = module.DataLoader._get_iterator

    @functools.wraps(start)
    def start_shielded(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        # These servers must not inherit the mask below, and the tracker's start would undo it.
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if method != "fork":
            multiprocessing.resource_tracker.ensure_running()
        if method == "forkserver":
            multiprocessing.forkserver.ensure_running()
        then = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), then)
        # A worker inherits the mask, which protects it until it has its shield.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SHIELDED)
        try:
            return start(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            loader.worker_init_fn = then

    module.DataLoader._get_iterator = start_shielded


class _PatchOnImport:
    """An entry of sys.meta_path, which removes itself when the DataLoader's module is imported."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _LOADER_MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


@functools.cache
def shield_loaders() -> None:
    """Covers the workers of every DataLoader from now on, however they are started."""
    if _LOADER_MODULE in sys.modules:
        _patch(sys.modules[_LOADER_MODULE])
    else:
        sys.meta_path.insert(0, _PatchOnImport())
