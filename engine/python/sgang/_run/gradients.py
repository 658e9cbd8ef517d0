"""Sums parameters' gradients over the ranks, starting while the backward pass goes on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from ctypes import addressof, c_float, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from sgang import _library as c
from sgang._group import Group
from sgang._tensors import TYPES, buffer_of, require_own_device

# A bucket is sent once it has this many bytes. Each message costs a GPU far more.
BUCKET_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
ALIGNMENT = 16  # values


def _bytes(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def is_large(parameter: Tensor) -> bool:
    return 4 * _bytes(parameter) >= BUCKET_BYTES.get(parameter.device.type, 0)


def _into_buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """In the order in which they fill. A large parameter is a bucket by itself."""
    buckets: list[list[Tensor]] = []
    filling: dict[object, list[Tensor]] = {}
    filled: dict[object, int] = {}  # bytes
    for parameter in parameters:
        if parameter.dtype not in TYPES:
            raise TypeError(f"sgang cannot sum gradients of {parameter.dtype}")
        if is_large(parameter):
            buckets.append([parameter])
            continue
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        filled[kind] = filled.get(kind, 0) + _bytes(parameter)
        if filled[kind] >= BUCKET_BYTES[parameter.device.type]:
            buckets.append(filling.pop(kind))
            del filled[kind]
    return [*buckets, *filling.values()]


def _is_unshared(gradient: Tensor) -> bool:
    """Autograd may leave a view of a gradient that the backward pass is still using."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return False
    storage = gradient.untyped_storage()
    # The gradient's use, and this function's.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


class Gradients:
    """A large gradient is summed where it lies. A small one moves into a bucket, and stays there as
    the parameter's `grad`."""

    def __init__(
        self,
        ranks: Group,
        parameters: Sequence[Tensor],
        sparse: Container[Tensor],
        shards: int,
        figures: int,
        unannounced: Callable[[], None],
    ) -> None:
        """Beside the gradients it sums so many figures. `unannounced` is called for a gradient that
        comes while it is not armed."""
        self._library = c.library()
        # Gradients come in roughly this order.
        buckets = _into_buckets(parameters[::-1])
        self._parameters = [parameter for bucket in buckets for parameter in bucket]
        self._bucket_of = [number for number, bucket in enumerate(buckets) for _ in bucket]
        self._sizes = [len(bucket) for bucket in buckets]
        self._views: list[Tensor | None] = []  # None for a large one
        self._large: dict[int, Tensor] = {}  # while they travel
        self._flats: list[Tensor] = []
        self._buffers: list[c.Buffer] = []
        for bucket in buckets:
            require_own_device(bucket[0])
            self._lay_out(bucket)
        # For each row of a sparse gradient, whether it is there; then, whether one was dense.
        self._rows = {
            index: torch.zeros(len(each) + 1, device=each.device)
            for index, each in enumerate(self._parameters)
            if each in sparse
        }
        # For each parameter, whether it has a gradient; then the figures.
        self._tail = (c_float * (len(self._parameters) + figures))()
        self._tail_buffer = c.Buffer(addressof(self._tail), len(self._tail), c.FLOAT32, 0)
        self._ones = [1.0] * len(self._parameters)

        self.sum = c_void_p()
        self._gpu = next((each.device for each in parameters if each.is_cuda), None)
        self._stream = torch.cuda.current_stream(self._gpu) if self._gpu else None
        stream = self._stream.cuda_stream if self._stream else None
        c.check(self._library.sgang_sum_open(ranks.handle, shards, -1, 1, stream, self.sum))
        self._ranks = ranks
        self._terms = c_uint32(), c_uint32()
        self._armed = False
        self._aside: list[Tensor | None] = []
        self._absent: list[int] = []
        self._unannounced = unannounced
        self._reset()
        self._hooks = [self._hook(index) for index in range(len(self._parameters))]

    def __del__(self) -> None:
        for handle, _ in getattr(self, "_hooks", ()):
            handle.remove()
        if hasattr(self, "_ranks") and self._ranks.handle:
            self._library.sgang_sum_close(self.sum)

    def _lay_out(self, bucket: list[Tensor]) -> None:
        if is_large(bucket[0]):
            self._views.append(None)
            self._buffers.append(buffer_of(bucket[0]))
            return
        counts = [-(-each.numel() // ALIGNMENT) * ALIGNMENT for each in bucket]
        flat = torch.zeros(sum(counts), dtype=bucket[0].dtype, device=bucket[0].device)
        for parameter, part in zip(bucket, flat.split(counts)):
            strides = torch.empty_like(parameter).stride()
            self._views.append(part.as_strided(parameter.shape, strides).data)
        self._flats.append(flat)
        self._buffers.append(buffer_of(flat))

    def _hook(self, index: int) -> tuple[Any, Any]:
        """The hook's handle, and what must be kept for it to fire."""
        parameter, owner = self._parameters[index], weakref.ref(self)

        def fire(*_: object) -> None:
            if (gradients := owner()) is None:
                return
            if gradients._armed:
                gradients._arrived(index)
            else:
                gradients._unannounced()

        if hasattr(parameter, "register_post_accumulate_grad_hook"):
            return parameter.register_post_accumulate_grad_hook(fire), None
        with torch.enable_grad():
            accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
        return accumulator.register_hook(fire), accumulator

    def _reset(self) -> None:
        self._awaited = [True] * len(self._parameters)
        self._missing = self._sizes.copy()
        self._sent = 0

    def begin(self) -> range:
        """Returns the terms that this rank computes."""
        first, count = self._terms
        c.check(self._library.sgang_sum_begin(self.sum, first, count))
        if self._armed:
            self._armed = False
            self._reset()
        return range(first.value, first.value + count.value)

    def arm(self) -> None:
        """From now on each gradient is sent as it comes."""
        self._armed = True

    def _arrived(self, index: int) -> None:
        # An old PyTorch also tells of a function that has returned no gradient.
        if self._parameters[index].grad is None:
            return
        if self._awaited[index]:
            self._awaited[index] = False
            self._take(index)
        elif self._bucket_of[index] < self._sent or index in self._rows:
            raise RuntimeError(
                "a gradient was computed again after it had been sent; give sgang.Run overlap=False"
            )

    def _take(self, index: int) -> None:
        parameter, view = self._parameters[index], self._views[index]
        gradient = parameter.grad
        if index in self._rows:
            gradient = self._densify(index, gradient)
        if gradient is None:
            self._absent.append(index)
        elif gradient.is_sparse:
            raise TypeError("sgang.Run takes sparse gradients only from Embedding and EmbeddingBag")
        if view is None:
            self._take_large(index, gradient)
        elif gradient is None:
            view.zero_()
        elif gradient is not view:
            parameter.grad = view.copy_(gradient.detach() if gradient.requires_grad else gradient)
        # The sum follows the stream that it was opened in, and this gradient may be another's.
        if self._stream and (current := torch.cuda.current_stream(self._gpu)) != self._stream:
            self._stream.wait_stream(current)
        self._missing[self._bucket_of[index]] -= 1
        # In order, since another rank may get its gradients in another.
        while self._sent < len(self._buffers) and self._missing[self._sent] == 0:
            self._send(self._buffers[self._sent])
            self._sent += 1

    def _densify(self, index: int, gradient: Tensor | None) -> Tensor | None:
        rows = self._rows[index].zero_()
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce()
            rows[gradient.indices()[0]] = 1
            return gradient.to_dense()
        rows[-1] = gradient is not None
        return gradient

    def _take_large(self, index: int, gradient: Tensor | None) -> None:
        parameter = self._parameters[index]
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        elif not (
            gradient is parameter.grad
            and gradient.stride() == parameter.stride()
            and _is_unshared(gradient)
            and gradient.untyped_storage().nbytes() == _bytes(gradient)
        ):
            parameter.grad = gradient = torch.empty_like(parameter).copy_(gradient.detach())
        self._large[index] = gradient
        self._buffers[self._bucket_of[index]].data = gradient.data_ptr()

    def _send(self, buffer: c.Buffer) -> None:
        self._ranks.in_use.add(self)
        # The end of the sum meets the same error, outside the backward pass.
        if (status := self._library.sgang_sum_add(self.sum, buffer)) != c.BROKEN:
            c.check(status)

    def end_term(self, figures: Sequence[float]) -> None:
        self._armed = True  # until it has been reset, should anything raise
        self._absent = []
        for index, awaited in enumerate(self._awaited):
            if awaited:
                self._take(index)
        for rows in self._rows.values():
            self._send(buffer_of(rows))
        self._tail[:] = [*self._ones, *figures]
        for index in self._absent:
            self._tail[index] = 0
        self._send(self._tail_buffer)
        c.check(self._library.sgang_sum_next(self.sum))
        self._armed = False
        self._reset()

    def figures(self) -> Sequence[float]:
        """After the sum."""
        return self._tail[len(self._parameters) :]

    def hand_out(self, factor: float, all_used: bool) -> None:
        """After the sum. Unless `all_used`, a parameter that no rank used keeps no gradient."""
        self._ranks.in_use.discard(self)
        if factor != 1:
            for each in (*self._flats, *self._large.values()):
                each.data.mul_(factor)
        for index in self._absent:
            if all_used or self._tail[index] > 0:
                self._parameters[index].grad = self._large.get(index, self._views[index])
        for index, rows in self._rows.items():
            parameter = self._parameters[index]
            if parameter.grad is not None and not rows[-1]:
                used = rows.nonzero().t()
                sparse = torch.sparse_coo_tensor(used, parameter.grad[used[0]], parameter.shape)
                parameter.grad = sparse
        self._large.clear()

    def set_aside(self) -> None:
        """Keeps a sum that is not whole for take_up()."""
        self._aside = [parameter.grad for parameter in self._parameters]

    def take_up(self) -> None:
        aside, self._aside = self._aside, []
        for parameter, gradient in zip(self._parameters, aside):
            parameter.grad = gradient
