"""The order and the feed of a loader over an IterableDataset.

Only the stream knows which samples make up a batch. So every rank reads all of it, and collates its
own part of each batch.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from sgang._generators import set_state, state_of
from sgang._run import seeds
from sgang._run.order import Order, Pass, Plan
from sgang._run.seeds import Seeds, derive
from sgang._run.stream_attributes import Attributes
from sgang._run.stream_cursor import OtherSamples, Place, Reading
from sgang._run.stream_reader import START, Position, StreamReader
from sgang._run.stream_values import to_text


class StreamOrder(Order):
    disagreement = (
        "the ranks' streams give different samples; give every rank the whole stream and the same "
        "num_workers, and seed whatever the stream draws from"
    )
    source = "the stream or the loader's num_workers"

    def __init__(
        self,
        loader: Any,
        seeds: Seeds,
        accumulate: int,
        least: int,
        waits: bool,
        logs: Callable[[], bool],
    ) -> None:
        """With `waits`, reading outlasts an outage. `logs` says if this rank reports a replay."""
        super().__init__(loader, seeds, accumulate, least)
        self._waits, self._logs = waits, logs
        self._attributes = Attributes(loader.dataset)
        self._reader: StreamReader | None = None
        self._began_with: dict[str, Any] = {}
        self._cut_short = False
        self._loaded: dict[str, Any] | None = None
        self._step_digest = 0
        # Workers are started for each epoch. Persistent ones get the seed of the first, and what
        # their predecessors have left.
        self._workers_seed: str | None = None
        self._left: dict[int, Any] = {}

    def steps_from(self, epoch: int, offset: int, epochs: int) -> int | None:
        try:
            steps = -(-len(self._loader) // self._accumulate)
        except (TypeError, NotImplementedError):
            return None
        used: int = math.ceil(offset / (self._loader.batch_size * self._accumulate))
        return (epochs - epoch) * steps - used

    def _between_epochs(self) -> dict[str, Any]:
        generator = self._loader.generator
        self._attributes.find()
        return {
            "attributes": self._attributes.save(),
            "generator": generator and state_of(generator),
            "workers": self._loader.num_workers,
            "workers_seed": self._workers_seed,
            "left": self._left,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._attributes.load(state["attributes"])
        if self._loader.generator and state["generator"]:
            set_state(self._loader.generator, state["generator"])
        if self._loader.persistent_workers and state["workers"] == self._loader.num_workers:
            self._workers_seed, self._left = state["workers_seed"], state["left"]

    def save(self, epoch: int, offset: int) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        if epoch != self.epoch or self._reader is None:
            return {"epoch": None, "stream": self._between_epochs()}
        position = START if self._cut_short else self._reader.position(offset)
        return {
            "epoch": epoch,
            "stream": self._began_with,
            "places": [each.save() for each in position.places],
            "ended": position.ended,
            "cut_short": self._cut_short,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state["epoch"] is None:
            self.release()
            self.epoch = self._loaded = None
            if "stream" in state:
                self._restore(state["stream"])
        elif state["epoch"] != self.epoch:
            self._loaded = state

    def open(self, epoch: int, offset: int, announce: bool) -> bool:
        loaded, self._loaded = self._loaded, None
        if loaded is not None and (loaded["epoch"] != epoch or "stream" not in loaded):
            loaded = None
        if loaded is None and epoch == self.epoch:
            return True
        self.release()
        if loaded is not None:
            self._restore(loaded["stream"])
        if announce and hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)
        self.epoch, self._began_with, self._cut_short = epoch, self._between_epochs(), False
        if not offset:
            self._reader = self._read_from(START)
            return True
        self._cut_short = bool(loaded and loaded["cut_short"])
        same = loaded is not None and loaded["stream"]["workers"] == self._loader.num_workers
        if loaded is not None and same and not self._cut_short:
            places = list(map(Place.load, loaded["places"]))
            with contextlib.suppress(OtherSamples):
                self._resume(Position(offset, places, loaded["ended"]))
                return True
            self.release()
            self._restore(self._began_with)
        self._reader = self._read_from(START)
        return self._cut_short

    def _resume(self, position: Position) -> None:
        self._reader = self._read_from(position)
        self._reader.upcoming(position.offset)
        if not self._loader.num_workers and position.ended:
            self._attributes.load(position.ended[0]["attributes"])

    def _read_from(self, start: Position) -> StreamReader:
        loader, generator = self._loader, torch.Generator()
        if self._workers_seed is not None:
            set_state(generator, self._workers_seed)
        elif loader.generator is None:
            generator.manual_seed(derive(self._seeds.seed, "order", self.epoch or 0))
        else:
            generator.set_state(loader.generator.get_state())
            # A DataLoader draws a seed for its workers, which moves its generator on.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        if loader.persistent_workers:
            self._workers_seed = state_of(generator)
        persists = loader.persistent_workers or not loader.num_workers
        reading = Reading(loader.batch_size, loader.drop_last, persists, self._waits, self._logs())
        return StreamReader(loader, self._attributes, reading, generator, start, self._left)

    def advance(self, offset: int) -> None:
        assert self._reader is not None
        self._reader.skip_to(offset)

    def is_used_up(self, offset: int) -> bool:
        return self._cut_short or self._reader is None or not self._reader.upcoming(offset)

    def cut_short(self, offset: int) -> None:
        self._cut_short = True

    def changed_in_epoch(self) -> str | None:
        names = self._reader.changed_by_script() if self._reader else []
        return f"`{names[0]}` of its stream" if names else None

    def leave(self, epoch: int, offset: int) -> None:
        if self._reader is not None and epoch == self.epoch and not self._cut_short:
            position = self._reader.position(offset)
            self._reader.go_back(position)
            if self._loader.persistent_workers:
                self._left = position.ended | {p.worker: self._left_at(p) for p in position.places}
        self.release()

    def _left_at(self, place: Place) -> dict[str, Any]:
        """What a persistent worker has when the script breaks out of the epoch."""
        attributes = self._left.get(place.worker, self._began_with)["attributes"]
        numbers = {key: to_text(v) for key, v in place.scalars.items() if not isinstance(v, bool)}
        changed = attributes["changed"] | numbers
        return {"attributes": attributes | {"changed": changed}, "generators": place.generators}

    def release(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def _batches_from(self, offset: int) -> Iterator[Sequence[Any]]:
        reader = self._reader
        assert reader is not None
        while upcoming := reader.upcoming(offset):
            place, samples = upcoming[0]
            offset += len(samples)
            self._step_digest = hash((self._step_digest, offset, place.following[-1]))
            yield samples

    def _digest(self, count: int) -> int:
        digest, self._step_digest = self._step_digest, 0
        return hash((self.epoch, digest))

    def _any_batch(self) -> Sequence[Any]:
        assert self._reader is not None
        if not self._reader.first_batch:
            # The epoch is over, and what the data set has become must outlast this look at it.
            present = self._between_epochs()
            self._restore(self._began_with)
            reader = self._read_from(START)
            reader.upcoming(0)
            reader.close()
            self._restore(present)
            self._reader.first_batch = reader.first_batch
        return self._reader.first_batch


class StreamFeed:
    """As Feed, for passes that hold their samples."""

    def __init__(self, loader: Any, seeds: Seeds) -> None:
        self._loader, self._seeds = loader, seeds

    def start(
        self, plans: Iterator[Plan], epoch: int, step: int, rank: int
    ) -> tuple[Iterator[Plan], Iterator[Any]]:
        passes: deque[Pass] = deque()

        def noted(plan: Plan) -> Plan:
            passes.extend(plan.passes)
            return plan

        return map(noted, plans), (
            self._collate(passes.popleft(), epoch) for _ in itertools.count()
        )

    def _collate(self, this: Pass, epoch: int) -> Any:
        if self._seeds.reproducible:
            seeds.seed_host(derive(self._seeds.seed, "epoch", epoch, this.position))
        batch = self._loader.collate_fn(list(map(pickle.loads, this.indices)))
        pins = self._loader.pin_memory and torch.cuda.is_available()
        return data._utils.pin_memory.pin_memory(batch) if pins else batch

    def end_epoch(self) -> None:
        """The order has the workers, since the script may come back to the epoch's batches."""

    def close(self) -> None:
        """Likewise."""
