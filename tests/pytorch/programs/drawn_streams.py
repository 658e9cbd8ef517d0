"""Trains on a drawn stream through drawn faults, and compares with plain PyTorch's batches.

The model has a weight for each sample, and each step another learning rate. So the weights say in
which steps a sample was used, and in batches of what size.
"""

import itertools
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from scenario import Scenario, die, once
from torch import nn, optim
from torch.utils.data import DataLoader

import sgang

IDS = 1000


@dataclass
class Recipe:
    seed: int
    batch: int
    workers: int = 0
    persistent: bool = False
    drop_last: bool = False
    accumulate: int = 1
    epochs: int = 2
    steps_in_epoch: int = 0  # after which the script breaks out
    sets_epoch: bool = False
    chained: bool = False  # with run.steps()

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        workers, chained = chance.choice([0, 0, 1, 2, 3]), chance.random() < 0.2
        persistent = bool(workers) and chance.random() < 0.4
        # Plain PyTorch's persistent workers would have read on, by as much as they had time for.
        breaks = not (persistent or chained) and chance.random() < 0.3
        return cls(
            seed,
            batch=chance.randint(1, 7),
            workers=workers,
            persistent=persistent,
            drop_last=chance.random() < 0.3,
            accumulate=chance.choice([1, 1, 2, 3]),
            epochs=chance.randint(2, 3),
            steps_in_epoch=chance.randint(1, 2) if breaks else 0,
            sets_epoch=chained or chance.random() < 0.5,
            chained=chained,
        )

    def loader(self, dataset, kind=DataLoader, **options):
        return kind(
            dataset,
            self.batch,
            num_workers=self.workers,
            persistent_workers=self.persistent,
            drop_last=self.drop_last,
            collate_fn=collate,
            generator=torch.Generator().manual_seed(self.seed),
            **options,
        )

    def set_epoch(self, loader, epoch):
        if self.sets_epoch and hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)


def collate(samples):
    """It spoils its samples, as some of Transformers' collators do."""
    return torch.tensor([int(each.pop("id")) % IDS for each in samples])


def rate(step):
    return 1 + step / 8


def plain(recipe, loader):
    """The weights, and the number of steps."""
    weights, step = torch.zeros(IDS), 0
    for epoch in range(recipe.epochs):
        recipe.set_epoch(loader, epoch)
        batches = list(itertools.islice(loader, recipe.steps_in_epoch * recipe.accumulate or None))
        for number, ids in enumerate(batches):
            share = rate(step + number // recipe.accumulate) / len(ids)
            weights.index_add_(0, ids, torch.full((len(ids),), -share))
        step += -(-len(batches) // recipe.accumulate)
    return weights, step


def ask_for_stop(run, name):
    """By a figure, since the supervisor hears of that at once."""
    if sgang.rank() == 0 and once(name):
        run.report(accuracy=1)
        deadline = time.monotonic() + 30
        while not Path("stopping").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(0.02)


def script_for(recipe, make, steps=0, faults=()):
    """Each fault is a step, and "kill", "kill 0", "stop" or "stop after" its epoch."""

    def script(loop):
        torch.manual_seed(0)
        model, loader = nn.Embedding.from_pretrained(torch.zeros(IDS, 1), freeze=False), make()
        optimizer = optim.SGD(model.parameters(), 1)
        run = loop(model, optimizer, loader, accumulate=recipe.accumulate)

        def fail(*kinds):
            for number, (step, kind) in enumerate(faults):
                if kind not in kinds:
                    continue
                if kind.startswith("kill") and run.step == step:
                    die(number, rank=0 if kind == "kill 0" else None)
                elif kind.startswith("stop") and run.step >= step:
                    ask_for_stop(run, number)

        def take_pass(ids):
            fail("kill", "kill 0", "stop")
            optimizer.param_groups[0]["lr"] = rate(run.step)
            optimizer.zero_grad()
            run.backward(model(ids).mean())
            optimizer.step()

        if recipe.chained:
            for ids in run.steps(steps):
                take_pass(ids)
            return model
        for epoch in run.epochs(recipe.epochs):
            recipe.set_epoch(loader, epoch)
            for ids in run:
                take_pass(ids)
                if recipe.steps_in_epoch and run.stepping and not run.step % recipe.steps_in_epoch:
                    break
            fail("stop after")
        return model

    return script


class StreamScenario(Scenario):
    def job(self, script, ranks=2, **options):
        def listen(supervisor, member, message):
            if message["type"] == "evaluated":
                supervisor.stop()
                (self.directory / "stopping").touch()

        (self.directory / "stopping").unlink(missing_ok=True)
        return super().job(script, ranks, listener=listen, **options)

    def check(self, recipe, make, faults=None):
        """`make` gives the loader. Returns what the jobs have logged."""
        self.start_afresh()
        chance = random.Random(f"faults {recipe.seed}")
        expected, steps = plain(recipe, make())
        if faults is None:
            kinds = chance.choices(["kill", "kill 0", "stop", "stop after"], k=3)
            faults = [(chance.randrange(max(steps, 1)), kind) for kind in kinds]
        script, log = script_for(recipe, make, steps, faults), ""
        shards = chance.choice([0, 0, 4])
        for _ in range(len(faults) + 1):
            options = chance.choice([{}, {"least": 1}, {"least": 1, "replace": False}])
            outcome = self.job(script, chance.randint(2, 3), shards=shards, **options)
            log += outcome.log
            if outcome.state != "stopped":
                break
        assert outcome.state == "succeeded", (recipe, faults, outcome)
        weights = torch.load(self.directory / "trained-0.pt")["weight"].flatten()
        wrong = (~torch.isclose(weights, expected, rtol=1e-4)).nonzero().flatten().tolist()
        assert not wrong, (recipe, faults, wrong, log)
        return log


def seeds(count):
    """STREAM_SEEDS=FIRST:END checks others."""
    return range(*map(int, os.environ.get("STREAM_SEEDS", f"0:{count}").split(":")))
