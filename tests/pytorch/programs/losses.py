"""What a Run must not lose: steps to an outage, or to a script that leaves its loop early."""

import errno
import os
import re
import threading
import time
import unittest
from pathlib import Path

from scenario import Scenario, loss_of, once, small
from torch import optim
from torch.utils.data import DataLoader, Dataset


class Flaky(Dataset):
    """In a job, two of its samples fail once each."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index in (9, 30) and once(f"sample-{index}"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return self.samples[index]


def training(steps, workers=None, before=lambda run: False, after=lambda run: False):
    """The loop is left when `before` or `after` a step gives true."""

    def script(loop):
        model, loader = small()
        if workers is not None:
            loader = DataLoader(Flaky(loader.dataset), 8, num_workers=workers)
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9)
        run = loop(model, optimizer, loader)
        for batch in run.steps(steps):
            if before(run):
                break
            optimizer.zero_grad()
            run.backward(loss_of(model, batch))
            optimizer.step()
            if after(run):
                break
        return model

    return script


class Losses(Scenario):
    def test_a_batch_that_fails_to_load_is_loaded_again(self):
        for workers in (0, 1):
            with self.subTest(workers=workers):
                self.start_afresh()
                script = training(8, workers)
                self.assert_plain(script, self.train(script))
                assert len(list(self.directory.glob("once-sample-*"))) == 2

    def test_the_last_checkpoint_waits_for_its_directory(self):
        def take_away(run):
            if run.step == 4:
                Path("checkpoints").rename("away")
                threading.Thread(target=bring_back, daemon=True).start()

        def bring_back():
            while not re.search("step-.*trying again", Path("ranks.log").read_text()):
                time.sleep(0.01)
            Path("away").rename("checkpoints")

        outcome = self.job(training(4, after=take_away), 1)
        assert (outcome.state, self.saved()) == ("succeeded", [4]), outcome

    def test_a_script_that_breaks_out_without_finishing_has_its_last_step_saved(self):
        for place in ("before", "after"):
            with self.subTest(place):
                self.start_afresh()
                self.train(training(9, **{place: lambda run: run.step == 3}))
                assert self.saved() == [3]
                self.assert_plain(training(5), self.train(training(5)))

    def test_fewer_steps_than_the_checkpoint_has_are_refused(self):
        self.train(training(4))
        self.assert_refused(training(3), "asks for 3 steps, and its checkpoint is past that")


unittest.main()
