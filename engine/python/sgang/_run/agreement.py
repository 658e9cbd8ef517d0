"""Figures that travel with the gradients, and show whether the ranks are still one training."""

from __future__ import annotations

import functools
import math
import struct
import zlib
from typing import Any

from sgang._parts import sample_of
from sgang._run.state import State

FIGURES = 7
# A float32 holds the sum of 4096 such pieces exactly.
_PIECE = 1 << 12
_FLOAT32 = struct.Struct("f")
_STEPS_ALL_SAMPLED, _SAMPLE_EVERY = 32, 8

ORDER = (
    "the ranks' samplers give different orders, or their data sets differ in length; seed "
    "whatever the sampler draws from, and let it depend on nothing that only one rank has"
)
_CAUSES = (
    ORDER,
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


@functools.lru_cache(maxsize=1)
def _pieces(order: int, *rates: Any) -> tuple[int, ...]:
    # Rounded, since another kind of processor may differ in the last bit.
    numbers = (min(rate, 1e38) for rate in rates if isinstance(rate, (int, float)))
    digests = order, zlib.crc32(b"".join(map(_FLOAT32.pack, numbers)))
    return tuple(piece for digest in digests for piece in divmod(digest % _PIECE**2, _PIECE))


class Agreement:
    def __init__(self, state: State) -> None:
        self._state = state
        self._digests: tuple[int, ...] = ()
        self._sample = self._tolerance = 0.0

    def begin_step(self, step: int) -> None:
        """Not later, since a pass may disturb the weights for a while."""
        self._sample = self._tolerance = 0
        if step < _STEPS_ALL_SAMPLED or step % _SAMPLE_EVERY == 0:
            self._take_sample(step if step < _STEPS_ALL_SAMPLED else step // _SAMPLE_EVERY)

    def figures(self, order: int, calls: int) -> tuple[float, ...]:
        """This rank's, for each of its terms."""
        rates = [group.get("lr") for each in self._state.optimizers for group in each.param_groups]
        self._digests = (*_pieces(order, *rates), calls % _PIECE, calls // _PIECE % _PIECE)
        return (*self._digests, self._sample)

    def _take_sample(self, count: int) -> None:
        """A few values of another parameter each time."""
        turn, number = divmod(count, len(self._state.parameters))
        parameter = self._state.parameters[number]
        values = sample_of(parameter, turn).tolist() if parameter.is_floating_point() else []
        # Other kinds of processor round differently, and that adds up over a long run.
        rounding = 3e-4 if parameter.element_size() > 2 else 0.1
        self._sample, self._tolerance = sum(values), rounding * sum(map(abs, values)) + 1e-12

    def difference(self, sums: list[float], terms: int) -> str | None:
        """How the other ranks differ from this one, if they do."""
        expected = [terms * each for each in self._digests]
        if sums[:-1] != expected and terms <= _PIECE:
            return next(_CAUSES[i // 2] for i, each in enumerate(expected) if sums[i] != each)
        gap = abs(sums[-1] / terms - self._sample)
        return _WEIGHTS if self._tolerance < gap < math.inf else None
