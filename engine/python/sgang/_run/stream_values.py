"""A stream's samples and states, as bytes, checksums and text."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import pickle
import sys
import zlib
from array import array
from collections import OrderedDict, deque
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sgang._parts import bytes_of

SCALARS = (bool, int, float, str, type(None))
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if not (numpy and isinstance(value, (numpy.ndarray, numpy.generic))):
        return False
    return value.dtype.kind not in "OV"


def _tensor_from(content: bytearray, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(content, dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch would write the whole storage that a sample is a view of."""
        if type(value) is not Tensor or not _is_dense(value) or value.is_cuda:
            return NotImplemented
        if value.requires_grad:
            return NotImplemented
        content = bytearray(bytes_of(value.resolve_conj().resolve_neg()))
        return _tensor_from, (content, value.dtype, list(value.shape))


def pack(value: Any) -> bytes:
    """For pickle.loads() within this rank. No checkpoint holds it."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def checksum(value: Any, before: int) -> int:
    """Alike for equal samples in any process, as their pickles are not."""
    if isinstance(value, SCALARS):
        return zlib.crc32(repr(value).encode(), before)
    if isinstance(value, (bytes, bytearray)):
        return zlib.crc32(value, before)
    if _is_dense(value):
        return zlib.crc32(bytes_of(value), before)
    if _is_array(value) or hasattr(value, "getbands"):  # the latter is an image of Pillow's
        return zlib.crc32(value.tobytes(), before)
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if not isinstance(value, (list, tuple)):
        return before
    if value and type(value[0]) in (int, float):
        try:
            return zlib.crc32(array("d", value), before)
        except (TypeError, ValueError, OverflowError):
            pass
    for each in value:
        before = checksum(each, before)
    return before


def to_text(value: Any, most: float = math.inf) -> str | None:
    """None if it has more than `most` items, or one that only a pickle could hold."""

    def encode(each: Any) -> Any:
        nonlocal most
        kind = type(each)
        has_shape = _is_dense(each) or _is_array(each)
        most -= math.prod(each.shape) if has_shape else 1
        most -= len(each) // 64 if kind in (str, bytes) else 0
        if most < 0:
            raise TypeError
        if kind in SCALARS:
            return each
        if kind is list:
            return list(map(encode, each))
        if kind in _SEQUENCES.values():
            return {kind.__name__: list(map(encode, each))}
        if kind in _MAPPINGS.values():
            return {kind.__name__: [list(map(encode, item)) for item in each.items()]}
        if kind is deque:
            return {"deque": [list(map(encode, each)), each.maxlen]}
        if kind is bytes:
            return {"bytes": each.hex()}
        if kind is Tensor and has_shape and not each.is_cuda:
            return {"tensor": [bytes_of(each).hex(), str(each.dtype)[6:], list(each.shape)]}
        if _is_array(each):
            shape = list(each.shape) if kind.__name__ == "ndarray" else None
            return {"numpy": [each.tobytes().hex(), each.dtype.str, shape]}
        raise TypeError

    try:
        return json.dumps(encode(value), separators=(",", ":"))
    except (TypeError, RecursionError):
        return None


def _decode(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "deque":
        return deque(*content)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "tensor":
        return _tensor_from(bytearray.fromhex(content[0]), getattr(torch, content[1]), content[2])
    if kind == "numpy":
        values = import_module("numpy").frombuffer(bytearray.fromhex(content[0]), content[1])
        return values[0] if content[2] is None else values.reshape(content[2])
    return (_SEQUENCES.get(kind) or _MAPPINGS[kind])(content)


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_decode)
