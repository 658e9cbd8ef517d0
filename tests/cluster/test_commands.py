"""Commands that are given at once, or on a full disk."""

import json

from harness.workspace import wait_for

ENDLESS = {"steps": 10**9, "hidden": 4, "evaluate_every": 10**9}
HELD = {"hold": True}
SLOW_SBATCH = """#!/bin/sh
echo $PPID >in-sbatch
until [ -e go ]; do sleep 0.05; done
[ -s go ] || exec /usr/bin/sbatch "$@"
"""


def start_slowly(cluster, command):
    """Starts a command as `first`, and returns its id once it has called sbatch."""
    cluster.write_program("bin/sbatch", SLOW_SBATCH)
    mark = cluster.path / "in-sbatch"
    for old in (mark, cluster.path / "go", *cluster.path.glob("*.status")):
        old.unlink(missing_ok=True)
    cluster.start(f"PATH=$PWD/bin:$PATH {command}", "first")
    return wait_for(lambda: mark.exists() and mark.read_text().strip(), "sbatch")


def overlap(cluster, first, second):
    """The result of `second`, which is given while `first` is in sbatch."""
    start_slowly(cluster, first)
    said = cluster.path / "second.err"
    said.write_text("")
    cluster.start(second, "second")
    wait_for(said.read_text, "the second command to speak")
    assert "waiting for another sgang command" in said.read_text()
    (cluster.path / "go").touch()
    assert cluster.finish("first").status == 0
    return cluster.finish("second")


def test_two_commands_at_once_act_as_one_after_the_other(cluster):
    for name in ("a", "b"):
        cluster.write_train_job(name, train=ENDLESS, checkpoint={"dir": "shared"}, slurm=HELD)
    cluster.write_job("array", command="true", slurm=HELD | {"array": "1-2"})
    for first, second, status, words, waiting in [
        ("submit a.yaml", "submit a.yaml", 2, "has not ended", 1),
        ("submit a.yaml", "submit b.yaml", 2, "the job a is using", 1),
        ("submit a.yaml", "cancel a", 0, "a cancelled", 0),
        ("submit a.yaml", "delete a", 0, "cancelled and deleted", 0),
        ("submit a.yaml", "prune --older-than 1d", 0, "no job", 1),
        ("submit array.yaml", "cancel array_2", 0, "array_2 cancelled", 1),
    ]:
        result = overlap(cluster, f"sgang {first}", f"sgang {second}")
        assert (result.status, len(cluster.queue())) == (status, waiting), second
        assert words in result.out + result.err
        cluster.run("scancel", "--me")

    cluster.run("sgang", "submit", "a.yaml")
    cluster.run("sgang", "suspend", "a")
    resume = "sgang resume --this-environment a"
    assert "is not suspended" in overlap(cluster, resume, resume).err
    assert len(cluster.queue()) == 1


def test_a_command_holds_up_no_other_job_and_nothing_once_it_is_killed(cluster):
    for name in ("a", "b"):
        cluster.write_job(name, command="true", slurm=HELD)
    first = start_slowly(cluster, "sgang submit a.yaml")
    assert cluster.run("sgang", "submit", "b.yaml").err == ""
    cluster.kill(first)
    cluster.finish("first")
    assert cluster.run("sgang", "cancel", "a").err == ""
    (cluster.path / "go").write_text("give up")


def test_a_full_home_stops_neither_cancel_nor_delete(cluster):
    for name in "abcd":
        cluster.write_job(name, command="true", slurm={"begin": "now+600"})
    (cluster.path / "small").mkdir()
    script = """
        mount -t tmpfs -o size=1m none small
        export SGANG_HOME=$PWD/small/home
        sgang submit a.yaml b.yaml c.yaml d.yaml
        sgang suspend d
        ! cat /dev/zero >small/filler
        sgang cancel a d
        sgang suspend b
        sgang resume b 2>resume.err && exit 1
        sgang list --json >list.json
        sgang delete c
    """
    cluster.run("unshare", "--map-current-user", "--keep-caps", "--mount", "bash", "-ec", script)
    assert "No space left" in (cluster.path / "resume.err").read_text()
    states = [job["state"] for job in json.loads((cluster.path / "list.json").read_text())]
    assert states == ["Cancelled", "Suspended", "Pending", "Cancelled"]
    assert cluster.run("squeue", "--noheader", "--format=%j %r").out == "b JobHeldUser\n"


def test_fresh_is_applied_once_although_the_status_was_never_written(cluster):
    cluster.run("sgang", "submit", "--fresh", cluster.write_train_job(train=ENDLESS, slurm=HELD))
    [status] = cluster.path.glob("home/jobs/job/*/status.json")
    as_submitted = status.read_text()
    cluster.run("scontrol", "release", 1)
    cluster.wait_until(lambda job: job["step"])
    cluster.run("sgang", "suspend", "job")
    wait_for(lambda: cluster.queue() == ["PENDING"], "Slurm to hold it")
    saved = cluster.get()["saved_step"]
    status.write_text(as_submitted)
    cluster.run("sgang", "resume", "job")
    assert cluster.wait_until(lambda job: job["step"])["resumed_from"] == saved
    [listed] = json.loads(cluster.run("sgang", "list", "--json").out)
    assert (listed["kind"], listed["ranks"]) == ("mlp", len(cluster.get()["ranks"]))


def test_another_command_of_a_job_file_does_not_take_over_its_name(cluster):
    job = cluster.write_job(command="echo trained")
    cluster.run("sgang", "submit", "--wait", job)
    [listed] = json.loads(cluster.run("sgang", "list", "--json").out)
    whole = cluster.get()
    both = listed.keys() - {"slurm_job", "ranks", "gpus"}
    assert {key: listed[key] for key in both} == {key: whole[key] for key in both}

    cluster.run("sgang", "run", job, "--", "printenv", "SGANG_JOB_NAME")
    logs = cluster.run("sgang", "logs", "job")
    assert "trained" in logs.out
    assert "[worker-0] job" in cluster.run("sgang", "logs", logs.err.split()[-1]).out
