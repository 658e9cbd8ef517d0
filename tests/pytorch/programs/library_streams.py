"""sgang.Run on the streams of Hugging Face's datasets, and on torchdata's StatefulDataLoader."""

import random
import unittest
from functools import partial
from pathlib import Path

import datasets
import torch
from datasets.distributed import split_dataset_by_node
from drawn_streams import Recipe, StreamScenario, collate, seeds
from scenario import note
from streams import KINDS, Listed
from torch import nn, optim
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import sgang

datasets.disable_progress_bars()
datasets.logging.set_verbosity_error()
# Otherwise each iteration that interleaves Parquet files ends with a sleep of five seconds.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def generate(shards):
    for shard in shards:
        note("opened", shard=shard)
        yield from ({"id": 20 * shard + each} for each in range(9 + shard % 3))


def generated(first=0):
    shards = list(range(first, first + 4))
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})


def from_files(kind):
    paths = [str(Path(f"{shard}.{kind}").absolute()) for shard in range(4)]
    for shard, path in enumerate(paths):
        getattr(datasets.Dataset.from_list(list(generate([shard]))), f"to_{kind}")(path)
    return datasets.load_dataset(kind, data_files=paths, split="train", streaming=True)


SOURCES = {
    "generator": generated,
    "table": lambda: datasets.Dataset.from_dict({"id": range(41)}).to_iterable_dataset(4),
    "json": lambda: from_files("json"),
    "parquet": lambda: from_files("parquet"),
}
CHANGES = {
    "map": lambda d: d.map(lambda x: {"id": x["id"] + 1}),
    "pack": lambda d: d.map(lambda x: {"id": x["id"] + x["id"][:1]}, batched=True, batch_size=4),
    "filter": lambda d: d.filter(lambda x: x["id"] % 5),
    "shuffle": lambda d: d.shuffle(seed=1, buffer_size=6),
    "format": lambda d: d.with_format("torch"),
    "repeat": lambda d: d.repeat(2),
    "concatenate": lambda d: datasets.concatenate_datasets([d, generated(5)]),
    "interleave": lambda d: datasets.interleave_datasets([d, generated(5)], [0.6, 0.4], seed=2),
}


class Wrapper(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def loader_of(recipe, dataset, changes, kind, wraps):
    # The first map() gives each loader a data set of its own.
    for change in ("map", *changes):
        dataset = CHANGES[change](dataset)
    return recipe.loader(Wrapper(dataset) if wraps else dataset, kind)


class Libraries(StreamScenario):
    def test_drawn_pipelines_give_plain_pytorchs_batches(self):
        for seed in seeds(16):
            chance, recipe = random.Random(f"pipeline {seed}"), Recipe.draw(seed)
            source = chance.choice(list(SOURCES))
            changes = chance.sample(list(CHANGES), chance.randint(0, 3))
            kind = chance.choice([data.DataLoader, StatefulDataLoader])
            wraps = chance.random() < 0.2

            with self.subTest(seed=seed, source=source, changes=changes, kind=kind.__name__):
                make = partial(loader_of, recipe, SOURCES[source](), changes, kind, wraps)
                log = self.check(recipe, make)
                # In a loader's worker, datasets cannot load the state of a concatenation.
                inexact = "shuffle" in changes or ("concatenate" in changes and recipe.workers)
                assert inexact or "replaying" not in log, log

    def test_a_stateful_loader_over_drawn_streams(self):
        for seed in seeds(len(KINDS)):
            recipe, kind = Recipe.draw(seed), KINDS[seed % len(KINDS)]
            with self.subTest(seed=seed, kind=kind.__name__):
                self.check(recipe, lambda: recipe.loader(kind(33), StatefulDataLoader))  # noqa: B023

    def test_spawned_workers(self):
        recipe, options = (
            Recipe(0, batch=4, workers=1, epochs=1),
            {"multiprocessing_context": "spawn"},
        )
        stream = SOURCES["table"]()
        log = self.check(recipe, lambda: recipe.loader(stream, **options), [(3, "kill 0")])
        assert "replaying" not in log, log

    def test_a_stateful_loader_over_a_map_style_data_set(self):
        def make():
            torch.manual_seed(1)
            return StatefulDataLoader(Listed(), 4, shuffle=True, collate_fn=collate)

        self.check(Recipe(0, batch=4), make, [(3, "kill 0"), (11, "stop")])

    def test_used_shards_are_not_opened_again_and_a_shuffle_buffer_is_replayed(self):
        recipe, faults = Recipe(0, batch=4, epochs=1), [(6, "kill 0")]
        self.check(recipe, lambda: recipe.loader(generated()), faults)
        opened = [each["shard"] for each in self.noted("opened")]
        assert opened.count(0) == opened.count(1) == opened.count(2) - 1, opened
        log = self.check(recipe, lambda: recipe.loader(CHANGES["shuffle"](generated())), faults)
        assert "replaying 24 samples of the stream, since its state_dict() leaves out" in log, log

    def test_a_stream_that_is_split_or_resumed_already_is_refused(self):
        model = nn.Linear(1, 1)
        optimizer = optim.SGD(model.parameters(), 1)
        split = data.DataLoader(split_dataset_by_node(generated(), 0, 2), 4)
        resumed = StatefulDataLoader(generated(), 4)
        resumed.load_state_dict(resumed.state_dict())
        for loader, cause in (split, "split_dataset_by_node"), (resumed, "its load_state_dict"):
            with self.assertRaisesRegex(TypeError, f"drop {cause}"):
                sgang.Run(model, optimizer, loader)


if __name__ == "__main__":
    unittest.main()
