"""submit, run, get, logs and cancel, for any program."""

import json
import sys

import pytest

from harness.text import AWKWARD
from harness.workspace import Workspace, wait_for


def test_wait_gives_the_jobs_status_and_the_record_outlives_slurm(cluster):
    command = 'echo "hello from $SGANG_RANK"; [ "$SGANG_RANK" = 0 ] || exit 5'
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command=command, restart={"max": 0})
    assert "[worker-1] hello from 1" in cluster.run("sgang", "submit", "--wait", job, status=5).out

    outside = Workspace(cluster.path)
    status = outside.get()
    assert (status["state"], status["slurm_jobs"], status["restarts"]) == ("Failed", [1], 0)
    assert status["reason"] == "worker-1 on n2 exited with status 5\n  hello from 1"
    assert status["ranks"][1]["state"] == "Failed"
    assert "[worker-1] hello from 1" in outside.logs()


def test_text_arrives_as_it_was_written(cluster):
    directory = cluster.path / "a 'b' ${c} %j"
    directory.mkdir()
    program = (
        "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['V'], os.getcwd()]))"
    )
    comment = "x \"y\" 'z' \\ # $(w)"
    job = {
        "name": "job",
        "slurm": {"comment": comment},
        "command": [sys.executable, "-c", program, *AWKWARD],
        "env": {"V": "|".join(AWKWARD)},
    }
    (directory / "job.json").write_text(json.dumps(job))
    home = {"SGANG_HOME": str(directory / "home")}
    (cluster.path / "script").write_text(cluster.run("sgang", "render", directory / "job.json").out)
    for submit in (["sgang", "submit", directory / "job.json"], ["sbatch", "script"]):
        cluster.run(*submit[:-1], "--wait", submit[-1], env=home)
        [line] = [
            line.removeprefix("[worker-0] ")
            for line in cluster.run("sgang", "logs", "job", env=home).out.splitlines()
            if line.startswith("[worker-0]")
        ]
        assert json.loads(line) == [AWKWARD, "|".join(AWKWARD), str(directory)]
    comments = cluster.run("squeue", "--noheader", "--states=all", "--format=%k").out
    assert comments.splitlines() == [comment, comment]
    assert not list(cluster.path.rglob("pwned"))


def test_slurms_refusal_is_shown_word_for_word(cluster):
    slurm = cluster.run("sbatch", "--partition=nowhere", "--wrap", "true", status=1).err
    job = cluster.write_job(command="true", slurm={"partition": "nowhere"})
    assert cluster.run("sgang", "submit", job, status=1).err == slurm
    cluster.run("sgang", "get", "job", status=2)


def test_the_job_file_wins_over_sbatch_variables_and_an_enclosing_job(cluster):
    job = cluster.write_job(
        roles={"worker": {"nodes": 2, "cpus": 3}},
        slurm={"partition": "main"},
        command="echo $SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK $SGANG_WORLD_SIZE",
    )
    submit = ("srun", "-c2", "sgang", "submit", "--wait", job)
    assert "[worker-1] main 3 2" in cluster.run(*submit, env={"SBATCH_PARTITION": "urgent"}).out


@pytest.mark.parametrize("around", [[], ["salloc", "-N2"]])
def test_run_stays_in_the_foreground(cluster, around):
    command = 'echo "out $SGANG_RANK"; echo err >&2'
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command=command)
    result = cluster.run(*around, "sgang", "run", job)
    assert sorted(result.out.splitlines()) == ["out 0", "out 1"]
    assert "err\n" in result.err
    assert cluster.get()["state"] == "Succeeded"
    failing = ("--set", "command=exit 9", "--set", "restart.policy=never")
    cluster.run(*around, "sgang", "run", job, *failing, status=9)


def test_ctrl_c_ends_a_foreground_job_with_a_checkpoint(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, train={"steps": 10**9})
    cluster.run("mkfifo", "keys")
    cluster.start(f"script --quiet --return --command 'sgang run {job}' /dev/null <>keys", "run")
    wait_for(lambda: cluster.run("sgang", "get", "job", status=None).status == 0, "its record")
    cluster.training(2)
    (cluster.path / "keys").write_text("\x03")
    assert cluster.finish("run").status == 130
    status = cluster.get()
    assert (status["state"], cluster.saved_steps()) == ("Cancelled", [status["step"]])
    wait_for(lambda: cluster.queue() == [], "the allocation to end")


@pytest.mark.parametrize("slurm", [{}, {"hold": True}])
def test_cancel_ends_a_running_or_a_pending_job(cluster, slurm):
    job = cluster.write_job(command="sleep 600", slurm=slurm)
    cluster.run("sgang", "submit", job)
    status = cluster.wait_until(lambda job: job["state"] == "Running" or job["reason"])
    assert status["reason"] == ("JobHeldUser" if slurm else "")
    assert "has not ended" in cluster.run("sgang", "submit", job, status=2).err
    cluster.run("sgang", "cancel", "job")
    assert cluster.get()["state"] == "Cancelled"
    assert cluster.queue() == []


def test_a_program_that_cannot_start_fails_at_once_with_the_cause(cluster):
    for command, status, cause in (
        (["no-such-program"], 127, "cannot run no-such-program: not found on PATH"),
        (["echo", "${NOT_SET}"], 2, "NOT_SET is not set"),
    ):
        job = cluster.write_job(command=command)
        assert cause in cluster.run("sgang", "submit", "--wait", job, status=status).err
        assert cluster.get()["restarts"] == 0


def test_secrets_reach_no_record_or_command_line(cluster):
    job = cluster.write_job(command="env; sleep 600", env={"TOKEN_COPY": "${TOKEN}"})
    cluster.run("sgang", "submit", job, env={"TOKEN": "hunter2"})
    status = cluster.wait_until(lambda job: job["state"] == "Running")
    agent = cluster.parent_of(status["ranks"][0]["pid"])
    variables = cluster.run("cat", f"/proc/{agent}/environ").out.split("\0")
    [secret] = [v.split("=")[1] for v in variables if v.startswith("SGANG_SECRET=")]
    wait_for(lambda: "TOKEN_COPY=hunter2" in cluster.logs(), "the program's environment")

    commands = cluster.run("ps", "-eww", "-o", "args").out
    files = [path for path in (cluster.path / "home").rglob("*.*") if path.suffix != ".log"]
    stored = "".join(p.read_text() for p in files if p.is_file() and p.name[0] != ".")
    assert "TOKEN_COPY" in stored
    assert secret not in commands + stored + cluster.logs()
    assert "hunter2" not in commands + stored
