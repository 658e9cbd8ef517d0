"""Reduces gradients over the ranks as the backward pass leaves them, for DistributedOptimizer."""

from __future__ import annotations

import functools
import re
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgang import _named
from sgang._collectives import sparse_allreduce_async
from sgang._compression import Compression
from sgang._operations import REDUCTIONS, Factors, Op, start_allreduce
from sgang._process_sets import ProcessSet, members
from sgang._tensors import TYPES, TensorRequest

# Small gradients share a request, which takes longer to match than they do to travel.
BUCKET_BYTES = 1 << 20
_use_count = getattr(torch._C, "_storage_Use_Count", None)


class Settings(NamedTuple):
    compression: Any
    op: Op
    factors: Factors
    sparse_as_dense: bool
    process_set: ProcessSet


def _may_be_shared(gradient: Tensor) -> bool:
    """Autograd may leave a gradient in memory that the backward pass, or another gradient, uses."""
    if _use_count is not None:
        storage = gradient.untyped_storage()
        # The gradient's use, and this function's.
        if _use_count(storage._cdata) == 2:
            return False
    # Only the script makes one that is known as a view, and wants it to stay one.
    return gradient._base is None


def _nothing(_: object = None) -> None:
    pass


def _hook(parameter: Tensor, fire: Callable[..., None]) -> tuple[Any, Any]:
    """The hook's handle, and what must be kept for it to fire."""
    if hasattr(parameter, "register_post_accumulate_grad_hook"):
        return parameter.register_post_accumulate_grad_hook(fire), None
    with torch.enable_grad():
        accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
    return accumulator.register_hook(fire), accumulator


def _count_pass(owner: weakref.ref[Bucket], index: int, *_: object) -> None:
    if (bucket := owner()) is not None:
        bucket.count_pass(index)


class Bucket:
    """Parameters whose gradients are sent together, once each has had a step's backward passes."""

    def __init__(self, named: list[tuple[str, Tensor]], settings: Settings, passes: int) -> None:
        self._hooks: dict[int, tuple[Any, Any]] = {}
        self._names, self._parameters = zip(*named)
        self._name = self._names[0]
        if len(named) > 1:
            # Ranks whose buckets hold different parameters must not match them.
            digest = zlib.crc32(repr(self._names).encode())
            self._name += f" and {len(named) - 1} more ({digest:08x})"
        self._settings = settings
        self._sparse: set[int] = set()  # as they last were
        self._unshared: list[Callable[[], Tensor | None]] = [_nothing] * len(named)
        self._request: tuple[object, TensorRequest] | None = None
        self._finishers: list[Callable[[], object]] | None = None
        self.count_anew(passes)
        self.watch()

    def __del__(self) -> None:
        for handle, _ in self._hooks.values():
            handle.remove()

    def watch(self) -> None:
        """Only a parameter that requires a gradient can be given a hook, which then stays."""
        if len(self._hooks) == len(self._parameters):
            return
        for index, parameter in enumerate(self._parameters):
            if index not in self._hooks and parameter.requires_grad:
                fire = functools.partial(_count_pass, weakref.ref(self), index)
                self._hooks[index] = _hook(parameter, fire)

    def count_anew(self, passes: int) -> None:
        self._passes, self.touched = passes, False
        self._awaited = [passes] * len(self._parameters)
        self._incomplete = len(self._parameters)

    def count_pass(self, index: int) -> None:
        if self._awaited[index] == 0 or self._finishers is not None:
            raise AssertionError(
                f"the gradient of {self._names[index]} was computed more than "
                "backward_passes_per_step times before step(); raise it to accumulate gradients"
            )
        self.touched = True
        self._awaited[index] -= 1
        if self._awaited[index] == 0:
            self._incomplete -= 1
            if self._incomplete == 0:
                self.start()

    def _take(self, index: int, parameter: Tensor) -> Tensor:
        """A gradient that can be reduced in its own memory. A rank that has none sends zeros."""
        if (gradient := parameter.grad) is None:
            zeros = torch.zeros_like(parameter)
            gradient = parameter.grad = zeros.to_sparse(1) if index in self._sparse else zeros
        if gradient.is_sparse:
            self._sparse.add(index)
            return gradient
        self._sparse.discard(index)
        if gradient is not self._unshared[index]() and _may_be_shared(gradient):
            # It stays the same object, which the script may hold.
            gradient.data = gradient.detach().clone()
            self._unshared[index] = weakref.ref(gradient)
        return gradient

    def start(self) -> None:
        """Unless they have been sent."""
        if self._finishers is not None:
            return
        settings = self._settings
        gradients = [self._take(*each) for each in enumerate(self._parameters)]
        finishers = self._finishers = []
        if (
            not self._sparse
            and settings.compression is Compression.none
            and settings.op is not Op.Product
            and all(map(Tensor.is_contiguous, gradients))
            and (request := self._request_for(gradients)) is not None
        ):
            finishers.append(request.start(gradients, _nothing).wait)
            return
        dense = []
        for index, gradient in enumerate(gradients):
            if gradient.is_sparse and not settings.sparse_as_dense:
                finishers.append(self._start_sparse(index, gradient.detach()))
            else:
                dense.append((self._parameters[index], gradient.detach()))
        if dense:
            finishers.append(self._start_converted(dense))

    def _request_for(self, gradients: list[Tensor]) -> TensorRequest | None:
        """Each step usually repeats the last one's. None if a type must be converted."""
        settings = self._settings
        ranks = members(settings.process_set)
        kinds = ranks, [(each.dtype, each.shape, each.device) for each in gradients]
        if self._request is None or self._request[0] != kinds:
            if not all(each.dtype in TYPES for each in gradients):
                return None
            how = REDUCTIONS[settings.op], settings.factors
            request = TensorRequest(_named.ALLREDUCE, self._name, ranks, gradients, (), *how)
            self._request = kinds, request
        return self._request[1]

    def _start_converted(self, pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        compression, op, factors, _, ranks = self._settings
        dense = [gradient.to_dense() if gradient.is_sparse else gradient for _, gradient in pairs]
        sent, contexts = zip(*map(compression.compress, dense))
        handle = start_allreduce(sent, self._name, op, factors, ranks, in_place=True, grouped=True)

        def finish() -> None:
            for (parameter, gradient), values, context in zip(pairs, handle.wait(), contexts):
                reduced = compression.decompress(values, context)
                if gradient.is_sparse:
                    parameter.grad = reduced.to_sparse()
                else:
                    gradient.copy_(reduced)

        return finish

    def _start_sparse(self, index: int, gradient: Tensor) -> Callable[[], None]:
        settings, name = self._settings, self._names[index]
        gathered = sparse_allreduce_async(gradient, name, settings.op, settings.process_set)
        return lambda: setattr(self._parameters[index], "grad", gathered())

    def take_finishers(self) -> list[Callable[[], object]]:
        """Functions that wait for what has been sent. The next step's counting begins."""
        finishers, self._finishers = self._finishers or [], None
        self.count_anew(self._passes)
        return finishers


def _by_layer(entry: tuple[str, Tensor]) -> tuple[str, str]:
    """Puts layer 9 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), entry[0]), entry[0]


def into_buckets(named: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    """By name, since the ranks may list their parameters in different orders."""
    filling: list[tuple[str, Tensor]] = []
    filled = 0
    for name, parameter in sorted(named, key=_by_layer):
        size = parameter.numel() * parameter.element_size()
        if 4 * size >= BUCKET_BYTES:
            yield [(name, parameter)]
            continue
        filling.append((name, parameter))
        if (filled := filled + size) >= BUCKET_BYTES:
            yield filling
            filling, filled = [], 0
    if filling:
        yield filling
