"""Finds the state that a loop is to go on from, and agrees on it with the other ranks."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sgang._keep.agent import Agent, AgentError
from sgang._keep.state import State
from sgang._keep.tensors import VERSION, Copy, StateFile
from sgang._keep.values import decode

# launcher/rank/rescue/memory.cpp writes each note as its kind, mark, updates and length, and then
# its bytes.
_NOTE = struct.Struct("<QQQQ")
BEGINNING, COMMIT, BACKWARD = range(3)


@dataclass
class Note:
    kind: int
    mark: int
    updates: int
    content: bytes


@dataclass
class Saved:
    offer: int
    from_disk: bool
    own_submission: bool
    ranks: int
    replicated: bool
    copy: Copy
    notes: list[Note]  # the commit to start at, and what followed it
    beginnings: list[Any]  # of the loaders' passes
    about: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.about["step"])

    @property
    def commit(self) -> Note:
        return self.notes[0]


def short(settings: dict[str, str]) -> dict[str, str]:
    """For storing: what is long may be a secret, or the text of a whole model."""

    def brief(text: str) -> str:
        is_plain = len(text) <= 24 and not text.startswith(("'", '"'))
        return (
            text
            if is_plain
            else "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        )

    return {key: brief(text) for key, text in settings.items()}


def differences(saved: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """In words, by key."""

    def words(key: str) -> str:
        old, new = saved.get(key, "absent"), now.get(key, "absent")
        return (
            f"{key} has changed"
            if "#" in (old[:1], new[:1])
            else f"{key} was {old}, and is now {new}"
        )

    return {key: words(key) for key in {**saved, **now} if saved.get(key) != now.get(key)}


def _notes(file: int) -> list[Note]:
    with os.fdopen(file, "rb") as stream:
        stream.seek(0)
        content = stream.read()
    notes, at = [], 0
    while at < len(content):
        kind, mark, updates, length = _NOTE.unpack_from(content, at)
        at += _NOTE.size + length
        notes.append(Note(kind, mark, updates, content[at - length : at]))
    return notes


def _fetch(agent: Agent, number: int, offer: dict[str, Any]) -> Saved:
    ranks = offer["ranks"]
    own = agent.rank % ranks
    holders = [own] if offer["replicated"] or ranks == agent.ranks else range(ranks)
    files: list[StateFile] = []
    with contextlib.ExitStack() as on_error:
        for rank in holders:
            files.append(StateFile(agent.fetch(number, "state", rank)))
            on_error.callback(files[-1].close)
        if files[0].about["version"] > VERSION:
            raise AgentError(f"its state has format {files[0].about['version']}: upgrade sgang")
        notes = _notes(agent.fetch(number, "notes", own))
        on_error.pop_all()
    copy = Copy(files)
    identity, beginnings = decode(notes.pop(0).content)
    facts = {key: offer[key] for key in ("from_disk", "own_submission", "ranks", "replicated")}
    about = identity | State.private_of(copy)
    return Saved(number, copy=copy, notes=notes, beginnings=beginnings, about=about, **facts)


def _offers(agent: Agent) -> Iterator[tuple[int, dict[str, Any]]]:
    for number in itertools.count():
        offer = agent.ask("offer", offer=number)
        if not offer["found"]:
            return
        yield number, offer


def find(agent: Agent, is_wanted: Callable[[Saved], bool]) -> tuple[Saved | None, bool]:
    """The newest that all ranks can read, if they all want it; and whether all were unreadable."""
    damaged = False
    for number, offer in _offers(agent):
        saved = None
        try:
            saved = _fetch(agent, number, offer)
        except (AgentError, OSError, ValueError, KeyError) as error:
            agent.say(f"passing over {offer['name']}: {error}", on_any_rank=True)
        wanted = saved is not None and is_wanted(saved)
        (all_read, all_want), _ = agent.meet(f"offer {number}", [saved is not None, wanted])
        if all_read and all_want:
            return saved, False
        if saved is not None:
            saved.copy.close()
        # It may be that of a changed script, which has been changed back.
        if all_read and not agent.asked and not offer["own_submission"]:
            continue
        if all_read:
            return None, False
        damaged = True
    return None, damaged
