"""Reads an epoch of an IterableDataset as one worker of a DataLoader does, from any place in it."""

from __future__ import annotations

import itertools
import pickle
import random
import sys
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch

from sgang._generators import set_state, state_of
from sgang._run.outage import Outage
from sgang._run.stream_attributes import Attributes, differing, has_state
from sgang._run.stream_values import SCALARS, checksum, from_text, pack, to_text
from sgang._streams import SHUFFLE_BUFFER, has_part


class Place(NamedTuple):
    """Where a batch begins, in one worker's stream."""

    worker: int
    samples: int  # before it
    checksum: int  # of those
    following: list[int]  # the checksum after each of its own
    moved: list[str]  # the attributes that reading has assigned
    scalars: dict[str, Any]  # the values of some of those
    generators: dict[str, Any]
    state: bytes | None  # of the data set and of its iterator

    def save(self) -> dict[str, Any]:
        return self._asdict() | {"state": self.state and to_text(pickle.loads(self.state))}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Place:
        return cls(**saved)._replace(state=saved["state"] and pack(from_text(saved["state"])))


class Batch(NamedTuple):
    place: Place
    samples: list[bytes]


class End(NamedTuple):
    worker: int
    left: dict[str, Any] | None  # what its copy of the data set takes into the next epoch


class OtherSamples(Exception):
    """The stream does not lead to the place that was saved."""


class Reading(NamedTuple):
    """What the cursors of an epoch have in common."""

    batch_size: int
    drop_last: bool
    persists: bool  # a cursor's copy of the data set goes on to the next epoch
    waits: bool  # through an outage of the file system
    logs: bool


def _global_generators() -> dict[str, Any]:
    found = {"torch": torch.default_generator, "random": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.mtrand._rand
    return found


class Cursor:
    def __init__(
        self, attributes: Attributes, reading: Reading, worker: int, left: dict[str, Any] | None
    ) -> None:
        """`left` is from the worker's previous epoch."""
        self._attributes, self._reading, self._worker = attributes, reading, worker
        self._dataset = attributes.dataset
        attributes.find()
        if left is not None:
            # Hugging Face keeps the epoch in shared memory, where the script has set it.
            attributes.load(left["attributes"] | {"epochs": {}})
            self._set_generators(left["generators"])
        self._began_with = self._left()
        self._first_values = self._last_values = attributes.values()
        self._buffered = any(
            has_part(each, SHUFFLE_BUFFER) for each in attributes.hugging_face.values()
        )
        self._items: Iterator[Any] = iter(())
        self._samples = self._checksum = 0
        self._moved: set[str] = set()
        self._loaded: set[str] = set()  # the attributes that load_state_dict() has assigned

    def read(self, place: Place | None) -> Generator[Batch | End, None, None]:
        outage, wanted = Outage(), place.samples if place else 0
        while True:
            try:
                for batch in self._batches_from(place):
                    if batch.place.samples >= wanted:
                        outage.end()
                        place, wanted = batch.place, batch.place.samples + len(batch.samples)
                        yield batch
                break
            except OSError as error:
                if not (self._reading.waits and outage.wait(error)):
                    raise
            self._start_again()
        self._forget_loaded()
        yield End(self._worker, self._left() if self._reading.persists else None)

    def changed_by_script(self) -> list[str]:
        """The numbers and words that have been assigned since the last batch was read."""
        values = self._attributes.values()
        keys = differing(values, self._last_values) & values.keys() & self._last_values.keys()
        return sorted(key[1:] for key in keys if type(values[key]) in SCALARS)

    def go_back(self, place: Place) -> None:
        """Undoes the reading ahead, for a stream whose next epoch goes on where this one ends."""
        values = self._attributes.values()
        by_script = differing(values, self._last_values)
        self._set_generators(place.generators)
        if place.state is not None:
            self._load_dataset(pickle.loads(place.state)[0])
        self._forget_loaded()
        # After the loading, which may have asked the next iteration to begin at that state.
        for key in place.scalars:
            self._attributes.put(key, place.scalars)
        for key in self._moved.difference(place.moved):
            self._attributes.put(key, self._first_values)
        for key in by_script:
            self._attributes.put(key, values)

    def _batches_from(self, place: Place | None) -> Iterator[Batch]:
        size, batch = self._reading.batch_size, self._seek(place)
        while len(batch.samples) == size:
            yield batch
            batch = self._next_batch()
        if batch.samples and not self._reading.drop_last:
            yield batch

    def _seek(self, place: Place | None) -> Batch:
        """Returns the batch at that place."""
        why = "it has no state_dict(), or none that a checkpoint can hold"
        if self._buffered:
            why = "its state_dict() leaves out the shuffle buffer"
        elif place is not None and place.state is not None:
            try:
                if self._is_at(batch := self._jump(place, place.state), place):
                    return batch
                why = "load_state_dict() has led to other samples than came next"
            except Exception as error:
                why = f"it has raised {error!r} when given its state"
            self._start_again()
        skipped = place.samples if place else 0
        if skipped and self._reading.logs:
            where = f" in loader worker {self._worker}" if _in_worker() else ""
            text = f"replaying {skipped} samples of the stream{where}, since {why}\n"
            print(text, end="", file=sys.stderr, flush=True)
        before = self._attributes.values()
        self._items = iter(self._dataset)
        for sample in itertools.islice(self._items, skipped):
            self._samples, self._checksum = self._samples + 1, checksum(sample, self._checksum)
        self._note_moves(before)
        if place and (self._samples, self._checksum) != (place.samples, place.checksum):
            raise OtherSamples
        return self._next_batch()

    def _is_at(self, batch: Batch, place: Place) -> bool:
        wanted = place.following[: self._reading.batch_size]
        return batch.place.following[: len(wanted)] == wanted

    def _jump(self, place: Place, state: bytes) -> Batch:
        of_dataset, of_iterator = pickle.loads(state)
        self._set_generators(place.generators)
        self._load_dataset(of_dataset)
        before = self._attributes.values()
        items: Any = iter(self._dataset)
        if of_iterator is not None:
            items.load_state_dict(of_iterator)
        self._items, self._moved = items, set(place.moved)
        self._samples, self._checksum = place.samples, place.checksum
        self._note_moves(before)
        # Until the first sample has been read, state_dict() need not show what was loaded.
        return self._read_batch(place)

    def _load_dataset(self, state: Any) -> None:
        if state is not None:
            before = self._attributes.values()
            self._dataset.load_state_dict(state)
            self._loaded |= differing(self._attributes.values(), before)

    def _forget_loaded(self) -> None:
        """Some data sets, as Hugging Face's, would begin every later epoch at the loaded state."""
        for key in self._loaded - self._moved:
            self._attributes.put(key, self._first_values)
        self._loaded = set()

    def _start_again(self) -> None:
        self._items = iter(())
        for key in differing(self._attributes.values(), self._first_values):
            self._attributes.put(key, self._first_values)
        self._attributes.load(self._began_with["attributes"])
        self._set_generators(self._began_with["generators"])
        self._samples = self._checksum = 0
        self._moved, self._loaded = set(), set()

    def _next_batch(self) -> Batch:
        values = self._last_values
        scalars = {k: values[k] for k in self._moved & values.keys() if type(values[k]) in SCALARS}
        moved, generators, state = sorted(self._moved), self._generator_states(), self._state()
        return self._read_batch(
            Place(
                self._worker, self._samples, self._checksum, [], moved, scalars, generators, state
            )
        )

    def _read_batch(self, place: Place) -> Batch:
        before, following = self._attributes.values(), []
        samples = list(itertools.islice(self._items, self._reading.batch_size))
        for sample in samples:
            self._checksum = checksum(sample, self._checksum)
            following.append(self._checksum)
        self._samples += len(samples)
        self._note_moves(before)
        # Copies, since the stream or collate_fn may change a sample that a step needs again.
        try:
            return Batch(place._replace(following=following), list(map(pack, samples)))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"sgang.Run needs samples that can be pickled: {error}") from error

    def _note_moves(self, before: dict[str, Any]) -> None:
        values = self._last_values = self._attributes.values()
        if new := differing(values, before) - self._moved:
            self._moved |= new & differing(values, self._first_values)

    def _state(self) -> bytes | None:
        owners: list[Any] = [self._dataset, None if self._items is self._dataset else self._items]
        if self._buffered or not self._samples or not any(map(has_state, owners)):
            return None
        # Plain PyTorch never asks for it, so a stream that cannot give it is still a good one.
        try:
            return pack([each.state_dict() if has_state(each) else None for each in owners])
        except Exception:
            return None

    def _generators(self) -> dict[str, Any]:
        return _global_generators() | self._attributes.generators

    def _generator_states(self) -> dict[str, Any]:
        return {name: state_of(each) for name, each in self._generators().items()}

    def _set_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self._generators().items():
            if name in states:
                set_state(generator, states[name])

    def _left(self) -> dict[str, Any]:
        return {"attributes": self._attributes.save(), "generators": self._generator_states()}


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
