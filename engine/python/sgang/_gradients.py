"""Sums parameters' gradients over the ranks, starting while the backward pass goes on."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence
from ctypes import addressof, c_float, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from sgang import _library as c
from sgang._group import Group

# A bucket is sent once it has this many bytes. Each message costs a GPU far more.
BUCKET_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}
ALIGNMENT = 16  # values


def _bytes(tensor: Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


def _is_large(parameter: Tensor) -> bool:
    return 4 * _bytes(parameter) >= BUCKET_BYTES.get(parameter.device.type, 0)


def _into_buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """In the order in which they fill. A large parameter is a bucket by itself."""
    buckets: list[list[Tensor]] = []
    filling: dict[object, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.dtype not in c.TYPES:
            raise TypeError(f"sgang cannot sum gradients of {parameter.dtype}")
        if _is_large(parameter):
            buckets.append([parameter])
            continue
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        if sum(map(_bytes, filling[kind])) >= BUCKET_BYTES[parameter.device.type]:
            buckets.append(filling.pop(kind))
    return [*buckets, *filling.values()]


def _is_unshared(gradient: Tensor) -> bool:
    """Autograd may leave a view of a gradient that the backward pass is still using."""
    if not hasattr(torch._C, "_storage_Use_Count"):
        return False
    storage = gradient.untyped_storage()
    # The gradient's use, and this function's.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def _decoys(parameters: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    zeros: dict[object, Tensor] = {}
    pairs = []
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        if (kind := (parameter.dtype, parameter.device)) not in zeros:
            zeros[kind] = parameter.new_zeros(parameter.numel())
        pairs.append((parameter, zeros[kind][: parameter.numel()].view(parameter.shape).detach()))
    return pairs


class Gradients:
    """A large gradient is summed where it lies. A small one moves into a bucket, and stays there as
    the parameter's `grad`."""

    def __init__(
        self,
        ranks: Group,
        parameters: Sequence[Tensor],
        shards: int = 0,
        wire: int = -1,
        scale: float = 1,
        extras: int = 0,
    ) -> None:
        """Beside the gradients it sums a loss, and so many extra figures."""
        self._library = c.library()
        # Gradients come in roughly this order.
        buckets = _into_buckets([each for each in reversed(parameters) if each.requires_grad])
        if not buckets:
            raise ValueError("no parameter requires a gradient")
        self._parameters = [parameter for bucket in buckets for parameter in bucket]
        self._bucket_of = [number for number, bucket in enumerate(buckets) for _ in bucket]
        self._sizes = [len(bucket) for bucket in buckets]
        self._views: list[Tensor | None] = []  # None for a large one
        self._large: dict[int, Tensor] = {}  # while they travel
        self._buffers: list[c.Buffer] = []
        for bucket in buckets:
            ranks.require_own(bucket[0].device)
            self._lay_out(bucket)
        # For each parameter, whether it has a gradient; then the extras, and the loss.
        self._tail = (c_float * (len(self._parameters) + extras + 1))()
        self._no_extras = [0.0] * extras
        self._tail_buffer = c.Buffer(addressof(self._tail), len(self._tail), c.FLOAT32, 0)
        self._ones = [1.0] * len(self._parameters)

        self.sum = c_void_p()
        stream = c.stream_of(self._parameters[0].device)
        c.check(self._library.sgang_sum_open(ranks.handle, shards, wire, scale, stream, self.sum))
        self._ranks = ranks
        self._armed = False
        self._aside: list[Tensor | None] = []
        self._decoys: list[tuple[Tensor, Tensor]] | None = None
        self._absent: list[int] = []
        # A gradient has come while it was not armed.
        self.unannounced = False
        self._reset(1)
        self._hooks = [self._hook(index) for index in range(len(self._parameters))]

    def __del__(self) -> None:
        for handle, _ in getattr(self, "_hooks", ()):
            handle.remove()
        if hasattr(self, "_ranks") and self._ranks.handle:
            self._library.sgang_sum_close(self.sum)

    def _lay_out(self, bucket: list[Tensor]) -> None:
        if _is_large(bucket[0]):
            self._views.append(None)
            self._buffers.append(c.buffer_of(bucket[0]))
            return
        counts = [-(-each.numel() // ALIGNMENT) * ALIGNMENT for each in bucket]
        flat = torch.zeros(sum(counts), dtype=bucket[0].dtype, device=bucket[0].device)
        for parameter, part in zip(bucket, flat.split(counts)):
            strides = torch.empty_like(parameter).stride()
            self._views.append(part.as_strided(parameter.shape, strides).detach())
        self._buffers.append(c.buffer_of(flat))

    def _hook(self, index: int) -> tuple[Any, Any]:
        """The hook's handle, and what must be kept for it to fire."""
        parameter, owner = self._parameters[index], weakref.ref(self)

        def fire(*_: object) -> None:
            if (gradients := owner()) is None:
                return
            if gradients._armed:
                gradients._arrived(index)
            else:
                gradients.unannounced = True

        if hasattr(parameter, "register_post_accumulate_grad_hook"):
            return parameter.register_post_accumulate_grad_hook(fire), None
        with torch.enable_grad():
            accumulator = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
        return accumulator.register_hook(fire), accumulator

    def _reset(self, passes: int) -> None:
        self._awaited = [passes] * len(self._parameters)
        self._missing = self._sizes.copy()
        self._sent = 0
        self.touched = False

    def begin(self) -> range:
        """The terms that this rank computes."""
        first, count = c_uint32(), c_uint32()
        c.check(self._library.sgang_sum_begin(self.sum, first, count))
        self._armed = False
        self._reset(1)
        return range(first.value, first.value + count.value)

    def arm(self, passes: int = 1) -> None:
        """Each gradient is sent once it has come so many times."""
        self._reset(passes)
        self._armed = True

    def _arrived(self, index: int) -> None:
        # An old PyTorch also tells of a function that has returned no gradient.
        if self._parameters[index].grad is None:
            return
        self.touched = True
        self._awaited[index] -= 1
        if self._awaited[index] == 0:
            self._take(index)
        elif self._bucket_of[index] < self._sent:
            raise RuntimeError(
                "a gradient was computed again after it had been sent; give sgang.Run "
                "overlap=False, or DistributedOptimizer a higher backward_passes_per_step"
            )

    def _take(self, index: int) -> None:
        parameter, view = self._parameters[index], self._views[index]
        gradient = parameter.grad
        if gradient is None:
            self._absent.append(index)
        elif gradient.is_sparse:
            raise TypeError("sgang cannot sum sparse gradients; set sparse=False")
        if view is None:
            self._take_large(index, gradient)
        elif gradient is None:
            view.zero_()
        elif gradient is not view:
            parameter.grad = view.copy_(gradient.detach() if gradient.requires_grad else gradient)
        self._missing[self._bucket_of[index]] -= 1
        # In order, since another rank may get its gradients in another.
        while self._sent < len(self._buffers) and self._missing[self._sent] == 0:
            self._send(self._buffers[self._sent])
            self._sent += 1

    def _take_large(self, index: int, gradient: Tensor | None) -> None:
        parameter = self._parameters[index]
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        elif not (
            gradient.stride() == parameter.stride()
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

    def end_term(self, loss: float = 0, extras: Sequence[float] = ()) -> None:
        self._armed = False
        self._absent = []
        for index, awaited in enumerate(self._awaited):
            if awaited > 0:
                self._take(index)
        self._tail[:] = [*self._ones, *(extras or self._no_extras), loss]
        for index in self._absent:
            self._tail[index] = 0
        self._send(self._tail_buffer)
        c.check(self._library.sgang_sum_next(self.sum))
        self._reset(1)

    def hand_out(self) -> float:
        """After the sum. A parameter that no rank used keeps no gradient. Returns the loss."""
        self._ranks.in_use.discard(self)
        for index in self._absent:
            if self._tail[index] > 0:
                self._parameters[index].grad = self._large.get(index, self._views[index])
        self._large.clear()
        return float(self._tail[-1])

    def extras(self) -> Sequence[float]:
        return self._tail[len(self._parameters) : -1]

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def set_aside(self) -> None:
        """Keeps a sum that is not whole for take_up()."""
        self._aside = [parameter.grad for parameter in self._parameters]

    def hide(self, optimized: Container[Tensor]) -> None:
        """Gives whatever would zero, clip or print the gradients zeros that nothing reads, all in
        one memory. With none at all it might fail, as clip_grad_value_() does."""
        self.clear()
        if self._decoys is None:
            self._decoys = _decoys([each for each in self._parameters if each in optimized])
        for parameter, decoy in self._decoys:
            parameter.grad = decoy

    def any_set(self) -> bool:
        return any(each.grad is not None and each.grad.any() for each in self._parameters)

    def take_up(self, continuing: bool) -> None:
        """Before a backward pass, which adds to what was set aside, or to nothing."""
        aside, self._aside = self._aside, []
        if not continuing:
            return self.clear()
        for parameter, gradient in zip(self._parameters, aside):
            parameter.grad = gradient
