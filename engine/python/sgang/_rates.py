"""Keeps the learning rates the same on every rank, whatever each has told its scheduler."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Sequence

from torch.optim import Optimizer


class Rates:
    """Rank 0's travel with the gradients, in pieces of 16 bits, which a sum in float32 with the
    others' zeros leaves exact."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._places = [
            (optimizer, number)
            for optimizer in optimizers
            for number, group in enumerate(optimizer.param_groups)
            if isinstance(group.get("lr"), (int, float))
        ]
        self._doubles = struct.Struct(f"{len(self._places)}d")
        self._pieces = struct.Struct(f"{4 * len(self._places)}H")
        self.count = 4 * len(self._places)
        self.given = self._values()
        """What the script began with."""
        self._warned = False

    def _values(self) -> list[float]:
        return [float(optimizer.param_groups[number]["lr"]) for optimizer, number in self._places]

    def pieces(self) -> Sequence[float]:
        return self._pieces.unpack(self._doubles.pack(*self._values()))

    def follow(self, pieces: Sequence[float]) -> None:
        theirs = self._doubles.unpack(self._pieces.pack(*map(int, pieces)))
        for (optimizer, number), own, rate in zip(self._places, self._values(), theirs):
            if own == rate:
                continue
            optimizer.param_groups[number]["lr"] = rate
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"this rank's learning rate is {own:g}, and it takes rank 0's, {rate:g}; give "
                    "a scheduler only figures that are the same on every rank, such as run.loss",
                    stacklevel=4,
                )

    def resume(self, given: list[float], warn: bool) -> None:
        if warn and given != self.given:
            warnings.warn(
                f"the script's learning rate is {self.given}, and the checkpoint's run began with "
                f"{given}; the checkpoint's goes on. For another, start again with --fresh",
                stacklevel=1,
            )
        self.given = given
