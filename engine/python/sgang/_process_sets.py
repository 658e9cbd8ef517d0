"""Horovod's process sets: some of the ranks, which have collectives among themselves."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable

from sgang import _group
from sgang._group import UsageError, initialized_group
from sgang._named import generation


def rank() -> int:
    """Always below size(). In a Run it changes only to fill the place of a rank that has left."""
    world = initialized_group().world
    return world.index(_group.rank()) if world else _group.rank()


def size() -> int:
    return len(initialized_group().world) or _group.size()


def ranks_in(given: Iterable[int]) -> list[int]:
    if not isinstance(given, Iterable):
        raise NotImplementedError(
            f"sgang takes a list of ranks, and no MPI communicator or other {type(given).__name__}"
        )
    try:
        return [operator.index(each) for each in given]
    except TypeError:
        raise UsageError(f"ranks are whole numbers, unlike those of {given!r}") from None


def require_among(ranks: list[int], count: int) -> None:
    if len(set(ranks)) < len(ranks) or not all(0 <= each < count for each in ranks):
        raise UsageError(f"{ranks} are not different ranks from 0 to {count - 1}")


class ProcessSet:
    """It can be used once init() or add_process_set() has been given it."""

    process_set_id: int | None = None
    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        self._ranks = sorted(ranks_in(ranks_or_comm))

    @property
    def ranks(self) -> list[int]:
        if self is global_process_set and _group.is_initialized():
            return list(range(size()))
        return self._ranks

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This rank's place in the set."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise UsageError(f"rank {rank()} is not in {self}")
        return self.ranks.index(rank())

    def included(self) -> bool:
        return rank() in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_registered: list[ProcessSet] = []
_registered_in = 0  # the generation


def forget_all() -> None:
    while _registered:
        _registered.pop().process_set_id = None


def registered() -> list[ProcessSet]:
    """A new generation has none but the global one, since its ranks may be others."""
    global _registered_in
    if _registered_in != (current := generation()):
        _registered_in = current
        forget_all()
    return _registered


def find(ranks: list[int]) -> ProcessSet | None:
    return next((each for each in [global_process_set, *registered()] if each.ranks == ranks), None)


def register(process_set: ProcessSet) -> None:
    require_among(process_set.ranks, size())
    if find(process_set.ranks) is not None:
        raise UsageError(f"{process_set} is a duplicate: there is a process set of those ranks")
    taken = {each.process_set_id for each in _registered}
    process_set.process_set_id = next(each for each in itertools.count(1) if each not in taken)
    _registered.append(process_set)


def members(process_set: ProcessSet) -> tuple[int, ...]:
    """The group's numbers for its ranks, or none for all of them."""
    world = initialized_group().world
    if process_set is global_process_set:
        return world
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if process_set.process_set_id is None or find(process_set.ranks) is None:
        raise UsageError(f"{process_set} is not registered; give it to add_process_set() first")
    process_set.rank()
    return tuple(world[each] if world else each for each in process_set.ranks)


def root_in_group(root_rank: int) -> int:
    """A root is a rank of the global set, whichever set it broadcasts to."""
    if not 0 <= (root := operator.index(root_rank)) < size():
        raise UsageError(f"there is no rank {root} among {size()} to be the root")
    world = initialized_group().world
    return world[root] if world else root
