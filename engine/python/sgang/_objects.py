"""Horovod's collectives on objects, and on the state of models and optimizers."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping
from ctypes import string_at
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sgang._collectives import broadcast_, broadcast_async_
from sgang._group import UsageError
from sgang._library import Error
from sgang._operations import start_allgather
from sgang._optimizer import Distributed, has_made_up_state, note_made_up_state
from sgang._pickling import dumps
from sgang._process_sets import ProcessSet, global_process_set, rank

T = TypeVar("T")


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _bytes_of(tensor: Tensor) -> bytes:
    return string_at(tensor.data_ptr(), tensor.numel())


def _broadcast_bytes(data: bytes, root_rank: int, name: str | None, ranks: ProcessSet) -> bytes:
    length = torch.tensor(len(data), device="cpu")
    broadcast_(length, root_rank, name and f"{name}.length", ranks)
    is_root = rank() == root_rank
    values = _tensor_of(data) if is_root else length.new_empty(int(length), dtype=torch.uint8)
    broadcast_(values, root_rank, name and f"{name}.bytes", ranks)
    return data if is_root else _bytes_of(values)


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    is_root = rank() == root_rank
    data = _broadcast_bytes(dumps(obj) if is_root else b"", root_rank, name, process_set)
    return obj if is_root else pickle.loads(data)


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    lengths: list[list[int]] = []
    data = start_allgather(_tensor_of(dumps(obj)), name, process_set, rows=lengths).wait()
    return [pickle.loads(_bytes_of(part)) for part in data.split(lengths[0])]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Takes a state_dict(), pairs of a name and a tensor, or tensors."""
    if isinstance(params, (Tensor, str)) or not isinstance(params, Iterable):
        raise UsageError(f"broadcast_parameters takes a state_dict(), not {type(params).__name__}")
    entries = params.items() if isinstance(params, Mapping) else params
    named = [each if isinstance(each, tuple) else (None, each) for each in entries]
    for name, value in named:
        if not isinstance(value, Tensor):
            raise UsageError(f"{name or 'an entry'} is no tensor; send it with broadcast_object()")
    handles = [
        broadcast_async_(tensor, root_rank, name if name is None else str(name), process_set)
        for name, tensor in named
    ]
    for handle in handles:
        handle.wait()


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _step_with_zeros(optimizer: torch.optim.Optimizer, model: nn.Module | None) -> None:
    """Horovod has an optimizer make its state in this way. The step counts, as in Adam's
    corrections, so a run ends with Horovod's weights only if it is taken."""
    sparse = {
        id(module.weight)
        for module in (model.modules() if model is not None else ())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in _parameters(optimizer):
        if not parameter.requires_grad:
            continue
        is_sparse = isinstance(optimizer, torch.optim.SparseAdam) or (
            isinstance(optimizer, torch.optim.SGD) and id(parameter) in sparse
        )
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
    own: Any = super(Distributed, optimizer) if isinstance(optimizer, Distributed) else optimizer
    own.step()


def _take_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in options.items():
        if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
            group[key].detach().copy_(value)
        else:
            group[key] = value


def _broadcast_state(optimizer: torch.optim.Optimizer, root_rank: int, ranks: ProcessSet) -> None:
    parameters, file = _parameters(optimizer), io.BytesIO()
    if rank() == root_rank:
        torch.save([optimizer.state.get(each) for each in parameters], file)
    data = _broadcast_bytes(file.getvalue(), root_rank, None, ranks)
    if rank() == root_rank:
        return
    gpu = next((each.device.index for each in parameters if each.is_cuda), None)

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or gpu is None else storage.cuda(gpu)

    states = torch.load(io.BytesIO(data), place, weights_only=False)
    for parameter, state in zip(parameters, states):
        if state is None:
            optimizer.state.pop(parameter, None)
        else:
            optimizer.state[parameter] = state


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's options and state. `model` tells which gradients are sparse.

    The groups stay the same objects, since a scheduler may hold them through the plain optimizer.
    """
    groups = optimizer.param_groups
    counts = [len(group["params"]) for group in groups]
    layouts = allgather_object(counts, process_set=process_set)
    if any(layout != counts for layout in layouts):
        raise Error(f"the ranks' optimizers differ in the parameters of each group: {layouts}")
    own = [{key: each for key, each in group.items() if key != "params"} for group in groups]
    options, has_state, is_made_up = broadcast_object(
        (own, bool(optimizer.state), has_made_up_state(optimizer)), root_rank, None, process_set
    )
    if rank() != root_rank:
        for group, its_options in zip(groups, options):
            _take_options(group, its_options)
    if not has_state and not isinstance(optimizer, torch.optim.LBFGS):
        optimizer.state.clear()
        _step_with_zeros(optimizer, model)
    _broadcast_state(optimizer, root_rank, process_set)
    note_made_up_state(optimizer, is_made_up or not has_state)
