"""An evaluation holds up no checkpoint, and a stop during one loses no step."""

import copy
import multiprocessing
import os
import signal
import threading
import time
import unittest
from pathlib import Path

import torch
from scenario import Scenario, in_job, loss_of, note, once, small
from torch import nn, optim
from torch.utils.data import DataLoader

import sgang


def evaluate(model, endless=False):
    """The first job's never ends."""
    with torch.no_grad():
        score = model(torch.ones(1, 4)).item()
        while endless and in_job() and not Path("again").exists():
            Path("evaluating").touch()
            model(torch.ones(1, 4))
            time.sleep(0.01)
    return score


def script_with_evaluation(where):
    def script(loop):
        model, loader = small()
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
        each_step = optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        after_evaluation = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        own = {"scores": []}
        run = loop([model], optimizer, loader, average, each_step, after_evaluation, own)
        for _ in run.epochs(3):
            for batch in run:
                optimizer.param_groups[0]["momentum"] *= 0.99
                if where == "before a pass" and run.step == 8:
                    evaluate(model, endless=True)
                optimizer.zero_grad()
                run.backward(loss_of(model, batch) * (1 + model[1].training))
                was = model[2].bias.item()
                optimizer.step()
                if model[2].bias.item() != was and (not in_job() or sgang.rank() == 0):
                    note("update", step=run.step)
                each_step.step()
                for kept, live in zip(average.parameters(), model.parameters(), strict=True):
                    kept.data.lerp_(live.data, 0.3)
                if run.stepping and run.step % 4 == 0 and where == "in a pass":
                    if not in_job() or sgang.rank() == 0:
                        model.eval()
                        own["scores"].append(evaluate(average, endless=run.step == 8))
                        model.train()
                    after_evaluation.step()
                if run.stepping and run.step % 4 == 0 and where == "after a break":
                    break
            if where != "in a pass":
                after_evaluation.step()
                own["scores"].append(evaluate(average, endless=run.step in (8, 12)))
        scores = nn.Module()
        scores.register_buffer("scores", torch.tensor(own["scores"]))
        if in_job():
            sgang.broadcast_(scores.scores.resize_(sgang.broadcast_object(len(own["scores"]))), 0)
        return nn.ModuleList([model, average, scores])

    return script


class Evaluations(Scenario):
    def interrupt(self, script, step, stop, **options):
        """Kills every rank once that step is saved, which only the evaluation can have let be."""

        def listener(supervisor, _, message):
            if stop and message["type"] == "joined" and not watcher:
                watcher.append(threading.Thread(target=stop_in_evaluation, args=[supervisor]))
                watcher[0].start()
            if message["type"] == "saved" and message["step"] == step:
                supervisor._end("stopped", "killed")

        def stop_in_evaluation(supervisor):
            while supervisor._live and not (self.directory / "evaluating").exists():
                time.sleep(0.01)
            supervisor.stop()

        watcher = []
        outcome = self.job(script, listener=listener, **options)
        for thread in watcher:
            thread.join()
        assert outcome.reason == "killed", outcome
        (self.directory / "again").touch()

    def test_a_checkpoint_that_is_due_or_a_stop(self):
        places = {"between epochs": 12, "in a pass": 8, "before a pass": 8, "after a break": 8}
        for where, step in places.items():
            for options in (
                {"stop": True, "every": 1000},
                {"stop": False, "every": 4, "shards": 4},
            ):
                with self.subTest(where=where, **options):
                    self.start_afresh()
                    self.interrupt(script := script_with_evaluation(where), step, **options)
                    weights = self.train(script, ranks=3, shards=options.get("shards", 0))
                    self.assert_plain(script, weights)
                    updates = [each["step"] for each in self.noted("update")]
                    assert updates == list(range(1, updates[-1] + 1))

    def test_a_script_that_averages_over_an_epoch_has_a_step_to_count(self):
        for reads_loss in (True, False):

            def script(loop, reads_loss=reads_loss):
                model, loader = small()
                optimizer = optim.SGD(model.parameters(), 0.1)
                run = loop(model, optimizer, loader)
                for _ in run.epochs(2):
                    losses = []
                    for batch in run:
                        optimizer.zero_grad()
                        run.backward(loss := loss_of(model, batch))
                        optimizer.step()
                        if run.stepping:
                            losses.append(run.loss if reads_loss else loss.item())
                    note("mean", loss=sum(losses) / len(losses))
                    evaluate(model, endless=True)
                return model

            self.start_afresh()
            self.interrupt(script, 6, stop=True)
            self.assert_plain(script, self.train(script, ranks=1, restarts=int(not reads_loss)))

    def test_weights_that_were_swapped_for_an_evaluation_are_not_saved(self):
        def script(loop):
            model, loader = small()
            model[2].requires_grad_(False)
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for batch in run.steps(6):
                optimizer.zero_grad()
                run.backward(loss_of(model, batch))
                optimizer.step()
                if run.step == 3 and once("swap"):
                    model.load_state_dict(small()[0].state_dict())
                    for _ in range(2):
                        evaluate(model)
                        time.sleep(0.6)
                    raise OSError("the evaluation has failed")
            return model

        self.assert_plain(script, self.train(script, ranks=1, restarts=1))


def terminate_all():
    """From another process, as Slurm does."""
    children = [str(each.pid) for each in multiprocessing.active_children()]
    os.system(f"kill -s {signal.SIGTERM:d} {' '.join(children)} {os.getpid()}")


class Workers(Scenario):
    def stopped(self, before, in_pass, after_epoch):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            validation = before()
            run = loop(model, optimizer, loader)
            for _ in run.epochs(10**6):
                for batch in run:
                    in_pass(run, validation)
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch))
                    optimizer.step()
                    note("step", step=run.step)
                after_epoch(validation)

        outcome = self.job(script, ranks=1)
        assert self.saved()[-1] == self.noted("step")[-1]["step"], outcome
        return outcome

    def unshielded(self):
        """As one that starts before sgang is imported."""
        loader = DataLoader(torch.ones(8, 4), 4, num_workers=1, persistent_workers=True)
        assert len(list(loader)) == 2
        return loader

    def test_an_idle_worker_may_die(self):
        def in_pass(run, _):
            if run.step == 3:
                worker = multiprocessing.active_children()[0]
                terminate_all()
                os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

        assert self.stopped(self.unshielded, in_pass, id).exits == {1: 75}

    def test_an_evaluation_may_fail_for_its_workers_death(self):
        def after_epoch(loader):
            worker = multiprocessing.active_children()[0]
            terminate_all()
            worker.join()
            loader.timeout = loader._iterator._timeout = 0.1
            list(loader)

        assert self.stopped(self.unshielded, lambda *_: None, after_epoch).exits == {1: 1}

    def test_a_spawned_worker_lives(self):
        def after_epoch(_):
            if once("evaluation"):
                context = {"num_workers": 1, "multiprocessing_context": "spawn"}
                batches = iter(DataLoader(range(80), 4, **context))
                next(batches)
                terminate_all()
                assert len(list(batches)) == 19

        assert self.stopped(list, lambda *_: None, after_epoch).exits == {1: 75}


if __name__ == "__main__":
    unittest.main()
