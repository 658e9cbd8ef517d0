"""What signals do to a script that uses sgang, and to its children."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

import torch
from scenario import Scenario, loss_of, note, small
from torch import optim
from torch.utils.data import DataLoader

import sgang
from harness.paths import BUILD


def train(in_step, steps=10**6, **keys):
    model, loader = small()
    optimizer = optim.SGD(model.parameters(), 0.1)
    run = sgang.Run(model, optimizer, loader, **keys)
    for batch in run.steps(steps):
        optimizer.zero_grad()
        run.backward(loss_of(model, batch))
        optimizer.step()
        in_step(run)


def signal_and_await_save(number):
    def in_step(run):
        if run.step == 3 and sgang.rank() == sgang.size() - 1:
            signal.raise_signal(number)
        saved = len(list(Path().glob("checkpoints/step-*/manifest.json")))
        if sgang.size() == 1 and saved:
            sys.exit(42)

    return in_step


def ends_when_told():
    child = subprocess.Popen(["sleep", "600"])
    child.terminate()
    return child.wait(30)


class Ending(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return ends_when_told()


class Signalled(Scenario):
    def under_srun(self, script, **variables):
        """Gives the exit status of a process that has no supervisor."""

        def main():
            os.chdir(self.directory)
            os.environ.update(SLURM_JOB_ID="1", **variables)
            script()

        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        process.join()
        return process.exitcode

    def test_usr1_to_one_rank_saves_and_the_run_goes_on(self):
        in_step = signal_and_await_save(signal.SIGUSR1)
        outcome = self.job(lambda _: train(in_step, 9))
        assert (outcome.state, self.saved()) == ("succeeded", [4, 9]), outcome

    def test_a_script_that_sits_out_sigterm_saves_and_is_left_to_slurm(self):
        def script():
            signal.signal(signal.SIGTERM, lambda *_: Path("heard").touch())
            train(signal_and_await_save(signal.SIGTERM), checkpoint="checkpoints", every=10**6)

        assert (self.under_srun(script), self.saved()) == (42, [4])
        assert (self.directory / "heard").exists()

    def test_a_handler_that_exits_waits_for_the_save(self):
        for number in (signal.SIGTERM, signal.SIGUSR2):

            def script(number=number):
                signal.signal(number, lambda *_: sys.exit(7))
                train(signal_and_await_save(number), checkpoint="checkpoints", every=10**6)

            self.start_afresh()
            assert (self.under_srun(script), self.saved()) == (7, [4])

    def test_the_jobs_own_warning_stops_a_run(self):
        for name in ("INT", "USR1"):
            self.start_afresh()
            in_step = signal_and_await_save(signal.Signals["SIG" + name])
            status = self.under_srun(
                lambda in_step=in_step: train(in_step, every=10**6),
                SGANG_CHECKPOINT_DIR="checkpoints",
                SGANG_AGENT_SOCKET="/dev/null",
                SGANG_RESTART_SIGNAL=name,
            )
            assert (status, self.saved()) == (75, [4])

    def test_children_end_when_their_parent_says_so(self):
        def in_step(_):
            child = multiprocessing.Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join(30)
            with multiprocessing.Pool(1) as pool:
                in_pool = pool.apply(ends_when_told)
            (in_loader,) = DataLoader(Ending(), None, num_workers=1)
            note("ended", statuses=[child.exitcode, ends_when_told(), in_pool, in_loader])

        outcome = self.job(lambda _: train(in_step, 1), ranks=1)
        assert self.noted("ended")[0]["statuses"] == [-signal.SIGTERM] * 4, outcome

    def test_loading_the_library_takes_no_handler(self):
        script = f"""if True:
            import ctypes, faulthandler, signal
            signal.signal(signal.SIGHUP, lambda *_: print("hung up", flush=True))
            faulthandler.enable()
            ctypes.CDLL("{BUILD}/lib/libsgang.so.1")
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGFPE)"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert (done.stdout, done.stderr[:18]) == ("hung up\n", "Fatal Python error"), done


if __name__ == "__main__":
    unittest.main()
