"""Keeps one loop's state with the agents, so that a new set of ranks can go on from it.

A *commit* is a point between steps at which the loop can begin. They are numbered by their *mark*.
At each, and before each backward pass, a rank hands its agent a note of its small state.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sgang._keep import saved as notes
from sgang._keep.agent import Agent, AgentError, say
from sgang._keep.buckets import Buckets
from sgang._keep.copies import Copies, beside_training
from sgang._keep.events import Events
from sgang._keep.items import Attributes
from sgang._keep.replay import Replay
from sgang._keep.saved import Saved
from sgang._keep.standby import start_standby
from sgang._keep.state import Probe, State, changed, is_optimized
from sgang._keep.tensors import Layout
from sgang._keep.values import UnsupportedError, cause_of, encode
from sgang._keep.watcher import Watcher

COPY_EVERY = 10
# For the last meeting, when the script leaves its loop early.
_TIME_TO_LEAVE = 30.0
_MOST_UNCOMMITTED = 100


class Keeper:
    def __init__(self, agent: Agent, state: State, about: dict[str, Any], copy_every: int) -> None:
        """`about` goes with each rank's notes, and tells a later loop whether that is its own."""
        self.agent, self.about, self._copy_every = agent, about, copy_every
        self.state, self.patches = state, state.patches
        self.events = Events(self, self.state, self.patches)
        self.step = self.mark = self.updates = 0
        self.total = 0
        self.samples: Callable[[], int] = lambda: 0  # in a step, on all ranks
        self.exported: dict[str, str] = {}
        self.ending: str | None = None
        self.commits_at_will = False  # its caller never commits while gradients are added up
        self.keeping = self.closed = False
        # Held while the state changes, and while it is copied for a rescue.
        self._lock = threading.Lock()
        self._watcher = Watcher(agent, self)
        self._saved: Saved | None = None
        self._replay: Replay | None = None
        self._began = self._updating = self._has_gradients = False
        self._committed_updates = 0
        self._handed_over: tuple[int, int] | None = (0, 0)
        self._after_update: list[Any] = []
        self._probe: Probe = []
        self._context = beside_training()
        self._checks_steadiness = False
        self._losses: list[tuple[Tensor, float]] = []
        self._loss: float | None = None
        self._timed = time.monotonic(), 0

    def load(self, saved: Saved, multiple: int = 1) -> None:
        """Gives the objects their saved state. A pass resumes at a `multiple` of batches."""
        self._saved = saved
        self.exported = saved.copy.about["files"]
        self.state.load_large(saved.copy)
        commit = saved.commit
        (self.step, self.ending), states, positions, random = self.state.read_small(
            commit.content, saved.copy
        )
        self.mark = commit.mark
        self.updates = self._committed_updates = commit.updates
        self._handed_over = commit.mark, commit.updates
        self._after_update = saved.about["after_update"]
        self.state.load_small(states, random)
        for position, state, beginning in zip(self.state.positions, positions, saved.beginnings):
            position.load(state, beginning, saved.ranks / self.agent.ranks, multiple)

    def begin(self, step: int) -> None:
        """Just before the first step, when the script has done all that it does once."""
        self._began = True
        saved, agent = self._saved, self.agent
        self.step = step
        self._copies = Copies(agent, self.state, step, self._copy_every)
        if saved is not None:
            self._resume(saved)
        if self.ending is not None:
            return
        agent.tell("began", step=step, total=self.total, from_disk=bool(saved and saved.from_disk))
        self.keeping = True
        self._timed = time.monotonic(), step
        self._watcher.start()
        with self._stepping_aside_on_error(), self._lock:
            self.state.require_all_kept()
            self.events.listen()
            self._checks_steadiness = True
            self._note(pinned=False, is_first=True)

    def _resume(self, saved: Saved) -> None:
        agent, same_ranks = self.agent, saved.ranks == self.agent.ranks
        for item in self.state.items:
            if isinstance(item, Buckets) and self.updates > 0:
                item.lay_out()
        _, states, _, random = self.state.read_small(saved.commit.content, saved.copy)
        self.state.load_small(states, random)
        if agent.rank >= saved.ranks:
            self.state.branch_randomness(agent.rank)
        self._copies.resume(saved.replicated, saved.about["steady"])
        self._replay = Replay(saved, self.state, same_ranks)
        self._end_replay_if_done()
        if self.ending is not None:
            return agent.say(f"this loop had ended at step {self.step}, and has that state again")
        if saved.from_disk and (agent.asked or saved.own_submission) and agent.rank == 0:
            say(f"going on from the checkpoint of step {saved.step}")
        if not same_ranks:
            agent.say(
                f"step {saved.step} was saved by {saved.ranks} ranks and goes on with "
                f"{agent.ranks}, so the weights will differ from an undisturbed run's"
            )
        for position in self.state.positions:
            for notice in position.notices:
                agent.say(notice)
        lost = [n for i in self.state.items if isinstance(i, Attributes) for n in i.not_restored]
        if lost:
            agent.say(f"these begin anew, since they cannot be kept: {', '.join(lost)}")

    def _end_replay_if_done(self) -> None:
        if self._replay is not None and self._replay.done and self._saved is not None:
            self._saved.copy.close()
            self._replay = self._saved = None

    def commit(self, step: int, new_pass: bool = False, ending: str | None = None) -> None:
        """The loop has taken that many steps. `ending` says why it will take no more."""
        if not self._began:
            return self.begin(step)
        if not self.keeping:
            return
        if self.events.is_left_in_update():
            return self._abandon_update()
        has_updater = bool(self.state.optimizers or self.state.engines)
        moved = self.updates > self._committed_updates if has_updater else step > self.step
        # Gradients that are still being added up are no part of the state.
        adds_up = self._has_gradients and has_updater and not self.commits_at_will
        if adds_up and self.updates == self._committed_updates + _MOST_UNCOMMITTED:
            self.agent.say(
                "every step ends after a backward pass, so a rescue has no step to start at"
            )
        if ending is None and (adds_up or not (moved or new_pass)):
            return
        with self._stepping_aside_on_error():
            self._commit(step, ending)

    def _abandon_update(self) -> None:
        self._updating = False
        self._lock.release()
        with self._stepping_aside_on_error():
            raise UnsupportedError("the script has gone on after an error in its optimizer")

    def _commit(self, step: int, ending: str | None) -> None:
        copies, replay = self._copies, self._replay
        copies.await_copy()
        if any(_joins(model) for model in self.state.wrapped):
            raise UnsupportedError("under Join its ranks take different numbers of steps")
        # The step is not over while a collective of it may yet fail.
        _wait_for_gpu()
        redone = replay is not None and replay.lacks_update()
        if ending is not None:
            copies.wait()
        meets = not redone and (ending is not None or copies.is_due(step, step - self.step))
        with self._lock:
            self.step, self.mark, self.ending = step, self.mark + 1, ending
            self._committed_updates = self.updates
            if replay is not None:
                replay.commit(self.mark)
                self._end_replay_if_done()
            self._note(pinned=meets)
            if meets:
                copies.steady &= bool(self.state.optimizers or self.state.engines)
                copies.meet(step, self._label(), self._layout, final=ending is not None)
                self._probe, self._checks_steadiness = self.state.probe(anew=True), True
        if ending is not None or not copies.steady:
            copies.await_copy()
        if ending is None:
            start_standby(self.agent)
        self._watcher.pass_by(self.mark)

    def _note(self, pinned: bool, is_first: bool = False) -> None:
        positions, at = self.state.positions, (self.mark, self.updates)
        if sum(position.take_beginning() for position in positions) or is_first:
            beginnings = encode((self.about, [position.beginning() for position in positions]))
            self.agent.note(beginnings, notes.BEGINNING, *at, 0)
        content = self.state.small((self.step, self.ending))
        progress = self._progress() if self.agent.rank == 0 else "null"
        self.agent.note(content, notes.COMMIT, *at, int(pinned), progress=progress)
        self._losses, self._loss = [], None
        self._probe, self._context = self.state.probe(), beside_training()

    def _progress(self) -> str:
        """JSON of the step, the total, the loss, the samples a second and the learning rate."""
        (then, step), now = self._timed, time.monotonic()
        if self.step == step:
            return "null"
        self._timed = now, self.step
        optimizers = self.state.optimizers
        rate = optimizers[0].optimizer.param_groups[0].get("lr") if optimizers else None
        rate = float(rate) if isinstance(rate, float) and math.isfinite(rate) else 0
        loss = self._loss if self._loss is not None and math.isfinite(self._loss) else "null"
        speed = self.samples() * (self.step - step) / (now - then)
        return f"[{self.step},{self.total},{loss},{speed},{rate}]"

    def before_backward(self, loss: Tensor, weight: float) -> None:
        if not self.keeping:
            return
        self._has_gradients = True
        if self._replay is not None:
            self._replay.before_backward(loss)
        is_number = loss.numel() == 1 and type(loss) is Tensor
        if is_number and self.agent.rank == 0:
            self._losses.append((loss.detach(), weight))
        # Reading it would hold up a GPU.
        value = loss.item() if is_number and loss.device.type == "cpu" else None
        with self._stepping_aside_on_error():
            states = self.state.after_forward()
            if value is not None or states:
                content = encode((value, states), [])
                self.agent.note(content, notes.BACKWARD, self.mark, self.updates, 0)

    def before_update(self) -> None:
        if not self.keeping:
            return
        # A GPU must not be given an update while its gradients may yet fail to come.
        _wait_for_gpu()
        if self._losses:
            self._loss = sum(loss.item() * weight for loss, weight in self._losses)
        self._copies.await_copy(in_step=True)
        self._watcher.pass_by()
        self._lock.acquire()
        self._updating = True
        if self._replay is not None:
            self._replay.before_update()
            self._end_replay_if_done()
        elif self._checks_steadiness:
            with self._stepping_aside_on_error():
                if changed(self._probe, self.state.probe()):
                    self._found_unsteady()
        self._checks_steadiness = False

    def _found_unsteady(self) -> None:
        if self._copies.steady:
            self.agent.say(
                "the loop changes large tensors before its update, so they are copied every "
                f"{self._copy_every} steps, and a death costs the steps since then"
            )
        self._copies.steady = False

    def after_update(self) -> None:
        if not self._updating:
            return
        self.updates += 1
        self._has_gradients = False
        if self._replay is not None:
            self._replay.after_update()
            self._end_replay_if_done()
        with self._stepping_aside_on_error():
            self._after_update = self.state.after_update()
            self._probe, self._context = self.state.probe(), beside_training()
        self._updating = False
        self._lock.release()

    def _label(self) -> dict[str, Any]:
        in_step = self.updates > self._committed_updates
        step = self.step + in_step
        return {"mark": self.mark, "updates": self.updates, "step": step, "in_step": in_step}

    def _layout(self, ahead: list[str] | None = None) -> Layout:
        private = {
            **self._label(),
            "ending": self.ending,
            "ahead": ahead or [],
            "after_update": self._after_update,
            "steady": self._copies.steady,
            "portable": self.state.is_portable() and self.state.is_sharded(),
        }
        return self.state.layout({"files": self.exported}, private)

    def survivors_have_it(self) -> bool:
        return self._copies.survivors_have_it()

    def hand_over(self) -> None:
        """Copies the state to the agent as it is now. Any thread may call it."""
        copies = self._copies
        if not copies.survivors_have_it():
            copies.wait(_TIME_TO_LEAVE)
        while not self._lock.acquire(timeout=0.1):
            if not self.keeping:
                return
        try:
            at = self.mark, self.updates
            at_commit = self._watcher.rests_at_commit
            is_known = copies.replicated is not None and (
                copies.replicated or copies.newest_is_whole
            )
            if not self.keeping or self._replay is not None or at == self._handed_over:
                return
            if is_known and (copies.steady or at_commit):
                with self._context(), self._one_for_the_node(at) as is_first:
                    if is_first:
                        self._store()
                self._handed_over = at
        except Exception as error:
            self.agent.say(f"the state cannot be rescued: {cause_of(error)}", on_any_rank=True)
        finally:
            self._lock.release()

    def _store(self) -> None:
        """Again, if the script has changed a tensor meanwhile. It soon comes to rest."""
        probe = self.state.probe()
        while True:
            ahead = changed(self._probe, probe)
            # Such as averaged weights, which the script has swapped in for an evaluation.
            if any(is_optimized(group) for group in ahead):
                raise _SkippedError
            layout = self._layout(ahead)
            if not self._copies.store(layout, self._label(), share=False):
                raise _SkippedError
            before, probe = probe, self.state.probe()
            if not changed(before, probe):
                return

    @contextlib.contextmanager
    def _one_for_the_node(self, at: tuple[int, int]) -> Iterator[bool]:
        """The others wait, and one of them takes over if this one dies."""
        job = self.agent.job
        own = "" if self._copies.replicated else self.agent.rank
        done = f"{job['attempt']} {job['loop']} {at}".encode()
        path = os.path.join(os.path.dirname(self.agent.path), f"rescued{own}")
        with open(path, "a+b", buffering=0) as file, contextlib.suppress(_SkippedError):
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            yield os.pread(file.fileno(), 100, 0) != done
            file.truncate(0)
            file.write(done)

    def stop_keeping(self) -> None:
        self.keeping = False

    @contextlib.contextmanager
    def _stepping_aside_on_error(self) -> Iterator[None]:
        try:
            yield
        except AgentError:
            self.keeping = False
        except Exception as error:
            self.keeping = False
            if self.agent.asked:
                self.agent.tell("fail", text=f"sgang.keep cannot keep this loop: {cause_of(error)}")
                raise
            if self._replay is not None:
                raise
            self.agent.say(f"rescue is off from here on: {cause_of(error)}", on_any_rank=True)
            self.agent.tell("quit")

    def finish(self, step: int, ending: str) -> str | None:
        """The loop has come to its end. Returns why its checkpoint is not written, if it is not."""
        if not self._began:
            self.begin(step)
        if not self.keeping:
            return None
        self.commit(step, ending=ending)
        self._copies.wait()
        self._handed_over = self.mark, self.updates
        return self._copies.failure

    def close(self) -> None:
        """The script has left the loop, at its end or by a `break` or an exception."""
        if self.closed:
            return
        if self._updating:
            self.keeping = self._updating = False
            self._lock.release()
        with contextlib.suppress(AgentError):
            if self.keeping:
                self.hand_over()
                self._watcher.pass_by()
            self.agent.tell("ended", early=self.ending is None)
        with contextlib.suppress(OSError):
            self.agent.line.socket.shutdown(socket.SHUT_RDWR)
        self.forget()
        self.patches.undo()
        if self._saved is not None:
            self._saved.copy.close()

    def forget(self) -> None:
        self.keeping, self.closed = False, True
        self._watcher.close()
        self.agent.line.close()


class _SkippedError(Exception):
    """No copy has been made."""


def _joins(model: Any) -> bool:
    return bool(getattr(vars(model).get("_join_config"), "enable", False))


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
