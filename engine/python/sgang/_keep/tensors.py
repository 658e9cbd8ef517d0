"""A rank's large tensors, and the safetensors file that holds a copy of them."""

from __future__ import annotations

import hashlib
import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgang._codec import SAFETENSORS_TYPES
from sgang._keep.values import UnsupportedError, device_named, memory_of, on_host, type_name

VERSION = 1
WEIGHTS = "weights/"
_TYPES = {theirs: ours for ours, theirs in SAFETENSORS_TYPES.items()}
_LONGEST_CALL = 1 << 30


class Piece(NamedTuple):
    """What a rank has of a tensor: all of it, or a run of its values in row-major order."""

    values: Tensor
    shape: tuple[int, ...] | None = None  # of the whole, for a run
    first: int = 0
    scattered: bool = False  # a part that is no such run


def piece_of(tensor: Tensor) -> Piece:
    local = getattr(tensor, "_local_tensor", None)
    if local is None:
        return Piece(tensor.data)
    sharded: Any = tensor
    places = sharded.placements
    if not all(p.is_replicate() or (type(p).__name__ == "Shard" and p.dim == 0) for p in places):
        return Piece(local.data, scattered=True)
    rows, first_row = tensor.shape[0] if tensor.dim() else 1, 0
    for axis, (place, index) in enumerate(zip(places, sharded.device_mesh.get_coordinate())):
        if not place.is_replicate():
            each = -(-rows // sharded.device_mesh.size(axis))
            before = min(index * each, rows)
            rows, first_row = min(each, rows - before), first_row + before
    return Piece(local.data, tuple(tensor.shape), first_row * math.prod(tensor.shape[1:]))


def _spread_view(tensor: Tensor) -> Tensor:
    count = min(tensor.numel(), 32)
    if not tensor.is_contiguous() and tensor.dim():
        return tensor[(0,) * (tensor.dim() - 1)][:count]
    return tensor.as_strided((count,), (tensor.numel() // max(count, 1),))


def sample(tensor: Tensor) -> Tensor:
    """A copy of a few values from all over it, made without waiting for a GPU."""
    return _spread_view(tensor).clone()


class Sampler:
    """Samples one tensor at every step, so it must take only microseconds."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = getattr(tensor, "_local_tensor", tensor)
        # The address, how to sample there, and what keeps that memory alive. They change in one
        # assignment, since two threads take samples.
        self._known: tuple[int, Callable[[], Tensor | bytes], Tensor | None] = -1, bytes, None

    def __call__(self) -> Tensor | bytes:
        address, take, held = self._known
        if self._tensor.data_ptr() != address:
            held = self._tensor.data
            if _on_cpu(self._tensor) and held.is_contiguous() and held.numel() >= 8:
                memory = memory_of(on_host(held))
                words = memory[: len(memory) // 8 * 8].cast("Q")
                take = words[:: len(words) // 32 | 1].tobytes
            else:
                take = _spread_view(held).clone
            self._known = held.data_ptr(), take, held
        return take()


def digest(tensors: Iterable[Tensor | bytes]) -> int:
    """Of their bytes."""
    hashed = hashlib.blake2b(digest_size=7)
    for tensor in tensors:
        dense = tensor if isinstance(tensor, bytes) else on_host(tensor)
        hashed.update(dense if isinstance(dense, bytes) else memory_of(dense))
    return int.from_bytes(hashed.digest(), "little")


def checksum(tensor: Tensor) -> Tensor:
    """Of every value, on the tensor's own device. The order of the additions does not matter."""
    words = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    flat = tensor.contiguous().view(-1)
    return flat.view(words).sum(dtype=torch.int32) if flat.numel() else torch.zeros(())


class Layout:
    """Where each tensor goes in a file."""

    def __init__(self, pieces: Mapping[str, Piece], about: dict[str, Any]) -> None:
        # The format has no padding, so the widest types come first, which aligns them all.
        self._pieces = sorted(pieces.items(), key=lambda entry: -entry[1].values.element_size())
        header: dict[str, Any] = {}
        self._offsets, end = [], 0
        for name, piece in self._pieces:
            values = piece.values
            kind = SAFETENSORS_TYPES.get(type_name(values.dtype))
            if kind is None:
                raise UnsupportedError(f"{name} is of {values.dtype}, which cannot be saved")
            self._offsets.append(end)
            end += values.numel() * values.element_size()
            offsets = [self._offsets[-1], end]
            header[name] = {"dtype": kind, "shape": list(values.shape), "data_offsets": offsets}
        runs = {
            name: {"shape": piece.shape, "first": piece.first}
            for name, piece in self._pieces
            if piece.shape is not None
        }
        devices = {name: p.values.device.type for name, p in self._pieces if not _on_cpu(p.values)}
        about = {"version": VERSION, "pieces": runs, "devices": devices, **about}
        if any(p.scattered for name, p in self._pieces if name.startswith(WEIGHTS)):
            about["unexportable"] = "its weights are cut along another axis than their first"
        header["__metadata__"] = {"format": "pt", "sgang": json.dumps(about)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = struct.pack("<Q", len(text)) + text
        self.size = len(self._header) + end

    def write(self, file: int) -> None:
        _transfer(os.pwritev, file, memoryview(self._header), 0)
        for (_, piece), offset in zip(self._pieces, self._offsets):
            dense = on_host(piece.values)
            _transfer(os.pwritev, file, memory_of(dense), len(self._header) + offset)


def _on_cpu(tensor: Tensor) -> bool:
    return bool(tensor.device.type == "cpu")


def _transfer(call: Callable[..., int], file: int, memory: memoryview, offset: int) -> None:
    while memory:
        done = call(file, [memory[:_LONGEST_CALL]], offset)
        if done == 0:
            raise OSError("the file ends early")
        memory, offset = memory[done:], offset + done


class StateFile:
    """Takes over the descriptor."""

    def __init__(self, file: int) -> None:
        self._file = file
        (length,) = struct.unpack("<Q", os.pread(file, 8, 0))
        self._entries = json.loads(os.pread(file, length, 8))
        self._start = 8 + length
        self.about: dict[str, Any] = json.loads(self._entries.pop("__metadata__")["sgang"])

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str) -> Tensor:
        """A new tensor, on the kind of device that it was on."""
        entry = self._entries[name]
        values = self._values(name, 0, math.prod(entry["shape"])).view(entry["shape"])
        return values.to(device_named(self.about["devices"].get(name, "cpu")))

    def run_of(self, name: str) -> range:
        first = self.about["pieces"].get(name, {"first": 0})["first"]
        return range(first, first + math.prod(self._entries[name]["shape"]))

    def fill(self, name: str, into: Tensor, skip: int = 0) -> None:
        entry = self._entries[name]
        if _TYPES[entry["dtype"]] != type_name(into.dtype):
            raise ValueError(f"{name} was saved as {entry['dtype']}, and is now {into.dtype}")
        if skip + into.numel() > math.prod(entry["shape"]):
            raise ValueError(f"{name} has another shape than was saved")
        if _on_cpu(into) and into.is_contiguous():
            offset = self._start + entry["data_offsets"][0] + skip * into.element_size()
            _transfer(os.preadv, self._file, memory_of(into), offset)
        else:
            into.copy_(self._values(name, skip, into.numel()).view(into.shape))

    def _values(self, name: str, skip: int, count: int) -> Tensor:
        dtype = getattr(torch, _TYPES[self._entries[name]["dtype"]])
        values = torch.empty(count, dtype=dtype, device="cpu")
        self.fill(name, values, skip)
        return values

    def close(self) -> None:
        os.close(self._file)


class Copy:
    """A saved state, from this rank's own file or, on another number of ranks, from them all."""

    def __init__(self, files: list[StateFile]) -> None:
        self._files = files
        self.about = files[0].about

    def __contains__(self, name: str) -> bool:
        return name in self._files[0]

    def read(self, name: str) -> Tensor:
        return self._files[0].read(name)

    def fill(self, name: str, piece: Piece) -> None:
        values = piece.values
        wanted = range(piece.first, piece.first + values.numel())
        if self._files[0].run_of(name) == wanted:
            return self._files[0].fill(name, values)
        flat = torch.empty(len(wanted), dtype=values.dtype, device="cpu")
        filled = wanted.start
        for file in sorted(self._files, key=lambda each: each.run_of(name).start):
            run = file.run_of(name)
            if run.start <= filled < (stop := min(run.stop, wanted.stop)):
                part = flat[filled - wanted.start : stop - wanted.start]
                file.fill(name, part, filled - run.start)
                filled = stop
        if filled != wanted.stop:
            raise ValueError(f"{name} has another shape than was saved")
        values.copy_(flat.view(values.shape))

    def close(self) -> None:
        while self._files:
            self._files.pop().close()
