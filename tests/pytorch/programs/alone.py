"""What needs only one process. They share it, since PyTorch is slow to import."""

import collections
import os
import signal
import unittest

import numpy as np
import torch
from awkward import Awkward, Samples, assert_close, loss_of
from torch import nn
from torch.utils import data

import sgang


def fresh(dtype=torch.float32, kind=torch.optim.Adam):
    torch.manual_seed(0)
    model = Awkward().to(dtype)
    return model, kind(model.parameters(), lr=0.01)


def train(run, model, optimizer, batches):
    seen = []
    for batch in batches:
        seen += batch[0].tolist()
        optimizer.zero_grad()
        run.backward(loss_of(model, batch))
        optimizer.step()
    return seen


class Alone(unittest.TestCase):
    def test_it_is_the_plain_loop(self):
        loader = data.DataLoader(Samples(50), 16)
        plain, optimizer = fresh()
        for batch in [*loader, *loader]:
            optimizer.zero_grad(set_to_none=True)
            (loss := loss_of(plain, batch)).backward()
            optimizer.step()
        model, optimizer = fresh()
        run = sgang.Run(model, optimizer, loader)
        for _ in run.epochs(2):
            train(run, model, optimizer, run)
        assert_close(model.state_dict(), plain.state_dict(), 0)
        assert (run.step, run.loss, sgang.size()) == (8, loss.item(), 1)

    def test_every_sampler_resumes_in_the_middle_of_an_epoch(self):
        samples = Samples(40)
        loaders = {
            "shuffle": lambda: data.DataLoader(samples, 6, shuffle=True, drop_last=True),
            "subset": lambda: data.DataLoader(
                samples, 6, sampler=data.SubsetRandomSampler(range(5, 35))
            ),
            "weighted": lambda: data.DataLoader(
                samples, 6, sampler=data.WeightedRandomSampler(range(40), 30)
            ),
            "listed": lambda: data.DataLoader(
                samples, batch_sampler=[[1, 2], [3, 4, 5], [6, 7], [8, 9]]
            ),
        }
        for name, make in loaders.items():
            seen = {}
            for stops in ([11], [2, 7, 11]):
                for stop in stops:
                    model, optimizer = fresh()
                    run = sgang.Run(model, optimizer, make(), checkpoint=f"{name}{len(stops)}")
                    seen.setdefault(len(stops), []).extend(
                        train(run, model, optimizer, run.steps(stop))
                    )
            assert seen[1] == seen[3], name
            if name == "shuffle":
                assert len(set(seen[1][:36])) == 36
                assert seen[1][:30] != seen[1][36:]

    def test_no_epoch_is_empty_or_ends_twice(self):
        def attempt(epochs, crash=None, patience=None):
            model, optimizer = fresh()
            own = {"passes": []}
            loader = data.DataLoader(Samples(16), 8)
            run = sgang.Run(model, optimizer, loader, own, checkpoint="ends", every=2)
            assert len(run) == 2
            for epoch in run.epochs(epochs):
                passes = 0
                for batch in run:
                    passes += bool(train(run, model, optimizer, [batch]))
                    if run.step == crash:
                        return None
                own["passes"].append(passes)
                if epoch == patience:
                    run.finish()
                    break
            return own["passes"]

        attempt(9, crash=3)
        assert attempt(9, patience=2) == attempt(9) == [2, 2, 2]
        assert attempt(4) == [2, 2, 2, 2]

    def test_outside_a_job_a_new_rate_takes_over(self):
        model, optimizer = fresh()
        loader = data.DataLoader(Samples(16), 8)
        run = sgang.Run(model, optimizer, loader, checkpoint="rate")
        train(run, model, optimizer, run.steps(1))
        optimizer.param_groups[0]["lr"] = 0.5
        sgang.Run(model, optimizer, loader, checkpoint="rate")
        assert optimizer.param_groups[0]["lr"] == 0.5

    def test_state_of_every_kind_comes_back(self):
        for dtype in (torch.bfloat16, torch.float64):
            kept = {
                "big": torch.tensor([2**62 + 1]),
                "flags": torch.tensor([True, False]),
                "mask": torch.tensor([-float("inf")]),
                "empty": torch.empty(0, 3, dtype=torch.int64),
                "array": np.arange(3),
                ("a", 1): [collections.Counter({3: 1}), float("inf"), None, {"é"}, 2**70],
            }
            states = []
            for own in (kept, {}):
                model, optimizer = fresh(dtype)
                cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
                loader = data.DataLoader(Samples(16), 8)
                run = sgang.Run(model, optimizer, loader, cycle, own, checkpoint=str(dtype))
                for batch in run.steps(3):
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch))
                    optimizer.step()
                    cycle.step()
                moments = optimizer.state[model.conv.weight]["exp_avg"]
                states.append((model.state_dict(), moments, repr(own), cycle.get_last_lr()))
                assert type(cycle) is torch.optim.lr_scheduler.OneCycleLR
            before, after = states
            assert_close(after[0], before[0], 0)
            assert torch.equal(after[1], before[1])
            assert after[1].stride() == before[1].stride()
            assert after[2:] == before[2:]

    def test_an_optimizers_tensors_keep_their_types(self):
        products = []
        for _ in range(2):
            model, optimizer = fresh(torch.float64, torch.optim.NAdam)
            run = sgang.Run(model, optimizer, data.DataLoader(Samples(16), 8), checkpoint="nadam")
            train(run, model, optimizer, run.steps(1))
            products.append(optimizer.state[model.place]["mu_product"])
        assert [each.dtype for each in products] == [torch.float32] * 2

    def test_gradients_that_no_other_rank_has_are_refused(self):
        def one_step(*order):
            model, optimizer = fresh()
            run = sgang.Run(model, optimizer, data.DataLoader(Samples(16), 8))
            for batch in run.steps(1):
                for what in order:
                    if what == "zero":
                        optimizer.zero_grad()
                    else:
                        (run.backward if what == "ours" else torch.Tensor.backward)(
                            loss_of(model, batch)
                        )
                optimizer.step()

        one_step("stray", "zero", "ours")
        for order in (("stray", "ours"), ("ours", "stray")):
            with self.assertRaisesRegex(RuntimeError, "other than run.backward"):
                one_step(*order)

    def test_a_checkpoint_of_something_else_is_refused(self):
        model, optimizer = fresh()
        loader = data.DataLoader(Samples(16), 8)
        run = sgang.Run(model, optimizer, loader, checkpoint="other")
        train(run, model, optimizer, run.steps(1))
        with self.assertRaisesRegex(ValueError, "holds Adam, and sgang.Run was given SGD"):
            sgang.Run(*fresh(kind=torch.optim.SGD), loader, checkpoint="other")
        model.rare = nn.Linear(8, 9)
        with self.assertRaisesRegex(sgang.Error, r"rare.bias was \[8\], and is now \[9\]"):
            sgang.Run(model, optimizer, loader, checkpoint="other")

    def test_weights_that_have_diverged_are_not_saved(self):
        model, optimizer = fresh()
        run = sgang.Run(model, optimizer, data.DataLoader(Samples(16), 8), checkpoint="nan")
        with self.assertRaisesRegex(sgang.Error, "the loss of step 1 is not finite"):
            for batch in run.steps(1):
                run.backward(loss_of(model, batch) * float("nan"))
                optimizer.step()
        run = sgang.Run(model, optimizer, data.DataLoader(Samples(16), 8), checkpoint="nan")
        with self.assertRaisesRegex(sgang.Error, "step 1 has left weights that are not finite"):
            for batch in run.steps(1):
                optimizer.zero_grad()
                run.backward(loss_of(model, batch))
                model.place.grad.fill_(float("nan"))
                optimizer.step()

    def test_mistakes_are_named(self):
        model, optimizer = fresh()
        samples = Samples(16)
        loader = data.DataLoader(samples, 8)
        shared = data.DataLoader(samples, 8, sampler=data.DistributedSampler(samples, 2, 0))
        for arguments, options, cause in [
            ((optimizer, model, loader), {}, "in that order"),
            ((sgang.SyncBatchNorm(2), optimizer, loader), {}, "use plain batch norm"),
            ((model, optimizer, samples), {}, "takes a DataLoader"),
            ((model, optimizer, shared), {}, "drop the DistributedSampler"),
            ((model, optimizer, data.DataLoader(samples, 99, drop_last=True)), {}, "no batch"),
            ((model, optimizer, loader, 4), {}, "cannot save a int"),
            ((model, optimizer, loader, {"f": object()}), {"checkpoint": "x"}, "save state/1/f"),
            ((model, optimizer, loader), {"accumulate": 0}, "accumulate must"),
            ((model, optimizer, loader), {"shards": 0}, "shards must"),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError, sgang.Error), cause):
                sgang.Run(*arguments, **options)
        run = sgang.Run(model, optimizer, loader)
        with self.assertRaisesRegex(RuntimeError, "inside `for epoch"):
            next(iter(run))
        for loss, count, cause in [
            (1.0, 1, "tensor of one value"),
            (torch.ones(()), torch.ones(2), "mask.sum"),
        ]:
            with self.assertRaisesRegex(sgang.Error, cause):
                run.backward(loss, count)
        with self.assertRaisesRegex(RuntimeError, "without run.backward"):
            list(run.steps(2))

    def test_zzz_sigterm_saves_and_spares_the_loaders_workers(self):
        """Last, since the request to stop stays."""
        model, optimizer = fresh()
        loader = data.DataLoader(Samples(160), 8, num_workers=1)
        run = sgang.Run(model, optimizer, loader, checkpoint="stopped.ckpt")
        evaluation = iter(data.DataLoader(Samples(160), 8, num_workers=1))
        next(evaluation)
        with self.assertRaises(SystemExit) as ending:
            for batch in run.steps(99):
                if run.step == 3:
                    # From another process, as Slurm's is.
                    children = [each.pid for each in torch.multiprocessing.active_children()]
                    assert len(children) == 2
                    os.system(
                        f"kill -s {signal.SIGTERM:d} {os.getpid()} {children[0]} {children[1]}"
                    )
                    assert len(list(evaluation)) == 19
                train(run, model, optimizer, [batch])
        assert (ending.exception.code, run.step) == (75, 4)


unittest.main()
