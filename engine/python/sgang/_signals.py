"""Slurm warns a job by sending SIGTERM to every process in it. A rank takes that as a request to
save, and its loader's workers must live until it has."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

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
    shield_forks()
    return undo


def shield(parent: int) -> None:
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


@contextlib.contextmanager
def held_back(wanted: bool) -> Iterator[None]:
    """Processes that start inside it inherit a blocked SIGTERM."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM if wanted else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def shield_forks() -> None:
    """For the workers of the script's other loaders, such as the one that it evaluates with."""

    multiprocessing.util.register_after_fork(shield_forks, lambda _: shield(os.getppid()))
