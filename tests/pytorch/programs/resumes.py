"""Samplers, random draws and settings, across a resume or a change of workers."""

import collections
import functools
import random
import unittest

import numpy as np
import torch
from scenario import Plain, Scenario, die, loss_of, note, small
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data
from torch.utils.data import DataLoader

import sgang


def tally(loop, loader, epochs=None, steps=None, top=None, death=None):
    """Notes the samples of each step."""
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), 0)
    run = loop(model, optimizer, loader)
    used = collections.defaultdict(list)

    def train(batches):
        parts = collections.defaultdict(list)
        for batch in batches:
            if (step := run.step) == death:
                die()
            optimizer.zero_grad()
            run.backward(model.weight.sum())
            used[step] += batch.tolist()
            parts[step] += batch.tolist()
            if run.stepping:
                note("used", step=step, epoch=run.epoch, samples=parts.pop(step))
            elif not run._progress.shards:
                parts.clear()

    for epoch in run.epochs(epochs) if epochs else ():
        if top:
            top(loader, epoch)
        train(run)
    if steps:
        train(run.steps(steps))
    return used if loop is Plain else None


class Shuffled(data.Sampler):
    def __init__(self, generator):
        self.generator, self.indices = generator, list(range(24))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


class Counting(data.Sampler):
    """It keeps its own count of epochs, and yields."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.epoch += 1
        yield from ((i * 5 + self.epoch) % 24 for i in range(24))


class Rotating(Counting):
    def __init__(self):
        self.queue = collections.deque(range(24), 24)

    def __iter__(self):
        self.queue.rotate(5)
        return iter(list(self.queue))


class Samplers(Scenario):
    def by(self, key):
        used = collections.defaultdict(list)
        for each in self.noted("used"):
            used[each[key]] += each["samples"]
        return {number: sorted(samples) for number, samples in used.items()}

    def test_they_give_plain_pytorchs_order(self):
        def seeded():
            return torch.Generator().manual_seed(4)

        def halves(loader, epoch):
            loader.sampler.weights = (torch.arange(24) % 2 == epoch % 2).double()

        def once_only(loader, epoch):
            if epoch == 1:
                loader.sampler.weights[:12] = 0

        def grows(loader, epoch):
            loader.dataset[:] = range(24 + 6 * epoch)

        def larger_batches(loader, epoch):
            loader.batch_sampler.batch_size += 2

        def weighted():
            return {"sampler": data.WeightedRandomSampler(torch.ones(24), 24, generator=seeded())}

        for options, top in [
            (lambda: {"shuffle": True, "generator": seeded()}, grows),
            (dict, grows),
            (dict, larger_batches),
            (weighted, halves),
            (weighted, once_only),
            (lambda: {"sampler": Shuffled(random.Random(1))}, None),
            (lambda: {"sampler": Shuffled(np.random.default_rng(1))}, None),
            (lambda: {"sampler": Shuffled(np.random.RandomState(1))}, None),
            (lambda: {"sampler": Counting()}, None),
            (lambda: {"sampler": Rotating()}, None),
        ]:

            def script(loop, options=options, top=top):
                return tally(loop, DataLoader(list(range(24)), 6, **options()), 5, None, top, 9)

            with self.subTest(options=options(), top=top):
                self.start_afresh()
                self.train(script, deaths=1)
                assert self.by("step") == {k: sorted(v) for k, v in script(Plain).items()}

    def test_an_unseeded_generator_is_rank_0s(self):
        def script(loop):
            return tally(loop, DataLoader(range(24), 6, sampler=Shuffled(random.Random())), 3)

        self.train(script)
        assert list(self.by("epoch").values()) == [list(range(24))] * 3

    def test_a_generator_that_rank_0_alone_draws_from_between_epochs(self):
        def validate(loader, _):
            if sgang.rank() == 0:
                list(DataLoader(range(4), generator=loader.generator))

        def script(loop):
            loader = DataLoader(range(24), 6, True, generator=torch.Generator())
            return tally(loop, loader, 3, top=validate, death=6)

        self.train(script, deaths=1)
        assert list(self.by("epoch").values()) == [list(range(24))] * 3

    def test_an_order_that_cannot_be_had_again_is_refused(self):
        class Fresh(Shuffled):
            def __iter__(self):
                return iter(random.Random().sample(self.indices, 24))

        def script(loop):
            return tally(loop, DataLoader(range(24), 6, sampler=Fresh(None)), 3)

        self.assert_refused(script, "samplers give different orders")
        assert not self.noted("used")

    def test_a_sampler_that_changes_as_it_yields_is_refused(self):
        def script(loop):
            model, loader = small(24)
            loader = DataLoader(loader.dataset, 6, sampler=Counting())
            run = loop(model, optim.SGD(model.parameters(), 0.1), loader)
            for batch in run.steps(3):
                run.backward(loss_of(model, batch))
                loader.sampler.epoch += 1

        self.assert_refused(script, "changed its sampler in the middle of an epoch")

    def test_data_that_has_grown_joins_in_the_next_epoch(self):
        def script(samples, steps):
            return lambda loop: tally(loop, DataLoader(range(samples), 4, True), steps=steps)

        self.train(script(16, 2))
        self.assert_refused(script(24, 10), "samples was 16, and is now 24")
        self.train(script(24, 10), resume=True)
        assert self.by("epoch") == {0: list(range(16)), 1: list(range(24))}

    def test_data_that_was_resized_in_epochs_which_are_skipped_is_refused(self):
        for resize in (lambda samples: samples.extend(range(4)), list.pop):
            for death in (8, 9):

                def script(loop, resize=resize, death=death):
                    loader = DataLoader(list(range(16)), 4)
                    return tally(loop, loader, 4, None, lambda *_: resize(loader.dataset), death)

                self.start_afresh()
                self.assert_refused(script, "resized its data set", ranks=1, every=1, resume=True)

    def test_data_that_has_shrunk_ends_its_epoch(self):
        for shuffle in (True, False):
            self.start_afresh()
            for samples, steps in [(24, 2), (16, 6)]:
                loader = DataLoader(range(samples), 4, shuffle)
                self.train(functools.partial(tally, loader=loader, steps=steps), resume=True)
            assert len(set(self.by("epoch")[0])) == len(self.by("epoch")[0]) == 8
            assert self.by("epoch")[1] == list(range(16))

    def test_no_draw_of_noise_comes_twice(self):
        class Noisy:
            def __init__(self):
                self.own = np.random.default_rng(0)

            def __len__(self):
                return 24

            def __getitem__(self, index):
                draws = [torch.rand((), dtype=torch.float64), random.random(), np.random.rand()]
                return torch.tensor([*map(float, draws), self.own.random()], dtype=torch.float64)

        for workers, shards in [(0, 0), (1, 0), (0, 2), (1, 2)]:

            def script(loop, steps, workers=workers):
                torch.manual_seed(0)
                loader = DataLoader(Noisy(), 4, sampler=[3] * 24, num_workers=workers)
                return tally(loop, loader, steps=steps)

            self.start_afresh()
            for steps in (3, 9):
                self.train(functools.partial(script, steps=steps), shards=shards)
            draws = [x for each in self.noted("used") for row in each["samples"] for x in row]
            assert len(set(draws)) == len(draws) == 9 * 4 * 4, (workers, shards)


class Settings(Scenario):
    def script(self, steps, rate=0.1, schedule=None, by_hand=None, decay=0.0):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), rate, 0.5, weight_decay=decay)
            scheduler = schedule and schedule(optimizer)
            run = loop(model, optimizer, loader, scheduler)
            group, used = optimizer.param_groups[0], {}
            for batch in run.steps(steps):
                if by_hand:
                    group["lr"] = by_hand(rate, run.step, group["lr"])
                optimizer.zero_grad()
                run.backward(loss_of(model, batch))
                optimizer.step()
                used[run.step] = [group["lr"], group["momentum"], group["weight_decay"]]
                note("used", step=run.step, values=used[run.step])
                if scheduler:
                    scheduler.step(*[1] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
            return used if loop is Plain else None

        return script

    def test_a_change_is_refused_or_takes_over_as_if_it_had_been_there_from_the_start(self):
        def cosine(length):
            return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)

        def linear(length):
            return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: 1 - k / length)

        def cycle(length):
            return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, length + 1)

        def warmed(length):
            return lambda optimizer: lr_scheduler.SequentialLR(
                optimizer, [lr_scheduler.LinearLR(optimizer), cosine(length)(optimizer)], [2]
            )

        plateau = {"schedule": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=1)}
        assigned = {"by_hand": lambda rate, step, _: rate / (1 + step)}
        for old, new, cause in [
            ({}, {"rate": 0.01}, "SGD: lr was 0.1, and is now 0.01"),
            ({}, {"decay": 0.5}, "weight_decay was 0.0"),
            ({"schedule": cosine(5)}, {"schedule": cosine(10)}, "T_max was 5, and is now 10"),
            ({"schedule": cosine(10)}, {"schedule": cosine(10), "rate": 0.01}, "lr was 0.1"),
            ({"schedule": linear(5)}, {"schedule": linear(10)}, "LambdaLR: its function"),
            ({"schedule": cycle(5)}, {"schedule": cycle(10)}, "total_steps was 6"),
            ({"schedule": warmed(5)}, {"schedule": warmed(10)}, "T_max was 5"),
            (plateau, plateau | {"rate": 0.01}, "lr was 0.1"),
            (assigned, assigned | {"rate": 0.01}, "lr was 0.1"),
        ]:
            with self.subTest(cause=cause, new=new):
                self.start_afresh()
                self.train(self.script(4, **old), ranks=1)
                self.train(self.script(5, **old), ranks=1)
                self.assert_refused(self.script(10, **new), cause, ranks=1)
                self.train(self.script(8, **new), resume=True)
                self.train(self.script(10, **new), ranks=1)
                right = self.script(10, **new)(Plain)
                later = [each for each in self.noted("used") if each["step"] > 5]
                assert len(later) == 8
                for each in later:
                    np.testing.assert_allclose(each["values"], right[each["step"]], 1e-9)

    def test_every_scheduler_of_pytorchs_resumes_unchanged(self):
        arguments = {
            lr_scheduler.MultiplicativeLR: [lambda step: 1 - step / 50],
            lr_scheduler.MultiStepLR: [[2, 7]],
            lr_scheduler.PolynomialLR: [12],
            lr_scheduler.CyclicLR: [0.01, 0.1, 3],
            lr_scheduler.CosineAnnealingWarmRestarts: [3],
            optim.swa_utils.SWALR: [0.05],
        }
        for kind, rest in arguments.items():
            with self.subTest(kind=kind):
                self.start_afresh()
                scripts = [
                    self.script(steps, schedule=lambda each, k=kind, r=rest: k(each, *r))
                    for steps in (4, 9)
                ]
                for script in scripts:
                    self.train(script, ranks=1)
                used = {each["step"]: each["values"] for each in self.noted("used")}
                assert used == scripts[1](Plain)

    def test_a_layer_that_the_new_script_thaws_or_freezes(self):
        def script(loop, frozen, steps):
            model, loader = small()
            model[0].requires_grad_(not frozen)
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for batch in run.steps(steps):
                optimizer.zero_grad()
                run.backward(loss_of(model, batch))
                optimizer.step()
            return model

        weights = [self.train(functools.partial(script, frozen=True, steps=2))["0.weight"]]
        for frozen, steps, cause in [(False, 4, "0.weight was frozen"), (True, 6, "is now frozen")]:
            changed = functools.partial(script, frozen=frozen, steps=steps)
            self.assert_refused(changed, cause)
            weights.append(self.train(changed, resume=True)["0.weight"])
        assert not torch.equal(weights[0], weights[1])
        assert torch.equal(weights[1], weights[2])

    def test_a_new_rate_with_no_step_left_is_refused(self):
        self.train(self.script(4))
        self.assert_refused(self.script(4, 0.01), "no step was taken", resume=True)

    def test_a_new_rate_that_cannot_take_over_is_refused(self):
        halved = {"by_hand": lambda _, __, present: present / 2}
        self.train(self.script(4, **halved))
        self.assert_refused(self.script(8, 0.01, **halved), "changed it by hand", resume=True)
        assert len(self.noted("used")) == 8


unittest.main()
