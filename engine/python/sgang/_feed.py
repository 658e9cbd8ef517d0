"""Loads the samples of this rank's passes, with the settings of the user's DataLoader."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from sgang import _signals
from sgang._order import Step, derive, seed_host


class _Seeded:
    """A data set whose random draws depend on the key of a sample, and not on who loads it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitems__(self, keys: list[tuple[int, Any]]) -> Any:
        if not getattr(self.dataset, "__getitems__", None):
            return [self[key] for key in keys]
        seed_host(keys[0][0])
        return self.dataset.__getitems__([index for _, index in keys])

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        seed_host(key[0])
        return self.dataset[key[1]]


class _Wanted:
    """A batch sampler whose batches can be changed under a loader that keeps its workers."""

    batches: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.batches


def _start_worker(then: Any, shield_from: int | None, worker: int) -> None:
    if shield_from is not None:
        _signals.shield(shield_from)
    if then is None:
        return
    # The user's function may look for their own data set there.
    info = data.get_worker_info()
    if isinstance(info.dataset, _Seeded):
        object.__setattr__(info, "dataset", info.dataset.dataset)
    then(worker)


class Feed:
    def __init__(self, loader: Any, reproducible: bool, shield_from: int | None) -> None:
        self._reproducible, self._shielded = reproducible, shield_from is not None
        self._wanted = _Wanted()
        self._generator = torch.Generator()
        options: dict[str, Any] = {}
        if loader.num_workers:
            options = {
                "timeout": loader.timeout,
                "multiprocessing_context": loader.multiprocessing_context,
                "prefetch_factor": loader.prefetch_factor,
                "worker_init_fn": functools.partial(
                    _start_worker, loader.worker_init_fn, shield_from
                ),
                # A new generation must not have to wait for new processes.
                "persistent_workers": True,
            }
        self._keeps_workers = loader.persistent_workers
        self._make = functools.partial(
            data.DataLoader,
            _Seeded(loader.dataset) if reproducible else loader.dataset,
            batch_sampler=self._wanted,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            generator=self._generator,
            **options,
        )
        self._loader: Any = None

    def start(
        self, plan: Iterator[Step], seed: int, rank: int
    ) -> tuple[Iterator[Step], Iterator[Any]]:
        """The same plan, and a batch for each of its passes. `seed` is the epoch's."""
        plan, ahead = itertools.tee(plan)
        batches: Iterator[Any] = (each.indices for step in ahead for each in step.passes)
        if self._reproducible:
            batches = ([(derive(seed, str(index)), index) for index in each] for each in batches)
        self._wanted.batches = batches
        self._generator.manual_seed(derive(seed, rank))
        self._loader = self._make() if self._loader is None else self._loader
        with _signals.held_back(self._shielded):
            return plan, iter(self._loader)

    def end_epoch(self) -> None:
        """New workers see what the script changes in its data set between epochs."""
        if not self._keeps_workers:
            self.close()

    def close(self) -> None:
        self._loader = None
