"""PyTorch on sgang: a training loop that survives dead workers, and Horovod's functions.

Importing the package loads neither PyTorch nor sgang's library. Each is loaded on first use.
"""

import importlib as _importlib
import os as _os
import typing as _typing

from sgang._basics import (
    add_process_set,
    barrier,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    join,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    remove_process_set,
    rocm_built,
    shutdown,
)
from sgang._group import is_initialized
from sgang._library import Broken, Error
from sgang._process_sets import ProcessSet, global_process_set, rank, size
from sgang._shield import shield_loaders as _shield_loaders

if _typing.TYPE_CHECKING:
    from sgang._batch_norm import SyncBatchNorm
    from sgang._collectives import (
        Adasum,
        Average,
        Max,
        Min,
        Product,
        Sum,
        allgather,
        allgather_async,
        allreduce,
        allreduce_,
        allreduce_async,
        allreduce_async_,
        alltoall,
        alltoall_async,
        broadcast,
        broadcast_,
        broadcast_async,
        broadcast_async_,
        grouped_allgather,
        grouped_allgather_async,
        grouped_allreduce,
        grouped_allreduce_,
        grouped_allreduce_async,
        grouped_allreduce_async_,
        grouped_reducescatter,
        grouped_reducescatter_async,
        poll,
        reducescatter,
        reducescatter_async,
        sparse_allreduce_async,
        synchronize,
    )
    from sgang._compression import Compression
    from sgang._keep.kept import Kept, keep
    from sgang._objects import (
        allgather_object,
        broadcast_object,
        broadcast_optimizer_state,
        broadcast_parameters,
    )
    from sgang._optimizer import DistributedOptimizer
    from sgang._run import Run
else:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"sgang.{_MODULES.get(name, '_collectives')}")
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Where each name that needs PyTorch is defined, if not in _collectives.
_MODULES = {
    "SyncBatchNorm": "_batch_norm",
    "Compression": "_compression",
    "allgather_object": "_objects",
    "broadcast_object": "_objects",
    "broadcast_optimizer_state": "_objects",
    "broadcast_parameters": "_objects",
    "DistributedOptimizer": "_optimizer",
    "Run": "_run",
    "Kept": "_keep.kept",
    "keep": "_keep.kept",
}

# In a job this cannot wait for a Run, since a loader may start its workers before there is one.
if _os.environ.get("SGANG_CHECKPOINT_DIR"):
    _shield_loaders()

HorovodInternalError = Error

__all__ = [
    "Adasum",
    "Average",
    "Broken",
    "Compression",
    "DistributedOptimizer",
    "Error",
    "HorovodInternalError",
    "Kept",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Run",
    "Sum",
    "SyncBatchNorm",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "join",
    "keep",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "synchronize",
]
