"""Passes PyTorch's tensors to the library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from sgang import _library as c
from sgang import _named
from sgang._group import group, size

TYPES = {
    torch.uint8: c.BYTE,
    torch.int32: 1,
    torch.int64: 2,
    torch.float16: 3,
    torch.bfloat16: 4,
    torch.float32: c.FLOAT32,
    torch.float64: 6,
}


def buffer_of(tensor: Tensor, as_bytes: bool = False) -> c.Buffer:
    """The memory of a dense tensor."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"sgang takes CPU and CUDA tensors, not one on {tensor.device}")
    count = tensor.numel() * (tensor.element_size() if as_bytes else 1)
    kind = c.BYTE if as_bytes else TYPES[tensor.dtype]
    return c.Buffer(tensor.data_ptr(), count, kind, tensor.is_cuda)


def stream_of(device: torch.device) -> int | None:
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else None


def require_own_device(tensor: Tensor) -> None:
    if tensor.is_cuda and tensor.device.index != group().gpu and size() > 1:
        raise ValueError(
            f"a tensor is on {tensor.device}, which is not this rank's GPU; "
            "call torch.cuda.set_device(sgang.local_rank()) first"
        )


def broadcast_in_step(ranks: c_void_p, tensor: Tensor) -> int:
    """Sends a CPU tensor from rank 0, in order with a step's own operations. Returns a status."""
    ticket, library = c_uint64(), c.library()
    status = library.sgang_start(ranks, c.BROADCAST, buffer_of(tensor), 0, 0, None, ticket)
    return int(status or library.sgang_wait(ranks, ticket))


def _operand(tensor: Tensor, dtype: torch.dtype) -> _named.Operand:
    """A type that the library lacks travels as bytes, in one more dimension."""
    require_own_device(tensor)
    as_bytes = tensor.dtype not in TYPES
    shape = (*tensor.shape, tensor.element_size()) if as_bytes else tensor.shape
    label = str(dtype).removeprefix("torch.").encode()
    extents = (c_uint64 * len(shape))(*shape)
    return _named.Operand(buffer_of(tensor, as_bytes), label, extents, len(shape))


class TensorRequest(_named.Request):
    """A named operation on contiguous tensors. It can be started again on other tensors of the
    same types and shapes.

    `dtypes` are the types that the ranks must agree on, where the tensors were converted from
    others.
    """

    def __init__(
        self,
        collective: int,
        name: str | None,
        members: Sequence[int],
        tensors: Sequence[Tensor],
        dtypes: Sequence[torch.dtype] = (),
        reduction: int = _named.SUM,
        factors: tuple[float, float] = (1, 1),
        root: int = 0,
        splits: Sequence[int] = (),
    ) -> None:
        operands = list(map(_operand, tensors, dtypes or [each.dtype for each in tensors]))
        super().__init__(collective, name, members, operands, reduction, factors, root, splits)
        self._buffers = [each.values for each in self._operands]
        self._gpu = next((each.device for each in tensors if each.is_cuda), None)

    def start(
        self, tensors: Sequence[Tensor], then: Callable[[_named.Handle], Any]
    ) -> _named.Handle:
        for buffer, tensor in zip(self._buffers, tensors):
            buffer.data = tensor.data_ptr()
        if self._gpu is not None:
            self._request.stream = stream_of(self._gpu)
        return super().start(tensors, then)


def received(handle: _named.Handle, index: int, members: int) -> tuple[Tensor, list[int]]:
    """The result of a finished allgather or alltoall, and the number of rows from each rank."""
    library, operation = _named.library(), handle.operation
    rows, own = (c_uint64 * members)(), handle.tensors[index]
    c.check(library.sgang_named_rows(operation, index, rows, members))
    result = own.new_empty((sum(rows), *own.shape[1:]))
    into, stream = buffer_of(result, as_bytes=True), stream_of(result.device)
    c.check(library.sgang_named_result(group().handle, operation, index, into, stream))
    return result, list(rows)
