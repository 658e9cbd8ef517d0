"""Horovod's collectives. Every rank calls the same ones in the same order; names are ignored."""

from __future__ import annotations

import enum
import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from ctypes import c_uint64, string_at
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from sgang import _library as c
from sgang._group import group, rank, size

T = TypeVar("T")


class Op(enum.Enum):
    Sum = 0
    Min = 1
    Max = 2
    Average = 3
    Adasum = 4


Sum, Min, Max, Average, Adasum = Op.Sum, Op.Min, Op.Max, Op.Average, Op.Adasum


class Compression(enum.Enum):
    """The type that float32 and float64 travel as."""

    none = None
    fp16 = torch.float16
    bf16 = torch.bfloat16

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        wide = tensor.dtype in (torch.float32, torch.float64)
        return tensor.to(self.value) if wide and self.value else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Handle:
    """An operation on `tensor`, in place. `then` makes the result of it."""

    def __init__(
        self, verb: int, tensor: Tensor, then: Callable[[], Tensor], op: Op = Sum, root: int = 0
    ) -> None:
        ranks = group()
        if ranks.obstacle:
            raise c.Broken(ranks.obstacle)
        ranks.require_own(tensor.device)
        self._tensor, self._then = tensor, then
        self._ticket = c_uint64()
        self._result: Tensor | None = None
        buffer = c.buffer_of(tensor, as_bytes=verb != c.ALLREDUCE)
        stream = c.stream_of(tensor.device)
        c.check(
            c.library().sgang_start(
                ranks.handle, verb, buffer, op.value, root, stream, self._ticket
            )
        )
        ranks.in_use.add(self)

    def wait(self) -> Tensor:
        if self._result is None:
            c.check(c.library().sgang_wait(group().handle, self._ticket))
            group().in_use.remove(self)
            with torch.no_grad():
                self._result = self._then()
        return self._result


class Waitable(Protocol):
    def wait(self) -> Any: ...


def synchronize(handle: Waitable) -> Any:
    """The result of an operation whose name has `async` in it."""
    return handle.wait()


def poll(handle: Waitable) -> bool:
    """Waits for the operation, so it is always true."""
    handle.wait()
    return True


def choose_op(average: bool | None, op: Op | None) -> Op:
    if average is not None and op is not None:
        raise ValueError("give op or average, not both")
    if op is Adasum:
        raise NotImplementedError("sgang has no Adasum; use Average")
    return op or (Sum if average is False else Average)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        raise TypeError("sgang takes dense tensors; call to_dense() first")
    return tensor.detach().contiguous()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _back_into(tensor: Tensor, work: Tensor) -> Tensor:
    if work.data_ptr() != tensor.data_ptr():
        tensor.copy_(work)
    return tensor


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """In place, and with no copy if the tensor is contiguous."""
    op = choose_op(average, op)
    work = _dense(tensor)
    if work.is_complex():
        work = torch.view_as_real(work)
    elif work.dtype not in c.TYPES:
        work = work.to(torch.int32)
    if prescale_factor != 1:
        work.copy_(work * prescale_factor)
    ranks = size()

    def finish() -> Tensor:
        if op is Average:
            work.div_(ranks, rounding_mode=None if work.is_floating_point() else "floor")
        if postscale_factor != 1:
            work.copy_(work * postscale_factor)
        return _back_into(tensor, torch.view_as_complex(work) if tensor.is_complex() else work)

    return Handle(c.ALLREDUCE, work, finish, Sum if op is Average else op)


def allreduce_async(tensor: Tensor, *args: Any, **kwargs: Any) -> Handle:
    return allreduce_async_(_copy(tensor), *args, **kwargs)


def allreduce_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return allreduce_async_(tensor, *args, **kwargs).wait()


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Any, backward: Any) -> Any:
        context.go_back = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.go_back(gradient), None, None


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compression = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """A new tensor: the ranks' mean, unless `op` says otherwise. Gradients pass through it."""

    def reduce(value: Tensor) -> Tensor:
        sent, dtype = compression.compress(value)
        sent = _copy(sent) if sent is value else sent
        return allreduce_(sent, average, name, op, prescale_factor, postscale_factor).to(dtype)

    return Differentiable.apply(tensor, reduce, reduce)


def _lengths(tensor: Tensor) -> list[int]:
    """Each rank's first dimension."""
    rest = hash((*tensor.shape[1:], tensor.element_size()))
    lengths, rests = _gather(torch.tensor([[len(tensor), rest]]), [1] * size()).wait().t().tolist()
    if len(set(rests)) > 1:
        raise ValueError(
            "allgather takes tensors of one type that differ only in their first dimension"
        )
    return list(lengths)


def _gather(tensor: Tensor, lengths: list[int]) -> Handle:
    whole = tensor.new_empty((size(), max(lengths), *tensor.shape[1:]))
    whole[rank(), : len(tensor)] = tensor.detach()

    def finish() -> Tensor:
        if min(lengths) == max(lengths):
            return whole.flatten(0, 1)
        return torch.cat([whole[index, :length] for index, length in enumerate(lengths)])

    return Handle(c.ALLGATHER, whole, finish)


def allgather_async(tensor: Tensor, name: str | None = None) -> Handle:
    tensor = torch.atleast_1d(tensor)
    return _gather(tensor, _lengths(tensor))


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """The ranks' tensors, joined along the first dimension, in which they may differ."""
    tensor = torch.atleast_1d(tensor)
    lengths = _lengths(tensor)
    return Differentiable.apply(
        tensor,
        lambda value: _gather(value, lengths).wait(),
        lambda gradient: allreduce(gradient).split(lengths)[rank()],
    )


def broadcast_async_(tensor: Tensor, root_rank: int, name: str | None = None) -> Handle:
    work = _dense(tensor)
    return Handle(c.BROADCAST, work, lambda: _back_into(tensor, work), root=root_rank)


def broadcast_async(tensor: Tensor, root_rank: int, name: str | None = None) -> Handle:
    return broadcast_async_(_copy(tensor), root_rank)


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    return broadcast_async_(tensor, root_rank).wait()


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    return Differentiable.apply(
        tensor,
        lambda value: broadcast_(_copy(value), root_rank),
        lambda gradient: allreduce(gradient) * (rank() == root_rank),
    )


def barrier() -> None:
    nothing = torch.empty(0)
    Handle(c.BARRIER, nothing, lambda: nothing).wait()


def join(device: int = -1) -> int:
    """A barrier. Unlike Horovod's, it cannot stand in for a rank that has run out of batches."""
    barrier()
    return size() - 1


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes_of(tensor: Tensor) -> bytes:
    return string_at(tensor.data_ptr(), tensor.numel())


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    data = pickle.dumps(obj if rank() == root_rank else None)
    length = int(broadcast_(torch.tensor(len(data)), root_rank))
    if rank() == root_rank:
        broadcast_(_tensor_of(data), root_rank)
        return obj
    received: T = pickle.loads(
        _bytes_of(broadcast_(torch.empty(length, dtype=torch.uint8), root_rank))
    )
    return received


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    data = _tensor_of(pickle.dumps(obj))
    lengths = _lengths(data)
    return [pickle.loads(_bytes_of(part)) for part in _gather(data, lengths).wait().split(lengths)]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], root_rank: int
) -> None:
    """Takes a state_dict(), or named_parameters()."""
    named = sorted(params.items()) if isinstance(params, Mapping) else params
    tensors = [each[1] if isinstance(each, tuple) else each for each in named]
    for tensor in tensors:
        broadcast_(tensor, root_rank)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int) -> None:
    file = io.BytesIO()
    if rank() == root_rank:
        torch.save(optimizer.state_dict(), file)
    data = broadcast_object(file.getvalue(), root_rank)
    if rank() != root_rank:
        optimizer.load_state_dict(torch.load(io.BytesIO(data), "cpu", weights_only=False))
