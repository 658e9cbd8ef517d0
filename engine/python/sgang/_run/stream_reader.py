"""An epoch of a stream, in the batches and the order that its DataLoader would give."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import data

from sgang._run.seeds import PrivateDraws
from sgang._run.stream_attributes import Attributes
from sgang._run.stream_cursor import Batch, Cursor, End, OtherSamples, Place, Reading


class Position(NamedTuple):
    offset: int  # the samples before it, of all workers
    places: list[Place]  # of each worker's next batch, in turn
    ended: dict[int, Any]  # what the other workers have left


START = Position(0, [], {})


class _InWorkers(data.IterableDataset):  # type: ignore[misc]
    def __init__(
        self, attributes: Attributes, reading: Reading, start: Position, left: dict[int, Any]
    ) -> None:
        self.attributes, self._reading, self._start, self._left = attributes, reading, start, left

    def __iter__(self) -> Iterator[Batch | End | OtherSamples | None]:
        worker, places = data.get_worker_info().id, self._start.places
        if worker in self._start.ended:
            return
        # A loader begins with its first worker, whose turn it may not be.
        if places and worker < places[0].worker:
            yield None
        place = next((each for each in places if each.worker == worker), None)
        cursor = Cursor(self.attributes, self._reading, worker, self._left.get(worker))
        try:
            yield from cursor.read(place)
        except OtherSamples:
            yield OtherSamples()


def _start_worker(then: Any, worker: int) -> None:
    # The script's function and its data set may look for that data set there.
    info = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.attributes.dataset)
    if then is not None:
        then(worker)


def _as_it_is(message: Any) -> Any:
    return message


class StreamReader:
    """It keeps the batches from the last committed step on, so that a new generation can go back to
    that step. It also has each worker's next batch, whose place is what a checkpoint stores."""

    def __init__(
        self,
        loader: Any,
        attributes: Attributes,
        reading: Reading,
        generator: torch.Generator,
        start: Position,
        left: dict[int, Any],
    ) -> None:
        """`generator` seeds the global ones where the stream is read. `left` is what each
        persistent worker has from the previous epoch."""
        self._workers = max(loader.num_workers, 1)
        self._kept: deque[tuple[int, Batch]] = deque()  # each with the offset of its first sample
        self._end, self._ended = start.offset, dict(start.ended)
        self._failure: BaseException | None = None
        self._cursor: Cursor | None = None
        self._messages: Iterator[Any] = iter(())
        self.first_batch: list[bytes] = []
        if len(self._ended) == self._workers:
            return
        if loader.num_workers:
            self._messages = iter(
                data.DataLoader(
                    _InWorkers(attributes, reading, start, left),
                    batch_size=None,
                    collate_fn=_as_it_is,
                    num_workers=loader.num_workers,
                    # A replay may take any time.
                    timeout=0 if start.offset else loader.timeout,
                    multiprocessing_context=loader.multiprocessing_context,
                    prefetch_factor=loader.prefetch_factor,
                    worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
                    generator=generator,
                )
            )
        else:
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
            self._draws = PrivateDraws(seed)
            with self._draws.in_use():
                self._cursor = Cursor(attributes, reading, 0, None)
            self._messages = self._cursor.read(start.places[0] if start.places else None)

    def _receive(self) -> Any:
        if self._cursor is None:
            return next(self._messages)
        with self._draws.in_use():
            return next(self._messages)

    def _read(self) -> bool:
        """Keeps one more batch. False if there is none."""
        # A generator that has raised would seem to have come to its end.
        if self._failure is not None:
            raise self._failure
        try:
            while len(self._ended) < self._workers:
                message = self._receive()
                if isinstance(message, OtherSamples):
                    raise message
                if isinstance(message, End):
                    self._ended[message.worker] = message.left
                elif message is not None:
                    self._kept.append((self._end, message))
                    self._end += len(message.samples)
                    self.first_batch = self.first_batch or message.samples
                    return True
        except BaseException as error:
            self._failure = error
            raise
        self.close()
        return False

    def upcoming(self, offset: int) -> list[Batch]:
        """The next batches, among which is one of each worker that has any."""
        while True:
            batches = [batch for start, batch in self._kept if start >= offset]
            if len(batches) >= self._workers or not self._read():
                return batches[: self._workers]

    def skip_to(self, offset: int) -> None:
        """Forgets the batches before it. No earlier one may be asked for again."""
        while self._kept and self._kept[0][0] < offset:
            self._kept.popleft()

    def position(self, offset: int) -> Position:
        places: dict[int, Place] = {}
        for batch in self.upcoming(offset):
            places.setdefault(batch.place.worker, batch.place)
        ended = {worker: left for worker, left in self._ended.items() if worker not in places}
        return Position(offset, list(places.values()), ended)

    def changed_by_script(self) -> list[str]:
        return self._cursor.changed_by_script() if self._cursor and not self._ended else []

    def go_back(self, position: Position) -> None:
        if self._cursor is not None and position.places:
            with self._draws.in_use():
                self._cursor.go_back(position.places[0])

    def close(self) -> None:
        self._messages = iter(())
        self._ended = dict.fromkeys(range(self._workers)) | self._ended
