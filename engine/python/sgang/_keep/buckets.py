"""DDP's buckets, which decide in what order the gradients of three or more ranks are added.

DDP lays them out anew after its first step. A resumed step must already have that layout.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from sgang._keep.items import Item
from sgang._keep.tensors import Copy


class Buckets(Item):
    counts = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._order: dict[int, None] = {}
        self._hooks = [
            weight.register_hook(functools.partial(self._arrived, number))
            for number, weight in enumerate(self._weights)
        ]
        self._wanted: list[int] = []

    @staticmethod
    def matter_for(model: Any) -> bool:
        return (
            isinstance(model, torch.nn.parallel.DistributedDataParallel)
            and model.process_group.size() > 2
            and not (model.find_unused_parameters or model.static_graph)
        )

    def _arrived(self, number: int, _: torch.Tensor) -> None:
        self._order[number] = None

    def after_update(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def describe(self) -> Any:
        return list(self._order) or self._wanted

    def prepare(self, description: Any, copy: Copy) -> None:
        self._wanted = description

    def lay_out(self) -> None:
        """Shows DDP a backward pass in the first step's order. All ranks must call it."""
        if len(self._wanted) != len(self._weights) or not all(
            weight.requires_grad for weight in self._weights
        ):
            return
        reducer = self._model.reducer
        with torch.enable_grad():
            # Autograd runs what was made last first.
            sums = [self._weights[number].sum().float() for number in reversed(self._wanted)]
            reducer.prepare_for_forward()
            reducer.prepare_for_backward([])
            torch.autograd.backward(torch.stack(sums).sum())
        for weight in self._weights:
            weight.grad = None
