"""Small state as bytes.

The format is pickle's, for its speed, but only the functions of this module can be named in it. So
reading a checkpoint cannot run other code.
"""

from __future__ import annotations

import collections
import ctypes
import io
import pathlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# A tensor of this size is not copied at every step. It goes with the weights.
LARGE_BYTES = 256 << 10


class UnsupportedError(TypeError):
    """State that cannot be rescued exactly."""


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedError) else f"sgang has met {error!r}"


def memory_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the host, which the caller must keep."""
    size = tensor.numel() * tensor.element_size()
    if size == 0:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")


def on_host(tensor: Tensor) -> Tensor:
    if tensor.is_quantized or tensor.layout != torch.strided:
        raise UnsupportedError("a tensor is quantized or sparse")
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    # One that wraps others has no memory of its own.
    if type(dense) is not Tensor and (
        dense.data_ptr() == 0 or hasattr(dense, "__tensor_flatten__")
    ):
        raise UnsupportedError(f"it has a {type(dense).__name__}, which cannot be saved")
    return dense


def device_named(kind: str) -> torch.device:
    """A rank may get another GPU than it had."""
    return torch.device(kind if kind != "cuda" or torch.cuda.is_available() else "cpu")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _dtype(name: str) -> torch.dtype:
    found = getattr(torch, name)
    if not isinstance(found, torch.dtype):
        raise pickle.UnpicklingError(f"{name} is not a type of tensor")
    return found


def _tensor(dtype: str, shape: tuple[int, ...], content: bytes, device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=_dtype(dtype), device="cpu")
    memory_of(tensor)[:] = content
    return tensor.to(device_named(device))


def _large(number: int) -> Tensor:
    raise pickle.UnpicklingError("a large tensor has no place here")


def _array(dtype: str, shape: tuple[int, ...] | None, content: bytes) -> Any:
    import numpy

    values = numpy.frombuffer(content, dtype=dtype)
    return values[0] if shape is None else values.reshape(shape).copy()


def _torch_generator(device: str, state: Tensor) -> torch.Generator:
    generator = torch.Generator(device_named(device))
    generator.set_state(state)
    return generator


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _numpy_generator(state: dict[str, Any], legacy: bool) -> Any:
    import numpy

    kinds = {kind.__name__: kind for kind in numpy.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    if legacy:
        old = numpy.random.RandomState(bits)
        old.set_state(state)
        return old
    bits.state = state
    return numpy.random.Generator(bits)


def _container(kind: str, *arguments: Any) -> Any:
    kinds: dict[str, Callable[..., Any]] = {
        "dict": dict,
        "list": list,
        "tuple": tuple,
        "range": range,
        "complex": complex,
        "bytearray": bytearray,
        "Size": torch.Size,
        "Path": pathlib.Path,
        "Counter": collections.Counter,
        "OrderedDict": collections.OrderedDict,
        "deque": collections.deque,
    }
    return kinds[kind](*arguments)


def _default_dict(factory: str, items: dict[Any, Any]) -> Any:
    return collections.defaultdict(_FACTORIES[factory], items)


_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(_dtype, _tensor, _large, _array, _container, _default_dict),
        *(_torch_generator, _python_generator, _numpy_generator),
    )
}


def _reduce_numpy(numpy: Any, value: Any) -> Any:
    if isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufcSUMm":
        shape = value.shape if isinstance(value, numpy.ndarray) else None
        return _array, (value.dtype.str, shape, value.tobytes())
    if isinstance(value, numpy.random.RandomState):
        return _numpy_generator, (value.get_state(legacy=False), True)
    if isinstance(value, numpy.random.Generator):
        return _numpy_generator, (value.bit_generator.state, False)
    return None


def _reduce(value: Any) -> Any:
    kind = type(value)
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        return _default_dict, (value.default_factory.__name__, dict(value))
    if kind in (collections.Counter, collections.OrderedDict):
        return _container, (kind.__name__, dict(value))
    if kind is collections.deque:
        return _container, ("deque", list(value), value.maxlen)
    if kind is range:
        return _container, ("range", value.start, value.stop, value.step)
    if kind is complex:
        return _container, ("complex", value.real, value.imag)
    if kind is bytearray:
        return _container, ("bytearray", bytes(value))
    if kind is torch.Size:
        return _container, ("Size", list(value))
    if kind is torch.dtype:
        return _dtype, (type_name(value),)
    if isinstance(value, pathlib.Path):
        return _container, ("Path", str(value))
    if isinstance(value, Mapping):
        return _container, ("dict", dict(value))
    if isinstance(value, torch.Generator):
        return _torch_generator, (value.device.type, value.get_state())
    if kind is random.Random:
        return _python_generator, (value.getstate(),)
    numpy = sys.modules.get("numpy")
    if reduced := numpy and _reduce_numpy(numpy, value):
        return reduced
    raise UnsupportedError(f"it holds a {kind.__name__}, which cannot be saved")


class _Pickler(pickle.Pickler):
    large: list[Tensor] | None = None

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if type(value) is types.FunctionType and _FUNCTIONS.get(value.__name__) is value:
                return NotImplemented
            return _reduce(value)
        if hasattr(value, "_local_tensor"):
            raise UnsupportedError("it holds a DTensor that is not in a model or an optimizer")
        if self.large is not None and value.numel() * value.element_size() >= LARGE_BYTES:
            self.large.append(value)
            return _large, (len(self.large) - 1,)
        dense = on_host(value)
        content = bytes(memory_of(dense))
        return _tensor, (type_name(value.dtype), tuple(value.shape), content, value.device.type)


class _Unpickler(pickle.Unpickler):
    large: Callable[[int], Tensor] = staticmethod(_large)

    def find_class(self, module: str, name: str) -> Any:
        if module != __name__ or name not in _FUNCTIONS:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return self.large if name == "_large" else _FUNCTIONS[name]


def encode(value: Any, large: list[Tensor] | None = None) -> bytes:
    """With `large`, large tensors are put in that list, and only their places are encoded."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=4)
    pickler.large = large
    pickler.dump(value)
    return file.getvalue()


def decode(content: bytes, large: Callable[[int], Tensor] = _large) -> Any:
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.large = large
    return unpickler.load()


class _StrictPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_weight = isinstance(value, torch.nn.Parameter) or (
            isinstance(value, Tensor) and value.requires_grad
        )
        if is_weight or (isinstance(value, Mapping) and type(value).__module__ != "collections"):
            raise UnsupportedError
        return super().reducer_override(value)


def is_plain(value: Any) -> bool:
    """Whether what its bytes give can take its place."""
    pickler = _StrictPickler(io.BytesIO(), protocol=4)
    pickler.large = []
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True
