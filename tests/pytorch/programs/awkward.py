"""A model and data with everything that makes summing gradients hard."""

import random

import torch
from torch import nn
from torch.utils.data import Dataset

WORDS, WIDTH = 20, 8


class Awkward(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.place = nn.Parameter(torch.randn(4, WIDTH))
        self.conv = nn.Conv2d(2, 2, 3, padding=1, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(4 * WIDTH)
        self.drop = nn.Dropout(dropout)
        self.frozen = nn.Linear(4 * WIDTH, WIDTH).requires_grad_(False)
        self.rare = nn.Linear(WIDTH, WIDTH)
        self.never = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WORDS)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        x = (self.embed(tokens) + self.place).view(-1, 2, 2, WIDTH)
        x = self.frozen(self.drop(self.norm(self.conv(x).flatten(1)).tanh()))
        if tokens[0, 0] < 5:
            x = x + self.rare(x)
        return self.out(x)


class Samples(Dataset):
    """Each is its number, tokens and a label. With `noisy`, loading one draws random numbers."""

    def __init__(self, count, noisy=False):
        self.tokens = torch.randint(WORDS, (count, 4), generator=torch.Generator().manual_seed(5))
        self.noisy = noisy

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].clone()
        if self.noisy:
            tokens[random.randrange(1, 4)] = torch.randint(WORDS, ())
        return index, tokens, tokens[0]


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[1]), batch[2])


def assert_close(ours, theirs, relative):
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        error = (ours[name].double() - value.double()).norm()
        assert error <= relative * value.double().norm(), f"{name} is off by {error}"
