"""The kinds of object whose state is kept.

An item's *small* state goes into a note at every step, on every rank. Its *large* state is the
tensors that are only copied now and then, or after a death.
"""

from __future__ import annotations

from collections.abc import Collection, MutableMapping
from typing import Any

from torch import Tensor, nn

from sgang._generators import is_own_generator, set_state, state_of
from sgang._keep import randomness
from sgang._keep.tensors import Copy, Piece
from sgang._keep.values import is_plain

_SCALARS = (bool, int, float, str, type(None))


class Item:
    sharded = False
    # Whether its state can be loaded on another number of ranks.
    portable = True
    # False for one that only some numbers of ranks need.
    counts = True

    def settings(self) -> dict[str, str]:
        """What must be the same for saved state to belong to it."""
        return {}

    def small(self) -> Any:
        return None

    def load_small(self, state: Any) -> None:
        pass

    def after_forward(self) -> Any:
        """What a forward pass may have changed in the small state, or None."""
        return None

    def load_after_forward(self, state: Any) -> None:
        self.load_small(state)

    def after_update(self) -> Any:
        """The same for an update. It must not change afterwards."""
        return None

    def load_after_update(self, state: Any) -> None:
        pass

    def large(self) -> dict[str, Piece]:
        """The tensors themselves, by names that no other item has."""
        return {}

    def describe(self) -> Any:
        """For prepare(), in the process that loads the large state."""
        return None

    def prepare(self, description: Any, copy: Copy) -> None:
        """Makes the tensors that large() is to have."""

    def loaded(self) -> None:
        """The large state has been filled in, on every rank."""


class Randoms(Item):
    def __init__(self) -> None:
        self.randomness = randomness.Randomness()

    def small(self) -> Any:
        return self.randomness.get()

    def load_small(self, state: Any) -> None:
        self.randomness.set(state)


class Generator(Item):
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def small(self) -> Any:
        return state_of(self._generator)

    def load_small(self, state: Any) -> None:
        set_state(self._generator, state)


class Stateful(Item):
    """Anything with state_dict() and load_state_dict()."""

    def __init__(self, name: str, kept: Any) -> None:
        self._name, self._kept = name, kept

    def settings(self) -> dict[str, str]:
        return {self._name: type(self._kept).__name__}

    def small(self) -> Any:
        state = self._kept.state_dict()
        if not isinstance(state, dict):
            return state
        # Old schedulers list their own methods, which loading leaves as they are.
        return {key: value for key, value in state.items() if not callable(value)}

    def load_small(self, state: Any) -> None:
        if state or not isinstance(state, dict):
            self._kept.load_state_dict(state)


class Scheduler(Stateful):
    def settings(self) -> dict[str, str]:
        # These count its steps, and the script may have loaded a checkpoint of its own.
        counters = ("last_", "num_bad_epochs", "cooldown_counter", "best", "T_cur", "T_i", "_")
        return super().settings() | {
            f"{self._name}.{key}": repr(value)
            for key, value in self.small().items()
            if isinstance(value, _SCALARS) and not key.startswith(counters)
        }


class Values(Item):
    """A dict of the script's own, or some of its entries."""

    def __init__(
        self, values: MutableMapping[Any, Any], keys: Collection[Any] | None = None
    ) -> None:
        self._values, self._keys = values, keys

    def small(self) -> Any:
        keys = self._values if self._keys is None else self._keys
        return {key: self._values[key] for key in keys if key in self._values}

    def load_small(self, state: Any) -> None:
        for key in self.small().keys() - state.keys():
            del self._values[key]
        for key, value in state.items():
            load_entry(self._values, key, value)

    def after_forward(self) -> Any:
        return self.small()


def load_entry(values: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    """In place where the script may have another name for the same object."""
    present: Any = values.get(key)
    if type(present) is not type(value):
        values[key] = value
    elif is_own_generator(value):
        set_state(present, state_of(value))
    elif isinstance(present, list):
        present[:] = value
    elif isinstance(present, dict):
        Values(present).load_small(value)
    else:
        values[key] = value


class Attributes(Item):
    """Those of a callback or the like that have changed since training began.

    They are what a script counts and remembers without a state_dict().
    """

    _LONGEST = 256

    def __init__(
        self,
        owner: Any,
        ignored: Collection[str] = (),
        always: Collection[str] = (),
        careful: bool = True,
        forward: bool = False,
    ) -> None:
        """If `careful`, none is kept once the owner has gained an object that cannot be. With
        `forward`, a forward pass may change them."""
        self._forward = forward
        self._owner, self._careful = owner, careful
        self._ignored = {*ignored, *(vars(nn.Module()) if isinstance(owner, nn.Module) else ())}
        self._first: dict[str, Any] | None = None
        self._changed = set(always)
        self._left_out: set[str] = set()
        self._has_new_object = False
        self.not_restored: list[str] = []

    def values(self) -> dict[str, Any]:
        return {key: each for key, each in vars(self._owner).items() if key not in self._ignored}

    def unfit(self) -> dict[str, Any]:
        """Those that cannot be kept as attributes, by their full names."""
        kind = type(self._owner).__name__
        return {f"{kind}.{k}": each for k, each in self.values().items() if not self._fits(k, each)}

    def _look(self) -> None:
        values = vars(self._owner)
        if self._first is None:
            self._first = {
                key: (value, len(value) if isinstance(value, (list, dict, set)) else None)
                for key, value in values.items()
            }
            for key, value in values.items():
                changes_in_place = isinstance(value, (list, dict, set, Tensor))
                if (changes_in_place or is_own_generator(value)) and self._fits(key, value):
                    self._changed.add(key)
        for key in values.keys() - self._changed - self._left_out:
            value = values[key]
            first, length = self._first.get(key, (self, None))
            if key in self._ignored or (value is first and length in (None, _length(value))):
                continue
            if self._fits(key, value):
                self._changed.add(key)
            else:
                self._left_out.add(key)
                self._has_new_object |= not isinstance(value, (list, dict, set, tuple, Tensor))

    def _fits(self, key: str, value: Any) -> bool:
        if key in self._ignored:
            return False
        return isinstance(value, _SCALARS) or (_length(value) <= self._LONGEST and is_plain(value))

    def small(self) -> Any:
        self._look()
        values = vars(self._owner)
        for key in [key for key in self._changed if not self._fits(key, values.get(key))]:
            self._changed.remove(key)
            self._left_out.add(key)
        # A flag may say that the object, such as an open file, has been made.
        if self._has_new_object and self._careful:
            return {}, sorted(self._changed | self._left_out)
        kept = {key: values[key] for key in self._changed if key in values}
        return kept, sorted(self._left_out) if self._careful else []

    def after_forward(self) -> Any:
        return self.small() if self._forward else None

    def load_small(self, state: Any) -> None:
        kept, left_out = state
        for key, value in kept.items():
            load_entry(vars(self._owner), key, value)
        self._changed |= kept.keys()
        self.not_restored = [f"{type(self._owner).__name__}.{key}" for key in left_out]


def _length(value: Any) -> int:
    return len(value) if isinstance(value, (list, dict, set, tuple)) else 0
