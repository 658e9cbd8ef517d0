"""Starts Horovod's collectives on lists of any tensors, and makes their results."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgang import _group, _named
from sgang._group import UsageError
from sgang._named import Handle
from sgang._process_sets import ProcessSet, members, root_in_group
from sgang._tensors import TYPES, TensorRequest, received


class Op(enum.IntEnum):
    """With Horovod's numbers."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


REDUCTIONS = {
    Op.Average: _named.AVERAGE,
    Op.Sum: _named.SUM,
    Op.Min: _named.MIN,
    Op.Max: _named.MAX,
    Op.Product: _named.PRODUCT,
}
Factors = tuple[float, float]


def choose_op(op: int | None, average: bool | None = None) -> Op:
    if op is None:
        return Op.Average if average is None or average else Op.Sum
    if average is not None:
        raise UsageError("give op or average, not both")
    if op == Op.Adasum:
        raise NotImplementedError("sgang has no Adasum; use Average")
    if op not in REDUCTIONS:
        raise UsageError(f"op is Average, Sum, Min, Max or Product, not {op!r}")
    return Op(op)


def _dense(tensor: Tensor, copy: bool = False, on_host: bool = False) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a collective takes tensors, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise UsageError("this takes dense tensors; call to_dense(), or sparse_allreduce_async()")
    work = tensor.detach().resolve_conj().resolve_neg()
    # Alone, the library has not opened a GPU.
    if work.is_cuda and (on_host or _group.size() == 1):
        return work.contiguous().cpu()
    return work.clone(memory_format=torch.contiguous_format) if copy else work.contiguous()


def _summand(tensor: Tensor, op: Op, factors: Factors, copy: bool) -> Tensor:
    """The tensor in a type, and on a device, that the library can reduce it in."""
    work = _dense(tensor, copy, on_host=op is Op.Product)
    if work.is_complex() and op in (Op.Sum, Op.Average):
        work = torch.view_as_real(work)
    elif work.dtype in (torch.bool, torch.int8, torch.int16):
        work = work.to(torch.int32)
    if work.dtype not in TYPES:
        raise UsageError(f"sgang cannot take the {op.name} of {tensor.dtype}")
    scaled = op is Op.Average or factors != (1, 1)
    return work.cpu() if work.is_cuda and scaled and not work.is_floating_point() else work


def _deliver(work: Tensor, like: Tensor, in_place: bool) -> Tensor:
    if like.is_complex() and not work.is_complex():
        work = torch.view_as_complex(work)
    if not in_place:
        return work.to(like.device, like.dtype)
    if work.data_ptr() != like.data_ptr():
        like.detach().copy_(work)
    return like


def _one_or_all(results: Sequence[Tensor], grouped: bool) -> Any:
    return tuple(results) if grouped else results[0]


def _listed(given: Any, grouped: bool) -> list[Tensor]:
    if grouped and (isinstance(given, Tensor) or not (given := list(given))):
        raise UsageError("a grouped operation takes a list of one or more tensors")
    return list(given) if grouped else [given]


def _dtypes(tensors: Sequence[Tensor]) -> list[torch.dtype]:
    return [each.dtype for each in tensors]


def start_allreduce(
    given: Any,
    name: str | None,
    op: Op,
    factors: Factors,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
    grouped: bool = False,
) -> Handle:
    ranks, tensors = members(process_set), _listed(given, grouped)
    work = [_summand(each, op, factors, copy=not in_place) for each in tensors]

    def finish(_: Handle) -> Any:
        return _one_or_all([_deliver(*pair, in_place) for pair in zip(work, tensors)], grouped)

    request = TensorRequest(
        _named.ALLREDUCE, name, ranks, work, _dtypes(tensors), REDUCTIONS[op], factors
    )
    return request.start(work, finish)


def start_reducescatter(
    given: Any,
    name: str | None,
    op: Op,
    factors: Factors,
    process_set: ProcessSet,
    *,
    grouped: bool = False,
) -> Handle:
    ranks, tensors = members(process_set), _listed(given, grouped)
    work = [_summand(each, op, factors, copy=True) for each in tensors]
    if any(each.dim() == 0 for each in tensors):
        raise UsageError("reducescatter needs a tensor with at least one dimension")
    count, place = process_set.size(), process_set.rank()

    def finish(_: Handle) -> Any:
        own = [each.tensor_split(count)[place].clone() for each in work]
        return _one_or_all([_deliver(*pair, False) for pair in zip(own, tensors)], grouped)

    dtypes = _dtypes(tensors)
    request = TensorRequest(
        _named.REDUCE_SCATTER, name, ranks, work, dtypes, REDUCTIONS[op], factors
    )
    return request.start(work, finish)


def start_allgather(
    given: Any,
    name: str | None,
    process_set: ProcessSet,
    *,
    grouped: bool = False,
    rows: list[list[int]] | None = None,
) -> Handle:
    """For each tensor, `rows` is given the number that came from each rank."""
    ranks, tensors = members(process_set), _listed(given, grouped)
    work = [torch.atleast_1d(_dense(each)) for each in tensors]
    count = len(ranks) or _group.size()

    def finish(handle: Handle) -> Any:
        results, counts = zip(*(received(handle, index, count) for index in range(len(work))))
        if rows is not None:
            rows[:] = counts
        return _one_or_all([_deliver(*pair, False) for pair in zip(results, tensors)], grouped)

    return TensorRequest(_named.ALLGATHER, name, ranks, work).start(work, finish)


def start_broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    *,
    in_place: bool = False,
) -> Handle:
    ranks, root = members(process_set), root_in_group(root_rank)
    work = _dense(tensor, copy=not in_place)
    request = TensorRequest(_named.BROADCAST, name, ranks, [work], root=root)
    return request.start([work], lambda _: _deliver(work, tensor, in_place))


def _rows_for_each(splits: Tensor | Sequence[int] | None, rows: int, count: int) -> list[int]:
    if splits is None or len(splits) == 0:
        if rows % count:
            raise UsageError(
                f"{rows} rows cannot be split equally among {count} ranks; give splits"
            )
        return [rows // count] * count
    values = splits.tolist() if isinstance(splits, Tensor) else splits
    try:
        sent = [operator.index(each) for each in values]
    except TypeError:
        raise UsageError(f"splits are whole numbers, unlike {values}") from None
    if len(sent) != count or min(sent) < 0 or sum(sent) > rows:
        raise UsageError(f"cannot split {rows} rows among {count} ranks as {sent}")
    return sent


def start_alltoall(
    tensor: Tensor, splits: Tensor | Sequence[int] | None, name: str | None, process_set: ProcessSet
) -> Handle:
    ranks, work = members(process_set), _dense(tensor)
    if work.dim() == 0:
        raise UsageError("alltoall needs a tensor with at least one dimension")
    count = len(ranks) or _group.size()
    sent = _rows_for_each(splits, len(work), count)

    def finish(handle: Handle) -> tuple[Tensor, Tensor]:
        result, rows = received(handle, 0, count)
        device = splits.device if isinstance(splits, Tensor) else "cpu"
        return result.to(tensor.device), torch.tensor(rows, dtype=torch.int32, device=device)

    return TensorRequest(_named.ALLTOALL, name, ranks, [work], splits=sent).start([work], finish)
