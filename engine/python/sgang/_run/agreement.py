"""Figures that travel with the gradients, and show whether the ranks are still one training."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from sgang._run.objects import sample_of
from sgang._run.state import State

FIGURES = 7
# A float32 holds the sum of 4096 such pieces exactly.
_PIECE = 1 << 12
_FLOAT32 = struct.Struct("f")

_CAUSES = (
    "the ranks' samplers give different orders, or their data sets differ in length; seed "
    "whatever the sampler draws from, and let it depend on nothing that only one rank has",
    "the ranks' learning rates differ; give a scheduler only figures that are the same on every "
    "rank, such as run.loss",
    "the ranks have not made the same calls to run.backward() and to their optimizers, or train "
    "different parameters; decide by figures that are the same on every rank, such as run.step "
    "and run.loss",
)
_WEIGHTS = (
    "the ranks' weights differ: the script has changed a parameter by something that only one rank "
    "has, such as its part of a batch, or a draw from NumPy or `random`"
)


class Agreement:
    def __init__(self, state: State) -> None:
        self._state = state
        self._own: list[float] = []
        self._tolerance = 0.0

    def figures(self, step: int, order: int, calls: int) -> list[float]:
        """This rank's, for each of its terms."""
        # Rounded, since another kind of processor may differ in the last bit.
        rates = [
            _FLOAT32.pack(min(rate, 1e38))
            for each in self._state.optimizers
            for group in each.param_groups
            if isinstance(rate := group.get("lr"), (int, float))
        ]
        self._own = []
        for digest in (order, hash((int.from_bytes(b"".join(rates), "little"),)), calls):
            self._own += (digest % _PIECE, digest // _PIECE % _PIECE)
        # A few values of another parameter in each step.
        parameters = self._state.parameters
        turn, number = divmod(step, len(parameters))
        parameter = parameters[number]
        values = sample_of(parameter, turn).tolist() if parameter.is_floating_point() else []
        rounding = 3e-4 if parameter.element_size() > 2 else 0.1
        self._tolerance = rounding * sum(map(abs, values)) + 1e-12
        self._own.append(sum(values))
        return self._own

    def difference(self, sums: Sequence[float], terms: int) -> str | None:
        """How the other ranks differ from this one, if they do."""
        for number in range(FIGURES - 1):
            if sums[number] != terms * self._own[number] and terms <= _PIECE:
                return _CAUSES[number // 2]
        gap = abs(sums[-1] / terms - self._own[-1])
        return _WEIGHTS if math.isfinite(gap) and gap > self._tolerance else None
