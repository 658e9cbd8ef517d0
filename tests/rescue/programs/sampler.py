"""Another thread takes a sample at each line of a first one. All must be the same."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from sgang._keep.tensors import Sampler, digest

digests = []


def interrupt(frame, *_):
    global lines
    lines += 1
    if lines == chosen:
        digests.append(digest([other.submit(sample).result()]))
    return interrupt


with ThreadPoolExecutor(1) as other:
    tensor, chosen, lines = torch.randn(1000), 0, 0
    while chosen <= lines:
        sample, chosen, lines = Sampler(tensor), chosen + 1, 0
        sys.settrace(interrupt)
        own = sample()
        sys.settrace(None)
        digests.append(digest([own]))
assert len(digests) > 10
assert set(digests) == {digest([Sampler(tensor)()])}
print("right")
