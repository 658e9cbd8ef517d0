"""Runs one script in plain PyTorch and as a job, for the tests that compare the two.

A script is a function that takes the class of its loop, and returns what it has trained.
"""

import importlib
import json
import os
import signal
import tempfile
import unittest
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgang
from harness.supervisor import Supervisor

# What sgang and PyTorch import on first use, once for all of the forks.
importlib.import_module("sgang._run")
torch.set_num_threads(1)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1).step()
torch.ones(1, requires_grad=True).backward(torch.ones(1))


class Plain:
    """sgang.Run's names for a loop of plain PyTorch."""

    stepping = True

    def __init__(self, model, optimizer, loader, *others):
        self.loader, self.step, self.epoch = loader, 0, 0

    def epochs(self, count):
        for self.epoch in range(count):
            yield self.epoch

    def steps(self, count):
        for _ in self.epochs(count):
            for batch in self:
                if self.step == count:
                    return
                yield batch

    def __iter__(self):
        for batch in self.loader:
            self.counted = False
            yield batch

    def backward(self, loss, count=None, **options):
        loss.backward(**options)
        self.step += not self.counted
        self.loss, self.counted = loss.sum().item(), True

    def finish(self):
        pass


def in_job():
    return "SGANG_MEMBER" in os.environ


def once(name):
    """True for one caller in all the jobs of a directory, and never in plain PyTorch."""
    try:
        return in_job() and not os.mkdir(f"once-{name}")
    except FileExistsError:
        return False


def die(name="death", rank=None):
    if in_job() and sgang.rank() == (sgang.size() - 1 if rank is None else rank) and once(name):
        os.kill(os.getpid(), signal.SIGKILL)


def note(event, **more):
    if in_job():
        with open("events", "a") as file:
            file.write(json.dumps({"event": event, **more}) + "\n")


def small(samples=48, batch=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    return model, DataLoader(TensorDataset(torch.randn(samples, 4), torch.randn(samples, 1)), batch)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


class Scenario(unittest.TestCase):
    def setUp(self):
        self.start_afresh()

    def start_afresh(self):
        self.directory = Path(tempfile.mkdtemp(dir="."))

    def job(self, script, ranks=2, **options):
        def program():
            trained = script(sgang.Run)
            torch.save(trained and trained.state_dict(), f"trained-{sgang.rank()}.pt")

        for path in self.directory.glob("trained-*.pt"):
            path.unlink()
        return Supervisor(program, self.directory, ranks, timeout=60, **options).run()

    def train(self, script, ranks=2, deaths=None, **options):
        """The weights, which are the same on every rank."""
        outcome = self.job(script, ranks, **options)
        assert outcome.state == "succeeded", outcome
        killed = list(outcome.exits.values()).count(-signal.SIGKILL)
        assert deaths in (None, killed), outcome
        first, *others = map(torch.load, sorted(self.directory.glob("trained-*.pt")))
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        return first

    def assert_plain(self, script, weights):
        torch.testing.assert_close(weights, script(Plain).state_dict(), rtol=1e-4, atol=1e-5)

    def assert_as_plain(self, script, deaths=1):
        """With a replacement, and with a survivor that has several parts of each batch."""
        for options in ({"ranks": 2}, {"ranks": 3, "shards": 4, "least": 1, "replace": False}):
            with self.subTest(**options):
                self.start_afresh()
                self.assert_plain(script, self.train(script, deaths=deaths, **options))

    def assert_refused(self, script, cause, **options):
        outcome = self.job(script, **options)
        assert outcome.state == "failed", outcome
        self.assertRegex(outcome.reason + outcome.log, cause)
        return outcome

    def noted(self, event):
        path = self.directory / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return [each for each in map(json.loads, lines) if each["event"] == event]

    def saved(self):
        manifests = self.directory.glob("checkpoints/step-*/manifest.json")
        return sorted(int(each.parent.name[5:14]) for each in manifests)
