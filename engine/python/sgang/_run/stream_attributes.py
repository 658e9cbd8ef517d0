"""What an IterableDataset remembers from one epoch to the next.

Its state_dict() does not serve for that. Loaded at an epoch's end, it gives one data set its next
epoch, and another an empty one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils import data

from sgang._generators import is_own_generator, set_state, state_of
from sgang._parts import parts_of
from sgang._run.stream_values import SCALARS, from_text, to_text

_MOST_ITEMS = 1 << 16  # A larger attribute holds data, and not a position.


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_hugging_face(value: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(value).__mro__)


def _is_stream(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, data.IterableDataset):
        return hasattr(value, "__dict__")
    return has_state(kind) and not issubclass(kind, nn.Module) and hasattr(value, "__dict__")


def parts_of_stream(dataset: Any) -> Iterator[tuple[str, Any]]:
    """As parts_of(), without what a data set of Hugging Face's holds."""
    closed: tuple[str, ...] = ()
    for path, each in parts_of(dataset):
        if not path.startswith(closed):
            closed += (f"{path}.",) if is_hugging_face(each) else ()
            yield path, each


class Attributes:
    """Those of a data set, and of the streams that it wraps, each under its path."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.find()
        self._initial = self._texts()

    def find(self) -> None:
        """Call it when the data set may have got other parts."""
        parts = dict(parts_of_stream(self.dataset))
        self._streams = {path: each for path, each in parts.items() if _is_stream(each)}
        self.generators = {path: v for path, v in parts.items() if is_own_generator(v)}
        self.hugging_face = {path: v for path, v in self._streams.items() if is_hugging_face(v)}

    def values(self) -> dict[str, Any]:
        """A shallow copy."""
        return {
            f"{path}.{name}": value
            for path, each in self._streams.items()
            for name, value in vars(each).items()
        }

    def put(self, key: str, source: dict[str, Any]) -> None:
        """Gives it the value that it has in `source`, or deletes it."""
        path, _, name = key.rpartition(".")
        if path not in self._streams:
            return
        if key in source:
            vars(self._streams[path])[name] = source[key]
        else:
            vars(self._streams[path]).pop(name, None)

    def _texts(self) -> dict[str, str | None]:
        return {
            key: to_text(value, _MOST_ITEMS)
            for key, value in self.values().items()
            if key.rpartition(".")[0] not in self.hugging_face
        }

    def save(self) -> dict[str, Any]:
        """Those that have changed since the Run began."""
        texts = self._texts()
        changed = {key: text for key, text in texts.items() if text != self._initial.get(key, "")}
        # A flag may say that a file has been opened, which in another process it has not.
        left_out = (None, "true", "false") if None in changed.values() else ()
        return {
            "changed": {key: text for key, text in changed.items() if text not in left_out},
            "unchanged": [key for key in texts if key not in changed],
            "generators": {path: state_of(each) for path, each in self.generators.items()},
            "epochs": {path: each.epoch for path, each in self.hugging_face.items()},
        }

    def load(self, state: dict[str, Any]) -> None:
        self.find()
        present = self._texts()
        wanted = {key: self._initial.get(key) for key in state["unchanged"]} | state["changed"]
        for key, text in wanted.items():
            if text is not None and text != present.get(key):
                self.put(key, {key: from_text(text)})
        for path in state["generators"].keys() & self.generators.keys():
            set_state(self.generators[path], state["generators"][path])
        for path in state["epochs"].keys() & self.hugging_face.keys():
            self.hugging_face[path].set_epoch(state["epochs"][path])


def differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    """The keys in which two results of Attributes.values() differ."""
    return (one.keys() ^ other.keys()) | {
        key
        for key, value in one.items()
        if (was := other.get(key)) is not value
        and not (type(value) in SCALARS and type(was) is type(value) and was == value)
    }
