"""What decides the order of a loader's next pass: its samplers' attributes and its generators."""

from __future__ import annotations

from typing import Any

from sgang._generators import is_own_generator, set_state, state_of
from sgang._keep.items import load_entry
from sgang._keep.values import decode, encode, is_plain

_INNER = ("base_dataloader", "batch_sampler", "sampler", "_sampler")
_OF_LOADERS = ("generator", "synchronized_generator", "iteration")


class Sampling:
    def __init__(self, loader: Any) -> None:
        self._holders: list[Any] = []
        self._find(loader)
        self._data = getattr(loader, "dataset", None)
        # By how many epochs the script's own count is behind, and the epochs last left there.
        self._behind: dict[int, tuple[int, int]] = {}

    def _find(self, holder: Any) -> None:
        if hasattr(holder, "__dict__") and not any(holder is each for each in self._holders):
            self._holders.append(holder)
            for key in _INNER:
                self._find(vars(holder).get(key))

    def _values(self, holder: Any) -> dict[str, Any]:
        values = vars(holder)
        if hasattr(holder, "collate_fn"):
            return {key: values[key] for key in _OF_LOADERS if key in values}
        return {
            key: value
            for key, value in values.items()
            if value is not self._data and key != "data_source" and is_plain(value)
        }

    def get(self) -> bytes:
        return encode([self._values(holder) for holder in self._holders])

    def set(self, content: bytes, same_ranks: bool = True) -> None:
        for holder, values in zip(self._holders, decode(content)):
            for key, value in values.items():
                # The rest may be this rank's number, or its share of the samples.
                orders = any(word in key for word in ("epoch", "seed", "iteration"))
                if same_ranks or orders or is_own_generator(value):
                    load_entry(vars(holder), key, value)

    def _generators(self) -> list[Any]:
        values = (value for holder in self._holders for value in vars(holder).values())
        return [value for value in values if is_own_generator(value)]

    def generators(self) -> list[Any]:
        return [state_of(generator) for generator in self._generators()]

    def set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators(), states):
            set_state(generator, state)

    def resume(self, content: bytes, same_ranks: bool) -> None:
        """As set(), in the pass that the script takes for its first."""
        before = self._epochs()
        self.set(content, same_ranks)
        after = self._epochs()
        self._behind = {n: (after[n] - epoch, after[n]) for n, epoch in before.items()}

    def catch_up(self) -> None:
        """A script may count its passes in a variable of its own, which has begun again."""
        for number, epoch in self._epochs().items():
            behind, left = self._behind.get(number, (0, epoch))
            if behind > 0 and epoch + behind == left + 1:
                self._holders[number].set_epoch(left + 1)
                self._behind[number] = behind, left + 1

    def _epochs(self) -> dict[int, int]:
        return {
            number: holder.epoch
            for number, holder in enumerate(self._holders)
            if hasattr(holder, "set_epoch") and isinstance(vars(holder).get("epoch"), int)
        }
