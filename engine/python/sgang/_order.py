"""Which samples make up each step, and which of them a rank takes. No worker count changes the
first."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import random
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_uint64
from typing import Any, NamedTuple

import torch
from torch.utils import data

from sgang import _library as c


def derive(*numbers: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed & 0xFFFFFFFF)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()
    seed_host(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])


class Pass(NamedTuple):
    """One time through the body of the loop."""

    indices: Sequence[Any]
    weight: float  # its share of its batch; with 0, the samples only stand in
    part: int
    batch: int  # among those of its step
    ends_part: bool
    ends_step: bool


class Step(NamedTuple):
    samples: int
    passes: list[Pass]


class Order:
    """The loader's batches, as a function of a seed and the epoch."""

    def __init__(self, loader: Any, accumulate: int, least: int) -> None:
        """A part of a batch has at least `least` samples, if the batch has."""
        if not isinstance(loader, data.DataLoader):
            raise TypeError(f"sgang.Run takes a DataLoader, not a {type(loader).__name__}")
        if isinstance(loader.dataset, data.IterableDataset) or loader.batch_sampler is None:
            raise TypeError("sgang.Run needs a loader that makes batches of a map-style data set")
        self._batches = loader.batch_sampler
        sampler: Any = getattr(self._batches, "sampler", None)
        self._sampler = sampler
        if isinstance(sampler, data.DistributedSampler):
            raise TypeError(
                "sgang.Run shares out each batch itself; drop the DistributedSampler, and give "
                "the loader the batch size of all ranks together"
            )
        self._accumulate, self._least = accumulate, least
        self._length = len(loader.dataset)
        self._shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
        # These need no list of an epoch's samples.
        self._computed = (
            type(self._batches) is data.BatchSampler
            and (self._shuffles or type(sampler) is data.SequentialSampler)
            and len(sampler) == self._length
        )
        self._listed: tuple[int, list[list[Any]], int] = (-1, [], 0)
        self.batches = len(self._batches)
        if not self.batches:
            raise ValueError("the loader has no batch")
        self._steps = -(-self.batches // accumulate)
        self.seed = int((loader.generator or torch.default_generator).initial_seed())

    def _list(self, epoch: int) -> tuple[list[list[Any]], int]:
        if self._listed[0] != (seed := derive(self.seed, "order", epoch)):
            for each in (self._batches, self._sampler):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)
                if isinstance(getattr(each, "generator", None), torch.Generator):
                    each.generator.manual_seed(seed)
            with _seeded(seed):
                batches = [list(batch) for batch in self._batches]
            self._listed = seed, batches, sum(map(len, batches))
        return self._listed[1:]

    def size(self, epoch: int) -> int:
        """The samples that the epoch uses."""
        if not self._computed:
            return self._list(epoch)[1]
        dropped = self._length % self._batches.batch_size if self._batches.drop_last else 0
        return int(self._length - dropped)

    def steps_from(self, epoch: int, offset: int, epochs: int) -> int:
        """How many are left. With batches of uneven size it is an estimate."""
        size = self.size(epoch)
        per_step = (
            self._accumulate * self._batches.batch_size if self._computed else size / self._steps
        )
        left = math.ceil(max(size - offset, 0) / float(per_step))
        return left + (epochs - epoch - 1) * self._steps

    def _batches_from(self, epoch: int, offset: int) -> Iterator[Sequence[Any]]:
        if not self._computed:
            for batch in self._list(epoch)[0]:
                if offset < len(batch):
                    yield batch[max(offset, 0) :]
                offset -= len(batch)
            return
        end = self.size(epoch)
        for first in range(offset, end, self._batches.batch_size):
            count = min(self._batches.batch_size, end - first)
            if not self._shuffles:
                yield list(range(first, first + count))
                continue
            chosen = (c_uint64 * count)()
            c.check(c.library().sgang_shuffle(self.seed, epoch, self._length, first, count, chosen))
            yield chosen[:]

    def plan(self, epoch: int, offset: int, own: range, parts: int) -> Iterator[Step]:
        """The rest of the epoch, for the rank that takes `own` of the `parts` of each batch."""
        source = self._batches_from(epoch, offset)
        while batches := list(itertools.islice(source, self._accumulate)):
            passes = []
            for part, number in itertools.product(own, range(self._accumulate)):
                batch = batches[number] if number < len(batches) else []
                mine = self._part_of(batch, part, parts)
                weight = len(mine) / len(batch) if mine else 0
                ends_part = number + 1 == self._accumulate
                ends_step = ends_part and part + 1 == own.stop
                passes.append(
                    Pass(mine or batches[0][:2], weight, part, number, ends_part, ends_step)
                )
            yield Step(sum(map(len, batches)), passes)

    def _part_of(self, batch: Sequence[Any], part: int, parts: int) -> Sequence[Any]:
        parts = max(min(parts, len(batch) // self._least), 1)
        base, longer = divmod(len(batch), parts)
        first = part * base + min(part, longer)
        return batch[first : first + base + (part < longer)] if part < parts else []
