"""Which samples make up each step, whatever the number of ranks, and which of them a rank takes."""

from __future__ import annotations

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from ctypes import c_uint64
from typing import Any, NamedTuple

import torch
from torch.utils import data

from sgang import _library as c
from sgang._run import agreement
from sgang._run.batch_stream import BatchStream
from sgang._run.sampler import SamplerState
from sgang._run.seeds import Seeds, derive, seed_each

# The feed plans this many steps at once.
STEPS_PER_BURST = 16
# No rank's feed is further ahead of the training, unless it has very many workers.
_STEPS_AHEAD = 256


class Pass(NamedTuple):
    """One time through the body of the loop."""

    indices: Sequence[Any]  # of a stream, the samples themselves
    position: int  # of its first sample, in the epoch
    weight: float  # its share of its batch; 0 if the samples are only placeholders
    part: int
    batch: int  # among those of its step
    ends_part: bool
    ends_step: bool


class Plan(NamedTuple):
    """One rank's share of a step."""

    samples: int  # of all ranks
    passes: list[Pass]
    digest: int = 0  # of the order up to this step at least, which all ranks must agree on


class Order(ABC):
    """The loader's batches, one epoch at a time. Every rank works them out for itself."""

    disagreement: str
    """The cause to give when the ranks' orders differ."""
    source: str
    """What the order follows from, for a message."""

    def __init__(self, loader: Any, seeds: Seeds, accumulate: int, least: int) -> None:
        """A part of a batch has at least `least` samples, if the batch has."""
        self._loader, self._seeds = loader, seeds
        self._accumulate, self._least = accumulate, least
        self.epoch: int | None = None
        """The one that is open."""

    @abstractmethod
    def steps_from(self, epoch: int, offset: int, epochs: int) -> int | None:
        """How many are left, if the loader stays as it is. With uneven batches, an estimate."""

    @abstractmethod
    def save(self, epoch: int, offset: int) -> dict[str, Any]: ...

    @abstractmethod
    def load(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def open(self, epoch: int, offset: int, announce: bool) -> bool:
        """Starts on the epoch, once, as iter(loader) does. With `announce`, it calls set_epoch().
        False if the samples before `offset` are not the ones that were used."""

    @abstractmethod
    def advance(self, offset: int) -> None:
        """The samples before `offset` have been committed, and need not be kept."""

    @abstractmethod
    def is_used_up(self, offset: int) -> bool: ...

    @abstractmethod
    def cut_short(self, offset: int) -> None: ...

    @abstractmethod
    def changed_in_epoch(self) -> str | None:
        """What the script has changed, too late for the batches that have been read ahead."""

    @abstractmethod
    def leave(self, epoch: int, offset: int) -> None:
        """Before the next epoch."""

    @abstractmethod
    def _batches_from(self, offset: int) -> Iterator[Sequence[Any]]: ...

    @abstractmethod
    def _digest(self, count: int) -> int:
        """For the step whose batches have just been taken, and end at that offset."""

    @abstractmethod
    def _any_batch(self) -> Sequence[Any]: ...

    def lacks_resizing(self) -> bool:
        """Whether the script resized its data set in epochs that this rank has skipped."""
        return False

    def reseed(self, offset: int) -> bool:
        """The ranks' orders differ. True if there is a new order to try."""
        return False

    def close(self) -> None:  # noqa: B027
        """When the loop over the epoch's batches has run to its end."""

    def release(self) -> None:  # noqa: B027
        """Ends whatever is reading for it."""

    def plan(self, offset: int, own: range, parts: int) -> Iterator[Plan]:
        """The rest of the epoch, for the rank that takes `own` of the `parts` of each batch."""
        source = self._batches_from(offset)
        while batches := list(itertools.islice(source, self._accumulate)):
            starts = list(itertools.accumulate(map(len, batches), initial=offset))
            passes = []
            for part, number in itertools.product(own, range(self._accumulate)):
                batch = batches[number] if number < len(batches) else []
                first, mine = self._part_of(batch, part, parts)
                ends_part = number + 1 == self._accumulate
                ends_step = ends_part and part + 1 == own.stop
                position = starts[number] + first if mine else offset
                weight = len(mine) / len(batch) if mine else 0
                indices = mine or batches[0][:2]
                passes.append(Pass(indices, position, weight, part, number, ends_part, ends_step))
            yield Plan(starts[-1] - offset, passes, self._digest(starts[-1]))
            offset = starts[-1]

    def stand_in(self, parts: int) -> Plan:
        """A pass that counts for nothing, on as many samples as is usual."""
        indices = self._part_of(self._any_batch(), 0, parts)[1]
        return Plan(0, [Pass(indices, 0, 0, 0, 0, ends_part=True, ends_step=True)])

    def _part_of(self, batch: Sequence[Any], part: int, parts: int) -> tuple[int, Sequence[Any]]:
        parts = max(min(parts, len(batch) // self._least), 1)
        base, longer = divmod(len(batch), parts)
        first = part * base + min(part, longer)
        return first, batch[first : first + base + (part < longer)] if part < parts else []


class SamplerOrder(Order):
    """For a map-style data set."""

    disagreement = agreement.ORDER
    source = "the sampler or the data set"

    def __init__(self, loader: Any, seeds: Seeds, accumulate: int, least: int) -> None:
        super().__init__(loader, seeds, accumulate, least)
        self._batches = loader.batch_sampler
        self._sampler: Any = getattr(self._batches, "sampler", None)
        self.samplers = SamplerState(loader)

        self._size: int | None = 0  # the samples that it uses; None if only the stream knows
        self._length = 0  # of the data set, when it began
        self._batch_size = 0  # likewise, if the order is computed
        self._first_length = len(loader.dataset)
        self._stream: BatchStream | None = None  # None if the order is computed
        self._began_with: dict[str, Any] = {}
        self._cut_short = False
        self._format_1 = False  # the epoch began in such a checkpoint; see format_1.py
        self._loaded: dict[str, Any] | None = None
        self._resized = 0, 0  # from its first length to that when the epoch was opened
        self._reseeded: int | None = None

    def steps_from(self, epoch: int, offset: int, epochs: int) -> int:
        steps = -(-len(self._batches) // self._accumulate)
        batch = self._loader.batch_size or len(self._loader.dataset) / max(len(self._batches), 1)
        return (epochs - epoch) * steps - math.ceil(offset / (max(batch, 1) * self._accumulate))

    def save(self, epoch: int, offset: int) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        if epoch != self.epoch:
            return {"epoch": None, "samplers": self.samplers.save()}
        return {
            "epoch": epoch,
            "samplers": self._began_with,
            "length": self._length,
            "resized": self._resized,
            "used": self._checksum(offset),
            "cut_short": self._cut_short,
            "format_1": self._format_1,
        }

    def load(self, state: dict[str, Any]) -> None:
        if "stream" in state:
            # No length is enough to go on with an epoch that a stream began.
            state = state | {"samplers": self.samplers.save(), "length": sys.maxsize}
            state |= {"resized": (0, 0), "format_1": False}
        if state["epoch"] is None:
            self.samplers.load(state["samplers"])
            self.epoch = self._loaded = None
        elif state["epoch"] != self.epoch:
            self._loaded = state

    def lacks_resizing(self) -> bool:
        first, then = self._loaded["resized"] if self._loaded else (0, 0)
        # With another first length it is new data, for which there is --resume.
        return bool(self._first_length == first != then != len(self._loader.dataset))

    def open(self, epoch: int, offset: int, announce: bool) -> bool:
        loaded, self._loaded = self._loaded, None
        if loaded is not None and loaded["epoch"] not in (epoch, -1 if offset else epoch):
            loaded = None
        if loaded is None and epoch == self.epoch:
            return True
        if loaded is not None:
            self.samplers.load(loaded["samplers"])
        self.epoch, self._began_with = epoch, self.samplers.save()
        self._format_1 = bool(loaded and loaded["format_1"])
        self._cut_short = False
        length = self._length = len(self._loader.dataset)
        self._resized = self._first_length, length

        if self._is_computed():
            # Samples that have been added wait for the next epoch.
            self._length = min(loaded["length"], length) if loaded else length
            self._batch_size = self._batches.batch_size
            spare = self._length % self._batch_size if self._batches.drop_last else 0
            self._size, self._stream = self._length - spare, None
            self._draw_as_loader()
        else:
            self._size, self._stream = None, self._open_stream(epoch, announce or self._format_1)
        self.samplers.note_first_read()
        self.advance(offset)

        if loaded is None or not offset:
            return True
        if loaded["cut_short"]:
            self.cut_short(offset)
        elif length < loaded["length"]:
            return False
        elif loaded["used"] is None:
            return bool(self._length == loaded["length"])
        return self._cut_short or bool(self._checksum(offset) == loaded["used"])

    def reseed(self, offset: int) -> bool:
        """The ranks' orders differ, perhaps since one alone has drawn from the sampler's generator,
        as a loader for validation does that shares it. True if there is a new order to try."""
        generators = self.samplers.generators().values()
        epoch = self.epoch or 0
        if offset or not generators or self._seeds.reproducible or epoch == self._reseeded:
            return False
        self.samplers.load(self._began_with)
        seed_each(generators, derive(self._seeds.seed, "again", epoch))
        self.epoch, self._reseeded = None, epoch
        return self.open(epoch, 0, announce=False)

    def advance(self, offset: int) -> None:
        if self._stream is not None:
            self._stream.skip_to(offset)

    def is_used_up(self, offset: int) -> bool:
        if self._size is not None:
            return offset >= self._size
        assert self._stream is not None
        return self._stream.ends_by(offset)

    def cut_short(self, offset: int) -> None:
        self._size, self._cut_short = offset, True

    def changed_in_epoch(self) -> str | None:
        return "its sampler" if self.samplers.changed_while_yielding() else None

    def close(self) -> None:
        self._end_epoch(cut_short=False)

    def leave(self, epoch: int, offset: int) -> None:
        """Before the next epoch. If the script has broken out of this one, the ranks may have
        read ahead by different amounts. All read on to one place, so that their samplers agree."""
        if self._stream is not None and epoch == self.epoch:
            prefetched = self._loader.num_workers * (self._loader.prefetch_factor or 0)
            steps = max(_STEPS_AHEAD, prefetched + 2 * STEPS_PER_BURST)
            for _ in itertools.islice(self._stream.batches_from(offset), steps * self._accumulate):
                pass
            self._end_epoch(cut_short=True)

    def _end_epoch(self, cut_short: bool) -> None:
        if self.epoch is not None:
            self.samplers.end_epoch(derive(self._seeds.seed, "order", self.epoch), cut_short)

    def _shuffles(self) -> bool:
        return type(self._sampler) is data.RandomSampler

    def _is_computed(self) -> bool:
        """Whether any batch can be computed without the sampler. One with a generator of its own
        must be asked, to give plain PyTorch's order."""
        sampler = self._sampler
        if self._shuffles():
            plain = not sampler.replacement and (sampler.generator is None or self._format_1)
        else:
            plain = type(sampler) is data.SequentialSampler
        return plain and type(self._batches) is data.BatchSampler and len(sampler) == self._length

    def _checksum(self, count: int) -> int:
        if self._stream is not None:
            return self._stream.checksum(count)
        return self._length if self._shuffles() else 0

    def _draw_as_loader(self) -> None:
        """A DataLoader draws a seed for its workers, which moves its generator on."""
        if not (self._loader.persistent_workers and self.epoch):
            torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)

    def _open_stream(self, epoch: int, announce: bool) -> BatchStream:
        seed = derive(self._seeds.seed, "order", epoch)
        for each in (self._batches, self._sampler):
            if announce and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
            if self._format_1 and isinstance(getattr(each, "generator", None), torch.Generator):
                each.generator.manual_seed(seed)
        if not self._format_1:
            self._draw_as_loader()
        return BatchStream(self._batches, self.samplers, seed)

    def _digest(self, count: int) -> int:
        if self._stream is not None:
            return hash((self.epoch, self._stream.digest(count)))
        return hash((self.epoch, self._length, self._batch_size))

    def _batches_from(self, offset: int) -> Iterator[Sequence[Any]]:
        if self._stream is not None:
            yield from self._stream.batches_from(offset)
            return
        assert self._size is not None
        shuffle, seed = c.library().sgang_shuffle, self._seeds.seed
        for first in range(offset, self._size, self._batches.batch_size):
            count = min(self._batches.batch_size, self._size - first, self._length - first)
            if not self._shuffles():
                yield list(range(first, first + count))
                continue
            chosen = (c_uint64 * count)()
            c.check(shuffle(seed, self.epoch, self._length, first, count, chosen))
            yield chosen[:]

    def _any_batch(self) -> Sequence[Any]:
        return self._stream.first_batch if self._stream else next(self._batches_from(0))
