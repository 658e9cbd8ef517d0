"""One pass over a loader, which can begin again at any of its last few batches.

A wrapper such as Accelerate's reads ahead, so the batch to begin at may already have been read.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader

from sgang._keep import torchdata
from sgang._keep.models import is_a
from sgang._keep.patches import Patches, patched
from sgang._keep.randomness import Randomness, generators_in
from sgang._keep.sampling import Sampling
from sgang._keep.values import decode, encode
from sgang._keep.workers import ResumeWorker, TagBatch, load_position, position_of, stream_of


class _Indices:
    """Stands in for the loader's sampler, in all the passes of its workers."""

    def __init__(self, sampler: Any, reader: Reader, skips_first: bool) -> None:
        self._sampler, self._reader, self._skips = sampler, reader, skips_first

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._skips:
            self._skips = False
            return iter(())
        return self._reader.draw(iter(self._sampler))


class Reader:
    def __init__(self, loader: Any, sampling: Sampling, depth: int) -> None:
        """`depth` is how many batches the caller may have read and not yet used."""
        self._loader, self._sampling, self._depth = loader, sampling, depth
        self._is_stateful = is_a(loader, "StatefulDataLoader")
        own_iter = [kind for kind in type(loader).__mro__ if "__iter__" in vars(kind)]
        self._is_plain = isinstance(loader, DataLoader) and all(
            kind is DataLoader or not issubclass(kind, DataLoader) or _is_ours(kind)
            for kind in own_iter
        )
        self._is_plain = self._is_plain and type(loader)._get_iterator is DataLoader._get_iterator
        self._dataset = dataset = getattr(loader, "dataset", None)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._stream = stream_of(dataset)
        if self._is_stateful:
            self.replays = self._is_stream and self._stream is None
        else:
            self.replays = not self._is_plain or (self._is_stream and self._stream is None)
        knows_indices = self._is_plain or (self._is_stateful and not hasattr(dataset, "state_dict"))
        self._by_index = knows_indices and not self._is_stream
        self._workers = loader.num_workers if self._is_plain or self._is_stateful else 0
        self.randomness = Randomness(generators_in([dataset, getattr(loader, "collate_fn", None)]))
        self._persists = bool(self._workers and loader.persistent_workers)
        self._worker_states: dict[int, bytes] = {}
        self._earlier: set[int] = set()
        self._before_fetch: Any = None
        self._has_loaded_workers = False
        self._is_lost = False  # the stream's state could not be had, so it has to be replayed
        self.begin_pass()

    def begin_pass(self) -> None:
        # What it takes to begin this pass again. It changes only as the pass begins.
        self.beginning: dict[str, Any] = {}
        self.read = self._drawn = 0
        self._cursors: dict[int, dict[str, Any]] = {}
        self._random_states: dict[int, Any] = {}
        prefetched = self._workers * (getattr(self._loader, "prefetch_factor", None) or 2)
        self._indices: collections.deque[Any] = collections.deque(
            maxlen=prefetched + self._depth + 1
        )
        self._resumed: dict[str, Any] | None = None
        self._same_ranks = True
        self.started = False

    def lasting(self) -> dict[int, bytes]:
        """The last tags of workers that outlive a pass."""
        return dict(self._worker_states) if self._persists else {}

    def load_lasting(self, states: dict[int, bytes]) -> None:
        self._worker_states = states

    def position(self, used: int) -> dict[str, Any]:
        if self._resumed is not None and not self.started:
            return self._resumed
        used = min(used, self.read)
        # torchdata counts them in its own state, so there they are drawn again.
        unused = 0 if self._is_stateful else self._drawn - used
        return {
            "used": used,
            "cursor": self._cursors.get(used),
            "read_ahead": {n: states for n, states in self._random_states.items() if n >= used},
            "indices": list(self._indices)[-unused:] if unused > 0 else [],
        }

    def resume(self, beginning: dict[str, Any], position: dict[str, Any], same_ranks: bool) -> None:
        if beginning:
            self.beginning, self._resumed, self._same_ranks = dict(beginning), position, same_ranks

    def _now(self) -> tuple[Any, bytes]:
        return self.randomness.get(), self._sampling.get()

    @contextlib.contextmanager
    def _as_at(self, moment: str) -> Iterator[None]:
        """Remembers that moment of the pass, or goes back to it."""
        if moment not in self.beginning:
            self.beginning = {**self.beginning, moment: self._now()}
            yield
            return
        states, sampling = self.beginning[moment]
        self._sampling.set(sampling, self._same_ranks)
        with self.randomness.borrowed(states):
            yield

    def draw(self, indices: Iterator[Any]) -> Iterator[Any]:
        resumed = self._resumed if self._seeks() else None
        waiting = resumed["indices"] if resumed else []
        with self._as_at("first draw") if not self._workers else contextlib.nullcontext():
            count = resumed["used"] + len(waiting) if resumed else 0
            collections.deque(itertools.islice(indices, count), maxlen=0)
        yield from waiting
        for index in indices:
            self._drawn += 1
            self._indices.append(index)
            if self._depth and not self._workers:
                self._before_fetch = self.randomness.get()
            yield index

    def _seeks(self) -> bool:
        """Whether a resumed pass can do without reading what it skips."""
        return self._resumed is not None and not self.would_replay(self._resumed)

    def start(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        resumed, seeks = self._resumed, self._seeks()
        self.started = True
        cursor: dict[str, Any] = {"workers": self.lasting(), "earlier": set(self.lasting())}
        cursor = self.beginning.get("cursor", cursor) if self._same_ranks else cursor
        self.beginning = {**self.beginning, "cursor": cursor}
        if resumed and seeks:
            cursor = resumed["cursor"] or cursor
            self.read = resumed["used"]
            self._drawn = self.read + len(resumed["indices"])
            self._indices.extend(resumed["indices"])
        if resumed:
            self._random_states = dict(resumed["read_ahead"])
        self._worker_states = dict(cursor.get("workers", {}))
        self._earlier = set(cursor.get("earlier", ()))
        self._cursors[self.read] = cursor
        with self._as_at("start"), patched() as patches:
            self._prepare(cursor, patches)
            batches = iterate()
        if self._is_stateful and self._by_index:
            torchdata.count_as_read(batches, self.read)
            if not self._workers:
                torchdata.draw_through(batches, self.draw)
        self._sampling.set_generators(cursor.get("generators", []))
        if resumed and not seeks and resumed["used"]:
            with self.randomness.borrowed(self.beginning["start"][0]):
                for _ in range(resumed["used"]):
                    with contextlib.suppress(StopIteration):
                        self._next(batches)
        return batches

    def _prepare(self, cursor: dict[str, Any], patches: Patches) -> None:
        loader = self._loader
        if self._workers:
            tagger = TagBatch(loader, self._stream is not None)
            tags = self._worker_states, self._earlier
            resume = ResumeWorker(loader.worker_init_fn, tagger, *tags)
            patches.replace(loader, "collate_fn", tagger)
            patches.replace(loader, "worker_init_fn", resume)
        if "stream" in cursor:
            load_position(self._stream, decode(cursor["stream"]), patches)
        if self._is_stateful:
            return self._prepare_stateful(cursor, patches)
        # Workers that were there already had no seed drawn for them, and asked the sampler once.
        were_there = bool(self.beginning["cursor"]["workers"]) and loader._iterator is None
        if were_there:
            patches.replace(loader, "generator", torch.Generator())
        if self._by_index:
            key = "sampler" if loader.batch_sampler is None else "batch_sampler"
            patches.replace(loader, key, _Indices(getattr(loader, key), self, were_there))
        _begin_at_worker(cursor.get("turn", 0), dataloader._MultiProcessingDataLoaderIter, patches)

    def _prepare_stateful(self, cursor: dict[str, Any], patches: Patches) -> None:
        loader = self._loader
        if "own state" not in self.beginning:
            self.beginning = {**self.beginning, "own state": encode(torchdata.own_state(loader))}
        own = decode(self.beginning["own state"]) if self._same_ranks else {}
        # Its workers remember in the next pass that their stream had ended in this one.
        if self._has_loaded_workers:
            loader._iterator = None
        self._has_loaded_workers = self._persists and "loader" in cursor
        torchdata.start_from(loader, decode(cursor["loader"]) if "loader" in cursor else own)
        if self.beginning["cursor"]["workers"] and loader._iterator is None:
            torchdata.before_reset(patches, self._return_to_start)
        if self._by_index and self._workers:
            torchdata.draw_ahead_through(patches, self.draw)
            turn = self.read % self._workers
            _begin_at_worker(turn, torchdata.iterator_with_workers(), patches)

    def _return_to_start(self) -> None:
        states, sampling = self.beginning["start"]
        self._sampling.set(sampling, self._same_ranks)
        self.randomness.set(states)

    def next(self, batches: Iterator[Any]) -> Any:
        if self.read in self._random_states:
            with self.randomness.borrowed(self._random_states[self.read]):
                return self._next(batches)
        if not self._depth or self._workers:
            return self._next(batches)
        # A sampler's draw is not made again.
        self._before_fetch = None if self._by_index else self.randomness.get()
        batch = self._next(batches)
        self._random_states[self.read - 1] = self._before_fetch
        self._random_states.pop(self.read - 1 - self._depth, None)
        return batch

    def _next(self, batches: Iterator[Any]) -> Any:
        batch = next(batches)
        self.read += 1
        cursor: dict[str, Any] = {}
        if self._workers:
            batch, worker, state = batch
            self._worker_states[worker] = state
            self._earlier = self._earlier - {worker}
            cursor = {"workers": dict(self._worker_states), "earlier": self._earlier}
            cursor["turn"] = (worker + 1) % self._workers
            self._is_lost |= not state
        try:
            cursor |= self._stream_cursor(batches)
        except Exception:
            self._is_lost = True
        if not self._is_lost:
            self._cursors[self.read] = cursor
        self._cursors.pop(self.read - 1 - self._depth, None)
        return batch

    def _stream_cursor(self, batches: Any) -> dict[str, Any]:
        if self.replays or self._is_lost:
            return {}
        cursor: dict[str, Any] = {}
        if self._is_stateful and not self._by_index:
            cursor["loader"] = encode(self._loader.state_dict())
            cursor["generators"] = self._sampling.generators()
        if self._stream is not None and not self._workers:
            cursor["stream"] = encode(position_of(self._stream, batches._dataset_fetcher.ended))
        return cursor

    def would_replay(self, position: dict[str, Any]) -> bool:
        return self.replays or not (self._by_index or position["cursor"] is not None)

    def iterate_aside(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """For a look at the data that is no part of training. It gets no workers of ours."""
        with patched() as patches:
            if self._persists or self._is_stateful:
                patches.replace(self._loader, "persistent_workers", False)
                kept = self._loader._iterator
                patches.on_undo(lambda: setattr(self._loader, "_iterator", kept))
            return iterate()


def _is_ours(kind: type) -> bool:
    """Its __iter__ is only there to be intercepted, and it has none of its own."""
    return bool(getattr(vars(kind)["__iter__"], "inherited", False))


def _begin_at_worker(turn: int, iterator: Any, patches: Patches) -> None:
    turns = list(range(turn))

    def from_that_worker(put_index: Callable[[Any], None], batches: Any) -> None:
        while turns:
            next(batches._worker_queue_idx_cycle)
            turns.pop()
        put_index(batches)

    if turns:
        patches.wrap(iterator, "_try_put_index", from_that_worker)
