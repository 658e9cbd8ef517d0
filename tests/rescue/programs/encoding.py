"""Drawn values come back from their bytes as they were, and no bytes can name a function."""

import collections
import os
import pickle
import random

import numpy
import torch

from sgang._keep.values import UnsupportedError, decode, encode

TYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64)


def drawn(draw, depth):
    shape = [draw.randint(0, 3) for _ in range(draw.randint(0, 3))]
    leaves = [
        lambda: draw.choice([None, True, -(2**70), 0.1, float("inf"), "é\0", b"\xff", range(2, 9)]),
        lambda: (torch.rand(shape) * 9).to(draw.choice(TYPES)).t_() if len(shape) < 3 else 1j,
        lambda: numpy.random.rand(*shape, 2).astype(draw.choice(["f2", ">i4", "u1"])),
        lambda: numpy.float32(draw.random()),
        lambda: collections.Counter(shape),
    ]
    if depth == 0 or draw.random() < 0.3:
        return draw.choice(leaves)()
    parts = [drawn(draw, depth - 1) for _ in range(draw.randint(0, 4))]
    kind = draw.choice([list, tuple, collections.deque, dict, collections.OrderedDict])
    return kind(enumerate(parts)) if issubclass(kind, dict) else kind(parts)


for seed in range(500):
    value = drawn(random.Random(seed), 3)
    assert repr(decode(encode(value))) == repr(value), seed

for generator in (random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)):
    assert decode(encode(generator)).random() == generator.random()

for function in (os.system, eval, torch.load):
    try:
        decode(pickle.dumps(function))
    except pickle.UnpicklingError:
        pass
    else:
        raise AssertionError(function)
    try:
        encode([function])
    except UnsupportedError:
        pass
    else:
        raise AssertionError(function)
