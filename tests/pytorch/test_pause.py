"""Pauses, bad losses and failures in the C API, from small scripts on programs/counter.py."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from harness.paths import BUILD

LIBRARY = {"SGANG_LIBRARY": str(BUILD / "lib/libsgang.so")}
TWO = {"worker": {"replicas": 2}}


def script(place, text):
    shutil.copy(Path(__file__).parent / "programs/counter.py", place.path)
    start = "from counter import *\nfrom math import nan\nHERE = {'checkpoint.dir': 'job.ckpt'}\n"
    (place.path / "script.py").write_text(start + textwrap.dedent(text))
    return [sys.executable, "script.py"]


def alone(workspace, text, status=0):
    return workspace.run(*script(workspace, text), env=LIBRARY, status=status)


def job(cluster, text, checkpoint, roles=TWO, **sections):
    return cluster.write_job(
        roles=roles,
        command=script(cluster, text),
        checkpoint={"dir": "job.ckpt", **checkpoint},
        env=LIBRARY,
        **sections,
    )


def test_a_program_reads_its_settings_and_refuses_without_displacing(workspace):
    alone(
        workspace,
        """
        first = Counter({**HERE, "setting.rate": "0.1"}).join()
        assert (first.get("accept_changes"), first.get("source")) == ("1", "")
        assert first.get("checkpoint.dir") == os.path.abspath("job.ckpt")
        assert first.call("run_get", b"nonsense", byref(c_char_p())) == BAD_INPUT
        first.steps(2), first.finish()

        refusing = Counter(HERE, on_load=lambda _: 1)
        for call in ("run_join", "step_begin", "run_finish"):
            assert refusing.call(call) == BAD_INPUT
        assert Counter(HERE, size=2).call("run_join") == BAD_INPUT
        assert os.listdir("job.ckpt/claims") == ["000000001"]

        seen = []
        look = lambda run: seen.extend([run.get("stored.rate"), run.get("stored.other")])
        wider = Counter({**HERE, "program_checks_shapes": 1}, size=2, on_load=look).join()
        assert (seen, wider.loads, wider.get("stored.rate")) == (["0.1", ""], ["checkpoint"], "")

        # A checkpoint that is published before the claim is the one to go on from.
        def overtake(run):
            if len(run.loads) == 1:
                wider.steps(1), wider.finish()
        late = Counter({**HERE, "program_checks_shapes": 1}, on_load=overtake).join()
        assert (len(late.loads), late.values[0], late.progress()) == (2, 3, (3, 30))
        """,
    )


def test_a_due_checkpoint_is_saved_in_a_long_pause_and_replaced_later(workspace):
    alone(
        workspace,
        """
        run = Counter({**HERE, "checkpoint.every": 2}).join()
        run.steps(3), run.update(), run.pause(in_step=True)
        run.values[0] = 100
        wait_for(lambda: "4.in-step" in run.saved())
        run.commit(), run.steps(2), run.pause()
        wait_for(lambda: "6.early" in run.saved())
        run.values[0] = 200
        run.finish()
        assert run.saved() == ["2", "4", "6"], run.saved()
        assert Counter(HERE).join().values[0] == 200
        """,
    )
    assert workspace.saved_steps() == [2, 4, 6]


def test_short_pauses_cost_one_copy_each_and_nothing_else(workspace):
    alone(
        workspace,
        """
        run = Counter(HERE).join()
        saves = run.saves
        run.pause()
        assert run.saves == saves
        for _ in range(200):
            run.steps(1), run.pause()
        assert run.saves == saves + 200
        assert run.call("run_pause", 1, c_uint64(10)) == BAD_INPUT
        run.call("run_unpause"), run.close()
        assert sorted(os.listdir("job.ckpt")) == ["claims", "events"]
        """,
    )


@pytest.mark.parametrize(
    "end", ["library.sgang_request_stop()", "run.call('run_abandon')", "run.close()"]
)
def test_a_pause_is_saved_at_a_stop_or_an_exit_and_a_last_checkpoint_follows(workspace, end):
    alone(
        workspace,
        f"""
        import glob
        run = Counter(HERE).join()
        run.steps(3), run.pause(), run.begin()
        {end}
        wait_for(lambda: glob.glob("job.ckpt/*.early/manifest.json"))
        os._exit(0)
        """,
    )
    alone(
        workspace,
        """
        run = Counter(HERE).join()
        assert (run.values[0], run.progress()) == (3, (3, 30))
        saves = run.saves
        run.pause()
        assert run.saves == saves
        run.finish()
        assert run.saved() == ["3"]
        """,
    )


def test_a_pause_saves_no_weights_that_are_nan(workspace):
    text = "run = Counter(HERE).join(); run.steps(1); run.values[0] = nan; run.pause(); run.close()"
    assert "weights/count is not finite" in alone(workspace, text).err
    assert workspace.saved_steps() == []


def test_bad_losses_replace_no_checkpoint(workspace):
    alone(
        workspace,
        """
        run = Counter({**HERE, "checkpoint.every": 2}).join()
        run.steps(8)
        saves = run.saves
        run.steps(7, loss=nan)
        assert run.saves == saves + 1
        run.finish()
        assert sorted(run.saved(), key=int) == ["2", "4", "6", "15"], run.saved()

        run = Counter({"checkpoint.dir": "other", "checkpoint.every": 4}).join()
        run.steps(3), run.steps(2, loss=nan), run.steps(2), run.finish()
        assert run.saved() == ["6", "7"], run.saved()
        """,
    )


def test_ranks_complete_a_step_that_was_saved_while_one_of_them_was_away(cluster):
    text = """
        def migrate(run):
            run.values[0] += 1000 * (run.get("source") == "checkpoint")
        run = Counter(on_load=migrate).join()
        if run.progress()[0] == 0:
            run.steps(2), run.update()
            assert run.reduce() == 2
            run.pause(in_step=True)
            if rank() == 0:
                open("away", "w")
                time.sleep(600)
            run.commit(), run.steps(1)
        assert (run.values[0], run.progress()) == (1003, (3, 30))
        if rank() == 0:
            run.pause(in_step=True)
            run.values[0] += 0.5
        assert run.call("run_complete") == OK
        assert run.loads == (["peer"] * 2 if rank() else ["checkpoint"])
        run.finish()
        print("ends with", run.values[0])
        """
    file = job(cluster, text, {"every": 100}, restart={"grace": "2s"})
    cluster.run("sgang", "submit", file)
    cluster.wait_until(lambda _: (cluster.path / "away").exists())
    cluster.run("sgang", "cancel", "job")
    ended = cluster.ended()
    assert ended["step"] == 3
    assert "not saved" not in json.dumps(ended)
    cluster.wait_until(lambda _: not cluster.run("squeue", "--noheader").out)
    assert cluster.run("sgang", "submit", "--wait", file).out.count("ends with 1003.5") == 2
    assert [path.name for path in cluster.path.glob("job.ckpt/step-*")] == ["step-000000003.i2.g1"]


def test_an_interval_runs_out_while_rank_0_waits_for_a_rank_that_is_away(cluster):
    text = """
        run = Counter().join()
        run.steps(1), run.pause()
        if rank() == 1:
            wait_for(lambda: run.saved() == ["1.early"])
        run.steps(1), run.finish()
        """
    cluster.run("sgang", "submit", "--wait", job(cluster, text, {"every": "2s"}))
    assert cluster.saved_steps() == [1, 2]


def test_a_crash_in_the_grace_time_is_requeued_and_loses_no_step(cluster):
    text = """
        run = Counter().join()
        if run.progress()[0] == 0:
            run.steps(3), run.pause()
            open("away", "w")
            wait_for(run.saved)
            os._exit(1)
        run.finish()
        """
    file = job(cluster, text, {"every": 100}, {"worker": {}}, restart={"policy": "exit-code"})
    cluster.run("sgang", "submit", file)
    cluster.wait_until(lambda _: (cluster.path / "away").exists())
    cluster.run("sgang", "suspend", "job")
    assert cluster.wait_until(lambda job: job["state"] != "Running")["state"] == "Suspended"
    assert cluster.saved_steps() == [3]


def test_a_failure_ends_the_job_with_its_reason_and_keeps_a_good_checkpoint(cluster):
    text = """
        # Large, so that it is still being written when the run fails.
        run = Counter(size=2**23).join()
        # The ranks must agree although only one has had a bad loss.
        run.steps(2), run.steps(1, loss=nan if rank() else 1), run.steps(2), run.update()
        run.call("run_fail", b"the loss of step 6 is nan")
        run.close()
        sys.exit(1)
        """
    cluster.run("sgang", "submit", "--wait", job(cluster, text, {"every": 2}), status=1)
    ended = cluster.get()
    assert ended["reason"].endswith(": the loss of step 6 is nan")
    assert (ended["restarts"], ended["metrics"]["loss"]) == (0, None)
    assert cluster.saved_steps() == [4]

    # Without `every` the job's ranks would all be started again.
    refusing = """
        def refuse(run):
            run.call("run_fail", b"another model")
            return 1
        if Counter(size=2**23, on_load=refuse).call("run_join") == BAD_INPUT:
            library.sgang_close(group)
            time.sleep(600)
        sys.exit(1)
        """
    resized = "Counter(size=2).join()"
    for text, reason in (refusing, "worker-0: another model"), (resized, "does not fit"):
        file = job(cluster, text, {}, framework="pytorch")
        cluster.run("sgang", "submit", "--wait", file, status=1)
        assert reason in cluster.get()["reason"]
        assert cluster.get()["restarts"] == 0
