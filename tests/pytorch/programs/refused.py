"""Loops that cannot end as in plain PyTorch raise before their first wrong update."""

import functools
import math
import os
import types
import unittest

import torch
import torch.nn.utils.prune
from scenario import Scenario, loss_of, note, small
from torch import nn, optim
from torch.optim import lr_scheduler

import sgang


class Refused(Scenario):
    def refuse(self, body, cause, updates, before=lambda optimizer: (), **options):
        """`updates` is the most times that the weights may change."""

        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader, *before(optimizer))
            own = {}
            for number, batch in enumerate(run.steps(20), 1):
                was = model[2].bias.item()

                def backward(batch=batch):
                    run.backward(loss_of(model, batch))

                names = {"model": model, "optimizer": optimizer, "own": own, "batch": batch}
                body(types.SimpleNamespace(number=number, backward=backward, **names))
                if model[2].bias.item() != was and sgang.rank() == 0:
                    note("update")

        self.start_afresh()
        # No restart is tried, however many are allowed.
        outcome = self.assert_refused(script, cause, restarts=3, **options)
        self.assertRegex(outcome.reason, cause)
        assert len(outcome.generations) == 1, outcome
        assert len(self.noted("update")) <= updates, outcome

    def test_accumulation_by_hand(self):
        def body(at):
            at.backward()
            if at.number % 2 == 0:
                at.optimizer.step()
                at.optimizer.zero_grad()

        self.refuse(body, "accumulate=N", 0)
        self.refuse(body, "accumulate=N", 0, shards=4)

    def test_gradients_that_are_never_zeroed(self):
        self.refuse(lambda at: (at.backward(), at.optimizer.step()), "never zeroed", 1)

    def test_a_backward_pass_that_was_left_as_it_is(self):
        def body(at):
            loss_of(at.model, at.batch).backward()
            at.optimizer.step()

        self.refuse(body, "replace loss.backward", 0)

    def test_a_closure(self):
        self.refuse(lambda at: at.optimizer.step(at.backward), "no closure", 0)

    def test_objects_that_were_not_given(self):
        makers = {
            "StepLR": lambda at: lr_scheduler.StepLR(at.optimizer, 1),
            "ReduceLROnPlateau": lambda at: lr_scheduler.ReduceLROnPlateau(at.optimizer),
            "Adam": lambda at: optim.Adam(at.model.parameters()),
        }
        for name, make in makers.items():

            def body(at, make=make):
                usual(at)
                if at.own:
                    at.own["late"].step(None)
                if at.number == 2:
                    at.own["late"] = make(at)

            self.refuse(body, f"a {name} that sgang.Run was not given", 2)

    def test_a_teacher_or_a_schedule_of_the_scripts_own_that_was_not_given(self):
        teachers = []

        def body(at):
            usual(at)
            teachers[0].weight.data.lerp_(at.model[0].weight.data, 0.1)

        self.refuse(
            body, "changes a model in each step", 2, lambda _: [teachers.append(nn.Linear(4, 6))]
        )

        class Noam:
            def __init__(self, optimizer):
                self.inner = optimizer

        model, loader = small()
        schedule = Noam(optim.SGD(model.parameters(), 0.1))
        with self.assertRaisesRegex(TypeError, r"a Noam .* with state_dict\(\)"):
            sgang.Run(model, schedule.inner, loader)

    def test_a_change_by_hand_that_begins_late(self):
        def body(at):
            usual(at)
            if at.number > 20:
                at.model[0].weight.data *= 0.9

        self.refuse(body, "under `if run.stepping:`", 5, shards=4, ranks=1)

    def test_lines_between_epochs(self):
        def prune(model, *_):
            nn.utils.prune.random_unstructured(model[0], "weight", 0.5)

        for between, cause in [
            (lambda _, optimizer, __: optimizer.step(), "after the loop over batches"),
            (lambda _, __, run: next(iter(run)), "twice in an epoch"),
            (prune, "made or replaced since"),
        ]:

            def script(loop, between=between):
                model, loader = small()
                optimizer = optim.SGD(model.parameters(), 0.1)
                run = loop(model, optimizer, loader)
                for _ in run.epochs(2):
                    for batch in run:
                        optimizer.zero_grad()
                        run.backward(loss_of(model, batch))
                    between(model, optimizer, run)

            self.start_afresh()
            self.assert_refused(script, cause)

    def test_an_embedding_that_changes_as_it_is_read(self):
        model = nn.Embedding(2, 2, max_norm=1)
        with self.assertRaisesRegex(TypeError, "max_norm"):
            sgang.Run(model, optim.SGD(model.parameters(), 0.1), small()[1])

    def test_a_second_scheduler_that_was_not_given(self):
        model, loader = small()
        optimizer = optim.SGD(model.parameters(), 0.1)
        inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
        given = lr_scheduler.SequentialLR(optimizer, inner, [2])
        self.train(lambda loop: loop(model, optimizer, loader, given).finish())
        _other = lr_scheduler.ReduceLROnPlateau(optimizer)
        with self.assertRaisesRegex(TypeError, "ReduceLROnPlateau that sgang.Run was not given"):
            sgang.Run(model, optimizer, loader, given)

    def test_a_layer_that_is_made_later(self):
        def body(at):
            at.optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})

        self.refuse(body, "made or replaced since", 0)

    def test_ranks_that_part_ways(self):
        def rate(at):
            at.optimizer.param_groups[0]["lr"] = 0.1 + sgang.rank()
            usual(at)

        def skips(at):
            at.optimizer.zero_grad()
            at.backward()
            if sgang.rank() == 0:
                at.optimizer.step()

        def weights(at):
            at.model[0].weight.data += at.batch[0].mean()
            usual(at)

        self.refuse(rate, "learning rates differ", 0)
        self.refuse(skips, "not made the same calls", 1)
        # Each parameter is looked at in its turn.
        self.refuse(weights, "weights differ", 4)

    def test_clipping_a_gradient_that_grows_for_ever(self):
        def body(at):
            usual(at)
            nn.utils.clip_grad_norm_(at.model.parameters(), 1)

        def only_the_last_layer(optimizer):
            del optimizer.param_groups[0]["params"][:2]
            return ()

        self.refuse(body, "parameter that no optimizer has", 1, only_the_last_layer)

    def test_a_sharded_or_wrapped_model(self):
        def script(loop, wrap):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            model, loader = small()
            model, optimizer = wrap(model)
            loop(model, optimizer or optim.SGD(model.parameters(), 0.1), loader)

        def zero(model):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return model, ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=0.1)

        def fsdp2(model):
            from torch.distributed.fsdp import fully_shard

            fully_shard(model[0], mesh=torch.distributed.init_device_mesh("cpu", (1,)))
            return model, None

        def inner_ddp(model):
            return nn.Sequential(nn.parallel.DistributedDataParallel(model)), None

        causes = {zero: "is sharded", inner_ddp: "sums the gradients itself"}
        causes |= {fsdp2: "is sharded"} if torch.__version__ >= "2.6" else {}
        for wrap, cause in causes.items():
            self.start_afresh()
            self.assert_refused(functools.partial(script, wrap=wrap), cause, ranks=1)


class NotFinite(Scenario):
    def script(self, loop, skips=False, until=14):
        model, loader = small(samples=14 * 8)
        loader.dataset.tensors[0][8 * 8 + 7] = float("nan")
        optimizer = optim.SGD(model.parameters(), 0.1)
        run = loop(model, optimizer, loader)
        for batch in run.steps(until):
            optimizer.zero_grad()
            run.backward(loss_of(model, batch) * (1 if run.step < 14 else float("nan")))
            if not skips or math.isfinite(run.loss):
                optimizer.step()
        return model

    def test_the_job_fails_at_once_and_names_the_step(self):
        outcome = self.assert_refused(self.script, "not finite", every=2, restarts=3)
        assert "the loss of step 9 is not finite" in outcome.reason
        assert len(outcome.generations) == 1
        # No finite loss has followed that of step 8.
        assert self.saved() == [2, 4, 6]

    def test_so_it_does_if_a_scaler_is_off_or_the_script_raises_first(self):
        def unscaled(model, optimizer, scaler):
            scaler.step(optimizer)

        def clipped(model, optimizer, _):
            nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

        for update in (unscaled, clipped):

            def script(loop, update=update):
                model, loader = small()
                optimizer = optim.SGD(model.parameters(), 0.1)
                run = loop(
                    model, optimizer, loader, scaler := torch.cuda.amp.GradScaler(enabled=False)
                )
                for batch in run.steps(5):
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch) * (math.nan if run.step == 2 else 1))
                    update(model, optimizer, scaler)

            self.start_afresh()
            outcome = self.assert_refused(script, "not finite", restarts=3)
            assert "the loss of step 3 is not finite" in outcome.reason

    def test_the_script_may_skip_that_step(self):
        script = functools.partial(self.script, skips=True)
        self.assert_plain(script, self.train(script))

    def test_but_not_every_step(self):
        script = functools.partial(self.script, skips=True, until=999)
        self.assert_refused(script, "loss of step 15 is not finite, nor of any step since", every=3)
        assert self.saved()[-1] == 12


def usual(at):
    at.optimizer.zero_grad()
    at.backward()
    at.optimizer.step()


unittest.main()
