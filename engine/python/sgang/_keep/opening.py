"""Opens a loop with the agents, and decides whether saved state is its own."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import sys
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import torch

from sgang._export import export_keys
from sgang._keep import saved as finding
from sgang._keep.agent import VARIABLE, Agent, AgentError, say
from sgang._keep.keeper import Keeper
from sgang._keep.saved import Saved, differences, short
from sgang._keep.state import State
from sgang._library import Error

# For all ranks to come to a loop, by whether the script has asked. One may be preparing the data.
_TIME_TO_OPEN = {True: 3600, False: 180}
_open: weakref.WeakSet[Keeper] = weakref.WeakSet()


def _forget_in_child() -> None:
    """A child, such as a loader's worker, has no part in the loop."""
    for keeper in _open:
        keeper.forget()


os.register_at_fork(after_in_child=_forget_in_child)


def is_open() -> bool:
    return any(not keeper.closed for keeper in _open)


def place() -> tuple[int, int]:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def connect(asked: bool, obstacle: str | None = None) -> Agent | None:
    """None outside a job that rescues, and where there is an `obstacle`."""
    path = os.environ.get(VARIABLE)
    if not path or is_open():
        return None
    rank, ranks = place()
    # The others have the same, or are not in this loop.
    if obstacle is not None:
        if rank == 0:
            say(f"rescue is off for this loop: {obstacle}")
        return None
    try:
        agent = Agent(path, rank, ranks, asked)
    except AgentError as error:
        if rank == 0:
            say(f"rescue is off for this loop: {error}")
        return None
    obstacle = agent.job["obstacle"]
    try:
        (all_can,), _ = agent.meet("open", [obstacle is None], _TIME_TO_OPEN[asked])
    except AgentError as error:
        all_can, obstacle = False, str(error)
    if all_can:
        return agent
    agent.say(f"rescue is off for this loop: {obstacle or 'another rank cannot take part'}")
    agent.line.close()
    return None


def _script() -> str:
    with contextlib.suppress(OSError, AttributeError):
        return hashlib.sha256(Path(str(sys.modules["__main__"].__file__)).read_bytes()).hexdigest()
    return ""


@dataclass
class Identity:
    """What tells one loop's state from another's."""

    settings: dict[str, str]
    # A script may skip the loops that it has finished, so a finished one's must be equal in these.
    data: dict[str, str] = field(default_factory=dict)
    # The step of a checkpoint that the script names, or has loaded.
    own_step: int | None = None


class Opening:
    def __init__(self, agent: Agent, identity: Identity) -> None:
        self._agent, self._identity = agent, identity
        self._settings, self._data = short(identity.settings), short(identity.data)
        self._command = short({"the command": repr((agent.job["request"], sys.argv))})
        self._refusal: str | None = None
        self.changed: list[str] = []  # the settings whose new values are to be used

    def _objection(self, saved: Saved) -> str | None:
        about, agent, own_step = saved.about, self._agent, self._identity.own_step
        if about["follows"] != agent.job["follows"]:
            return "it followed another run of the script's earlier loop"
        found = differences(about["settings"], self._settings)
        if not agent.asked and not saved.own_submission:
            found |= differences(about["command"], self._command)
        if agent.asked and agent.job["accepts_changes"]:
            self.changed = [key for key in found if self._may_change(key)]
            found = {key: text for key, text in found.items() if key not in self.changed}
        if saved.ranks != agent.ranks and not (saved.replicated or about["portable"]):
            found["ranks"] = f"it was saved by {saved.ranks} ranks, and cannot be shared out anew"
        if found:
            self._refusal = "; ".join(list(found.values())[:5])
            return self._refusal
        may_be_other = about["ending"] or not saved.own_submission
        if may_be_other and not agent.asked and about["data"] != self._data:
            return "its loop had other data, or another folder for its output"
        if about["ending"] == "paused" and saved.from_disk:
            return "the script stopped that loop by itself, and has its own way to go on"
        if own_step is not None and not saved.own_submission:
            return "the script names a checkpoint"
        if own_step is not None and own_step > saved.step:
            return f"the script's own checkpoint, of step {own_step}, is newer"
        return None

    def _may_change(self, key: str) -> bool:
        scheduled = any("initial_lr" in name for name in self._settings)
        return key.startswith("optimizer") and key.count(".") == 2 and not scheduled

    def find(self, can_load: bool = True) -> Saved | None:
        agent = self._agent

        def is_wanted(saved: Saved) -> bool:
            if not can_load:
                return False
            if objection := self._objection(saved):
                if not (agent.asked and self._refusal):
                    agent.say(f"the rescued state of step {saved.step} is not used: {objection}")
            elif not saved.own_submission and not agent.asked:
                code = "" if saved.about["script"] == _script() else ", whose script was different"
                agent.say(
                    f"going on from step {saved.step} of an earlier submission{code}; "
                    "submit with --fresh to start again"
                )
            return objection is None

        try:
            saved, damaged = finding.find(agent, is_wanted)
        except AgentError as error:
            # A job that has yet to take a step loses nothing by going on without.
            if agent.asked or agent.job["attempt"] > 0:
                raise
            agent.say(f"no saved state can be looked for: {error}")
            return None
        if agent.asked and (self._refusal or damaged):
            cause = self._refusal or "every checkpoint is damaged"
            fail(
                agent, f"this loop cannot go on from its checkpoint: {cause}; --fresh starts again"
            )
        return saved

    def keeper(self, saved: Saved | None, copy_every: int, state: State) -> Keeper:
        """Tells the agent what has been chosen."""
        agent = self._agent
        _, (drawn,) = agent.meet("run", [secrets.randbits(60)])
        run = saved.about["run"] if saved else drawn
        agent.ask("choose", offer=saved and saved.offer, run=run)
        about = {"run": run, "follows": agent.job["follows"], "script": _script()}
        about |= {"settings": self._settings, "data": self._data, "command": self._command}
        keeper = Keeper(agent, state, about, copy_every)
        _open.add(keeper)
        return keeper


def fail(agent: Agent, text: str) -> NoReturn:
    """For an error that starting again would not cure."""
    with contextlib.suppress(AgentError):
        agent.tell("fail", text=text)
    raise Error(text)


def describe_for_export(keeper: Keeper) -> None:
    if keeper.state.models and not keeper.exported:
        # The base of an adapter is not in the copy, unless it has been trained.
        keys = export_keys(keeper.state.models[0].module, lambda _: [])
        keeper.exported = {key.partition(".")[2]: text for key, text in keys.items()}


def load(keeper: Keeper, saved: Saved, multiple: int = 1) -> None:
    try:
        keeper.load(saved, multiple)
    except Exception as error:
        give_up(keeper, error)


def give_up(keeper: Keeper, error: Exception) -> NoReturn:
    """A script cannot go on with half of its state loaded, so it starts again without rescue."""
    text = f"the saved state does not fit this loop: {error!r}"
    if keeper.agent.asked:
        fail(keeper.agent, text)
    keeper.agent.ask("give up")
    raise Error(f"{text}; the script will start again without it") from error
