"""The library's operations that are matched by name. Nothing here depends on a framework."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any

from sgang import _library as c
from sgang._group import UsageError, group, initialized_group

ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BROADCAST, BARRIER, ALLTOALL, JOIN = range(7)
SUM, MIN, MAX, PRODUCT, AVERAGE = range(5)
_BAD_INPUT = -2
# Python handles signals, such as Ctrl-C, only between the library's calls.
_WAIT_MILLISECONDS = 200


class Operand(ctypes.Structure):
    _fields_ = (
        ("values", c.Buffer),
        ("label", c_char_p),
        ("shape", POINTER(c_uint64)),
        ("dimensions", c_uint32),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("collective", c_int32),
        ("reduction", c_int32),
        ("root", c_int32),
        ("rank_count", c_uint32),
        ("ranks", POINTER(c_int32)),
        ("prescale", c_double),
        ("postscale", c_double),
        ("splits", POINTER(c_uint64)),
        ("stream", c_void_p),
        ("tensors", POINTER(Operand)),
        ("tensor_count", c_uint32),
    )


_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "generation": (c_uint64, c_void_p),
    "named_connect": (c_int32, c_void_p),
    "named_start": (c_int32, c_void_p, POINTER(_Request), POINTER(c_void_p)),
    "named_wait": (c_int32, c_void_p, c_void_p, c_uint32, POINTER(c_int32)),
    "named_close": (None, c_void_p),
    "named_rows": (c_int32, c_void_p, c_uint32, POINTER(c_uint64), c_uint32),
    "named_result": (c_int32, c_void_p, c_void_p, c_uint32, POINTER(c.Buffer), c_void_p),
    "named_last_rank": (c_int32, c_void_p, POINTER(c_int32)),
    "named_shut_down": (c_int32, c_void_p),
    "named_serve": (c_int32, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    c.declare(c.library(), _FUNCTIONS)
    return c.library()


def generation() -> int:
    return int(library().sgang_generation(group().handle))


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


class Request:
    """What a rank asks for. `members` and `root` are ranks of the group."""

    def __init__(
        self,
        collective: int,
        name: str | None,
        members: Sequence[int],
        operands: Sequence[Operand] = (),
        reduction: int = SUM,
        factors: tuple[float, float] = (1, 1),
        root: int = 0,
        splits: Sequence[int] = (),
    ) -> None:
        if name is not None and (not isinstance(name, str) or "\0" in name):
            raise UsageError(f"an operation's name is text with no null character, not {name!r}")
        self._operands = _array(Operand, operands)
        self._request = _Request(
            name.encode(errors="backslashreplace") if name else None,
            collective,
            reduction,
            root,
            len(members),
            _array(c_int32, members) if members else None,
            *factors,
            _array(c_uint64, splits) if splits else None,
            None,
            self._operands,
            len(operands),
        )

    def start(self, tensors: Sequence[Any], then: Callable[[Handle], Any]) -> Handle:
        """`tensors` own the operands' memory, and are kept until the operation ends. `then` makes
        the result, once it has succeeded."""
        ranks = initialized_group()
        if ranks.obstacle:
            raise c.Broken(ranks.obstacle)
        handle = Handle(tensors, then)
        # Added first, so that an interruption cannot free the tensors of a started operation.
        ranks.in_use.add(handle)
        if status := library().sgang_named_start(ranks.handle, self._request, handle.operation):
            ranks.in_use.remove(handle)
            if status == _BAD_INPUT:
                raise UsageError(library().sgang_error().decode(errors="replace"))
            c.check(status)
        return handle


class Handle:
    """An operation that has been started."""

    def __init__(self, tensors: Sequence[Any], then: Callable[[Handle], Any]) -> None:
        self.operation = c_void_p()
        self.tensors = tensors
        self._then: Callable[[Handle], Any] | None = then
        self._result: Any = None
        self._error: c.Error | None = None
        # One thread may poll while another waits, and only one may close the operation.
        self._lock = threading.RLock()

    def finished(self, milliseconds: int = 0) -> bool:
        """Waits no longer than that. An error is kept for wait()."""
        if not self._lock.acquire(timeout=milliseconds / 1000):
            return self._then is None
        try:
            return self._finish(milliseconds)
        finally:
            self._lock.release()

    def _finish(self, milliseconds: int) -> bool:
        if self._then is None:
            return True
        ranks, finished = group(), c_int32()
        status = library().sgang_named_wait(ranks.handle, self.operation, milliseconds, finished)
        if status == c.OK and not finished:
            return False
        try:
            c.check(status)
            self._result = self._then(self)
        except c.Error as error:
            self._error = error
        self._then = None
        library().sgang_named_close(self.operation)
        # A peer that has not noticed the loss may still read the tensors.
        if status != c.BROKEN:
            self.tensors = ()
            ranks.in_use.discard(self)
        return True

    def wait(self) -> Any:
        while not self.finished(_WAIT_MILLISECONDS):
            pass
        if self._error is not None:
            raise self._error
        return self._result

    def last_rank(self) -> int:
        """For `then`: the rank that came last to a join."""
        last = c_int32()
        c.check(library().sgang_named_last_rank(self.operation, last))
        return last.value
