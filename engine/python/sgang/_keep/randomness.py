"""The random states of a process."""

from __future__ import annotations

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sgang._generators import is_own_generator, set_state, state_of
from sgang._parts import parts_of


def generators_in(root: Any) -> list[Any]:
    """Those that a data set or its transforms hold, in an order that every process repeats."""
    return [part for _, part in parts_of(root) if is_own_generator(part)]


class Randomness:
    """The global generators, and some others."""

    def __init__(self, others: Sequence[Any] = ()) -> None:
        self._others = others

    def get(self) -> dict[str, Any]:
        numpy = sys.modules.get("numpy")
        # As bytes where that is quicker to encode, since this runs at every step.
        of_numpy, of_torch = numpy and numpy.random.get_state(legacy=False), torch.get_rng_state()
        if of_numpy and of_numpy["bit_generator"] == "MT19937":
            of_numpy["state"]["key"] = of_numpy["state"]["key"].tobytes()
        return {
            "python": random.getstate(),
            "numpy": of_numpy,
            "torch": ctypes.string_at(of_torch.data_ptr(), of_torch.numel()),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            "others": self.others(),
        }

    def set(self, states: dict[str, Any]) -> None:
        random.setstate(states["python"])
        if (of_numpy := states["numpy"]) is not None:
            numpy, inner = __import__("numpy"), dict(of_numpy["state"])
            if isinstance(inner.get("key"), bytes):
                inner["key"] = numpy.frombuffer(inner["key"], "uint32")
            numpy.random.set_state({**of_numpy, "state": inner})
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
        if states["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(states["cuda"])
        self.set_others(states["others"])

    def others(self) -> list[Any]:
        return [state_of(generator) for generator in self._others]

    def set_others(self, states: list[Any]) -> None:
        for generator, state in zip(self._others, states):
            set_state(generator, state)

    @contextlib.contextmanager
    def borrowed(self, states: dict[str, Any]) -> Iterator[None]:
        """For doing again what was first done under those states."""
        present = self.get()
        self.set(states)
        try:
            yield
        finally:
            self.set(present)

    def branch(self, rank: int) -> None:
        """For a rank that has had to take another's states."""
        seed = (random.getrandbits(32) + rank) % 2**32
        random.seed(seed)
        torch.manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
