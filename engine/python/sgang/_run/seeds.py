"""Random numbers. A pass draws its own, and whatever acts on the shared state draws alike on every
rank."""

from __future__ import annotations

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def derive(*numbers: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed & 0xFFFFFFFF)


def _host_states() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    return torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()


def _set_host_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    if states[2]:
        sys.modules["numpy"].random.set_state(states[2])


class PrivateDraws:
    """A separate state of the global generators, for code that runs a piece at a time."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _host_states()
        if self._states is None:
            seed_host(self._seed)
        else:
            _set_host_states(self._states)
        try:
            yield
        finally:
            self._states = _host_states()
            _set_host_states(outer)


class Seeds:
    """Sets the global generators from the run's seed and a purpose."""

    def __init__(self, seed: int, on_gpu: bool) -> None:
        self.seed, self._on_gpu = seed, on_gpu
        self.active = False
        """False in a process that trains alone from the start, which draws as plain PyTorch."""
        self.reproducible = False

    def set_all(self, *purpose: int | str) -> None:
        if self.active:
            seed_host(seed := derive(self.seed, *purpose))
            self._set_gpu(seed)

    def set_in_step(self, *purpose: int) -> None:
        """Unless the run is reproducible, only PyTorch's: the others take long to seed."""
        if self.reproducible:
            self.set_all(*purpose)
        elif self.active:
            torch.default_generator.manual_seed(seed := hash((self.seed, *purpose)))
            self._set_gpu(seed)

    def _set_gpu(self, seed: int) -> None:
        if self._on_gpu:
            torch.cuda.manual_seed(seed)


def seed_each(generators: Iterable[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        own = derive(seed, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif hasattr(generator, "bit_generator"):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own & 0xFFFFFFFF)
