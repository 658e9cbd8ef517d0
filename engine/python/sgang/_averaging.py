"""Reduces one parameter's gradient over the ranks, for DistributedOptimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgang import _library as c
from sgang import _named
from sgang._collectives import sparse_allreduce_async
from sgang._compression import Compression
from sgang._operations import REDUCTIONS, Factors, Op, start_allreduce
from sgang._process_sets import ProcessSet, members


class Settings(NamedTuple):
    compression: Any
    op: Op
    factors: Factors
    sparse_as_dense: bool
    process_set: ProcessSet


def _may_be_shared(gradient: Tensor) -> bool:
    """Autograd may leave a gradient in memory that the backward pass, or another gradient, uses."""
    # Only the script makes one that is known as a view, and wants it to stay one.
    if gradient._base is not None:
        return False
    if not hasattr(torch._C, "_storage_Use_Count"):
        return True
    storage = gradient.untyped_storage()
    # The gradient's use, and this function's.
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def _nothing(_: object = None) -> None:
    pass


class GradientReducer:
    """Counts a parameter's backward passes, and sends its gradient after the last of a step."""

    def __init__(self, parameter: Tensor, name: str, settings: Settings, passes: int) -> None:
        self.parameter, self._name, self._settings = parameter, name, settings
        self.passes, self.seen = passes, 0
        self._finish: Callable[[], object] | None = None
        self._was_sparse = False
        self._unshared: Callable[[], Tensor | None] = _nothing
        self._request: tuple[object, _named.Request] | None = None
        self._hook: Any = None
        self.watch()

    def __del__(self) -> None:
        if self._hook is not None:
            self._hook[0].remove()

    def watch(self) -> None:
        """Only a parameter that requires a gradient can be given a hook, which then stays."""
        parameter = self.parameter
        if self._hook is not None or not parameter.requires_grad:
            return
        owner = weakref.ref(self)

        def fire(*_: object) -> None:
            if (reducer := owner()) is not None:
                reducer._count_pass()

        if hasattr(parameter, "register_post_accumulate_grad_hook"):
            self._hook = parameter.register_post_accumulate_grad_hook(fire), None
            return
        # The hook lasts only as long as the node that it is on.
        with torch.enable_grad():
            accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
        self._hook = accumulator.register_hook(fire), accumulator

    def _count_pass(self) -> None:
        if self._finish is not None:
            raise AssertionError(
                f"the gradient of {self._name} was computed more than backward_passes_per_step "
                "times before step(); raise backward_passes_per_step to accumulate gradients"
            )
        self.seen += 1
        if self.seen >= self.passes:
            self.start()

    def start(self) -> None:
        """Unless it has been sent. A rank that has no gradient sends zeros."""
        if self._finish is not None:
            return
        parameter, settings = self.parameter, self._settings
        if (gradient := parameter.grad) is None:
            zeros = torch.zeros_like(parameter)
            gradient = parameter.grad = zeros.to_sparse(1) if self._was_sparse else zeros
        self._was_sparse = gradient.is_sparse
        if gradient.is_sparse:
            self._finish = self._start_sparse(gradient.detach())
            return
        if gradient is not self._unshared():
            if _may_be_shared(gradient):
                gradient = parameter.grad = gradient.detach().clone()
            self._unshared = weakref.ref(gradient)
        if (
            settings.compression is Compression.none
            and gradient.is_contiguous()
            and gradient.dtype in c.TYPES
            and not (gradient.is_cuda and settings.op is Op.Product)
        ):
            self._finish = self._start_as_it_is(gradient)
            return
        values = gradient.detach()
        reduced = self._start_compressed(values)
        self._finish = lambda: values.copy_(reduced())

    def _start_as_it_is(self, gradient: Tensor) -> Callable[[], object]:
        """The usual case, in which each step repeats the request of the last."""
        settings = self._settings
        ranks = members(settings.process_set)
        kind = gradient.dtype, gradient.shape, gradient.device, ranks
        if self._request is None or self._request[0] != kind:
            how = REDUCTIONS[settings.op], settings.factors
            request = _named.Request(_named.ALLREDUCE, self._name, ranks, [gradient], (), *how)
            self._request = kind, request
        return self._request[1].start((gradient,), _nothing).wait

    def _start_compressed(self, values: Tensor) -> Callable[[], Tensor]:
        compression, op, factors, _, process_set = self._settings
        sent, context = compression.compress(values)
        handle = start_allreduce(sent, self._name, op, factors, process_set, in_place=True)
        return lambda: compression.decompress(handle.wait(), context)

    def _start_sparse(self, gradient: Tensor) -> Callable[[], object]:
        settings, parameter = self._settings, self.parameter
        if settings.sparse_as_dense:
            reduced = self._start_compressed(gradient.to_dense())
            return lambda: setattr(parameter, "grad", reduced().to_sparse())
        gathered = sparse_allreduce_async(gradient, self._name, settings.op, settings.process_set)
        return lambda: setattr(parameter, "grad", gathered())

    def finish(self) -> None:
        """Waits for what has been sent, and begins to count again."""
        finish, self._finish, self.seen = self._finish, None, 0
        if finish is not None:
            finish()
