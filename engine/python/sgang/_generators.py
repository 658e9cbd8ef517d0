"""The random generators that a script's objects hold."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from sgang._parts import bytes_of


def is_own_generator(value: Any) -> bool:
    """Whether it is a random generator with a state, other than the global ones."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    return (
        issubclass(type(value), kinds)
        and not isinstance(value, random.SystemRandom)
        and value is not torch.default_generator
    )


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(each) for key, each in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def state_of(generator: Any) -> Any:
    """In plain numbers and text."""
    if isinstance(generator, torch.Generator):
        return bytes_of(generator.get_state()).hex()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return _listed(generator.bit_generator.state)
    return _listed(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
