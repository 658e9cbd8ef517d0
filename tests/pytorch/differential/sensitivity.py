"""Checks the check: in plain PyTorch, a lost sample and a repeated step must be noticed."""

import torch
from check import answer_to, differences
from loaders import Batch
from plain import train_plainly
from recipe import draw_recipe

from harness.seeds import check_seeds

STEP = 2


def lose_a_sample(step, batches):
    """Its place goes to a copy of another, so that the batch keeps its size."""
    if step != STEP:
        return [batches]
    first, *rest = sorted(batches, key=lambda batch: -batch.tokens.sum())
    kept = torch.arange(len(first.ids))
    kept[first.tokens.sum(1).argmax()] -= 1
    changed = Batch(*(field[kept] for field in first))
    # A batch may have one sample only, or the same one twice.
    if torch.equal(changed.ids, first.ids):
        changed = first._replace(x=-first.x)
    return [[changed._replace(tokens=first.tokens), *rest]]


def repeat_a_step(step, batches):
    return [batches] * (2 if step == STEP else 1)


def check(seed):
    recipe, wanted = answer_to(draw_recipe(seed))
    assert not differences(train_plainly(recipe), wanted)
    for tamper in (lose_a_sample, repeat_a_step):
        assert differences(train_plainly(recipe, tamper=tamper), wanted), tamper.__name__


if __name__ == "__main__":
    torch.set_num_threads(1)
    check_seeds(check, draw_recipe)
