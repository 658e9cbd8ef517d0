"""This process's place among the ranks."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from ctypes import c_void_p

import torch

from sgang._library import DISMISSED, Error, check, library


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
        if check(library().sgang_open(gpu, self.handle)) == DISMISSED:
            sys.exit(0)
        self.supervised = bool(library().sgang_supervised(self.handle))

    def close(self) -> None:
        # A forked child has a copy of this object, and no part in the job.
        if self.pid != os.getpid():
            return
        while self.before_closing:
            self.before_closing.pop()()
        library().sgang_close(self.handle)
        self.handle = c_void_p()

    def require_own(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index != self.gpu and size() > 1:
            raise ValueError(
                f"a tensor is on {device}, which is not this rank's GPU; "
                "call torch.cuda.set_device(sgang.local_rank()) first"
            )


_group: Group | None = None


def group() -> Group:
    if _group is None or not _group.handle:
        raise Error("call sgang.init() first")
    return _group


def open_group(on_gpu: bool) -> Group:
    global _group
    if _group is None:
        _group = Group(local_rank() % torch.cuda.device_count() if on_gpu else -1)
        atexit.register(_group.close)
    return _group


def init() -> None:
    """Waits for the other ranks. Started by no launcher, the process is alone."""
    open_group(torch.cuda.is_available())


def is_initialized() -> bool:
    return _group is not None


def shutdown() -> None:
    """Does nothing: a rank leaves when its process ends."""


def rank() -> int:
    """Inside a Run, it changes as ranks come and go."""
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


def nccl_built() -> bool:
    """Whether CUDA tensors would travel on NCCL."""
    return bool(torch.cuda.is_available())


def mpi_built() -> bool:
    """Horovod's scripts ask. The package uses none of its other back ends."""
    return False


cuda_built = nccl_built
gloo_built = gloo_enabled = mpi_enabled = mpi_threads_supported = mpi_built
ccl_built = ddl_built = rocm_built = mpi_built
