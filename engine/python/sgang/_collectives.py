"""Horovod's collectives on tensors, with its arguments and its gradients.

A name that ends in `_` works in place. One with `async` in it returns a handle for synchronize().
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sgang._compression import Compression
from sgang._group import UsageError
from sgang._named import Handle
from sgang._operations import (
    Op,
    choose_op,
    start_allgather,
    start_allreduce,
    start_alltoall,
    start_broadcast,
    start_reducescatter,
)
from sgang._process_sets import ProcessSet, global_process_set, rank

Average, Sum, Adasum, Min, Max, Product = Op
# PyTorch 2 warns unless it is told whether to check a sparse tensor.
_UNCHECKED = {"check_invariants": False} if torch.__version__ >= "2" else {}
_OnTensors = Callable[[Sequence[Tensor]], Sequence[Any]]


def synchronize(handle: Handle) -> Any:
    """Waits for an operation, and returns its result or raises its error."""
    return handle.wait()


def poll(handle: Handle) -> bool:
    """Whether synchronize() would return at once."""
    return handle.finished()


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, forward: _OnTensors, backward: _OnTensors, *tensors: Tensor) -> Any:
        context.go_back = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return None, None, *context.go_back(gradients)


def _run(
    tensors: Sequence[Tensor],
    forward: _OnTensors,
    backward: _OnTensors,
    compression: Any = Compression.none,
) -> list[Any]:
    pairs = [compression.compress(each) for each in tensors]
    sent = [tensor for tensor, _ in pairs]
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in sent):
        results = _Differentiable.apply(forward, backward, *sent)
    else:
        results = forward(sent)
    return [compression.decompress(each, context) for each, (_, context) in zip(results, pairs)]


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    factors = prescale_factor, postscale_factor
    return start_allreduce(tensor, name, choose_op(op, average), factors, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    factors = prescale_factor, postscale_factor
    return start_allreduce(
        tensor, name, choose_op(op, average), factors, process_set, in_place=True
    )


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return allreduce_async_(tensor, average, name, op, *factors, process_set).wait()


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """A new tensor: the ranks' mean, unless `op` says otherwise."""
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, name, compression, op, *factors, process_set)[0]


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    factors = prescale_factor, postscale_factor
    return start_allreduce(
        tensors, name, choose_op(op, average), factors, process_set, grouped=True
    )


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    factors = prescale_factor, postscale_factor
    op = choose_op(op, average)
    return start_allreduce(tensors, name, op, factors, process_set, in_place=True, grouped=True)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce_async_(tensors, average, name, op, *factors, process_set).wait()


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    factors = prescale_factor, postscale_factor

    def forward(values: Sequence[Tensor]) -> Any:
        return grouped_allreduce_async(values, average, name, op, *factors, process_set).wait()

    def backward(gradients: Sequence[Tensor]) -> Any:
        return grouped_allreduce(
            gradients, average, None, Compression.none, op, *factors, process_set
        )

    return _run(tensors, forward, backward, compression)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits for the result, which holds the entries of all ranks."""
    if (op := choose_op(op)) not in (Average, Sum):
        raise UsageError(f"a sparse allreduce takes Average or Sum, not {op.name}")
    if not tensor.is_sparse:
        raise UsageError("sparse_allreduce_async takes a sparse COO tensor")
    # The last has no values. It is there so that the ranks' shapes are compared.
    parts = tensor._indices().t(), tensor._values(), torch.empty(0, *tensor.shape, device="cpu")
    handle = grouped_allgather_async(parts, name, process_set)
    count = process_set.size()

    def finish() -> Tensor:
        indices, values, _ = handle.wait()
        values = values / count if op is Average else values
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, **_UNCHECKED)

    return finish


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    return start_allgather(tensor, name, process_set)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """The ranks' tensors, joined along the first dimension, in which they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    return start_allgather(tensors, name, process_set, grouped=True)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    rows: list[list[int]] = []
    shapes: list[torch.Size] = []

    def forward(values: Sequence[Tensor]) -> Any:
        handle = start_allgather(values, name, process_set, grouped=True, rows=rows)
        shapes.extend(each.shape for each in values)
        return handle.wait()

    def backward(gradients: Sequence[Tensor]) -> Any:
        means, place = grouped_allreduce(gradients, process_set=process_set), process_set.rank()
        return [
            mean.split(counts)[place].reshape(shape)
            for mean, counts, shape in zip(means, rows, shapes)
        ]

    return tuple(_run(tensors, forward, backward))


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    return start_broadcast(tensor, root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    return start_broadcast(tensor, root_rank, name, process_set, in_place=True)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    return broadcast_async_(tensor, root_rank, name, process_set).wait()


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def forward(values: Sequence[Tensor]) -> Any:
        return [broadcast_async(values[0], root_rank, name, process_set).wait()]

    def backward(gradients: Sequence[Tensor]) -> Any:
        return [allreduce(gradients[0], process_set=process_set) * int(rank() == root_rank)]

    return _run([tensor], forward, backward)[0]


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Its result is the rows, and how many came from each rank."""
    return start_alltoall(tensor, splits, name, process_set)


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends each rank so many rows, by default an equal share. With `splits`, it also returns how
    many came from each."""
    received: list[Tensor] = []

    def forward(values: Sequence[Tensor]) -> Any:
        rows, counts = alltoall_async(values[0], splits, name, process_set).wait()
        received.append(counts)
        return [rows]

    def backward(gradients: Sequence[Tensor]) -> Any:
        return alltoall(gradients[0], received[0], process_set=process_set)[:1]

    result = _run([tensor], forward, backward)[0]
    return result if splits is None else (result, received[0])


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    factors = prescale_factor, postscale_factor
    return start_reducescatter(tensor, name, choose_op(op), factors, process_set)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of an allreduce. The first ranks get those that are left over."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], name, compression, op, process_set, *factors)[0]


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    factors = prescale_factor, postscale_factor
    return start_reducescatter(tensors, name, choose_op(op), factors, process_set, grouped=True)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    op, factors = choose_op(op), (prescale_factor, postscale_factor)

    def forward(values: Sequence[Tensor]) -> Any:
        return grouped_reducescatter_async(values, name, op, process_set, *factors).wait()

    def backward(gradients: Sequence[Tensor]) -> Any:
        if op not in (Average, Sum):
            raise NotImplementedError(f"reducescatter has no gradient for {Op(op).name}")
        for factor in (len(process_set.ranks) if op is Sum else 1, *factors):
            gradients = gradients if factor == 1 else [each * factor for each in gradients]
        return grouped_allgather(gradients, process_set=process_set)

    return _run(tensors, forward, backward, compression)
