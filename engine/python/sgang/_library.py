"""Finds libsgang and declares its functions. They take plain addresses, so any PyTorch will do."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shutil
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_double, c_int32, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

ABI = 1
OK, REGROUPED, STOPPED, DISMISSED, BROKEN = 0, 1, 2, 3, -1
ALLREDUCE, ALLGATHER, BROADCAST, BARRIER, SEND, RECEIVE = 0, 2, 3, 4, 5, 6
BYTE, FLOAT32 = 0, 5


class Error(RuntimeError):
    """What sgang's library has refused, or failed to do."""


class Broken(Error):
    """A collective has no result, since a rank was lost or has only just joined."""


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_uint64), ("type", c_int32), ("on_gpu", c_int32))


class Progress(ctypes.Structure):
    _fields_ = (
        ("step", c_uint64),
        ("epoch", c_uint64),
        ("offset", c_uint64),
        ("shards", c_uint32),
        ("went_back", c_uint32),
    )


Callback = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p)
_handle, _out, _buffer, _count = c_void_p, POINTER(c_void_p), POINTER(Buffer), POINTER(c_uint64)
# Each function's result, and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "error": (c_char_p,),
    "open": (c_int32, c_int32, _out),
    "close": (None, _handle),
    "rank": (c_int32, _handle),
    "size": (c_int32, _handle),
    "supervised": (c_int32, _handle),
    "require_restart": (None, _handle, c_char_p),
    "start": (c_int32, _handle, c_int32, _buffer, c_int32, c_int32, c_void_p, _count),
    "wait": (c_int32, _handle, c_uint64),
    "sum_open": (c_int32, _handle, c_uint32, c_int32, c_double, c_void_p, _out),
    "sum_close": (None, _handle),
    "sum_begin": (c_int32, _handle, POINTER(c_uint32), POINTER(c_uint32)),
    "sum_add": (c_int32, _handle, _buffer),
    "sum_next": (c_int32, _handle),
    "sum_finish": (c_int32, _handle),
    "state_put": (c_int32, _handle, c_char_p, _count, c_uint32, _buffer),
    "state_put_note": (c_int32, _handle, c_char_p, c_uint64),
    "state_get": (c_int32, _handle, c_char_p, _out, _count),
    "state_get_note": (c_int32, _handle, _out, _count),
    "run_open": (c_int32, _handle, Callback, Callback, c_void_p, _out),
    "run_set": (c_int32, _handle, c_char_p, c_char_p),
    "run_get": (c_int32, _handle, c_char_p, POINTER(c_char_p)),
    "run_join": (c_int32, _handle),
    "run_progress": (None, _handle, POINTER(Progress)),
    "run_seek": (None, _handle, c_uint64, c_uint64),
    "step_begin": (c_int32, _handle),
    "step_reduce": (c_int32, _handle, _handle, _buffer),
    "step_commit": (c_int32, _handle, c_uint64, c_double, c_double),
    "run_pause": (c_int32, _handle, c_int32, c_uint64),
    "run_unpause": (None, _handle),
    "run_complete": (c_int32, _handle),
    "run_fail": (None, _handle, c_char_p),
    "run_report": (c_int32, _handle, c_char_p, c_double),
    "run_finish": (c_int32, _handle),
    "run_abandon": (None, _handle),
    "run_close": (None, _handle),
    "request_stop": (None,),
    "request_save": (None,),
    "shield": (None, c_int32),
    "shuffle": (c_int32, c_uint64, c_uint64, c_uint64, c_uint64, c_uint64, _count),
}


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("SGANG_LIBRARY"):
        yield Path(chosen)
        return
    name = f"libsgang.so.{ABI}"
    package = Path(__file__).absolute().parent
    yield package / "lib" / name
    if package.match("share/sgang/python/sgang"):
        yield package.parents[3] / "lib" / name
    if command := shutil.which("sgang"):
        yield Path(command).resolve().parents[1] / "lib" / name
    yield package / "lib" / f"libsgang_alone.so.{ABI}"


def declare(loaded: ctypes.CDLL, functions: dict[str, tuple[Any, ...]]) -> None:
    for name, (result, *arguments) in functions.items():
        function = getattr(loaded, "sgang_" + name)
        function.restype, function.argtypes = result, arguments


def _load(path: Path, mode: int = os.RTLD_LOCAL) -> ctypes.CDLL:
    """In an image, a library that this one needs is the image's own, or failing that the host's."""
    hosts = [Path(name) for name in os.environ.get("SGANG_HOST_LIBRARIES", "").split(":") if name]
    supplied = set()
    while True:
        try:
            return ctypes.CDLL(str(path), mode)
        except OSError as error:
            # The loader's message starts with the name that it could not find.
            missing = str(error).partition(":")[0]
            found = [folder / missing for folder in hosts if (folder / missing).exists()]
            if "/" in missing or missing in supplied or not found:
                raise
            supplied.add(missing)
        # Lazily, since UCX's libraries call each other.
        _load(found[0], os.RTLD_LAZY)


@functools.cache
def library() -> ctypes.CDLL:
    # The one that this Python's own modules would get, as conda's. A process has only one, and
    # sgang's library would bring in the system's, which may be too old for a later `import torch`.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libstdc++.so.6")
    failures = []
    for path in _candidates():
        try:
            loaded = _load(path)
            if (abi := loaded.sgang_abi()) != ABI:
                raise OSError(f"it has ABI {abi}, and this package needs {ABI}")
            declare(loaded, _FUNCTIONS)
        except (OSError, AttributeError) as error:
            failures.append(f"\n  {path}: {error}")
        else:
            return loaded
    raise Error("cannot load sgang's library:" + "".join(failures))


def check(status: int) -> int:
    """Raises if the status is an error, and otherwise returns it."""
    if status < 0:
        cause = library().sgang_error().decode(errors="replace")
        raise (Broken if status == BROKEN else Error)(cause)
    return status
