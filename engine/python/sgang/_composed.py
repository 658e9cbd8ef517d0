"""Horovod's collectives that are made of several operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgang import _collectives as basic
from sgang import _library as c
from sgang._collectives import Average, Compression, Differentiable, Handle, Op, Waitable
from sgang._group import rank, size


class _Later(NamedTuple):
    wait: Callable[[], Any]


def _own_rows(tensor: Tensor) -> Tensor:
    return tensor.tensor_split(size())[rank()].clone()


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compression = Compression.none,
    op: Op = Average,
    **factors: float,
) -> Tensor:
    """This rank's rows of an allreduce. The first ranks get those that are left over."""
    return _own_rows(basic.allreduce(tensor, None, name, compression, op, **factors))


def reducescatter_async(
    tensor: Tensor, name: str | None = None, op: Op = Average, **factors: float
) -> Waitable:
    handle = basic.allreduce_async(tensor, op=op, **factors)
    return _Later(lambda: _own_rows(handle.wait()))


def _exchange(tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
    result = tensor.new_empty((sum(received), *tensor.shape[1:]))
    outgoing, incoming = tensor.detach().contiguous().split(sent), result.split(received)
    incoming[rank()].copy_(outgoing[rank()])
    handles = [
        Handle(verb, parts[peer], lambda: result, root=peer)
        for peer in range(size())
        for verb, parts in ((c.RECEIVE, incoming), (c.SEND, outgoing))
        if peer != rank() and parts[peer].numel()
    ]
    for handle in handles:
        handle.wait()
    return result


def alltoall(
    tensor: Tensor, splits: Tensor | Sequence[int] | None = None, name: str | None = None
) -> Any:
    """Sends each rank so many rows, by default an equal share. With `splits`, it also returns how
    many came from each."""
    sent = [len(tensor) // size()] * size() if splits is None else [int(each) for each in splits]
    if len(sent) != size() or sum(sent) != len(tensor) or min(sent) < 0:
        raise ValueError(f"cannot split {len(tensor)} rows among {size()} ranks as {sent}")
    counts = basic.allgather(torch.tensor([sent], dtype=torch.int32))[:, rank()].contiguous()
    received = counts.tolist()
    result = Differentiable.apply(
        tensor,
        lambda value: _exchange(value, sent, received),
        lambda gradient: _exchange(gradient, received, sent),
    )
    return result if splits is None else (result, counts)


def alltoall_async(*args: Any, **kwargs: Any) -> Waitable:
    """It is done when it returns."""
    result = alltoall(*args, **kwargs)
    return _Later(lambda: result)


def _grouped(operation: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda tensors, *args, **kwargs: [operation(each, *args, **kwargs) for each in tensors]


def _grouped_async(start: Callable[..., Waitable]) -> Callable[..., Waitable]:
    def start_all(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Waitable:
        handles = [start(each, *args, **kwargs) for each in tensors]
        return _Later(lambda: [handle.wait() for handle in handles])

    return start_all


grouped_allreduce = _grouped(basic.allreduce)
grouped_allreduce_ = _grouped(basic.allreduce_)
grouped_allreduce_async = _grouped_async(basic.allreduce_async)
grouped_allreduce_async_ = _grouped_async(basic.allreduce_async_)
grouped_allgather = _grouped(basic.allgather)
grouped_allgather_async = _grouped_async(basic.allgather_async)
grouped_reducescatter = _grouped(reducescatter)
grouped_reducescatter_async = _grouped_async(reducescatter_async)
