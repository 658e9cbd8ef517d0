"""The C API when rank 0 is a replacement with no state, from scripts on programs/counter.py."""

import os
import sys
import textwrap
from pathlib import Path

from harness.paths import BUILD
from harness.supervisor import Supervisor

START = """
from counter import *
from math import nan
member = int(os.environ["SGANG_MEMBER"])
die = lambda: os.kill(os.getpid(), 9)
"""
ENVIRONMENT = {
    "SGANG_LIBRARY": str(BUILD.absolute() / "lib/libsgang.so"),
    "PYTHONPATH": str(Path(__file__).parent.absolute() / "programs"),
    "PYTHONDONTWRITEBYTECODE": "1",
    "SGANG_OUTAGE_SECONDS": "0",
}


def run_job(directory, text, **options):
    argv = [sys.executable, "-c", START + textwrap.dedent(text)]
    job = Supervisor(lambda: os.execv(argv[0], argv), directory, environment=ENVIRONMENT, **options)
    return job.run()


def saved_steps(directory):
    found = directory.glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name[5:14]) for path in found)


def test_the_others_wait_for_rank_0_which_then_reports_and_saves(tmp_path):
    text = """
        run = Counter().join()
        while run.progress()[0] < 6:
            assert rank() == (member - 1) % 3
            if member == 1 and run.progress()[0] == 3:
                die()
            run.steps(1)
        run.finish()
        assert (run.values[0], run.loads) == (6, ["peer"] * (member != 1))
        """
    outcome = run_job(tmp_path, text, ranks=3, least=2, every=100)
    assert (outcome.state, outcome.generations) == ("succeeded", [[1, 2, 3], [4, 2, 3]]), outcome
    assert (4, {"type": "saved", "step": 6, "loop": None}) in outcome.messages
    assert outcome.said("stepped")[-1]["step"] == 6


def test_a_new_rank_0_knows_that_the_last_loss_was_bad(tmp_path):
    text = """
        run = Counter().join()
        if member == 3:
            run.pause(), run.call("run_abandon"), run.close()
            sys.exit()
        run.steps(8), run.steps(1, loss=nan)
        wait_for(lambda: "6" in run.saved())
        if member == 1:
            die()
        run.steps(1)
        """
    outcome = run_job(tmp_path, text, ranks=2, every=2)
    assert outcome.state == "succeeded", outcome
    assert saved_steps(tmp_path) == [2, 4, 6, 9]


def test_a_new_rank_0_completes_the_step_that_the_last_one_did_not(tmp_path):
    first = """
        run = Counter().join()
        run.steps(2), run.update(), run.pause(in_step=True), run.call("run_abandon"), run.close()
        """
    assert run_job(tmp_path, first, every=100).state == "succeeded"
    second = """
        run = Counter().join()
        if member == 1:
            die()
        while run.values[0] == 3:
            run.values[0] += 0.5 * (rank() == 0)
            check(run.call("run_complete"))
        run.finish()
        assert run.values[0] == 3.5
        """
    outcome = run_job(tmp_path, second, ranks=2, every=100)
    assert (outcome.state, outcome.generations) == ("succeeded", [[1, 2], [3, 2]]), outcome


def test_a_replacement_that_finds_the_checkpoints_gone_fails_the_job(tmp_path):
    def remove_and_kill(job, member, message):
        if message["type"] == "saved":
            (tmp_path / "checkpoints").rename(tmp_path / "away")
            job.kill(member)

    text = """
        run = Counter().join()
        assert member == 1
        run.steps(3), run.pause(), library.sgang_request_save()
        time.sleep(600)
        """
    outcome = run_job(tmp_path, text, every=100, listener=remove_and_kill)
    assert outcome.state == "failed"
    assert f"has saved step 3 in {tmp_path}/checkpoints" in outcome.reason, outcome
