"""Those of Horovod's functions that take no tensor. Importing this does not load PyTorch."""

from __future__ import annotations

import atexit
import ctypes
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from sgang import _group, _named
from sgang import _process_sets as sets
from sgang._group import UsageError, group, initialized_group, is_initialized, open_group
from sgang._library import Error, check
from sgang._named import Handle, Request
from sgang._process_sets import ProcessSet, global_process_set

# The node of each rank, if init() was given only some of them.
_nodes: list[int] = []


def _gpu_count() -> int:
    """The GPUs that PyTorch can use. It is imported for this only if there is a CUDA driver."""
    if "torch" not in sys.modules:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return 0
        if importlib.util.find_spec("torch") is None:
            return 0
    import torch

    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def _allgather_object(value: Any, name: str | None = None) -> list[Any]:
    from sgang._objects import allgather_object

    return allgather_object(value, name)


def init(
    comm: Iterable[int] | None = None, process_sets: Iterable[ProcessSet] | str | None = None
) -> None:
    """Waits for the other ranks. Started by no launcher, the process is alone.

    With a list of ranks as `comm`, those are all that the other functions see, in that order.
    """
    world = [] if comm is None else sets.ranks_in(comm)
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise UsageError(f'process_sets is a list of them or "dynamic", not {process_sets!r}')
    given = [] if process_sets is None or isinstance(process_sets, str) else list(process_sets)
    if is_initialized():
        for process_set in given:
            if (known := sets.find(process_set.ranks)) is None:
                raise UsageError(f"init() has been called without {process_set}; add it instead")
            process_set.process_set_id = known.process_set_id
        return
    ranks = open_group(_gpu_count())
    try:
        if world or given:
            barrier()
        else:
            check(_named.library().sgang_named_connect(ranks.handle))
        _narrow_to(world)
        for process_set in given:
            sets.register(process_set)
    except BaseException:
        shutdown()
        raise


def _narrow_to(world: list[int]) -> None:
    sets.require_among(world, _group.size())
    if world in ([], list(range(_group.size()))):
        return
    if _group.rank() not in world:
        warnings.warn(
            f"rank {_group.rank()} is not among {world}, and sees all ranks", stacklevel=3
        )
    else:
        group().world = tuple(world)
        _nodes[:] = _allgather_object(_group.cross_rank())
    atexit.unregister(_serve_the_rest)
    atexit.register(_serve_the_rest)


def _serve_the_rest() -> None:
    """Rank 0 matches the operations of ranks that cannot see it, which may run for longer."""
    if group().pid == os.getpid() and not hasattr(sys, "last_value"):
        _named.library().sgang_named_serve(group().handle)


def shutdown() -> None:
    """An operation that needs this rank now fails on the others. init() may follow."""
    if not is_initialized():
        return
    ranks = group()
    sets.forget_all()
    ranks.shut_down, ranks.world = True, ()
    if ranks.pid == os.getpid() and _group.size() > 0:
        check(_named.library().sgang_named_shut_down(ranks.handle))


def barrier(process_set: ProcessSet = global_process_set) -> None:
    Request(_named.BARRIER, None, sets.members(process_set)).start((), lambda _: None).wait()


def join(device: int = -1) -> int:
    """Takes part in the others' allreduces with zeros until all have joined, and returns the rank
    that came last. Zeros for a GPU are on this rank's own, whatever `device` is."""
    world = initialized_group().world
    last: int = Request(_named.JOIN, None, world).start((), Handle.last_rank).wait()
    return world.index(last) if world else last


def _require_agreement(action: str, ranks: list[int]) -> None:
    everyones = _allgather_object(ranks, action)
    if any(each != ranks for each in everyones):
        raise Error(f"the ranks disagree on {action}: they give {everyones}")


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Every rank calls it, whether it is in the set or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    _require_agreement("add_process_set", process_set.ranks)
    sets.register(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls it. False for the global set, and for one that is not registered."""
    if not process_set.process_set_id or (known := sets.find(process_set.ranks)) is None:
        return False
    _require_agreement("remove_process_set", process_set.ranks)
    sets.registered().remove(known)
    known.process_set_id = process_set.process_set_id = None
    return True


def local_rank() -> int:
    """This rank's place on its node. With GPUs, the index of its own among those it sees."""
    if not is_initialized() or not group().world or group().gpu >= 0:
        return _group.local_rank()
    return _nodes[: sets.rank()].count(_nodes[sets.rank()])


def local_size() -> int:
    if not is_initialized() or not group().world:
        return _group.local_size()
    return _nodes.count(_nodes[sets.rank()])


def cross_rank() -> int:
    if not initialized_group().world:
        return _group.cross_rank()
    return list(dict.fromkeys(_nodes)).index(_nodes[sets.rank()])


def cross_size() -> int:
    return len(set(_nodes)) if initialized_group().world else _group.cross_size()


def nccl_built() -> bool:
    """Whether CUDA tensors would travel on NCCL."""
    return _gpu_count() > 0


def mpi_built() -> bool:
    """Horovod's scripts ask. The package uses none of its other back ends."""
    return False


cuda_built = nccl_built
gloo_built = gloo_enabled = mpi_enabled = mpi_threads_supported = mpi_built
ccl_built = ddl_built = rocm_built = mpi_built
