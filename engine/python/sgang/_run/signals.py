"""Slurm warns a job by sending SIGTERM to every process in it. A rank takes that as a request to
save, and its loader's workers must live until it has."""

from __future__ import annotations

import functools
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from sgang import _library as c

_TERM = {signal.SIGTERM}
_shielded_pid = 0


def stop_on_term() -> Callable[[], None]:
    """Returns what undoes it."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    before = signal.getsignal(signal.SIGTERM)

    def handle(*args: Any) -> None:
        c.library().sgang_request_stop()
        if callable(before):
            before(*args)

    def undo() -> None:
        signal.signal(signal.SIGTERM, before if callable(before) else signal.SIG_DFL)

    signal.signal(signal.SIGTERM, handle)
    signal.siginterrupt(signal.SIGTERM, False)
    _shield_forks()
    shield_loaders()
    _outlive_unshielded_workers()
    return undo


def _outlive_unshielded_workers() -> None:
    """PyTorch raises wherever the script is when a loader's worker dies, even an idle one. Using
    that loader again is still an error."""
    if not callable(before := signal.getsignal(signal.SIGCHLD)):
        return

    def handle(*args: Any) -> None:
        try:
            before(*args)
        except RuntimeError as error:
            if f"signal: {signal.strsignal(signal.SIGTERM)}" not in str(error):
                raise

    signal.signal(signal.SIGCHLD, handle)


def _shield(parent: int) -> None:
    """In a child that has SIGTERM blocked: from now on only the parent's, or its death, ends it."""
    global _shielded_pid
    if _shielded_pid == os.getpid():
        return
    _shielded_pid, forked_by = os.getpid(), os.getppid()

    def listen() -> None:
        # An orphan would hold the rank's pipes open, and its death would be noticed late.
        while os.getppid() == forked_by:
            if (sent := signal.sigtimedwait(_TERM, 0.1)) and sent.si_pid == parent:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
    threading.Thread(target=listen, daemon=True).start()


def _start_worker(parent: int, then: Any, worker: int) -> None:
    _shield(parent)
    if then is not None:
        then(worker)


@functools.cache
def shield_loaders() -> None:
    """For the workers of every DataLoader from now on, however they are started."""
    start = DataLoader._get_iterator

    @functools.wraps(start)
    def start_shielded(loader: Any) -> Any:
        if not loader.num_workers:
            return start(loader)
        context = loader.multiprocessing_context or multiprocessing
        if context.get_start_method() != "fork":
            # Its start unblocks the signal.
            multiprocessing.resource_tracker.ensure_running()
        then = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), then)
        # A new process inherits the mask, and so does each of its threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
        try:
            return start(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            loader.worker_init_fn = then

    DataLoader._get_iterator = start_shielded


@functools.cache
def _shield_forks() -> None:
    """For other processes that may serve a loader, such as a pool's or a manager's."""
    multiprocessing.util.register_after_fork(_shield_forks, lambda _: _shield(os.getppid()))
