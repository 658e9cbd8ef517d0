"""What sgang.Run cannot train as plain PyTorch would, as far as its arguments show that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils import data

from sgang._batch_norm import SyncBatchNorm
from sgang._optimizer import Distributed
from sgang._run.stream_attributes import is_hugging_face, parts_of_stream

_SUMS_ITSELF = "sgang.Run sums the gradients itself; give it the plain model and optimizer"
_SHARDED = (
    "sgang.Run needs the whole model on every rank, and {}; give it the plain model, or run the "
    "script without sgang.Run"
)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# By name, since these need not be imported or installed.
_WRAPPERS = {"DistributedDataParallel", "ReplicateModule", "DDP", "_DistributedOptimizer"}
_SHARDERS = {
    "FSDPModule",
    "FullyShardedDataParallel",
    "DeepSpeedEngine",
    "ZeroRedundancyOptimizer",
    "DTensor",
    "ShardedTensor",
}


def _kinds(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def one_model(given: Any) -> nn.Module:
    if isinstance(given, Mapping):
        return nn.ModuleDict({name: one_model(each) for name, each in given.items()})
    if isinstance(given, (list, tuple)):
        return nn.ModuleList(map(one_model, given))
    if not isinstance(given, nn.Module):
        raise TypeError("sgang.Run takes a model, an optimizer and a DataLoader, in that order")
    # Not getattr(), which PEFT passes on to the model inside it.
    return given._modules.get("_orig_mod", given)


def all_holders(optimizers: Any, others: Sequence[Any]) -> list[Any]:
    optimizers = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError("sgang.Run takes a model, an optimizer and a DataLoader, in that order")
    holders = {id(each): each for each in (*optimizers, *others) if each is not None}
    for holder in holders.values():
        if not isinstance(holder, dict) and not hasattr(holder, "load_state_dict"):
            raise TypeError(
                f"sgang.Run cannot save a {type(holder).__name__}; it takes dicts, and objects "
                "with state_dict() and load_state_dict()"
            )
    return list(holders.values())


def check_models(holders: Sequence[Any]) -> None:
    modules = [each for one in holders if isinstance(one, nn.Module) for each in one.modules()]
    parameters = [each for module in modules for each in module.parameters(recurse=False)]
    for each in {type(one): one for one in (*holders, *modules, *parameters)}.values():
        if sharders := sorted(_kinds(each) & _SHARDERS):
            raise TypeError(_SHARDED.format(f"this one is sharded, with {sharders[0]}"))
        if _kinds(each) & _WRAPPERS or isinstance(each, Distributed):
            raise TypeError(_SUMS_ITSELF)
        if isinstance(each, (SyncBatchNorm, nn.SyncBatchNorm)):
            raise TypeError("sgang.Run cannot have collectives in a pass; use plain batch norm")
        if isinstance(each, nn.parameter.UninitializedParameter):
            raise TypeError("the model has a lazy layer; run one batch through it before sgang.Run")
    if any(getattr(each, "max_norm", None) and isinstance(each, _EMBEDDINGS) for each in modules):
        raise TypeError(
            "an embedding with max_norm changes only the rows that its own rank looks up; drop "
            "max_norm, and call weight.data.renorm_() after each update"
        )
    if any(each.is_meta or hasattr(each, "ds_id") for each in parameters):
        raise TypeError(_SHARDED.format("some of its parameters have no values"))


def _check_stream(loader: Any) -> None:
    if "IterDataPipe" in _kinds(loader.dataset):
        raise TypeError("sgang.Run cannot resume a DataPipe; give it a plain IterableDataset")
    if getattr(loader, "next_iter_state", None):
        raise TypeError("sgang.Run resumes the loader itself; drop its load_state_dict()")
    for _, each in parts_of_stream(loader.dataset):
        by_node = is_hugging_face(each) and getattr(each, "_distributed", None)
        if (by_node and by_node.world_size > 1) or "IterableDatasetShard" in _kinds(each):
            raise TypeError(
                "sgang.Run shares out each batch itself; drop "
                f"{'split_dataset_by_node()' if by_node else 'the IterableDatasetShard'}, and give "
                "the loader the batch size of all ranks together"
            )


def check_loader(loader: Any) -> None:
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"sgang.Run takes a DataLoader, not a {type(loader).__name__}")
    if loader.batch_sampler is None:
        raise TypeError(
            "sgang.Run shares out the samples of each batch; let the data set give single samples, "
            "and give the loader a batch_size"
        )
    if isinstance(loader.dataset, data.IterableDataset):
        return _check_stream(loader)
    for sampler in (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, data.DistributedSampler) or "BatchSamplerShard" in _kinds(sampler):
            raise TypeError(
                f"sgang.Run shares out each batch itself; drop the {type(sampler).__name__}, and "
                "give the loader the batch size of all ranks together"
            )
    if not len(loader):
        raise ValueError("the loader has no batch")
