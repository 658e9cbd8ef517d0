"""A drawn program's data, and the order that it comes in."""

import random
from collections import namedtuple

import numpy
import torch
from torch.utils import data

FEATURES = 4
GROWTH = 5  # samples in each epoch
Batch = namedtuple("Batch", "ids x y tokens")


class Samples(data.Dataset):
    def __init__(self, recipe):
        self.length = recipe.samples
        most = recipe.samples + GROWTH * recipe.job.epochs
        generator = torch.Generator().manual_seed(recipe.job.seed)
        self.x = torch.randn(most, FEATURES, generator=generator)
        self.y = 1.5 * self.x.roll(1, 1) + torch.randn(most, FEATURES, generator=generator)
        lengths = torch.randint(1, FEATURES + 1, (most, 1), generator=generator)
        if recipe.empty_samples:
            lengths[::3] = 0
        self.tokens = (torch.arange(FEATURES) < lengths).float()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return Batch(int(index), self.x[index], self.y[index], self.tokens[index])


class Custom(data.Sampler):
    """`shuffled` gives an order of so many samples. With `backward`, the epoch runs through it
    from its end."""

    def __init__(self, samples):
        self.samples = samples
        self.backward = False

    def __len__(self):
        return len(self.samples)

    def __iter__(self):
        order = self.shuffled(len(self))
        return iter(order[::-1] if self.backward else order)


class ToldItsEpoch(Custom):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def shuffled(self, count):
        return random.Random(self.epoch).sample(range(count), count)


class CountsItsEpochs(Custom):
    epochs = 0

    def shuffled(self, count):
        self.epochs += 1
        return random.Random(self.epochs).sample(range(count), count)


class WithPythonGenerator(Custom):
    def __init__(self, samples):
        super().__init__(samples)
        self.generator = random.Random(5)

    def shuffled(self, count):
        return self.generator.sample(range(count), count)


class WithNumpyGenerator(Custom):
    def __init__(self, samples):
        super().__init__(samples)
        self.generator = numpy.random.default_rng(5)

    def shuffled(self, count):
        return self.generator.permutation(count).tolist()


def make_loader(recipe):
    samples = Samples(recipe)
    count = len(samples)
    if recipe.sampler == "batch-list":
        batches = -(-count // recipe.batch_size)
        draw = random.Random(recipe.job.seed)
        sizes = [draw.randint(1, 2 * recipe.batch_size) for _ in range(batches)]
        listed = [draw.choices(range(count), k=size) for size in sizes]
        return data.DataLoader(samples, batch_sampler=listed, num_workers=recipe.workers)
    own = {"generator": torch.Generator().manual_seed(recipe.job.seed + 1)}
    order = {
        "sequential": {},
        "shuffle": {"shuffle": True},
        "loader-generator": {"shuffle": True, **own},
        "replacement": {"sampler": data.RandomSampler(samples, replacement=True, **own)},
        "weighted": {"sampler": data.WeightedRandomSampler(range(1, count + 1), count, **own)},
        "subset": {"sampler": data.SubsetRandomSampler(list(range(count)), **own)},
        "set-epoch": {"sampler": ToldItsEpoch(samples)},
        "counter": {"sampler": CountsItsEpochs(samples)},
        "python": {"sampler": WithPythonGenerator(samples)},
        "numpy": {"sampler": WithNumpyGenerator(samples)},
    }[recipe.sampler]
    return data.DataLoader(
        samples, recipe.batch_size, drop_last=recipe.drop_last, num_workers=recipe.workers, **order
    )


def change_data(recipe, loader, epoch):
    """At the top of an epoch. None gets fewer steps than the first, so every death comes."""
    sampler = loader.sampler
    if recipe.sampler == "set-epoch":
        sampler.set_epoch(epoch)
    if recipe.data_change == "length":
        loader.dataset.length = recipe.samples + GROWTH * epoch
    elif recipe.data_change == "batch-size":
        loader.batch_sampler.batch_size = recipe.batch_size - epoch % 2
    elif recipe.data_change == "sampler" and isinstance(sampler, Custom):
        sampler.backward = epoch % 2 == 1
    elif recipe.data_change == "sampler" and recipe.sampler == "weighted":
        sampler.weights = torch.arange(1.0, recipe.samples + 1).double() ** (1 - epoch)
    elif recipe.data_change == "sampler" and recipe.sampler == "subset":
        sampler.indices = [index // (1 + epoch) for index in range(recipe.samples)]
