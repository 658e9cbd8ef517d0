"""One pass over a loader, which can begin again at any of its last few batches.

A wrapper such as Accelerate's reads ahead, so the batch to begin at may already have been read.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.data
from torch.utils.data import DataLoader, IterableDataset, dataloader

from sgang._keep.models import is_a
from sgang._keep.patches import Patches, patched
from sgang._keep.randomness import Randomness, generators_in
from sgang._keep.sampling import Sampling
from sgang._keep.values import decode, encode
from sgang._streams import has_exact_state


def _stream_of(dataset: Any) -> Any:
    """The part of it that has the position, if that is exact."""
    if is_a(dataset, "IterableDatasetShard") and dataset.drop_last:
        dataset = dataset.dataset
    return dataset if isinstance(dataset, IterableDataset) and has_exact_state(dataset) else None


def _stream_state(stream: Any) -> Any:
    # Hugging Face's would begin every later pass where this one has begun.
    if getattr(stream, "_starting_state_dict", None):
        stream._starting_state_dict = None
    return stream.state_dict()


class _TagBatch:
    """In a worker, sends with each batch all that the worker needs to go on after it."""

    def __init__(self, collate: Callable[[Any], Any], has_position: bool) -> None:
        self._collate, self._has_position = collate, has_position
        self._randomness: Randomness | None = None

    def randomness(self, dataset: Any) -> Randomness:
        if self._randomness is None:
            self._randomness = Randomness(generators_in([dataset, self._collate]))
        return self._randomness

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        worker: Any = torch.utils.data.get_worker_info()
        position = _stream_state(_stream_of(worker.dataset)) if self._has_position else None
        return [batch, worker.id, encode((self.randomness(worker.dataset).get(), position))]


class _ResumeWorker:
    def __init__(self, first: Any, tagger: _TagBatch, states: dict[int, bytes]) -> None:
        self._first, self._tagger, self._states = first, tagger, states

    def __call__(self, number: int) -> None:
        if self._first is not None:
            self._first(number)
        if number in self._states:
            worker: Any = torch.utils.data.get_worker_info()
            states, position = decode(self._states[number])
            self._tagger.randomness(worker.dataset).set(states)
            if position is not None:
                _stream_of(worker.dataset).load_state_dict(position)


class _Indices:
    """Stands in for the loader's sampler, in all the passes of its workers."""

    def __init__(self, sampler: Any, reader: Reader) -> None:
        self._sampler, self._reader = sampler, reader

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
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
        self._dataset = dataset = getattr(loader, "dataset", None)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._stream = _stream_of(dataset)
        if self._is_stateful:
            self.replays = self._is_stream and self._stream is None
        else:
            self.replays = not self._is_plain or (self._is_stream and self._stream is None)
        self._workers = loader.num_workers if self._is_plain or self._is_stateful else 0
        self.randomness = Randomness(generators_in([dataset, getattr(loader, "collate_fn", None)]))
        self._worker_states: dict[int, bytes] = {}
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
        """The random states of workers that outlive a pass."""
        if not getattr(self._loader, "persistent_workers", False):
            return {}
        states = self._worker_states.items()
        return {worker: encode((decode(state)[0], None)) for worker, state in states}

    def load_lasting(self, states: dict[int, bytes]) -> None:
        self._worker_states = states

    def position(self, used: int) -> dict[str, Any]:
        if self._resumed is not None and not self.started:
            return self._resumed
        used = min(used, self.read)
        unused = self._drawn - used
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
            yield index

    def _seeks(self) -> bool:
        """Whether a resumed pass can do without reading what it skips."""
        if self._resumed is None or self.replays:
            return False
        by_index = self._is_plain and not self._is_stream
        return by_index or self._resumed["cursor"] is not None

    def start(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        resumed, seeks = self._resumed, self._seeks()
        self.started = True
        cursor = {"workers": self.lasting(), "turn": 0}
        if resumed and seeks:
            cursor = resumed["cursor"] or cursor
            self.read = resumed["used"]
            self._drawn = self.read + len(resumed["indices"])
            self._indices.extend(resumed["indices"])
        if resumed:
            self._random_states = dict(resumed["read_ahead"])
        self._worker_states = dict(cursor["workers"])
        self._cursors[self.read] = cursor
        with patched() as patches:
            self._prepare(cursor, patches)
            with self._as_at("start"):
                batches = iterate()
        if resumed and not seeks and resumed["used"]:
            with self.randomness.borrowed(self.beginning["start"][0]):
                for _ in range(resumed["used"]):
                    with contextlib.suppress(StopIteration):
                        self._next(batches)
        return batches

    def _prepare(self, cursor: dict[str, Any], patches: Patches) -> None:
        loader = self._loader
        if self._workers:
            has_position = self._stream is not None and not self._is_stateful
            tagger = _TagBatch(loader.collate_fn, has_position)
            resume = _ResumeWorker(loader.worker_init_fn, tagger, cursor["workers"])
            patches.replace(loader, "collate_fn", tagger)
            patches.replace(loader, "worker_init_fn", resume)
        if self._is_stateful:
            # Asking for its state has made it start workers that tag nothing.
            if "loader" in cursor or loader._initial_iter_for_state_dict:
                loader.load_state_dict(decode(cursor["loader"]) if "loader" in cursor else {})
            return
        if "stream" in cursor:
            self._stream.load_state_dict(decode(cursor["stream"]))
        if self._is_plain and not self._is_stream:
            key = "sampler" if loader.batch_sampler is None else "batch_sampler"
            patches.replace(loader, key, _Indices(getattr(loader, key), self))
        if turns := list(range(cursor["turn"])):

            def from_that_worker(put_index: Callable[[Any], None], batches: Any) -> None:
                while turns:
                    next(batches._worker_queue_idx_cycle)
                    turns.pop()
                put_index(batches)

            iterator = dataloader._MultiProcessingDataLoaderIter
            patches.wrap(iterator, "_try_put_index", from_that_worker)

    def next(self, batches: Iterator[Any]) -> Any:
        if self.read in self._random_states:
            with self.randomness.borrowed(self._random_states[self.read]):
                return self._next(batches)
        if not self._depth or self._workers:
            return self._next(batches)
        states = self.randomness.get()
        batch = self._next(batches)
        self._random_states[self.read - 1] = states
        self._random_states.pop(self.read - 1 - self._depth, None)
        return batch

    def _next(self, batches: Iterator[Any]) -> Any:
        batch = next(batches)
        self.read += 1
        cursor: dict[str, Any] = {"workers": {}, "turn": 0}
        if self._workers:
            batch, worker, state = batch
            self._worker_states[worker] = state
            cursor = {"workers": dict(self._worker_states), "turn": (worker + 1) % self._workers}
        if self._is_stateful and not self.replays:
            cursor["loader"] = encode(self._loader.state_dict())
        elif self._stream is not None and not self._workers and not self.replays:
            cursor["stream"] = encode(_stream_state(self._stream))
        self._cursors[self.read] = cursor
        self._cursors.pop(self.read - 1 - self._depth, None)
        return batch


def _is_ours(kind: type) -> bool:
    """Its __iter__ is only there to be intercepted, and it has none of its own."""
    return bool(getattr(vars(kind)["__iter__"], "inherited", False))
