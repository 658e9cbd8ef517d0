"""What a script reads of its position: run.stepping, step, loss and epoch, and its rank."""

import collections
import itertools
import math
import os
import time
import unittest
from pathlib import Path

from scenario import Scenario, die, in_job, loss_of, note, once, small
from torch import optim

import sgang


class Stepping(Scenario):
    def script(self, backwards, accumulate):
        def script(loop):
            # The last batch has one sample, and so nothing for most ranks.
            model, loader = small(samples=33)
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader, accumulate=accumulate)
            for epoch in run.epochs(2):
                note("top", epoch=run.epoch - epoch, stepping=run.stepping == (run.step > 0))
                for batch in run:
                    before = {"step": run.step, "stepping": run.stepping, "loss": run.loss}
                    if run.step == 2:
                        die()
                    for _ in range(backwards):
                        optimizer.zero_grad()
                        run.backward(loss_of(model, batch))
                        optimizer.step()
                    after = {"step": run.step, "stepping": run.stepping, "loss": run.loss}
                    note("pass", pid=os.getpid(), before=before, after=after)

        return script

    def test_before_backward_they_are_right(self):
        jobs = {"ranks": 2}, {"ranks": 3, "shards": 4, "least": 1, "replace": False}
        for backwards, accumulate, job in itertools.product((1, 2), (1, 3), jobs):
            with self.subTest(backwards=backwards, accumulate=accumulate, **job):
                self.start_afresh()
                self.train(self.script(backwards, accumulate), deaths=1, **job)
                passes = self.noted("pass")
                stepped = [each["after"] for each in passes if each["after"]["stepping"]]
                losses = {each["step"]: each["loss"] for each in stepped}
                assert sorted(losses) == list(range(1, 1 + 2 * math.ceil(5 / accumulate)))
                wrong = collections.Counter()
                for each in passes:
                    before, after = each["before"], each["after"]
                    assert after["step"] == before["step"] + after["stepping"], each
                    assert not before["step"] or before["loss"] == losses[before["step"]], each
                    if before["stepping"] != after["stepping"]:
                        # Only the pass that the death has broken.
                        assert (before["step"], before["stepping"]) == (2, True), each
                        wrong[each["pid"]] += 1
                assert set(wrong.values()) <= {1}
                assert all(each["stepping"] and not each["epoch"] for each in self.noted("top"))

    def test_where_it_cannot_be_known_the_script_is_told(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader, accumulate=2)
            for batch in run.steps(3):
                for _ in range(2 if run.stepping or not run.step else 1):
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch))
                    optimizer.step()

        self.assert_refused(script, "run.stepping was read before run.backward", ranks=1)

    def test_a_rank_that_catches_up_into_the_next_epoch_is_still_in_its_own(self):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.1)
            run = loop(model, optimizer, loader)
            for epoch in run.epochs(2):
                for batch in run:
                    optimizer.zero_grad()
                    # Rank 1 drops the epoch's last sum, as if it had not arrived before the death.
                    if run.step == 5 and sgang.rank() == 1 and once("behind"):
                        drop_next_sum(run._step._sums)
                    if run.step == 6 and sgang.rank() == 0:
                        Path("ahead").touch()
                    if run.step == 6 and sgang.rank() == 2:
                        while not Path("ahead").exists():
                            time.sleep(0.01)
                        die()
                    run.backward(loss_of(model, batch))
                    optimizer.step()
                note("end", wrong=run.epoch - epoch, step=run.step)

        def drop_next_sum(sums):
            def finish():
                del sums.finish
                sums.finish()

            sums.finish = finish

        outcome = self.job(script, ranks=3)
        assert outcome.state == "succeeded", outcome
        assert "caught up from step 5 to 6" in outcome.log, outcome
        assert not any(each["wrong"] for each in self.noted("end"))


class Numbers(Scenario):
    def script(self, victim, death):
        def script(loop):
            model, loader = small()
            optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
            run = loop(model, optimizer, loader)
            first_rank = sgang.rank() if in_job() else None
            if first_rank == 0:
                tracker = note
            for epoch in run.epochs(2):
                for batch in run:
                    if run.step == death:
                        die(rank=victim)
                    optimizer.zero_grad()
                    run.backward(loss_of(model, batch), count=len(batch[0]))
                    optimizer.step()
                    if in_job():
                        assert sgang.rank() < sgang.size()
                        note("rank", was=first_rank, now=sgang.rank())
                        if run.stepping and sgang.rank() == 0:
                            tracker("logged", step=run.step)
                if death == f"after epoch {epoch}":
                    die(rank=victim)
            return model

        return script

    def test_what_rank_0_alone_has_set_up_is_there_after_its_death(self):
        deaths = 0, 6, 10, "after epoch 0", "after epoch 1"
        for death, least in itertools.product(deaths, (None, 1)):
            with self.subTest(death=death, least=least):
                self.start_afresh()
                script = self.script(0, death)
                self.assert_plain(script, self.train(script, ranks=3, deaths=1, least=least))
                assert [each["step"] for each in self.noted("logged")] == list(range(1, 13))
                assert all(each["was"] == each["now"] for each in self.noted("rank"))

    def test_only_the_last_rank_moves_to_fill_a_hole(self):
        script = self.script(1, 4)
        self.assert_plain(script, self.train(script, ranks=4, deaths=1, least=1, replace=False))
        moves = {(each["was"], each["now"]) for each in self.noted("rank")}
        assert {move for move in moves if move[0] != move[1]} == {(3, 1)}


if __name__ == "__main__":
    unittest.main()
