"""What a loader's samplers remember from one epoch to the next."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from sgang._generators import is_own_generator, set_state, state_of
from sgang._parts import bytes_of, copy_state, parts_of
from sgang._run import seeds

_SCALARS = (int, float, str, type(None))


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it."""
    if isinstance(value, (list, tuple, set, deque)):
        return type(value) in (list, tuple, set, deque) and all(map(_is_plain, value))
    if isinstance(value, dict):
        return type(value) is dict and all(map(_is_plain, value.items()))
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        return value.dtype.kind in "bif"
    return isinstance(value, (*_SCALARS, Tensor))


def _digest(value: Any) -> int:
    return zlib.crc32(bytes_of(value) if isinstance(value, Tensor) else pickle.dumps(value))


class _Snapshot:
    """A shallow copy of some samplers' attributes, and the states of their generators."""

    def __init__(self, samplers: list[Any], generators: list[Any]) -> None:
        self._samplers, self._generators = samplers, generators
        self._attributes = [dict(vars(each)) for each in samplers]
        self.states = [state_of(each) for each in generators]

    def taken_again(self) -> _Snapshot:
        return _Snapshot(self._samplers, self._generators)

    def restore(self) -> None:
        for sampler, attributes in zip(self._samplers, self._attributes):
            vars(sampler).clear()
            vars(sampler).update(attributes)
        self.restore_generators()

    def restore_generators(self) -> None:
        for generator, state in zip(self._generators, self.states):
            set_state(generator, state)

    def apply_changes_since(self, before: _Snapshot) -> None:
        """Assigns its attributes, except those that the script has assigned since `before`."""
        for sampler, old, new in zip(self._samplers, before._attributes, self._attributes):
            live = vars(sampler)
            live.update({key: v for key, v in new.items() if live.get(key) is old.get(key)})


class SamplerState:
    """Saves the samplers' generators, and those of their attributes that have changed since the
    start. With these, a rank that has skipped some epochs gets the same order as the others."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._initial = {key: _digest(value) for key, value in self._attributes().items()}
        self._watched: list[Any] = []
        self._first_scalars: list[Any] = []
        self._shown = _Snapshot([], [])  # as the script has last been shown them
        self._hidden: _Snapshot | None = None  # after reading ahead, if they have since

    def _samplers(self) -> dict[str, Any]:
        root = self._loader.batch_sampler
        inner = getattr(root, "sampler", None)
        return {
            path: each
            for path, each in parts_of(root, depth=3)
            if hasattr(each, "__dict__")
            and (each is root or each is inner or isinstance(each, data.Sampler))
        }

    def _attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (path, name): value
            for path, sampler in self._samplers().items()
            for name, value in vars(sampler).items()
            if value is not self._loader.dataset and _is_plain(value)
        }

    def generators(self) -> dict[str, Any]:
        found = {
            f"{path}.{name}": each
            for path, sampler in self._samplers().items()
            for name, each in vars(sampler).items()
        }
        found["loader"] = self._loader.generator
        return {path: each for path, each in found.items() if is_own_generator(each)}

    def _generator_states(self) -> dict[str, Any]:
        return {path: state_of(each) for path, each in self.generators().items()}

    def save(self) -> dict[str, Any]:
        changed = {
            key: copy_state(list(value) if isinstance(value, deque) else value)
            for key, value in self._attributes().items()
            if _digest(value) != self._initial.get(key)
        }
        # A tensor is stored far faster than a list.
        lists = {
            key: torch.tensor(changed.pop(key))
            for key, value in list(changed.items())
            if isinstance(value, list)
            and all(type(each) is int and abs(each) < 2**63 for each in value)
        }
        return {"attributes": changed, "lists": lists, "generators": self._generator_states()}

    def load(self, state: dict[str, Any]) -> None:
        samplers, generators = self._samplers(), self.generators()
        lists = {key: each.tolist() for key, each in state["lists"].items()}
        for (path, name), value in (copy_state(state["attributes"]) | lists).items():
            if path in samplers:
                own = vars(samplers[path])
                queue = own.get(name)
                own[name] = deque(value, queue.maxlen) if isinstance(queue, deque) else value
        for path, each in state["generators"].items():
            if path in generators:
                set_state(generators[path], each)

    def _scalars(self) -> list[Any]:
        return [v for each in self._watched for v in vars(each).values() if isinstance(v, _SCALARS)]

    def note_first_read(self) -> None:
        """Call it when the epoch's first chunk of batches has been read."""
        samplers = self._samplers().values()
        self._watched = [
            each
            for each in samplers
            if not type(each).__module__.startswith("torch.")
            and inspect.isgeneratorfunction(getattr(each, "__iter__", None))
        ]
        self._first_scalars = self._scalars()
        self._shown = _Snapshot(list(samplers), list(self.generators().values()))
        self._hidden = None

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """For reading a later chunk. When that happens depends on the rank, so the samplers do not
        see what the script has assigned or drawn, and the script does not see them move on."""
        visible = self._shown.taken_again()
        (self._hidden or self._shown).restore()
        try:
            yield
        finally:
            self._hidden = visible.taken_again()
            visible.restore()

    def changed_while_yielding(self) -> bool:
        """In plain PyTorch a sampler that yields would see such a change within the epoch."""
        return bool(self._watched and self._scalars() != self._first_scalars)

    def end_epoch(self, seed: int, cut_short: bool) -> None:
        """Shows the script how far the samplers have read. If something else has drawn from their
        generators, those may differ among the ranks, and are seeded afresh."""
        hidden, self._hidden = self._hidden, None
        if hidden is None and cut_short:
            return
        if hidden is not None:
            hidden.apply_changes_since(self._shown)
        if self._shown.taken_again().states != self._shown.states:
            seeds.seed_each(self.generators().values(), seed)
        elif hidden is not None:
            hidden.restore_generators()
        self._shown = self._shown.taken_again()
        if hidden is not None:
            self._first_scalars = self._scalars()
