"""Reads the state in a checkpoint of format 1 as if it had the present format.

The one trace of format 1 elsewhere is Order's flag `format_1`: that format reseeded the samplers in
each epoch, and an epoch that it began must end in the same order.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgang._codec import FLOATS, Reader
from sgang._parts import copy_state
from sgang._run.settings import Settings
from sgang._run.state import State

_STORED_AS_NOW = ("weights", "trained", "seed", "inside", "goal", "ending")


class Format1Reader(Reader):
    def __init__(
        self,
        reader: Reader,
        state: State,
        settings: Sequence[Settings],
        present: dict[str, Any],
        samples: int,
    ) -> None:
        """A section that format 1 lacks is taken from `present`, which is what the Run would save
        now. `samples` is the length that the data set had."""
        super().__init__(reader.state)
        self._settings = settings
        # It listed every optimized parameter outside the first model, even those of other models.
        in_model = set(state.model.parameters())
        outside = [each for each in state.optimized if each not in in_model]
        self._sections: dict[str, Any] = present | {
            "changes": [{"reshaped": [], "attributes": {}, "evaluating": None}]
            * len(state.weights),
            "order": {
                "epoch": -1,  # whichever is half done
                "samplers": present["order"].get("samplers"),
                "length": samples,
                "resized": (0, 0),
                "used": None,
                "cut_short": False,
                "format_1": True,
            },
            "saved_in": None,
        }
        if (places := self._places_among(present["kinds"])) is None:
            self._sections["kinds"] = super().read("kinds")
            return
        for parameter, values in zip(outside, super().read("outside", borrow=True)):
            parameter.data.copy_(values)
        stored = dict(zip(places, super().read("state")))
        self._sections["state"] = [
            stored[place] if place in stored else copy_state(own)
            for place, own in enumerate(present["state"])
        ]

    def read(self, section: str, borrow: bool = False) -> Any:
        if section in _STORED_AS_NOW:
            return super().read(section, borrow)
        if section == "settings":
            rates = super().read("rates")
            return [_stored_settings(each, rates) for each in self._settings]
        return self._sections[section]

    def _places_among(self, kinds: list[str]) -> list[int] | None:
        """Where each stored object is among the script's, or None if one is not. The script may
        have more, since a Run did not then refuse a scheduler that it was not given."""
        stored = super().read("kinds")
        places: list[int] = []
        for place, kind in enumerate(kinds):
            if stored[len(places) : len(places) + 1] == [kind]:
                places.append(place)
        return places if len(places) == len(stored) else None

    def _values_in(self, memory: Any, dtype: torch.dtype, frozen: bool) -> Tensor:
        values = super()._values_in(memory, dtype, frozen)
        # Other types were stored with one byte in each float32.
        return values if frozen or dtype in FLOATS else values.to(torch.uint8).view(dtype)


def _stored_settings(settings: Settings, rates: list[float]) -> dict[str, Any]:
    """Only the first learning rates were kept, and this removes its optimizer's from `rates`. A
    scheduler's arguments are in its state, which must have been loaded."""
    given = []
    for scheduler, loaded in zip(settings.schedulers, settings.present()):
        arguments = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
        given.append({key: value for key, value in loaded.items() if key in arguments})
    for group in settings.first_groups:
        has_rate = isinstance(group.get("lr"), (int, float)) and rates
        given.append({"lr": rates.pop(0)} if has_rate else {})
    return settings.save() | {"given": [own | each for own, each in zip(settings.own, given)]}
