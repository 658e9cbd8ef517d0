"""What rescue must never do, and its checkpoints."""

import json
import re
import shutil

import pytest

from harness.paths import BUILD
from harness.trials import PROGRAMS

PACKAGE = {"PYTHONPATH": str(BUILD / "share/sgang/python"), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def submit(cluster, python):
    shutil.copy(PROGRAMS / "small.py", cluster.path)

    def run(*code, flags=(), status=0, ranks=2, **sections):
        job = {
            "roles": {"worker": {"nodes": ranks, "per_node": 1}},
            "framework": "pytorch",
            "command": [python, "small.py", *code],
            "checkpoint": {"dir": "job.ckpt"},
            **sections,
        }
        file = cluster.write_job(**job)
        return cluster.run("sgang", "submit", "--wait", file, *flags, status=status).out

    return run


def steps_in(output, name="first"):
    return [int(step) for step in re.findall(rf"worker-0\] {name} step (\d+)", output)]


def test_drawn_loaders_resume_at_the_exact_sample(workspace, python):
    workspace.run(python, PROGRAMS / "positions.py", 20, 32, env=PACKAGE)


def test_small_state_survives_its_encoding_and_can_name_no_code(workspace, python):
    workspace.run(python, PROGRAMS / "encoding.py", env=PACKAGE)


def test_two_threads_see_no_change_in_an_unchanged_tensor(workspace, python):
    assert workspace.run(python, PROGRAMS / "sampler.py", env=PACKAGE).out == "right\n"


def test_the_same_script_runs_alone_and_under_torchrun(workspace, python):
    alone = workspace.run(python, PROGRAMS / "small.py", env=PACKAGE).out
    launcher = (python, "-m", "torch.distributed.run", "--standalone", "-r2", "-t2")
    assert workspace.run(*launcher, PROGRAMS / "small.py", env=PACKAGE).out == alone
    assert alone.count("first step") == 12


def test_an_exception_fails_the_job_though_the_steps_go_on(cluster, submit):
    each = "if step == 2 * attempt + 1 and rank == 1: raise ValueError('mine')"
    submit("", each, status=1, restart={"max": 2})
    job = cluster.get()
    assert "ValueError: mine" in job["reason"]
    assert job["restarts"] == 2


def test_what_the_loop_has_not_kept_is_named(cluster, submit, new_python):
    top = (
        "batches = iter(torch.utils.data.DataLoader(range(99)))\n"
        "weight = torch.ones(1, requires_grad=True); other = torch.optim.Adam([weight])"
    )
    each = "next(batches); weight.sum().backward(); step > 2 and other.step()"
    output = submit(status=1, ranks=1, command=[new_python, "small.py", top, each])
    assert "a DataLoader that sgang.keep was not given" in output
    job = cluster.get()
    assert "the loop's Adam has state that a rescue would lose" in job["reason"]
    assert job["restarts"] == 0


def test_each_loop_of_a_script_gets_its_own_state(submit, workspace, python):
    each = "if (name, step, rank, attempt) == ('second', 6, 1, 0): die()"
    # In passing: the agents' stores listen in the site's range of ports.
    workspace.write_program("config/sgang/site.yaml", "ports: 20001-20400")
    output = submit("", each, "train('second'); os.system('ss -ltnp')")
    [port] = re.findall(r'worker-1\] LISTEN .*:(\d+) .*"sgang"', output)
    assert int(port) in range(20001, 20401)
    assert steps_in(output) == list(range(1, 13))
    assert sorted(set(steps_in(output, "second"))) == list(range(1, 13))
    assert len(steps_in(output, "second")) <= 13
    alone = workspace.run(python, PROGRAMS / "small.py", "", "", "train('second')", env=PACKAGE).out
    ends = re.compile(r"\w+ ends with .*")
    assert set(ends.findall(output)) == set(ends.findall(alone))


def test_a_checkpoint_is_not_loaded_into_other_settings(cluster, submit):
    checkpoint = {"dir": "job.ckpt", "every": 5, "keep": 9}
    submit("", "time.sleep(0.05)", ranks=1, checkpoint=checkpoint)
    assert cluster.saved_steps() == [5, 10, 12]

    submit("width = 5", flags=["--resume"], status=1, ranks=1, checkpoint=checkpoint)
    job = cluster.get()
    assert "the weights of the model has changed" in job["reason"]
    assert job["restarts"] == 0

    newest = max((cluster.path / "job.ckpt").glob("step-*/state-00000.safetensors"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    cluster.run("sgang", "checkpoint", "verify", "job.ckpt", status=1)
    output = submit("lr, steps = 0.01, 14", flags=["--resume"], checkpoint=checkpoint)
    assert "passing over the checkpoint" in output
    assert "saved by 1 ranks and goes on with 2, so the weights will differ" in output
    assert steps_in(output) == [11, 12, 13, 14]
    assert "step 14 at 0.01" in output


def test_a_handler_of_the_script_still_gets_the_warning(cluster, submit):
    top = "signal.signal(signal.SIGTERM, lambda *_: (print('warned', flush=True), os._exit(0)))"
    each = "(step, rank) == (4, 0) and os.system('scancel -s TERM $SLURM_JOB_ID'); time.sleep(.1)"
    output = submit(top + "; steps = 10**6", each, status=75)
    assert output.count("] warned") == 2
    assert cluster.saved_steps() == [steps_in(output)[-1]]


def test_a_copy_that_does_not_fit_is_skipped_and_the_standby_goes_first(cluster, submit):
    top = "width, steps = 4000, 10**6"
    each = (
        "logs = os.popen('sgang logs job').read()\n"
        "if 'is skipped' in logs and 'standby process has been ended' in logs: os._exit(0)"
    )
    roles = {"worker": {"memory": "500M"}}
    output = submit(top, each, roles=roles)
    assert re.search(r"a copy of the state is skipped: it has 128 MB, and only \d+ MB", output)


def test_rescue_can_be_turned_off(cluster, submit):
    each = "if (step, rank, attempt) == (6, 1, 0): die()"
    output = submit("", each, restart={"rescue": False})
    assert steps_in(output).count(1) == 2
    assert json.loads(cluster.run("sgang", "checkpoint", "list", "job.ckpt", "--json").out) == []
