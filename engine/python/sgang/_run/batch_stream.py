"""Reads an epoch's batches from the script's sampler a chunk at a time, since it may be lazy and
far too long to list."""

from __future__ import annotations

import itertools
import zlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sgang._run.sampler import SamplerState
from sgang._run.seeds import PrivateDraws

# A chunk ends with the batch that brings it to this size, so every rank cuts at the same places.
CHUNK_SAMPLES = 1 << 14


def _numbered(batches: list[list[Any]]) -> array[int]:
    """A number for each sample, for comparing one order with another."""

    def number(key: Any) -> int:
        if isinstance(key, (list, tuple)):
            return hash(tuple(map(number, key)))
        return zlib.crc32(repr(key).encode()) if isinstance(key, (str, int, float)) else 0

    try:
        return array("q", itertools.chain.from_iterable(batches))
    except (TypeError, OverflowError):
        return array("q", map(number, itertools.chain.from_iterable(batches)))


@dataclass(eq=False, repr=False)
class _Chunk:
    batches: list[list[Any]]
    numbers: array[int]
    start: int  # the position of its first sample in the epoch
    checksum_before: int
    digest: int  # of the epoch up to its end, and of whether the epoch ends there
    is_last: bool
    following: _Chunk | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.numbers)

    def checksum(self, position: int) -> int:
        return zlib.crc32(memoryview(self.numbers)[: position - self.start], self.checksum_before)


class BatchStream:
    """It keeps the chunks from the last committed step on, so that a new generation can go back to
    that step. The sampler's draws from the global generators follow from `seed`."""

    def __init__(self, batch_sampler: Iterable[Any], samplers: SamplerState, seed: int) -> None:
        self._samplers, self._draws = samplers, PrivateDraws(seed)
        self._failure: BaseException | None = None
        with self._draws.in_use():
            self._source: Iterator[list[Any]] = map(list, batch_sampler)
            self._upcoming = next(self._source, None)
            self._oldest = self._read(start=0, checksum=0, digest=0)
        self.first_batch = next(filter(None, self._oldest.batches), [])

    def _read(self, start: int, checksum: int, digest: int) -> _Chunk:
        batches, count = [], 0
        while self._upcoming is not None and count < CHUNK_SAMPLES:
            batches.append(self._upcoming)
            count += len(self._upcoming)
            self._upcoming = next(self._source, None)
        numbers, is_last = _numbered(batches), self._upcoming is None
        digest = hash((digest, zlib.crc32(numbers), is_last, *map(len, batches)))
        return _Chunk(batches, numbers, start, checksum, digest, is_last)

    def _after(self, chunk: _Chunk) -> _Chunk:
        if chunk.following is None:
            # A generator that has raised would seem to have come to its end.
            if self._failure is not None:
                raise self._failure
            try:
                with self._samplers.reading_ahead(), self._draws.in_use():
                    chunk.following = self._read(chunk.end, chunk.checksum(chunk.end), chunk.digest)
            except BaseException as error:
                self._failure = error
                raise
        return chunk.following

    def _chunk_reaching(self, position: int) -> _Chunk:
        """The first that ends at or after that position, or else the last."""
        chunk = self._oldest
        assert position >= chunk.start
        while chunk.end < position and not chunk.is_last:
            chunk = self._after(chunk)
        return chunk

    def skip_to(self, position: int) -> None:
        """Forgets the chunks before it. No earlier position may be asked for again."""
        while self._oldest.end <= position and not self._oldest.is_last:
            self._oldest = self._after(self._oldest)

    def ends_by(self, position: int) -> bool:
        return self._chunk_reaching(position + 1).end <= position

    def checksum(self, count: int) -> int:
        """Of the epoch's first `count` samples. Checkpoints store it."""
        return self._chunk_reaching(count).checksum(count)

    def digest(self, count: int) -> int:
        """Covers at least the first `count` samples and their batches, for comparing ranks."""
        return self._chunk_reaching(count).digest

    def batches_from(self, position: int) -> Iterator[list[Any]]:
        chunk = self._chunk_reaching(position)
        skip = position - chunk.start
        while True:
            for batch in chunk.batches:
                if skip < len(batch):
                    yield batch[max(skip, 0) :]
                skip -= len(batch)
            if chunk.is_last:
                return
            chunk = self._after(chunk)
