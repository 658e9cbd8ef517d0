"""Loops that researchers write end as in plain PyTorch, through a death."""

import copy
import unittest

import torch
from scenario import Plain, Scenario, die, in_job, loss_of, note, once, small
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import sgang
from sgang._run.state import State


def step(run, model, optimizer, batch, death=8):
    if run.step == death:
        die()
    optimizer.zero_grad()
    run.backward(loss_of(model, batch))
    optimizer.step()


class Models(Scenario):
    def test_a_survivor_that_comes_late_to_a_large_gradient_and_then_small_ones(self):
        def script(loop):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 250), nn.Linear(250, 260), nn.Linear(260, 260))
            loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 260)), 8)
            optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
            run = loop(model, optimizer, loader)
            for batch in run.steps(6):
                if run.step == 3 and in_job() and sgang.rank() == 0 and once("late"):
                    # Until it knows of the death.
                    with self.assertRaises(sgang.Broken):
                        sgang.barrier()
                step(run, model, optimizer, batch, death=3)
            return model

        self.assert_plain(script, self.train(script, deaths=1))

    def test_a_group_that_is_added_later(self):
        for death in (8, 14):

            def script(loop, death=death):
                model, loader = small()
                model[0].requires_grad_(False)
                optimizer = optim.Adagrad(model[2].parameters(), 0.05)
                thawed = optim.SGD(model[2].parameters(), 0.01, 0.9)
                run = loop(model, [optimizer, thawed], loader)
                for epoch in run.epochs(4):
                    if epoch == 1:
                        thawed.add_param_group({"params": model[0].requires_grad_().parameters()})
                    for batch in run:
                        model.zero_grad()
                        step(run, model, optimizer, batch, death)
                        thawed.step()
                return model

            self.assert_as_plain(script)

    def test_a_gradient_that_was_zeroed_in_place_still_has_momentum(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
            run = loop(model, optimizer, loader)
            for x, y in run.steps(16):
                if run.step == 8:
                    die()
                optimizer.zero_grad(set_to_none=False)
                hidden = model[:2](x) if run.step < 5 else x.repeat(1, 2)[:, :6]
                run.backward(functional.mse_loss(model[2](hidden), y))
                optimizer.step()
            return model

        self.assert_as_plain(script)

    def test_sparse_gradients(self):
        def script(loop):
            torch.manual_seed(0)
            model = nn.Embedding(30, 3, sparse=True)
            loader = DataLoader(TensorDataset(torch.randint(30, (48,)), torch.randn(48, 3)), 8)
            optimizer = optim.SparseAdam(list(model.parameters()), 0.05)
            run = loop(model, optimizer, loader)
            for batch in run.steps(14):
                step(run, model, optimizer, batch)
            return model

        self.assert_as_plain(script)

    def test_buffers_that_change_shape(self):
        class Growing(nn.Linear):
            def __init__(self):
                super().__init__(4, 1)
                self.register_buffer("history", torch.zeros(0, dtype=torch.int64))
                self.register_buffer("first", None)
                # Its range for each channel is made in the first pass.
                self.observer = torch.ao.quantization.PerChannelMinMaxObserver()

            def forward(self, x):
                self.history = torch.cat([self.history, torch.tensor([len(self.history)])])
                self.first = self.bias.detach().clone() if self.first is None else self.first
                self.observer(self.weight)
                return super().forward(x) * (1 + 0.1 * len(self.history))

        def script(loop, steps=14):
            _, loader = small()
            model = Growing()
            optimizer = optim.SGD(model.parameters(), 0.02)
            run = loop(model, optimizer, loader)
            for batch in run.steps(steps):
                step(run, model, optimizer, batch)
            return model

        self.assert_as_plain(script)
        self.start_afresh()
        self.train(lambda loop: script(loop, 3))
        self.assert_plain(script, self.train(script))

    def test_what_a_pass_changes_by_hand_happens_once_in_a_step(self):
        def script(loop):
            model, loader = small()
            before, after = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
            optimizer = optim.SGD(model.parameters(), 0.1)
            early = optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
            own = {"passes": 0}
            run = loop(model, optimizer, loader, before, after, early, own)

            def follow(average):
                for kept, live in zip(average.parameters(), model.parameters(), strict=True):
                    kept.data.lerp_(live.data, 0.3)

            for batch in run.steps(14):
                follow(before)
                own["passes"] += 1
                early.step()
                optimizer.param_groups[0]["lr"] *= 1 + 0.01 * own["passes"]
                step(run, model, optimizer, batch)
                model[0].weight.data.mul_(0.99)
                follow(after)
            return nn.ModuleList([model, before, after])

        self.assert_as_plain(script)

    def test_so_does_what_it_changes_in_a_dict_or_a_module(self):
        def script(loop):
            model, loader = small()
            model.temperature, model.flipped = 1.0, False
            optimizer = optim.SGD(model.parameters(), 0.1)
            average = {"bias": [model[2].bias.detach().clone()]}
            run = loop(model, optimizer, loader, average)
            for x, y in run.steps(14):
                model.temperature *= 0.95
                model.flipped |= run.step == 2
                x = x * model.temperature * (-1 if model.flipped else 1)
                step(run, model, optimizer, (x, y + average["bias"][0]))
                average["bias"][0].lerp_(model[2].bias.data, 0.3)
            return model

        self.assert_as_plain(script)

    def test_weights_that_are_disturbed_between_two_backward_passes(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for batch in run.steps(12):
                optimizer.zero_grad()
                run.backward(loss_of(model, batch))
                model[0].weight.data += (push := model[0].weight.grad.sign() * 0.1)
                if run.step == 8:
                    die()
                run.backward(loss_of(model, batch))
                model[0].weight.data -= push
                optimizer.step()
            return model

        self.assert_as_plain(script)

    def test_a_parameters_hook_has_the_whole_gradient(self):
        def script(loop):
            model, loader = small()
            model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for x, y in run.steps(12):
                optimizer.zero_grad()
                errors = (model(x) - y).square()
                run.backward(errors, gradient=torch.ones_like(errors) / len(x))
                optimizer.step()
                # An optimizer that lives in one pass is the script's own affair.
                optim.SGD(nn.Linear(1, 1).parameters(), 0.1).step()
            return model

        self.assert_as_plain(script, deaths=0)

    def test_what_an_epoch_begins_with_happens_once(self):
        def script(loop):
            model, loader = small()
            model.temperature = 1.0
            optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
            run = loop(model, optimizer, loader)
            for epoch in run.epochs(4):
                model.temperature *= 1.5
                if epoch == 1:
                    model[1].eval()
                if epoch == 2:
                    nn.init.constant_(model[2].weight, 0.1)
                    optimizer.state.clear()
                for x, y in run:
                    x = x / model.temperature + model[1].training
                    step(run, model, optimizer, (x, y), death=14)
            return model

        self.assert_as_plain(script)

    def test_every_rank_draws_the_same_noise_for_the_weights_and_its_own_for_a_pass(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for _ in run.epochs(2):
                torch.manual_seed(5)
                for batch in run:
                    drawn = torch.rand(()).item()
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch))
                    model[0].weight.grad += torch.randn(6, 4)
                    optimizer.step()
                    note("drawn", value=drawn)
                model[2].reset_parameters()
            return model

        self.train(script)
        assert len({each["value"] for each in self.noted("drawn")}) == 24

    @unittest.skipIf(torch.__version__ < "2.4", "this PyTorch has no loss scaler for CPUs")
    def test_a_loss_scaler_an_averaged_model_and_a_compiled_one(self):
        graphs = []

        def script(loop):
            model, loader = small()
            compiled = torch.compile(model, backend=lambda graph, _: graphs.append(0) or graph)
            optimizer = optim.Adam(model.parameters(), 0.01, fused=True)
            scaler = torch.amp.GradScaler("cpu", growth_interval=5)
            average = optim.swa_utils.AveragedModel(model)
            run = loop(compiled, optimizer, loader, scaler, average)
            for batch in run.steps(14):
                if run.step == 8:
                    die()
                optimizer.zero_grad()
                overflow = float("inf") if run.step == 3 else 1
                run.backward(scaler.scale(loss_of(compiled, batch) * overflow))
                scaler.step(optimizer)
                scaler.update()
                average.update_parameters(model)
                with torch.no_grad():
                    compiled(torch.ones(2, 4))
            assert len(graphs) <= 4
            return nn.ModuleList([model, average])

        self.assert_plain(script, self.train(script, deaths=1))

    def test_a_move_to_another_device_takes_an_optimizers_early_state_along(self):
        (model, _), loose = small(), nn.Parameter(torch.ones(1))
        average = copy.deepcopy(model)
        optimizer = optim.Adagrad([*model.parameters(), loose])
        # With no second device here, another type stands in for one.
        State(model, [optimizer, average]).move(torch.Tensor.double)
        sums = [each["sum"] for each in optimizer.state.values()]
        moved = [*model.parameters(), *average.parameters(), loose, *sums]
        assert [each.dtype for each in moved] == [torch.float64] * 14


class Counts(Scenario):
    def tokens(self, loop, batch=4, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(10, 5), nn.Linear(5, 10))
        tokens, labels = torch.randint(10, (2, 48, 9))
        # Some ranks have no token, and in the second step none has.
        lengths = torch.tensor([9, 2, 0, 0, 0, 0, 0, 0, 0, 0, 7, 1] * 4)[:, None]
        labels[torch.arange(9) >= lengths] = -100
        optimizer = optim.SGD(model.parameters(), 0.3, 0.9)
        run = loop(model, optimizer, DataLoader(TensorDataset(tokens, labels), batch), **options)
        for x, y in run.steps(10):
            if run.step == 4:
                die()
            optimizer.zero_grad()
            run.backward(functional.cross_entropy(model(x).mT, y), count=(y >= 0).sum())
            optimizer.step()
            if run.stepping and run.step == 1:
                model.loss = run.loss
                note("first", loss=run.loss)
        return model

    def test_a_mean_over_tokens(self):
        self.assert_as_plain(self.tokens)
        for each in self.noted("first"):
            self.assertAlmostEqual(each["loss"], self.tokens(Plain).loss, 5)

    def test_the_mean_is_over_all_of_a_steps_batches(self):
        weights = self.train(lambda loop: self.tokens(loop, accumulate=2), deaths=1)
        self.assert_plain(lambda loop: self.tokens(loop, batch=8), weights)


class Adversaries(Scenario):
    def gan(self, loop, batch=8, dies_at=1, noise=False, **options):
        maker, loader = small(batch=batch)
        judge = nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1))
        makes, judges = (optim.Adam(each.parameters(), 0.02) for each in (maker, judge))
        scheduler = optim.lr_scheduler.ExponentialLR(judges, 0.9)
        run = loop(maker, makes, loader, judge, judges, scheduler, **options)

        def backward(number, loss):
            if (run.step, number) == (4 + (number > 0), dies_at):
                die()
            run.backward(loss)

        for seed, real in run.steps(9):
            seed *= 2
            fake = maker(seed + torch.randn_like(seed) if noise else seed)
            judge.requires_grad_(True).zero_grad()
            features = judge[:2](real)
            backward(0, functional.softplus(-judge[2](features)).mean())
            backward(1, functional.softplus(judge(fake.detach())).mean())
            judges.step()
            scheduler.step()
            judge[0].weight.data.clamp_(-0.5, 0.5)
            judge.requires_grad_(False)
            makes.zero_grad()
            hidden = judge[:2](fake + torch.randn_like(fake) if noise else fake)
            matching = functional.mse_loss(hidden, features.detach())
            backward(2, functional.softplus(-judge[2](hidden)).mean() + matching)
            makes.step()
        return nn.ModuleList([maker, judge])

    def test_a_death_before_any_of_its_backward_passes(self):
        for number in range(3):
            self.assert_as_plain(lambda loop, number=number: self.gan(loop, dies_at=number))

    def test_accumulated_batches_are_one_batch(self):
        def halved(loop):
            class Halved(loop):
                def backward(self, loss):
                    super().backward(loss / 2)

            return self.gan(Halved, accumulate=2)

        self.assert_plain(lambda loop: self.gan(loop, batch=16), self.train(halved, deaths=1))

    def test_it_is_reproducible(self):
        def script(loop):
            return self.gan(loop, dies_at=2, noise=True)

        disturbed = self.train(script, ranks=3, shards=3, deaths=1)
        self.start_afresh()
        (self.directory / "once-death").mkdir()
        alone = self.train(script, ranks=1, shards=3, deaths=0)
        torch.testing.assert_close(disturbed, alone, rtol=0, atol=0)

    def test_two_updates_by_one_optimizer(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
            run = loop([model], [optimizer], loader)
            for batch in run.steps(6):
                step(run, model, optimizer, batch, death=None)
                step(run, model, optimizer, batch, death=1)
            return model

        self.assert_as_plain(script)


unittest.main()
