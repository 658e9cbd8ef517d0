"""This process's place among the ranks."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from ctypes import c_void_p

from sgang._library import DISMISSED, Error, check, library


class UsageError(Error, ValueError):
    """A call that is wrong whatever the other ranks do. Horovod's scripts expect a ValueError."""


def _why_no_replacement_could_join() -> str | None:
    """A replacement runs the script from its first line, while the others are in their Run."""
    distributed = sys.modules.get("torch.distributed")
    connected = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and connected and distributed.get_world_size() > 1:
        return "the script has initialized torch.distributed"
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        return "the script has initialized MPI"
    # It may be one of several, as in a search. A job's keys for a Run say that it is the rank.
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process() and "SGANG_ENGINE_CONFIG" not in os.environ:
        return "multiprocessing has started this process"
    return None


class Group:
    def __init__(self, gpu: int) -> None:
        self.handle = c_void_p()
        self.gpu = gpu
        self.pid = os.getpid()
        # Why collectives cannot be used just now.
        self.obstacle: str | None = None
        # What operations are using, which must outlast them.
        self.in_use: set[object] = set()
        self.before_closing: list[Callable[[], None]] = []
        # Horovod's functions are refused between shutdown() and the next init().
        self.shut_down = False
        # The ranks that Horovod's functions see, in their order, if init() was given only some.
        self.world: tuple[int, ...] = ()
        if check(library().sgang_open(gpu, self.handle)) == DISMISSED:
            sys.exit(0)
        # Whether the latest Run goes on in place after a death.
        self.supervised = False

    def begin_run(self) -> None:
        if cause := _why_no_replacement_could_join():
            library().sgang_require_restart(self.handle, cause.encode())
        self.supervised = bool(library().sgang_supervised(self.handle))

    def close(self) -> None:
        # A forked child has a copy of this object, and no part in the job.
        if self.pid != os.getpid():
            return
        while self.before_closing:
            self.before_closing.pop()()
        library().sgang_close(self.handle)
        self.handle = c_void_p()


_group: Group | None = None


def is_initialized() -> bool:
    return _group is not None and not _group.shut_down


def group() -> Group:
    if _group is None or not _group.handle:
        raise UsageError("call sgang.init() first")
    return _group


def initialized_group() -> Group:
    if (ranks := group()).shut_down:
        raise UsageError("sgang has been shut down; call sgang.init() again")
    return ranks


def open_group(gpus: int) -> Group:
    """`gpus` is the number that this process sees, or 0 to work on the host."""
    global _group
    if _group is None:
        _group = Group(local_rank() % gpus if gpus else -1)
        atexit.register(_group.close)
    if _group.world:
        raise UsageError("sgang.Run needs all the ranks, and init() was given only some")
    _group.shut_down = False
    return _group


def rank() -> int:
    """Among all the ranks, whichever of them init() was given."""
    return int(library().sgang_rank(group().handle))


def size() -> int:
    return int(library().sgang_size(group().handle))


def _number(default: int, *names: str) -> int:
    """The first number in the first of these variables that is set."""
    for name in names:
        # Under `launch: per-node` sgang's variables describe the launcher, not its ranks.
        if name.startswith("SGANG_") and "PET_NNODES" in os.environ:
            continue
        if value := os.environ.get(name):
            return int(value.split(",")[0].split("(")[0])
    return default


def local_rank() -> int:
    """This rank's place on its node. With GPUs, the index of its own among those it sees."""
    names = "SGANG_GPUS", "SGANG_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
    return _number(0, *names)


def local_size() -> int:
    return _number(1, "SGANG_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def cross_rank() -> int:
    return _number(rank() // local_size(), "HOROVOD_CROSS_RANK", "SGANG_NODE_RANK")


def cross_size() -> int:
    return _number(max(size() // local_size(), 1), "HOROVOD_CROSS_SIZE", "SGANG_NODES")
