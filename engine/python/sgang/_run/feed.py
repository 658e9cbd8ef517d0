"""Loads the samples of this rank's passes, with the settings of the user's DataLoader."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from sgang._generators import is_own_generator
from sgang._parts import parts_of
from sgang._run.order import STEPS_PER_BURST, Plan
from sgang._run.outage import Outage
from sgang._run.seeds import Seeds, derive, seed_each, seed_host


def _generators_of(dataset: Any) -> list[Any]:
    return [each for _, each in parts_of(dataset) if is_own_generator(each)]


def _in_bursts(plans: Iterator[Plan]) -> Iterator[Plan]:
    """Makes several plans at once. One in each step would find the processor's caches cold."""
    while burst := list(itertools.islice(plans, STEPS_PER_BURST)):
        yield from burst


class _Seeded:
    """A data set whose random draws depend on the key of a sample, and not on who loads it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.generators = _generators_of(dataset)

    def _seed(self, seed: int) -> None:
        seed_host(seed)
        seed_each(self.generators, seed)

    def __getitems__(self, keys: list[tuple[int, Any]]) -> Any:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[key] for key in keys]
        self._seed(keys[0][0])
        return self.dataset.__getitems__([index for _, index in keys])

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        self._seed(key[0])
        return self.dataset[key[1]]


class _Wanted:
    """A batch sampler whose batches can be changed under a loader that keeps its workers."""

    batches: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _start_worker(then: Any, reseed: bool, worker: int) -> None:
    info = data.get_worker_info()
    seeded = info.dataset if isinstance(info.dataset, _Seeded) else None
    if seeded:
        # The user's function may look for their own data set there.
        object.__setattr__(info, "dataset", seeded.dataset)
    elif reseed:
        seed_each(_generators_of(info.dataset), info.seed)
    if then is not None:
        then(worker)
    if seeded:
        seeded.generators = _generators_of(seeded.dataset)


class Feed:
    def __init__(self, loader: Any, seeds: Seeds, waits: bool) -> None:
        """With `waits`, a batch that fails as in an outage of its file system is loaded again."""
        self._given, self._seeds, self._waits = loader, seeds, waits
        self._wanted = _Wanted()
        self._generator = torch.Generator()
        self._loader: Any = None

    def _dataset(self) -> Any:
        return _Seeded(self._given.dataset) if self._seeds.reproducible else self._given.dataset

    def _load_here(self, batches: Iterator[Any]) -> Iterator[Any]:
        """As a loader without workers does, whose own iterator is slow beside a small model."""
        dataset, collate = self._dataset(), self._given.collate_fn
        together = getattr(dataset, "__getitems__", None)
        for keys in batches:
            yield collate(together(keys) if together else [dataset[key] for key in keys])

    def _make(self) -> Any:
        given = self._given
        options: dict[str, Any] = {}
        if given.num_workers:
            start = functools.partial(_start_worker, given.worker_init_fn, self._seeds.active)
            options = {
                "timeout": given.timeout,
                "multiprocessing_context": given.multiprocessing_context,
                "prefetch_factor": given.prefetch_factor,
                "worker_init_fn": start,
                # A new generation must not have to wait for new processes.
                "persistent_workers": True,
            }
        return data.DataLoader(
            self._dataset(),
            batch_sampler=self._wanted,
            collate_fn=given.collate_fn,
            num_workers=given.num_workers,
            pin_memory=given.pin_memory,
            generator=self._generator,
            **options,
        )

    def start(
        self, plans: Iterator[Plan], epoch: int, step: int, rank: int
    ) -> tuple[Iterator[Plan], Iterator[Any]]:
        """The same plans, and a batch for each of their passes."""
        plans, ahead = itertools.tee(_in_bursts(plans))
        passes = (each for plan in ahead for each in plan.passes)
        if self._seeds.reproducible:
            # By position, since a sample may be drawn twice.
            base = derive(self._seeds.seed, "epoch", epoch)
            self._wanted.batches = (
                [(derive(base, at), index) for at, index in enumerate(each.indices, each.position)]
                for each in passes
            )
        else:
            self._wanted.batches = (each.indices for each in passes)
        # With the step, or a resumed epoch would repeat the draws of its beginning.
        self._generator.manual_seed(seed := derive(self._seeds.seed, "workers", step, rank))
        if self._seeds.active and not self._given.num_workers:
            seed_each(_generators_of(self._given.dataset), seed)
        if not self._waits:
            return plans, self._load()
        self._wanted.batches, unloaded = itertools.tee(self._wanted.batches)
        return plans, self._through_outages(self._load(), unloaded)

    def _load(self) -> Iterator[Any]:
        if not (self._given.num_workers or self._given.pin_memory):
            return self._load_here(self._wanted.batches)
        self._loader = self._make() if self._loader is None else self._loader
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def _through_outages(self, batches: Iterator[Any], unloaded: Iterator[Any]) -> Iterator[Any]:
        """`unloaded` has the keys of `batches`."""
        outage = Outage()
        while True:
            try:
                for batch in batches:
                    next(unloaded)
                    outage.end()
                    yield batch
                return
            except OSError as error:
                if not outage.wait(error):
                    raise
            # The workers may hold handles that have gone stale.
            self.close()
            self._wanted.batches, unloaded = itertools.tee(unloaded)
            batches = self._load()

    def end_epoch(self) -> None:
        """New workers see what the script changes in its data set between epochs."""
        if not self._given.persistent_workers:
            self.close()

    def close(self) -> None:
        self._loader = None
