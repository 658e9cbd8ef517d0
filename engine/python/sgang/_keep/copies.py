"""When the large state is copied to the agents, and when a copy becomes a checkpoint.

The ranks *meet* now and then, each in a thread behind its next forward pass. At a meeting they find
out whether their state is the same, make a copy, and agree on the step of the next meeting.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from sgang._keep.agent import Agent, AgentError
from sgang._keep.state import Probe, State, changed
from sgang._keep.tensors import Layout
from sgang._keep.values import UnsupportedError, cause_of

# Where the survivors have the state, a copy serves only if all ranks die. It may take this share of
# the time, going by the bytes.
_SPARE_COPY_SHARE = 0.001
_BYTES_PER_SECOND = 5e8
_MEETING_SECONDS = 0.003
# Copies that hold training up for longer than this, and for more than this share, are made rarer.
_LONGEST_STALL = 0.25
_STALL_SHARE = 0.03
_TIME_TO_COME = 30.0
_NEVER = 2**40


def beside_training() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """For another thread to read what the GPU has been told to compute so far, and to wait for
    nothing that is queued later, such as a collective with a dead rank."""
    if not torch.cuda.is_initialized():
        return contextlib.nullcontext
    device, reached = torch.cuda.current_device(), torch.cuda.current_stream().record_event()

    def enter() -> contextlib.AbstractContextManager[object]:
        torch.cuda.set_device(device)
        stream = torch.cuda.Stream()
        stream.wait_event(reached)
        return torch.cuda.stream(stream)  # type: ignore[no-any-return]

    return enter


class Copies:
    def __init__(self, agent: Agent, state: State, step: int, least_gap: int) -> None:
        self._agent, self._state, self._least_gap = agent, state, least_gap
        # Whether all ranks have the same large state. None until they have compared it.
        self.replicated: bool | None = False if state.is_sharded() else None
        # False if the script changes large tensors before its update, which a copy would catch.
        self.steady = True
        self._last = self._copy_step = self._last_saved_step = step
        self._next = step + 1
        self._earliest = step + 1
        self._first = True
        self._meetings = 0
        self._comparing = False
        self._met_at = self._saved_at = time.monotonic()
        self._stall = 0.0
        self._gap = least_gap
        self._meeting: threading.Thread | None = None
        self._saving: threading.Thread | None = None
        self._copied = threading.Event()
        self._copied.set()
        self._in_step = True  # with the others, so that they will come to the next meeting
        self.newest_is_whole = True
        self._told_of_skip = False
        self.failure: str | None = None  # of the last checkpoint

    def resume(self, replicated: bool, steady: bool) -> None:
        self.replicated = replicated and not self._state.is_sharded()
        self.steady, self._first = steady, False
        self._next = self._earliest = self._last + self._least_gap

    def survivors_have_it(self) -> bool:
        return bool(self.replicated and self.steady and self._agent.ranks > 1)

    def _save_is_due(self, step: int) -> bool:
        every = self._agent.job["every_steps"]
        return bool(every and step // every > self._last_saved_step // every)

    def is_due(self, step: int, stride: int) -> bool:
        """Alike on every rank. The next commit is likely to come after `stride` more steps."""
        latest = step + max(stride - 1, 0)
        if latest < self._earliest and not self._save_is_due(step):
            return False
        began = time.monotonic()
        self.wait()
        self._stall += time.monotonic() - began
        return self._in_step and (latest >= self._next or self._save_is_due(step))

    def wait(self, seconds: float | None = None) -> None:
        if self._meeting is not None:
            self._meeting.join(seconds)

    def await_copy(self, in_step: bool = False) -> None:
        """Before the large state changes."""
        if not self._copied.is_set():
            began = time.monotonic()
            # The others have made this step, so one that has not come will not.
            if not self._copied.wait(_TIME_TO_COME) and self._comparing and in_step:
                self._agent.tell("quit")
            self._copied.wait()
            self._stall += time.monotonic() - began

    def meet(
        self, step: int, label: dict[str, object], layout: Callable[[], Layout], final: bool
    ) -> None:
        """`layout` is called in this thread, so that it describes the present."""
        save = self._agent.asked if final else self._save_is_due(step)
        copies = final or save or not self._first
        plan = layout() if copies else None
        self._copied.clear()
        self._meetings += 1
        self._copy_step = step if copies else self._copy_step
        self._earliest = self._copy_step + self._least_gap
        arguments = step, label, plan, save, final, self._state.probe(), beside_training()
        self._meeting = threading.Thread(target=self._hold, args=arguments, daemon=True)
        self._meeting.start()
        if save:
            self._last_saved_step = step

    def _hold(
        self,
        step: int,
        label: dict[str, object],
        layout: Layout | None,
        save: bool,
        final: bool,
        probe: Probe,
        context: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        agent = self._agent
        try:
            with context():
                if self.replicated is not False:
                    self._compare()
                stored = True
                if layout is not None and (agent.rank == 0 or not self.replicated):
                    self.newest_is_whole = False
                    share = final or not self.survivors_have_it()
                    stored = self.store(layout, label, share, lambda: self._check(probe))
                size = self._state.size() if layout is None else layout.size
            self._copied.set()
            save |= self._agree(step, label["mark"], stored, size) and not final
            if save and layout is not None and self.newest_is_whole and agent.rank == 0:
                self._save(wait=final)
        except Exception as error:
            # A rank has died or left, or this one cannot go on, so there are no more meetings.
            self._in_step = False
            self.failure = cause_of(error)
            if not isinstance(error, AgentError):
                agent.say(f"the state is no longer copied: {self.failure}", on_any_rank=True)
                agent.tell("quit")
        finally:
            self._copied.set()

    def _check(self, probe: Probe) -> None:
        """The script may have changed a tensor by hand while it was being copied."""
        is_torn = bool(changed(probe, self._state.probe()))
        self._copied.set()
        if is_torn:
            self.steady = False
            raise OSError("the loop changed its tensors meanwhile")

    def _compare(self) -> None:
        digest = self._state.digest() if self._agent.ranks > 1 else 0
        self._comparing = True
        least, most = self._agent.meet(f"digests {self._meetings}", [digest])
        self._comparing, self.replicated = False, least == most
        if not self.replicated:
            self._agent.say(
                "the ranks' weights or optimizers differ, so each copies its own every "
                f"{self._least_gap} steps, and a death costs the steps since then"
            )

    def _agree(self, step: int, mark: Any, stored: bool, size: int) -> bool:
        """Sets the next meeting. True if it is time for a checkpoint."""
        now = time.monotonic()
        pace = max(now - self._met_at - self._stall, 1e-6) / max(step - self._last, 1)
        gap = self._least_gap
        if self.survivors_have_it():
            seconds = (_MEETING_SECONDS + size / _BYTES_PER_SECOND) / _SPARE_COPY_SHARE
            gap = max(gap, math.ceil(seconds / pace))
        elif self._stall > _LONGEST_STALL:
            gap = max(gap, math.ceil(self._stall / _STALL_SHARE / pace))
        job = self._agent.job
        left = job["every_seconds"] - (now - self._saved_at)
        due = not job["every_steps"] and left <= 0 and not self._first
        until_due = math.ceil((job["every_seconds"] if due else left) / pace)
        values = [gap, _NEVER if job["every_steps"] else until_due, due, stored, self.steady]
        least, most = self._agent.meet(f"copies {self._meetings}", [*values, mark])
        if least[-1] != most[-1]:
            raise UnsupportedError("the ranks do not come to the ends of their steps together")
        self.steady &= bool(least[4])
        gap = most[0] if least[4] or not self.replicated else self._least_gap
        if not self.survivors_have_it() and gap > max(self._gap, self._least_gap) * 1.5:
            self._agent.say(
                f"a copy of the state holds training up for {self._stall:.1f} s, so it is made "
                f"every {gap} steps, and a death costs the steps since the last"
            )
            self._gap = gap
        self._next = self._copy_step + max(min(gap, least[1]), self._least_gap)
        self.newest_is_whole = bool(least[3])
        self._last, self._met_at, self._stall, self._first = step, now, 0.0, False
        if most[2]:
            self._saved_at = now
        return bool(most[2])

    def store(
        self,
        layout: Layout,
        label: dict[str, object],
        share: bool,
        written: Callable[[], None] = lambda: None,
    ) -> bool:
        """With `share`, an agent on another node gets it too. False if it does not fit."""
        try:
            with self._agent.store(
                layout.size, **label, replicated=bool(self.replicated), share=share
            ) as file:
                layout.write(file)
                written()
        except (AgentError, OSError) as error:
            if not self._told_of_skip:
                self._agent.say(f"a copy of the state is skipped: {error}", on_any_rank=True)
            self._told_of_skip = True
            return False
        return True

    def _save(self, wait: bool) -> None:
        def save() -> None:
            # The agent reports a failure, and training goes on.
            with contextlib.suppress(AgentError):
                self.failure = self._agent.ask("save").get("failure")

        if wait:
            save()
        elif self._saving is None or not self._saving.is_alive():
            self._saving = threading.Thread(target=save, daemon=True)
            self._saving.start()
