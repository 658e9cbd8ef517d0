"""Looks into the script's objects, of whatever class."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator
from ctypes import string_at
from typing import Any

import torch
from torch import Tensor

_OPAQUE = (type, types.ModuleType, types.FunctionType, Tensor, torch.optim.Optimizer)
_MOST_ITEMS = 64  # A longer list holds data, and not parts.


def parts_of(root: Any, depth: int = 5) -> Iterator[tuple[str, Any]]:
    """`root` and what its attributes lead to, each once, with its path."""
    seen = set()
    level = [("", root)]
    for _ in range(depth + 1):
        below: list[tuple[str, Any]] = []
        for path, each in level:
            if id(each) in seen:
                continue
            seen.add(id(each))
            yield path, each
            if not issubclass(type(each), _OPAQUE):
                below += [(f"{path}.{name}", value) for name, value in _contents(each)]
        level = below


def _contents(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return list(enumerate(value)) if len(value) <= _MOST_ITEMS else []
    if isinstance(value, dict):
        return list(value.items()) if len(value) <= _MOST_ITEMS else []
    attributes = getattr(value, "__dict__", None)
    return list(attributes.items()) if isinstance(attributes, dict) else []


def bytes_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return string_at(dense.data_ptr(), dense.numel() * dense.element_size())


def copy_state(value: Any) -> Any:
    """As deepcopy() of what a checkpoint can hold. Other things, such as methods, are shared."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, each in value.items():
            copied[key] = copy_state(each)
        return copied
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_state, value))
    return copy.copy(value) if type(value).__module__ == "numpy" else value


def same(one: Any, other: Any) -> bool:
    """Whether two state dicts hold equal values. What cannot be compared counts as equal."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if one.shape != other.shape:
            return False
        other = other.to(one)
        return bool(torch.equal(one, other) or ((one == other) | one.isnan() & other.isnan()).all())
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(same, one, other))
    plain = isinstance(one, (int, float, str, set, type(None)))
    return not plain or one is other or bool(one == other)


def refill(live: Any, values: Any, filled: set[int] | None = None) -> Any:
    """Returns `values`, in the dicts, lists and sets of `live`: the script may hold on to those."""
    filled = set() if filled is None else filled
    kind = next((each for each in (dict, list, set) if isinstance(live, each)), None)
    if kind is None or not isinstance(values, kind) or id(live) in filled:
        return values
    filled.add(id(live))
    if kind is list:
        live[:] = values
        return live
    if isinstance(values, dict):
        values = {key: refill(live.get(key), each, filled) for key, each in values.items()}
    live.clear()
    live.update(values)
    return live


def sample_of(tensor: Tensor, turn: int = 0) -> Tensor:
    """A view of a few of its values, which are others in each turn."""
    count = min(tensor.numel(), 16)
    first = turn * count % (tensor.numel() - count + 1) if tensor.is_contiguous() else 0
    return tensor.data.as_strided((count,), (1,), tensor.storage_offset() + first)
