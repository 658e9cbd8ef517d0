"""State dicts as named tensors and JSON. There is no pickle, so a checkpoint cannot run code."""

from __future__ import annotations

import collections
import json
import sys
from ctypes import c_float, c_uint64, c_void_p, string_at
from typing import Any

import torch
from torch import Tensor

from sgang import _library as c

VERSION = 2
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class Writer:
    """Must be kept until the library has read the tensors."""

    def __init__(self, state: int, from_gpu: bool) -> None:
        self._state, self._from_gpu = state, from_gpu
        self._known: dict[object, dict[str, Any]] = {}
        self._kept: list[Tensor] = []

    def write(self, sections: dict[str, Any]) -> None:
        note = {name: self._encode(value, name) for name, value in sections.items()}
        text = json.dumps({"version": VERSION, **note}, separators=(",", ":")).encode()
        c.check(c.library().sgang_state_put_note(self._state, text, len(text)))
        if any(tensor.is_cuda for tensor in self._kept):
            torch.cuda.synchronize()

    def _encode(self, value: Any, path: str) -> Any:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, dict):
            # Old schedulers list their own methods, which loading leaves as they are.
            items = [
                [self._encode(key, path), self._encode(each, f"{path}/{key}")]
                for key, each in value.items()
                if not callable(each)
            ]
            return {"counter" if isinstance(value, collections.Counter) else "dict": items}
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {name: [self._encode(each, f"{path}/{i}") for i, each in enumerate(value)]}
        if numpy := sys.modules.get("numpy"):
            if isinstance(value, numpy.generic):
                return self._encode(value.item(), path)
            if isinstance(value, numpy.ndarray):
                return {"numpy": self._encode(torch.from_numpy(value.copy()), path)}
        raise TypeError(
            f"cannot save {path}, which is a {type(value).__name__}; state may hold tensors, "
            "arrays, numbers, strings, and dicts, lists, tuples and sets of them"
        )

    def _tensor(self, tensor: Tensor, name: str) -> dict[str, Any]:
        # Tied weights are stored once, under their first name.
        identity = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if identity in self._known:
            return self._known[identity]
        self._kept.append(tensor)
        entry: dict[str, Any] = {"dtype": str(tensor.dtype).split(".")[1], "shape": tensor.shape}
        if tensor.is_cuda:
            entry["gpu"] = True
        # A fused optimizer needs its moments laid out as their parameter is.
        if not tensor.is_contiguous():
            entry["strides"] = torch.empty_like(tensor).stride()
        if tensor.dtype in _FLOATS:
            entry["tensor"] = self._put(name, tensor)
        else:
            if name.startswith("weights/") and not tensor.is_complex():
                self._put(name, tensor.float())
            # A checkpoint holds only float32, so these go a byte to a value.
            bits = tensor.contiguous().view(-1).view(torch.uint8) if tensor.numel() else tensor
            entry["tensor"] = self._put("bits/" + name, bits.float())
        self._known[identity] = entry
        return entry

    def _put(self, name: str, tensor: Tensor) -> str:
        tensor = (tensor if self._from_gpu else tensor.cpu()).contiguous()
        self._kept.append(tensor)
        shape = (c_uint64 * tensor.dim())(*tensor.shape)
        put = c.library().sgang_state_put
        c.check(put(self._state, name.encode(), shape, len(shape), c.buffer_of(tensor)))
        return name


class Reader:
    def __init__(self, state: int) -> None:
        self._state = state
        address, size = c_void_p(), c_uint64()
        c.check(c.library().sgang_state_get_note(state, address, size))
        try:
            self._note = json.loads(string_at(address, size.value))
            self.version: int = self._note["version"]
        except (ValueError, KeyError, TypeError):
            raise c.Error("the checkpoint was not written by sgang.Run") from None
        if self.version > VERSION:
            raise c.Error(f"the checkpoint's state has format {self.version}: upgrade sgang")

    def read(self, section: str, borrow: bool = False) -> Any:
        """With `borrow`, tensors may be float32 views that last only until the callback returns."""
        return self._decode(self._note[section], borrow)

    def _decode(self, value: Any, borrow: bool) -> Any:
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return self._tensor(value, borrow)
        ((kind, content),) = value.items()
        if kind == "numpy":
            return self._decode(content, False).numpy()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self._decode(each, borrow) for each in content)
        items = {self._decode(key, False): self._decode(each, borrow) for key, each in content}
        return collections.Counter(items) if kind == "counter" else items

    def _tensor(self, entry: dict[str, Any], borrow: bool) -> Tensor:
        dtype, shape = getattr(torch, entry["dtype"]), entry["shape"]
        address, count = c_void_p(), c_uint64()
        c.check(c.library().sgang_state_get(self._state, entry["tensor"].encode(), address, count))
        if not count.value or not address.value:
            return torch.empty(shape, dtype=dtype)
        memory = (c_float * count.value).from_address(address.value)
        values = torch.frombuffer(memory, dtype=torch.float32)
        if dtype not in _FLOATS:
            values = values.to(torch.uint8).view(dtype)
        values = values.view(shape)
        if borrow:
            return values
        device = "cuda" if entry.get("gpu") and torch.cuda.is_available() else "cpu"
        strides = entry.get("strides", values.stride())
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(values)
