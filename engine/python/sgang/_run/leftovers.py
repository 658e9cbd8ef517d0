"""The gradients that the script finds in its parameters outside a backward pass.

In plain PyTorch a backward pass adds to them, and one that was zeroed in place differs from none.
Only a step's own sums can be had again after a death, so an update from older ones is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Optional

import torch
from torch import Tensor

from sgang._run.gradients import is_large

# By parameter. None stands for zeros.
Found = dict[Tensor, Optional[Tensor]]


def not_zero(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Those of them, each with a gradient, whose gradient has a value in it."""
    if not parameters:
        return []
    gradients = [each.grad.detach() for each in parameters]
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    sums = torch._foreach_norm(dense, 1)
    if len({(each.device, each.dtype) for each in sums}) == 1:
        sums = torch.stack(sums).tolist()
    return [parameter for parameter, total in zip(parameters, sums) if total != 0]


def take(parameters: Iterable[Tensor]) -> Found:
    """Removes their gradients, and returns them."""
    present = [each for each in parameters if each.grad is not None]
    if not present:
        return {}
    found: Found = dict.fromkeys(present)
    for parameter in not_zero(present):
        # A small one lies in a bucket, which is about to be used again.
        found[parameter] = parameter.grad if is_large(parameter) else parameter.grad.clone()
    clear(present)
    return found


def add_back(found: Found) -> None:
    for parameter, earlier in found.items():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter) if earlier is None else earlier.clone()
        elif earlier is not None:
            parameter.grad = (
                earlier + parameter.grad if parameter.grad.is_sparse else parameter.grad + earlier
            )


def clear(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def decoys_for(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Zeros that nothing reads, all in one memory, for whatever would zero, clip or print the
    gradients in a pass that has none. Without any it might fail, as clip_grad_value_() does."""
    zeros: dict[object, Tensor] = {}
    decoys = {}
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        if (kind := (parameter.dtype, parameter.device)) not in zeros:
            zeros[kind] = parameter.new_zeros(parameter.numel())
        decoys[parameter] = zeros[kind][: parameter.numel()].view(parameter.shape).detach()
    return decoys
