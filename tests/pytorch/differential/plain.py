"""A drawn program in one process of plain PyTorch, which has the right answer."""

import itertools

from torch.utils.data import default_collate
from training import Training


class StepWithNoTokenError(Exception):
    """Its mean is not defined."""


def train_plainly(recipe, order=None, tamper=lambda step, batches: [batches]):
    """`order` has each epoch's batches of sample numbers, in place of the loader's. `tamper` gives
    the steps to take for one, so that a test can see that a wrong step would be noticed."""
    training = Training(recipe)
    samples = training.loader.dataset
    for epoch in itertools.count() if recipe.last_step else range(recipe.job.epochs):
        training.begin_epoch(epoch)
        if order is None:
            batches = list(training.loader)
        else:
            batches = [default_collate([samples[i] for i in ids]) for ids in order[epoch]]
        for first in range(0, len(batches), recipe.accumulate):
            for some in tamper(training.notes["steps"], batches[first:][: recipe.accumulate]):
                _step(training, some)
            training.notes["steps"] += 1
            if training.notes["steps"] == recipe.last_step:
                return training.result()
        training.end_epoch()
    return training.result()


def _step(training, batches):
    recipe = training.recipe
    tokens = sum(batch.tokens.sum() for batch in batches)
    if recipe.count and tokens == 0:
        raise StepWithNoTokenError
    for learner, errors_of in training.stages:
        if recipe.zero_grad != "last":
            learner.zero_grad()
        for batch in batches:
            for errors, retain_graph in errors_of(batch, {}):
                if recipe.count:
                    loss = (errors * batch.tokens).sum() / tokens
                else:
                    loss = errors.mean() / recipe.accumulate
                loss.backward(retain_graph=retain_graph)
        learner.update()
    if recipe.zero_grad == "last":
        for learner in training.learners:
            learner.network.zero_grad(set_to_none=True)
