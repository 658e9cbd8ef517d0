"""This rank's end of the socket to its agent, which holds the rescued state.

launcher/rank/rescue/service.h describes the requests.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

VARIABLE = "SGANG_RESCUE_SOCKET"


class AgentError(Exception):
    """The agent could not do what was asked, or has gone."""


class Connection:
    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self.socket.settimeout(None)
        self._unread = b""
        self._sending = threading.Lock()
        self.descriptors: list[int] = []
        folder, name = os.path.split(path)
        try:
            # An address holds 108 bytes, so it names the directory by a descriptor.
            directory = os.open(folder, os.O_RDONLY)
            try:
                self.socket.connect(f"/proc/self/fd/{directory}/{name}")
            finally:
                os.close(directory)
        except OSError as error:
            self.socket.close()
            raise AgentError(f"cannot reach the agent: {error}") from None

    def send(self, request: str, **fields: Any) -> None:
        self.send_line(json.dumps({"request": request, **fields}).encode() + b"\n")

    def send_line(self, line: bytes) -> None:
        try:
            with self._sending:
                self.socket.sendall(line, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise AgentError(f"cannot reach the agent: {error}") from None

    def receive(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            try:
                data, descriptors, *_ = socket.recv_fds(self.socket, 1 << 16, 4)
            except OSError:
                data, descriptors = b"", []
            if not data:
                raise AgentError("the agent has hung up")
            self._unread += data
            self.descriptors += descriptors
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise AgentError(message["error"])
        return message

    def ask(self, request: str, **fields: Any) -> dict[str, Any]:
        self.send(request, **fields)
        return self.receive()

    def has_unread(self) -> bool:
        return b"\n" in self._unread

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


class Agent:
    """For one kept loop. Notes and orders use `line`, and each other request a new connection."""

    def __init__(self, path: str, rank: int, ranks: int, asked: bool) -> None:
        self.path, self.rank, self.ranks, self.asked = path, rank, ranks, asked
        self._told_of_unshared = False
        self.line = Connection(path)
        try:
            self.job = self.line.ask("open", rank=rank, ranks=ranks, asked=asked)
        except AgentError:
            self.line.close()
            raise
        self._who = {
            "loop": self.job["loop"],
            "attempt": self.job["attempt"],
            "rank": rank,
            "ranks": ranks,
            "asked": asked,
        }

    def tell(self, request: str, **fields: Any) -> None:
        self.line.send(request, **fields)

    def note(self, content: bytes, *numbers: int, progress: str = "null") -> None:
        """`numbers` are its kind, mark and updates, and whether it is pinned."""
        header = f'{{"note":{list(numbers)},"payload":{len(content)},"progress":{progress}}}\n'
        self.line.send_line(header.encode() + content)

    def ask(self, request: str, **fields: Any) -> dict[str, Any]:
        with contextlib.closing(Connection(self.path)) as connection:
            return connection.ask(request, **self._who, **fields)

    def say(self, text: str, on_any_rank: bool = False) -> None:
        """In the rank's log, and among the job's events."""
        if self.rank == 0 or on_any_rank:
            say(text)
            with contextlib.suppress(AgentError):
                self.tell("notice", text=text)

    def meet(
        self, topic: str, values: Sequence[int], seconds: float = 0
    ) -> tuple[list[int], list[int]]:
        """Waits for every rank's values, and returns the least and the most of each."""
        answer = self.ask(
            "meet", topic=topic, values=[int(each) for each in values], seconds=seconds
        )
        return answer["least"], answer["most"]

    def fetch(self, offer: int, part: str, of_rank: int) -> int:
        """A descriptor, for the caller to close."""
        with contextlib.closing(Connection(self.path)) as connection:
            connection.ask("fetch", **self._who, offer=offer, part=part, of_rank=of_rank)
            return connection.descriptors.pop()

    @contextlib.contextmanager
    def store(self, size: int, **label: Any) -> Iterator[int]:
        """Gives a descriptor of the agent's memory. The copy counts once it is whole."""
        with contextlib.closing(Connection(self.path)) as connection:
            connection.ask("store", **self._who, bytes=size, **label)
            yield connection.descriptors[0]
            unshared = connection.ask("written").get("unshared")
        if unshared and not self._told_of_unshared:
            self._told_of_unshared = True
            say(f"a copy of the state has not reached another node: {unshared}")


def say(text: str) -> None:
    print(f"sgang: {text}", file=sys.stderr, flush=True)
