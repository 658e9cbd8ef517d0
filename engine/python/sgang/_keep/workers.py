"""What a loader's workers send with each batch, so that new ones can go on after it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset, dataloader

from sgang._keep.models import is_a
from sgang._keep.patches import Patches
from sgang._keep.randomness import Randomness, generators_in
from sgang._keep.values import decode, encode
from sgang._streams import has_exact_state


def stream_of(dataset: Any) -> Any:
    """The part of it that has the position, if that is exact."""
    if is_a(dataset, "IterableDatasetShard") and dataset.drop_last:
        dataset = dataset.dataset
    return dataset if isinstance(dataset, IterableDataset) and has_exact_state(dataset) else None


def _start_restorer(stream: Any) -> Callable[[], None]:
    """Hugging Face's would begin every later pass at a state that it has once been given."""
    start = {key: value for key, value in vars(stream).items() if key == "_starting_state_dict"}
    return lambda: vars(stream).update(start)


def position_of(stream: Any, has_ended: bool) -> tuple[Any, bool]:
    """The state of one that has ended may be that of its next pass."""
    return stream.state_dict(), has_ended


def load_position(stream: Any, position: tuple[Any, bool], patches: Patches) -> None:
    """For the next iterator that a loader makes, and after whatever torchdata loads itself."""
    state, has_ended = position
    create, restore_start = dataloader._DatasetKind.create_fetcher, _start_restorer(stream)
    is_first = [True]

    def create_resumed(*arguments: Any) -> Any:
        if not (is_first and is_first.pop()):
            restore_start()
            return create(*arguments)
        stream.load_state_dict(state)
        fetcher = create(*arguments)
        if has_ended:
            fetcher.dataset_iter = iter(())

        def fetch_first(indices: Any) -> Any:
            del fetcher.fetch
            try:
                return fetcher.fetch(indices)
            finally:
                restore_start()

        fetcher.fetch = fetch_first
        return fetcher

    patches.replace(dataloader._DatasetKind, "create_fetcher", staticmethod(create_resumed))


class TagBatch:
    """Stands in for collate_fn. The tag is empty if the stream's state cannot be had."""

    def __init__(self, loader: Any, has_position: bool) -> None:
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self.batch_size: int | None = loader.batch_size
        self._has_position = has_position
        self._randomness: Randomness | None = None

    def randomness(self, dataset: Any) -> Randomness:
        if self._randomness is None:
            self._randomness = Randomness(generators_in([dataset, self._collate]))
        return self._randomness

    def __call__(self, samples: Any) -> Any:
        worker: Any = torch.utils.data.get_worker_info()
        is_short = self._has_position and self.batch_size and len(samples) < self.batch_size
        batch = self._collate(samples)
        try:
            stream = stream_of(worker.dataset) if self._has_position else None
            position = None if stream is None else position_of(stream, bool(is_short))
            tag = encode((self.randomness(worker.dataset).get(), position))
        except Exception:
            tag = b""
        return [batch, worker.id, tag]


class ResumeWorker:
    """Stands in for worker_init_fn. `earlier` are the workers whose tag is from the pass before."""

    def __init__(
        self, first: Any, tagger: TagBatch, tags: dict[int, bytes], earlier: set[int]
    ) -> None:
        self._first, self._tagger, self._tags, self._earlier = first, tagger, tags, earlier

    def __call__(self, number: int) -> None:
        if self._first is not None:
            self._first(number)
        if not self._tags.get(number):
            return
        worker: Any = torch.utils.data.get_worker_info()
        states, position = decode(self._tags[number])
        self._tagger.randomness(worker.dataset).set(states)
        if position is None:
            return
        stream = stream_of(worker.dataset)
        if number not in self._earlier:
            return load_position(stream, position, Patches())
        # It went on to read the samples that were too few for a batch.
        (state, has_ended), restore_start = position, _start_restorer(stream)
        stream.load_state_dict(state)
        rest = 0 if has_ended else self._tagger.batch_size or 1
        collections.deque(itertools.islice(worker.dataset, rest), maxlen=0)
        restore_start()
