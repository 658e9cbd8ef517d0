"""State dicts as named tensors and JSON. There is no pickle, so a checkpoint cannot run code."""

from __future__ import annotations

import collections
import ctypes
import functools
import json
import sys
from collections.abc import Set
from ctypes import POINTER, c_char_p, c_float, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from sgang import _library as c
from sgang._tensors import buffer_of

VERSION = 2
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_WEIGHTS = "weights/"
# A smaller buffer is likely to be a running statistic, which changes at every step.
_LARGE_BUFFER = 2**14
SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


@functools.cache
def _library() -> ctypes.CDLL:
    count, buffer = POINTER(c_uint64), POINTER(c.Buffer)
    functions: dict[str, tuple[Any, ...]] = {
        "state_put_frozen": (c_int32, c_void_p, c_char_p, c_char_p, count, c_uint32, buffer),
        "state_put_alias": (c_int32, c_void_p, c_char_p, c_char_p),
        "state_get_frozen": (c_int32, c_void_p, c_char_p, POINTER(c_void_p), count),
        "fingerprint": (c_int32, c_void_p, c_uint64, c_char_p),
    }
    c.declare(c.library(), functions)
    return c.library()


def identity(tensor: Tensor) -> object:
    """Equal for tied weights."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _is_frozen_weight(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter):
        return not tensor.requires_grad
    return bool(tensor.numel() >= _LARGE_BUFFER)


def fingerprints(weight: Tensor) -> list[str]:
    """Those that a checkpoint may have for this weight, for as long as it does not change."""
    forms = [_dense(weight.cpu())]
    # A checkpoint's shards hold float32.
    if weight.dtype in (torch.float16, torch.bfloat16) and not _is_frozen_weight(weight):
        forms.append(forms[0].float())
    found = []
    for form in forms:
        text = ctypes.create_string_buffer(33)
        size = form.numel() * form.element_size()
        c.check(_library().sgang_fingerprint(form.data_ptr(), size, text))
        found.append(text.value.decode())
    return found


class Writer:
    """Must be kept until the library has read the tensors.

    Tensors that seem to be frozen are stored only when their content is new, so a wrong guess costs
    time and never gives a stale checkpoint. To be seen as frozen, parameters must come from
    state_dict(keep_vars=True). Those that are not among `optimized`, if that is given, are too.
    """

    def __init__(self, state: int, from_gpu: bool, optimized: Set[Tensor] | None = None) -> None:
        self._state, self._from_gpu, self._optimized = state, from_gpu, optimized
        self._known: dict[object, dict[str, Any]] = {}
        self._kept: list[Tensor] = []
        self._frozen_weights: set[str] = set()

    def write(self, sections: dict[str, Any]) -> None:
        # The weights come first, since a tensor is stored under the first of its names.
        names = sorted(sections, key=lambda name: name != "weights")
        note = {name: self._encode(sections[name], name) for name in names}
        text = json.dumps({"version": VERSION, **note}, separators=(",", ":")).encode()
        c.check(c.library().sgang_state_put_note(self._state, text, len(text)))
        if any(tensor.is_cuda for tensor in self._kept):
            torch.cuda.synchronize()

    def _encode(self, value: Any, path: str) -> Any:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path)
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

    def _seems_frozen(self, tensor: Tensor, name: str) -> bool:
        if isinstance(tensor, nn.Parameter):
            left_out = self._optimized is not None and tensor not in self._optimized
            return left_out or not tensor.requires_grad
        if name.startswith(_WEIGHTS):
            return _is_frozen_weight(tensor)
        # A copy of the model's state_dict(), such as the best so far.
        return name.rpartition("/")[2].replace("_orig_mod.", "") in self._frozen_weights

    def _tensor(self, tensor: Tensor, name: str) -> dict[str, Any]:
        if tensor.is_quantized or tensor.layout != torch.strided:
            raise TypeError(f"cannot save {name}, which is a quantized or sparse tensor")
        frozen = tensor.dtype not in FLOATS or self._seems_frozen(tensor, name)
        if frozen and name.startswith(_WEIGHTS):
            self._frozen_weights.add(name[len(_WEIGHTS) :])
        if first := self._known.get(identity(tensor)):
            if name.startswith(_WEIGHTS):
                alias = _library().sgang_state_put_alias
                c.check(alias(self._state, name.encode(), first["tensor"].encode()))
            return first

        dtype = str(tensor.dtype).split(".")[1]
        entry: dict[str, Any] = {"dtype": dtype, "shape": tensor.shape, "tensor": name}
        self._known[identity(tensor)] = entry
        if tensor.is_cuda:
            entry["gpu"] = True
        # A fused optimizer needs its moments laid out as their parameter is.
        if not tensor.is_contiguous():
            entry["strides"] = torch.empty_like(tensor).stride()
        dense = _dense(tensor if self._from_gpu else tensor.detach().cpu())
        self._kept += [tensor, dense]
        shape = (c_uint64 * tensor.dim())(*tensor.shape)
        values = shape, len(shape), buffer_of(dense, as_bytes=frozen)
        if frozen:
            entry["frozen"] = True
            kind = SAFETENSORS_TYPES.get(dtype, dtype).encode()
            c.check(_library().sgang_state_put_frozen(self._state, name.encode(), kind, *values))
        else:
            c.check(c.library().sgang_state_put(self._state, name.encode(), *values))
        return entry


class Reader:
    def __init__(self, state: int) -> None:
        self.state = state
        address, size = c_void_p(), c_uint64()
        c.check(c.library().sgang_state_get_note(state, address, size))
        try:
            self._note = json.loads(ctypes.string_at(address, size.value))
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

    def _values_in(self, memory: Any, dtype: torch.dtype, frozen: bool) -> Tensor:
        return torch.frombuffer(memory, dtype=dtype if frozen else torch.float32)

    def _tensor(self, entry: dict[str, Any], borrow: bool) -> Tensor:
        dtype, shape = getattr(torch, entry["dtype"]), entry["shape"]
        address, count = c_void_p(), c_uint64()
        frozen = entry.get("frozen", False)
        get = _library().sgang_state_get_frozen if frozen else c.library().sgang_state_get
        c.check(get(self.state, entry["tensor"].encode(), address, count))
        if not count.value or not address.value:
            return torch.empty(shape, dtype=dtype)
        memory = ((c_uint8 if frozen else c_float) * count.value).from_address(address.value)
        values = self._values_in(memory, dtype, frozen).view(shape)
        if borrow:
            return values
        device = "cuda" if entry.get("gpu") and torch.cuda.is_available() else "cpu"
        strides = entry.get("strides", values.stride())
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(values)
