"""sgang.Run on IterableDatasets, with and without a state."""

import errno
import os
import random
import unittest
from functools import partial

import numpy as np
import torch
from drawn_streams import Recipe, StreamScenario, plain, script_for, seeds
from scenario import in_job, note, once
from torch import nn, optim
from torch.utils import data

import sgang


class Stateless(data.IterableDataset):
    """Its workers have shares of unequal length."""

    def __init__(self, length=30):
        self.length, self.epoch = length, 0

    def share(self):
        info = data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        assert info is None or info.dataset is self
        return [each for each in range(self.length) if each % 4 % workers == worker]

    def __iter__(self):
        return ({"id": each} for each in self.share())


class CountsEpochs(Stateless):
    def __iter__(self):
        self.epoch += 1
        ids = self.share()
        random.Random(self.epoch).shuffle(ids)
        return ({"id": torch.tensor(ids)[number]} for number in range(len(ids)))


class OwnGenerator(Stateless):
    def __init__(self, length):
        super().__init__(length)
        self.generator = np.random.default_rng(1)

    def __iter__(self):
        return ({"id": each} for each in self.generator.permutation(self.share()))


class SeedsGlobally(Stateless):
    def __iter__(self):
        random.seed(5)
        return ({"id": each + 100 * random.randrange(5)} for each in self.share())


class GoesOn(Stateless):
    """After a `break`, its next epoch begins with the next sample."""

    at = 0

    def __iter__(self):
        ids = self.share()
        while self.at < len(ids):
            self.at += 1
            note("read", id=ids[self.at - 1])
            yield {"id": ids[self.at - 1]}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class KeepsStart(Stateless):
    """As Hugging Face's, it begins every iteration at the state that it was last given."""

    start = at = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        ids = self.share()[self.start :]
        for at, each in enumerate(ids, self.start + 1):
            self.at = at
            yield {"id": each + 100 * self.epoch}

    def state_dict(self):
        return {"at": np.array([self.at]), "tag": b"\xff"}

    def load_state_dict(self, state):
        self.start = int(state["at"][0])


class Iterator:
    def __init__(self, ids):
        self.ids, self.at = ids, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.ids):
            raise StopIteration
        self.at += 1
        return {"id": self.ids[self.at - 1]}

    state_dict, load_state_dict = GoesOn.state_dict, GoesOn.load_state_dict


class StateInIterator(Stateless):
    def __iter__(self):
        return Iterator(self.share())


class OneBehind(GoesOn):
    def state_dict(self):
        return {"at": self.at - 1}

    def __iter__(self):
        ids, start, self.start = self.share(), getattr(self, "start", 0), 0
        for at, each in enumerate(ids[start:], start + 1):
            self.at = at
            yield {"id": each}

    def load_state_dict(self, state):
        self.start = state["at"]


class Listed(data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return {"id": index}


EXACT = GoesOn, KeepsStart, StateInIterator
KINDS = (*EXACT, Stateless, CountsEpochs, OwnGenerator, SeedsGlobally, OneBehind)


def loader_of(recipe, kind, length=30):
    return recipe.loader(kind(length))


class Streams(StreamScenario):
    def test_drawn_streams_give_plain_pytorchs_batches(self):
        for seed in seeds(len(KINDS)):
            recipe, kind = Recipe.draw(seed), KINDS[seed % len(KINDS)]
            length = random.Random(-seed).randint(28, 40)
            with self.subTest(seed=seed, kind=kind.__name__):
                log = self.check(recipe, lambda: loader_of(recipe, kind, length))  # noqa: B023
                assert kind not in EXACT or "replaying" not in log, log

    def test_a_state_spares_the_reading_and_a_replay_is_logged(self):
        recipe = Recipe(0, batch=4, epochs=1)
        self.check(recipe, lambda: loader_of(recipe, GoesOn), [(3, "kill 0"), (5, "stop")])
        read = [each["id"] for each in self.noted("read")]
        # Only the first ranks have read the first three batches.
        assert read.count(0) == read.count(11) <= 3 < read.count(12) + read.count(29), read
        for kind, why in (Stateless, "it has no state_dict"), (OneBehind, "load_state_dict"):
            log = self.check(recipe, lambda: loader_of(recipe, kind), [(3, "kill 0")])  # noqa: B023
            assert f"replaying 12 samples of the stream, since {why}" in log, log

    def test_global_draws_are_alike_on_every_rank(self):
        class Shuffled(GoesOn):
            def __iter__(self):
                order = torch.randperm(self.length)
                return ({"id": order[each["id"]]} for each in super().__iter__())

        recipe = Recipe(0, batch=5, epochs=1)
        script = script_for(recipe, lambda: loader_of(recipe, Shuffled), faults=[(3, "kill")])
        used = self.train(script, deaths=1)["weight"].flatten()[:30]
        expected = plain(recipe, loader_of(recipe, Stateless))[0][:30]
        torch.testing.assert_close(used.sort().values, expected.sort().values)

    def test_an_outage_loses_no_sample(self):
        class Fails(Stateless):
            def __iter__(self):
                for sample in super().__iter__():
                    if sample["id"] == 14 and once("outage"):
                        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
                    yield sample

        recipe = Recipe(0, batch=4)
        assert "trying again" in self.check(recipe, lambda: loader_of(recipe, Fails), [])

    def test_a_changed_stream_needs_resume_and_uses_no_sample_twice(self):
        recipe = Recipe(0, batch=4)
        listed = Listed()
        for old, new in (Stateless(), CountsEpochs()), (Stateless(), listed), (listed, Stateless()):
            self.start_afresh()
            script = script_for(recipe, partial(recipe.loader, old), faults=[(2, "stop")])
            assert self.job(script, 1).state == "stopped"
            script = script_for(recipe, partial(recipe.loader, new))
            self.assert_refused(script, "--resume", ranks=1)
            outcome = self.job(script, 1, resume=True)
            assert outcome.state == "succeeded", outcome
            assert "going on with the next epoch" in outcome.log, outcome

    def test_persistent_workers_go_on_after_a_break(self):
        recipe = Recipe(0, batch=2, workers=2, persistent=True, epochs=3, steps_in_epoch=2)
        script = script_for(recipe, lambda: loader_of(recipe, GoesOn), faults=[(3, "kill 0")])
        assert self.train(script, deaths=1)["weight"].nonzero()[:, 0].tolist() == list(range(12))

    def test_streams_that_differ_among_the_ranks_are_refused(self):
        class ByRank(Stateless):
            def share(self):
                return range(sgang.rank() if in_job() else 0, 30, 2)

        recipe = Recipe(0, batch=4)
        script = script_for(recipe, lambda: loader_of(recipe, ByRank))
        self.assert_refused(script, "the ranks' streams give different samples")

    def test_what_cannot_be_shared_out_or_read_ahead_is_refused(self):
        def script(loop, batch=4):
            model, stream = nn.Linear(1, 1), Stateless()
            optimizer = optim.SGD(model.parameters(), 1)
            run = loop(model, optimizer, data.DataLoader(stream, batch))
            for _ in run.steps(3):
                optimizer.zero_grad()
                run.backward(model.bias.sum())
                optimizer.step()
                stream.length += 1

        self.assert_refused(script, "changed `length` of its stream in the middle", ranks=1)
        self.assert_refused(
            lambda loop: script(loop, None), "give the loader a batch_size", ranks=1
        )


if __name__ == "__main__":
    unittest.main()
