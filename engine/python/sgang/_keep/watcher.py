"""The thread that takes the agent's orders, while the script's may be stuck in a collective."""

from __future__ import annotations

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import sys
import threading
import time
from typing import Protocol

from sgang._keep.agent import Agent, AgentError

# For a rank to hear of the job's stop, after Slurm's signal has come to it directly.
_TIME_FOR_ORDER = 1.0
_TIME_TO_AGREE = 5.0
# For the step to end. Where the survivors have the state, little is gained by waiting.
_SHORT_PATIENCE, _LONG_PATIENCE = 3.0, 15.0
_STILL_FOR, _LONGEST_LOOK = 0.01, 1.0


class Watched(Protocol):
    mark: int

    def survivors_have_it(self) -> bool: ...
    def hand_over(self) -> None: ...
    def stop_keeping(self) -> None: ...


class Watcher:
    def __init__(self, agent: Agent, watched: Watched) -> None:
        self._agent, self._watched = agent, watched
        self._script = threading.get_ident()
        self._changed = threading.Condition()
        self._halting = False
        self._stopping = False
        self._stop_mark: int | None = None
        self._resting = self.rests_at_commit = False
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._has_handler = self._has_wakeup = False
        self._thread = threading.Thread(target=self._watch, name="sgang", daemon=True)

    def start(self) -> None:
        # torchrun ends the survivors with SIGTERM, and some sites send it to every process.
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_term)
            self._has_handler = True
            other = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
            self._has_wakeup = other == -1
            if not self._has_wakeup:
                signal.set_wakeup_fd(other)
        self._thread.start()

    def _on_term(self, number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(bytes([number]))

    def close(self) -> None:
        """Also in a forked child, which has no such thread."""
        with contextlib.suppress(ValueError):
            if self._has_wakeup:
                signal.set_wakeup_fd(-1)
            if self._has_handler and signal.getsignal(signal.SIGTERM) == self._on_term:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._has_handler = self._has_wakeup = False
        self._waker.close()

    def pass_by(self, mark: int | None = None) -> None:
        """Where the script's state is in order. It rests here if the state is to be handed over:
        after a death anywhere, and in a stop at the commit that the ranks have agreed on."""
        if not (self._halting or self._stopping):
            return
        with self._changed:
            if mark is not None:
                self._changed.wait_for(
                    lambda: self._halting or not self._stopping or self._stop_mark is not None
                )
            at_stop = mark is not None and self._stop_mark is not None and mark >= self._stop_mark
            if self._halting or at_stop:
                self._resting, self.rests_at_commit = True, mark is not None
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._halting and not self._stopping)

    def _watch(self) -> None:
        with contextlib.suppress(AgentError, OSError, ValueError), self._wake:
            sockets = selectors.PollSelector()
            for each in (self._agent.line.socket, self._wake):
                sockets.register(each, selectors.EVENT_READ)
            terminated_at = None
            while True:
                left = terminated_at and max(terminated_at + _TIME_FOR_ORDER - time.monotonic(), 0)
                line = self._agent.line
                ready: list[object] = [line.socket] if line.has_unread() else []
                ready = ready or [key.fileobj for key, _ in sockets.select(left)]
                if line.socket in ready:
                    self._obey(line.receive()["order"])
                    terminated_at = None
                elif not ready:
                    self._halt()
                    self._leave_term_to_kernel()
                    os.kill(os.getpid(), signal.SIGTERM)
                elif not (numbers := self._wake.recv(256)):
                    break
                elif (
                    signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) == self._on_term
                ):
                    terminated_at = terminated_at or time.monotonic()
        self._let_go()

    def _obey(self, order: str) -> None:
        if order == "go":
            return self._let_go()
        self._halt() if order == "halt" else self._stop()
        self._watched.stop_keeping()
        self._leave_term_to_kernel()
        self._agent.tell("parked")

    def _halt(self) -> None:
        self._set(halting=True)
        if self._watched.survivors_have_it():
            self._wait_until_still()
            self._watched.hand_over()

    def _stop(self) -> None:
        self._set(stopping=True)
        # The script does not get beyond its next commit meanwhile.
        next_mark = self._watched.mark + 1
        try:
            _, (mark,) = self._agent.meet("stop", [next_mark], _TIME_TO_AGREE)
        except AgentError:
            mark = next_mark
        patience = _SHORT_PATIENCE if self._watched.survivors_have_it() else _LONG_PATIENCE
        with self._changed:
            self._stop_mark = mark
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._resting, min(patience, self._agent.job["grace"] / 2)
            )
        self._set(halting=True)
        self._wait_until_still()
        self._watched.hand_over()

    def _wait_until_still(self) -> None:
        """Until the script rests, or waits in one call. It may be changing a tensor by hand."""
        deadline, before = time.monotonic() + _LONGEST_LOOK, None
        while time.monotonic() < deadline:
            frame = sys._current_frames().get(self._script)
            place = frame and (id(frame), frame.f_lasti)
            del frame
            with self._changed:
                if place == before or self._changed.wait_for(lambda: self._resting, _STILL_FOR):
                    return
            before = place

    def _leave_term_to_kernel(self) -> None:
        """Python allows that only on the main thread, which may be stuck."""
        if self._has_handler and signal.getsignal(signal.SIGTERM) == self._on_term:
            ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(0))

    def _let_go(self) -> None:
        self._set(halting=False, stopping=False)

    def _set(self, halting: bool | None = None, stopping: bool | None = None) -> None:
        with self._changed:
            self._halting = self._halting if halting is None else halting
            self._stopping = self._stopping if stopping is None else stopping
            self._changed.notify_all()
