"""A Run's work grows linearly with its tensors, and not with the length of a lazy sampler."""

import collections
import copy
import itertools
import random
import sys
import unittest
import zlib
from array import array
from unittest import mock

import numpy as np
import torch
from scenario import Scenario, die, note
from torch import nn, optim
from torch.utils import data
from torch.utils.data import DataLoader

import sgang
from sgang._run import batch_stream, order
from sgang._run.state import _load_optimizer
from sgang._run.weights import Weights


class Tensors(Scenario):
    def calls(self, layers):
        """The function calls of each process, through a start, saves, a resume and a catch-up."""

        def script(loop, steps):
            model = nn.ModuleList(nn.Sequential(nn.Linear(1, 1)) for _ in range(layers))
            for layer in model:
                layer.register_buffer("count", torch.zeros(1))
            optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
            counter = itertools.count()
            sys.setprofile(lambda *_: next(counter))
            run = loop(model, optimizer, DataLoader(range(8), 2))
            for _ in run.steps(steps):
                optimizer.zero_grad()
                run.backward(torch.stack([each.sum() for each in model.parameters()]).sum())
                optimizer.step()
            sys.setprofile(None)
            note("calls", key=[steps, sgang.rank()], count=next(counter))

        self.start_afresh()
        for steps in (1, 2):
            self.train(lambda loop, steps=steps: script(loop, steps))
        return np.array(
            [each["count"] for each in sorted(self.noted("calls"), key=lambda x: x["key"])]
        )

    def test_each_further_tensor_costs_the_same(self):
        few, more, most = map(self.calls, (10, 110, 210))
        np.testing.assert_allclose(most - more, more - few, rtol=0.03)

    def test_an_optimizer_loads_without_searching_its_parameters(self):
        comparisons = itertools.count()

        class Counted(int):
            __hash__ = int.__hash__

            def __eq__(self, other):
                next(comparisons)
                return int(self) == other

        parameters = [nn.Parameter(torch.ones(1)) for _ in range(200)]
        optimizer = optim.Adam(parameters)
        sum(parameters).backward()
        optimizer.step()
        stored = optimizer.state_dict()
        stored["param_groups"][0]["params"] = list(map(Counted, range(200)))
        _load_optimizer(optimizer, stored)
        assert next(comparisons) < 10 * 200

    def test_modules_that_customise_their_state_load_as_in_pytorch(self):
        class Extra(nn.Linear):
            def get_extra_state(self):
                return self.extra

            def set_extra_state(self, state):
                self.extra = state

        def double_bias(module, _):
            module[0].bias.data.mul_(2)

        def make(seed):
            torch.manual_seed(seed)
            extra, hooked, shared = Extra(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)
            extra.extra = torch.rand(1)
            hooked.register_load_state_dict_post_hook(double_bias)
            shared.register_buffer("cache", torch.rand(1), persistent=False)
            scripted, norm = torch.jit.script(nn.Linear(2, 2)), nn.BatchNorm1d(2)
            norm(torch.rand(4, 2))
            return nn.ModuleList([extra, nn.Sequential(hooked, shared, norm), shared, scripted])

        stored, found, wanted = make(0).state_dict(), make(1), make(1)
        Weights(found).load(copy.deepcopy(stored), [], torch.device("cpu"))
        wanted.load_state_dict(stored)
        torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
        assert found[2].cache == wanted[2].cache


class Endless(data.Sampler):
    """It notes how far it has been read."""

    def __init__(self):
        self.read = 0

    def __len__(self):
        return 10**12

    def __iter__(self):
        for count in itertools.count():
            assert count < 100_000, "the sampler has been read far beyond the training"
            self.read += 1
            yield random.randrange(10**6)


class Drawing(data.Sampler):
    """As it yields, it draws from every global generator and its own, and moves a cursor on."""

    def __init__(self):
        self.generator, self.cursor = random.Random(3), 0

    def __len__(self):
        return 60

    def __iter__(self):
        for _ in range(60):
            self.cursor += 1
            drawn = random.randrange(99) + np.random.randint(99) + int(torch.randint(99, ()))
            yield self.cursor * 1000 + drawn + self.generator.randrange(99)


def tally(loop, loader, epochs=3, steps=None, death=None, leave_at=None, in_pass=lambda: None):
    model = nn.Linear(1, 1)
    run = loop(model, optim.SGD(model.parameters(), 0), loader)
    for _ in [0] if steps else run.epochs(epochs):
        for batch in run.steps(steps) if steps else run:
            if run.step == death:
                die()
            in_pass()
            model.zero_grad()
            run.backward(model.weight.sum())
            if run.stepping:
                note("used", step=run.step, samples=batch.tolist())
                if leave_at and run.step % leave_at == 0:
                    break


class Samplers(Scenario):
    def used(self, script, chunk, **job):
        """The samples of each step, with the sampler read in chunks of that size."""
        with mock.patch.object(batch_stream, "CHUNK_SAMPLES", chunk):
            self.train(script, **job)
        used = collections.defaultdict(list)
        for each in self.noted("used"):
            used[each["step"]] += each["samples"]
        return {step: sorted(samples) for step, samples in used.items()}

    def test_an_endless_one_starts_survives_a_death_and_resumes(self):
        def script(steps, death=None):
            def script(loop):
                torch.manual_seed(0)
                loader = DataLoader(range(10**6), 3000, sampler=Endless())
                tally(loop, loader, steps=steps, death=death)

            return script

        chunk = batch_stream.CHUNK_SAMPLES
        with mock.patch("sgang._run.feed.STEPS_PER_BURST", 2):
            calm = self.used(script(14), chunk, ranks=1)
            self.start_afresh()
            self.used(script(9, death=7), chunk, deaths=1)
            assert self.used(script(14), chunk, ranks=3) == calm

    def test_committed_batches_are_not_kept(self):
        loader = DataLoader(range(10**6), 100, sampler=Endless())
        own = order.SamplerOrder(loader, mock.Mock(seed=0), accumulate=1, least=1)
        own.open(0, 60_000, announce=False)
        chunk, kept = own._stream._oldest, 0
        while chunk:
            chunk, kept = chunk.following, kept + len(chunk.numbers)
        assert kept < 2 * batch_stream.CHUNK_SAMPLES

    def test_the_stored_checksum_is_that_of_the_used_samples_whatever_the_chunks(self):
        samples = random.Random(0).choices(range(1000), k=100)
        with mock.patch.object(batch_stream, "CHUNK_SAMPLES", 7):
            own = order.SamplerOrder(
                DataLoader(range(1000), 5, sampler=samples), mock.Mock(seed=0), 1, 1
            )
            own.open(0, 0, announce=False)
            for count in range(101):
                own.advance(count)
                assert own.save(0, count)["used"] == zlib.crc32(array("q", samples[:count]))
                assert own.is_used_up(count) == (count == 100)

    def test_the_order_does_not_depend_on_when_it_is_read(self):
        for shares_generator in (False, True):

            def script(loop, shares_generator=shares_generator):
                torch.manual_seed(0)
                loader = DataLoader(range(10**6), 2, sampler=(sampler := Drawing()))
                draw = sampler.generator.random if shares_generator else random.random
                tally(loop, loader, death=37, in_pass=draw)

            self.start_afresh()
            whole = self.used(script, 1000, deaths=1)
            self.start_afresh()
            assert self.used(script, 5, deaths=1) == whole
            assert len(whole) == 90

    def test_ranks_that_have_read_ahead_unequally_agree_after_a_break(self):
        def script(death):
            def script(loop):
                torch.manual_seed(0)
                loader = DataLoader(range(10**6), 2, sampler=(sampler := Endless()))
                tally(loop, loader, death=death, leave_at=20)
                note("read", count=sampler.read)

            return script

        calm = self.used(script(None), 3)
        counts = self.noted("read")
        self.start_afresh()
        assert self.used(script(29), 3, deaths=1) == calm
        assert self.noted("read") == counts == counts[:1] * 2

    def test_ranks_that_differ_late_in_the_epoch_are_refused_before_that_step(self):
        for rank_1s in ([*range(20), 0, 0, 0, 0], range(20), range(28)):

            def script(loop, rank_1s=rank_1s):
                sgang.init()
                samples = rank_1s if sgang.rank() == 1 else range(24)
                tally(loop, DataLoader(range(28), 4, sampler=list(samples)))

            self.start_afresh()
            with mock.patch.object(batch_stream, "CHUNK_SAMPLES", 4):
                self.assert_refused(script, "samplers give different orders")
            assert max(each["step"] for each in self.noted("used")) <= 5

    def test_a_sampler_that_raises_does_not_seem_to_have_ended(self):
        def failing():
            yield from ([1], [2], [3])
            raise OSError("no more")

        with mock.patch.object(batch_stream, "CHUNK_SAMPLES", 1):
            stream = batch_stream.BatchStream(failing(), mock.MagicMock(), 0)
            for _ in range(2):
                self.assertRaises(OSError, stream.ends_by, 3)


if __name__ == "__main__":
    unittest.main()
