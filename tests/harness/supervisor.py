"""A stand-in for the supervisor and its agents, which runs a job in a fraction of a second.

It speaks the real protocol to ranks that it forks from the calling process, so whatever that has
imported costs them nothing. There is no Slurm, no delay before a replacement, and no eviction of
frozen ranks. It always recovers in place, whatever a rank declares. It needs only the standard
library, since the Python that has PyTorch has no pytest.

    outcome = Supervisor(train, directory, ranks=3, every=5).run()
    assert outcome.state == "succeeded", outcome
"""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

Message = dict[str, Any]
State = Literal["succeeded", "stopped", "failed", "timed out"]
RESUMABLE = 75


@dataclass
class Outcome:
    state: State = "succeeded"
    reason: str = ""
    # By member, as subprocess gives them: -9 for SIGKILL. Without those that the supervisor ended.
    exits: dict[int, int] = field(default_factory=dict)
    # The members of each generation, by rank.
    generations: list[list[int]] = field(default_factory=list)
    # What each member said, without heartbeats and addresses.
    messages: list[tuple[int, Message]] = field(default_factory=list)
    restarted: bool = False  # every rank was, for a death as training ended
    log: str = ""

    def said(self, kind: str) -> list[Message]:
        return [message for _, message in self.messages if message["type"] == kind]

    def __repr__(self) -> str:
        return f"{self.state}: {self.reason}\n{self.exits=}\n{self.generations=}\n{self.log}"


@dataclass
class Rank:
    member: int
    index: int  # its slot, which a replacement inherits
    pid: int
    exited: int  # a descriptor that is readable once it has
    listener: socket.socket | None  # until a process has taken the line
    channel: socket.socket | None = None
    unread: bytes = b""
    address: str | None = None  # while it waits for a generation
    host: int = 0
    inside: bool = False
    told: Literal["", "regroup", "abort"] = ""  # to leave its generation
    joined: bool = False  # it has been in a generation
    retiring: bool = False
    dismissed: bool = False
    failure: str = ""

    def send(self, kind: str, **fields: object) -> None:
        if self.channel is not None:
            with contextlib.suppress(ConnectionError):
                self.channel.sendall(json.dumps({"type": kind, **fields}).encode() + b"\n")


@dataclass
class Supervisor:
    """Members are numbered from 1 as they start, and each finds its number in SGANG_MEMBER.

    A rank runs `program` in `directory`, and ends as a script would. For another executable, have
    it call os.execv. Checkpoints go to `directory`/checkpoints, so a second job there resumes.
    """

    program: Callable[[], object]
    directory: Path
    ranks: int = 1
    least: int | None = None  # the fewest ranks that go on; by default all
    replace: bool = True  # otherwise a dead rank is replaced only if too few are left
    shards: int = 0  # makes the job reproducible
    every: int = 0  # steps between checkpoints
    threads: int = 1  # with more, a thread moves collectives along
    resume: bool = False  # as `sgang submit --resume`
    restarts: int = 0  # how many failures other than SIGKILL the job outlives
    environment: Mapping[str, str] = field(default_factory=dict)
    # Called with each member's messages. It may call stop(), add_rank(), retire() and kill().
    listener: Callable[["Supervisor", int, Message], None] | None = None
    timeout: float = 120

    def __post_init__(self) -> None:
        self._live: dict[int, Rank] = {}
        self._members = 0
        self._saved_step = 0
        self._outcome = Outcome()
        self._owner = os.urandom(8).hex()
        self._formed = self._stopping = self._concluded = self._ended = False

    def run(self) -> Outcome:
        (self.directory / "checkpoints").mkdir(parents=True, exist_ok=True)
        self._log = self.directory / "ranks.log"
        self._log.write_text("")
        self._sockets = tempfile.mkdtemp()
        deadline = time.monotonic() + self.timeout
        try:
            self._start_all()
            while self._live and not self._ended:
                if time.monotonic() > deadline:
                    self._time_out()
                    break
                self._wait(deadline - time.monotonic())
        finally:
            self._end_all()
            shutil.rmtree(self._sockets)
        self._outcome.log = self._log.read_text(errors="replace")
        return self._outcome

    def stop(self) -> None:
        """As at a time limit: the ranks save, and exit with 75."""
        if self._stopping or self._concluded:
            return
        self._stopping = True
        self._end_newcomers()
        for rank in self._live.values():
            rank.send("stop")

    def add_rank(self) -> int:
        """Returns its member number."""
        self._members += 1
        taken = {rank.index for rank in self._live.values()}
        index = min(set(range(len(taken) + 1)) - taken)
        listener = _listen_at(self._socket_path())
        sys.stdout.flush()
        sys.stderr.flush()
        if (pid := os.fork()) == 0:
            listener.close()
            self._be_rank(index)
        self._live[self._members] = Rank(self._members, index, pid, _open_pidfd(pid), listener)
        return self._members

    def retire(self, member: int) -> None:
        """As when the job shrinks. Another rank must have the state."""
        self._live[member].retiring = True

    def kill(self, member: int) -> None:
        os.kill(self._live[member].pid, signal.SIGKILL)

    def _socket_path(self) -> Path:
        return Path(self._sockets) / f"agent-{self._members}"

    def _variables(self, index: int) -> dict[str, str]:
        checkpoints = str(self.directory.absolute() / "checkpoints")
        config = {
            "train": {"reproducible": self.shards > 0, "shards": self.shards or 8},
            "checkpoint": {"dir": checkpoints, "every_steps": self.every},
            "accept_changes": self.resume,
            "owner": self._owner,
            "threads": self.threads,
        }
        return {
            "SGANG_AGENT_SOCKET": str(self._socket_path()),
            **({"SGANG_JOINS_LATE": "1"} if self._members > self._launched else {}),
            "SGANG_MEMBER": str(self._members),
            "SGANG_PMIX_GENERATION": "0",
            "SGANG_ROLE": "worker",
            "SGANG_ROLE_INDEX": str(index),
            "SGANG_LOCAL_RANK": str(index),
            "SGANG_CHECKPOINT_DIR": checkpoints,
            "SGANG_ENGINE_CONFIG": json.dumps(config),
            "UCX_NET_DEVICES": "lo",
            **self.environment,
        }

    def _be_rank(self, index: int) -> NoReturn:
        status = 1
        try:
            # A collection would otherwise copy every page that it shares with the parent.
            gc.freeze()
            os.setpgid(0, 0)
            for other in self._live.values():
                self._close(other)
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR2, chain=True)
            os.environ.update(self._variables(index))
            os.chdir(self.directory)
            status = _run_as_script(self.program)
        finally:
            os._exit(status)

    def _start_all(self) -> None:
        self._formed = self._concluded = False
        self._launched = self._members + self.ranks  # the last member of this launch
        for _ in range(self.ranks):
            self.add_rank()

    def _wait(self, seconds: float) -> None:
        ranks = list(self._live.values())
        watched: list[Any] = [rank.exited for rank in ranks]
        watched += [each for rank in ranks for each in (rank.listener, rank.channel) if each]
        readable = select.select(watched, [], [], max(seconds, 0))[0]
        for rank in ranks:
            if rank.member in self._live and rank.listener and rank.listener in readable:
                rank.channel = rank.listener.accept()[0]
                rank.listener.close()
                rank.listener = None
            # What it said before it died comes first.
            while rank.member in self._live and self._read(rank):
                pass
            if rank.member in self._live and rank.exited in readable:
                self._exited(rank, self._reap(rank))
        self._advance()

    def _read(self, rank: Rank) -> bool:
        if rank.channel is None:
            return False
        try:
            received = rank.channel.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionError:
            received = b""
        if not received:
            rank.channel.close()
            rank.channel = None
        *lines, rank.unread = (rank.unread + received).split(b"\n")
        for message in map(json.loads, lines):
            if message["type"] == "hello":
                rank.send("started")
            elif message["type"] != "beat" and rank.member in self._live:
                self._hear(rank, message)
        return True

    def _hear(self, rank: Rank, message: Message) -> None:
        address = message.pop("address", None)
        rank.host = message.pop("host", rank.host)
        self._outcome.messages.append((rank.member, message))
        match message["type"]:
            case "ready":
                was_inside, rank.inside, rank.told, rank.address = rank.inside, False, "", address
                if was_inside and message["cause"]:
                    self._abort(0, message["cause"])
            case "joined":
                self._formed = True
            case "saved" | "resumed":
                self._saved_step = message["step"]
            case "warned":
                self.stop()
            case "failed":
                rank.failure = message["reason"]
            case "concluded" if rank.told == "abort" and not (self._stopping or self._concluded):
                self._restart_all()
            case "concluded":
                self._concluded = True
                self._end_newcomers()
        if self.listener is not None:
            self.listener(self, rank.member, message)

    def _abort(self, lost: int, reason: str) -> None:
        for rank in self._live.values():
            if rank.inside and rank.told != "abort":
                rank.told = "abort"
                generation = len(self._outcome.generations)
                rank.send("abort", generation=generation, lost=lost, reason=reason)

    def _exited(self, rank: Rank, status: int) -> None:
        self._outcome.exits[rank.member] = status
        if self._stopping and (status == RESUMABLE or (status != 0 and not self._live)):
            self._outcome.state = "stopped"
        if (rank.dismissed or self._concluded) and status in (0, RESUMABLE):
            return
        if status != -signal.SIGKILL:
            self.restarts -= 1
        if rank.failure or self.restarts < 0:
            return self._end("failed", rank.failure or f"member {rank.member} exited with {status}")
        if self._concluded and not self._stopping:
            return self._restart_all()
        if rank.joined:
            self._abort(rank.member, f"lost worker-{rank.index}")
        too_few = len(self._live) < self._quorum()
        if not (self._stopping or rank.retiring) and (self.replace or too_few):
            self.add_rank()

    def _quorum(self) -> int:
        if self._stopping:
            return 1
        return self.least if self._formed and self.least else self.ranks

    def _advance(self) -> None:
        """A generation is issued only when no living member is still in the one before."""
        ranks = [rank for rank in self._live.values() if not rank.dismissed]
        for rank in ranks:
            if rank.address is not None and (rank.retiring or self._concluded):
                rank.address, rank.dismissed = None, True
                rank.send("dismiss")
        waiting = [rank for rank in ranks if rank.address is not None]
        inside = [rank for rank in ranks if rank.inside]
        generations = self._outcome.generations
        if inside and (any(not r.joined for r in waiting) or any(r.retiring for r in inside)):
            for rank in inside:
                if not rank.told:
                    rank.told = "regroup"
                    rank.send("regroup", generation=len(generations))
        # The others wait for a replacement of rank 0 that is on its way.
        awaited = any(r.index == 0 and r.address is None and not r.retiring for r in ranks)
        if not (inside or awaited) and len(waiting) >= self._quorum():
            self._issue(sorted(waiting, key=lambda rank: rank.index))

    def _issue(self, by_slot: list[Rank]) -> None:
        """Always as a whole list with every address, which the protocol allows."""
        size = len(by_slot)
        in_place = {rank.index: rank for rank in by_slot}
        fillers = [rank for rank in by_slot if rank.index >= size]
        by_rank = [in_place.get(number) or fillers.pop() for number in range(size)]
        self._outcome.generations.append([rank.member for rank in by_rank])
        hosts = list(dict.fromkeys(rank.host for rank in by_slot))
        slots = by_slot[-1].index + 1
        difference = {
            "roles": [{"name": "worker", "count": slots}],
            "first_server": slots,
            "added": [
                {"slot": r.index, "id": r.member, "host": hosts.index(r.host)} for r in by_slot
            ],
        }
        addresses = [{"rank": number, "address": r.address} for number, r in enumerate(by_rank)]
        for number, rank in enumerate(by_rank):
            if self._saved_step:
                rank.send("saved", step=self._saved_step)
            rank.address, rank.inside, rank.joined = None, True, True
            rank.send(
                "issue",
                generation=len(self._outcome.generations),
                rank=number,
                size=size,
                difference=difference,
                addresses=addresses,
            )

    def _restart_all(self) -> None:
        self._outcome.restarted = True
        self._end_all()
        self._start_all()

    def _time_out(self) -> None:
        """Each Python rank prints its stack as it dies."""
        for rank in self._live.values():
            os.kill(rank.pid, signal.SIGUSR2)
            select.select([rank.exited], [], [], 2)
        self._end("timed out", f"after {self.timeout} s")

    def _end(self, state: State, reason: str) -> None:
        self._outcome.state, self._outcome.reason, self._ended = state, reason, True
        self._end_all()

    def _end_newcomers(self) -> None:
        for rank in list(self._live.values()):
            if not rank.joined:
                self._reap(rank)

    def _end_all(self) -> None:
        for rank in list(self._live.values()):
            self._reap(rank)

    def _reap(self, rank: Rank) -> int:
        """Kills whatever is left of it, such as a loader's workers."""
        os.kill(rank.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
        self._close(self._live.pop(rank.member))
        return os.waitstatus_to_exitcode(os.waitpid(rank.pid, 0)[1])

    @staticmethod
    def _close(rank: Rank) -> None:
        os.close(rank.exited)
        for each in filter(None, (rank.listener, rank.channel)):
            each.close()


def _listen_at(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    directory = os.open(path.parent, os.O_PATH)
    listener.bind(f"/proc/self/fd/{directory}/{path.name}")
    os.close(directory)
    listener.listen()
    return listener


def _open_pidfd(pid: int) -> int:
    """A Python that was built for an old Linux has no os.pidfd_open."""
    pidfd_open = 434
    if (descriptor := ctypes.CDLL(None, use_errno=True).syscall(pidfd_open, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), "cannot watch a rank's process")
    return int(descriptor)


def _run_as_script(program: Callable[[], object]) -> int:
    """Returns its exit status, having run the exit handlers that it registered and no others."""
    atexit._clear()
    vars(sys).pop("last_value", None)
    try:
        program()
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    return status
