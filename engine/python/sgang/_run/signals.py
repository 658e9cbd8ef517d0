"""Slurm warns a job with SIGTERM, which at some sites goes to every process in it. A rank takes
that as a request to save, and its loader's workers must live until it has. A SIGUSR1 that the
script does not handle is left to the library."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from sgang import _library as c
from sgang._shield import USER_SIGNALS, shield_loaders

_forking = threading.local()
_deferred: list[BaseException] = []


class _Handler:
    """Asks for a save, and calls the handler that the script had."""

    def __init__(self, number: int, stops: bool) -> None:
        self._number, self._stops, self._scripts = number, stops, signal.getsignal(number)
        signal.signal(number, self)
        signal.siginterrupt(number, False)

    def __call__(self, *args: Any) -> None:
        library = c.library()
        (library.sgang_request_stop if self._stops else library.sgang_request_save)()
        if not callable(self._scripts) or self._scripts is signal.default_int_handler:
            return
        try:
            self._scripts(*args)
        except BaseException as error:
            if _deferred:
                raise  # Whoever signals again will not wait.
            _deferred.append(error)
            library.sgang_request_stop()

    def remove(self) -> None:
        current: object = signal.getsignal(self._number)
        if current is self:
            signal.signal(self._number, self._scripts)


def save_when_warned(supervised: bool) -> Callable[[], None]:
    """Installs the handlers, and returns a function that removes them."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None
    stops = {each: False for each in USER_SIGNALS if callable(signal.getsignal(each))}
    # A job that ends in a preemption's grace time is not requeued. So where sgang does not see to
    # that, a script that has taken the signal, as submitit does, decides when to end.
    left_to_slurm = "SLURM_JOB_ID" in os.environ and not (
        supervised or "SGANG_AGENT_SOCKET" in os.environ
    )
    stops[signal.SIGTERM] = not left_to_slurm or signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if name := os.environ.get("SGANG_RESTART_SIGNAL"):
        stops[signal.Signals["SIG" + name]] = True
    undo = contextlib.ExitStack()
    for number in stops:
        # None is a handler that is not Python's, and could not be put back.
        if signal.getsignal(number) is not None:
            undo.callback(_Handler(number, stops[number]).remove)
    _watch_forks()
    shield_loaders()
    _outlive_unshielded_workers()
    return undo.close


def raise_deferred() -> None:
    """Once the run is saved: raises what one of the script's handlers did, such as SystemExit."""
    if _deferred:
        raise _deferred.pop()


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


@functools.cache
def _watch_forks() -> None:
    """A forked child gets the script's own handlers back. One of multiprocessing's may serve a
    loader, as a pool's or a manager's does, and is shielded."""

    def block() -> None:
        # Python drops a signal that comes while the child starts.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    def in_child() -> None:
        handlers = map(signal.getsignal, signal.valid_signals())
        ours = [each for each in handlers if isinstance(each, _Handler)]
        for handler in ours:
            handler.remove()
        _forking.from_run = bool(ours)
        unblock()

    def shield(_: object) -> None:
        if _forking.from_run:
            c.library().sgang_shield(os.getppid())

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)
    multiprocessing.util.register_after_fork(_watch_forks, shield)
