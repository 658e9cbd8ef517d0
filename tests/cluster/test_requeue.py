"""The third rung: the job leaves its allocation, and goes on in another."""

import re
import sys
import time

import pytest

from harness.cluster import Cluster
from harness.workspace import wait_for

ENDLESS = {"steps": 10**9, "reproducible": True, "hidden": 32, "evaluate_every": 10**9}
URGENT = ("sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--wrap", "true")
SAVER = """
import os, signal, sys
def save(*_):
    print("saved at restart", os.environ["SGANG_RESTART_COUNT"], flush=True)
    sys.exit(0)
signal.signal(signal.SIGUSR2, save)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("listening", flush=True)
if os.environ["SGANG_RESTART_COUNT"] != sys.argv[1]:
    signal.pause()
"""


def write_job(cluster, **sections):
    return cluster.write_train_job(
        worker={"nodes": 2}, train=ENDLESS, restart={"silence": "3s"}, **sections
    )


def write_saver(cluster, last_restart, **sections):
    """A wrapper script around a program that saves on USR2."""
    (cluster.path / "saver.py").write_text(SAVER)
    return cluster.write_job(command=f"{sys.executable} saver.py {last_restart}; true", **sections)


def assert_resumed(cluster, not_before):
    job = cluster.wait_until(lambda job: job["resumed_from"] is not None, seconds=90)
    assert job["resumed_from"] >= not_before
    assert cluster.training(2)["restarts"] == 1
    assert cluster.logs().count("training mlp on 2 ranks from step 0") == 1
    cluster.run("sgang", "cancel", "job")
    assert cluster.export() == cluster.undisturbed("job.yaml", cluster.get()["saved_step"])


def story(cluster):
    return "\n".join(event["text"] for event in cluster.get()["events"])


@pytest.mark.parametrize(
    "partition",
    [
        "GraceTime=5",
        "GraceTime=0",
        "GraceTime=5 PreemptMode=CANCEL",
        "GraceTime=0 PreemptMode=CANCEL",
    ],
)
def test_a_preempted_job_saves_and_resumes(cluster, partition):
    cluster.run("scontrol", "update", "PartitionName=main", *partition.split())
    cluster.run("sgang", "submit", write_job(cluster))
    step = cluster.training(2)["step"]
    cluster.run(*URGENT)
    assert_resumed(cluster, step)
    assert "requeued: preempted" in story(cluster)
    assert cluster.get()["slurm_jobs"] == [1]


def test_a_job_that_is_given_no_environment_can_still_ask_slurm(cluster):
    if not cluster.runs_jobs_without_environment():
        pytest.skip("this Slurm's --export=NONE needs root")
    job = cluster.write_job(command="echo listening; sleep 600", slurm={"export": "NONE"})
    cluster.run("sgang", "submit", job)
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    cluster.run("sgang", "suspend", "job")
    assert "cannot be requeued" not in story(cluster)
    wait_for(lambda: cluster.queue() == ["PENDING"], "Slurm to hold it")


def test_the_time_limit_requeues_a_job_or_where_it_cannot_leaves_it_to_be_run_again(cluster):
    # Together, since each takes most of a minute.
    slurm = {"time": "1m"}
    slow = {"steps": 10**9, "hidden": 8}
    restart = {"signal": "USR2", "requeue": 1}
    cluster.run(
        "sgang", "submit", write_saver(cluster, 1, name="own", slurm=slurm, restart=restart)
    )
    for name, more in (("job", {}), ("forbidden", {"requeue": False})):
        cluster.run(
            "sgang", "submit", cluster.write_train_job(name, train=slow, slurm=slurm | more)
        )
    cluster.start("sgang run " + cluster.write_train_job("front", train=slow, slurm=slurm), "front")

    job = cluster.wait_until(lambda job: job["resumed_from"], seconds=120)
    assert f"stopped at step {job['resumed_from']}" in cluster.logs()
    assert "requeued: reached its time limit" in story(cluster)
    cluster.run("sgang", "cancel", "job")

    assert cluster.ended("own")["state"] == "Succeeded"
    assert "saved at restart 0" in cluster.logs("own")

    assert cluster.finish("front").status == 75
    for name in ("front", "forbidden"):
        job = cluster.wait_until(lambda job: job["exit_code"] == 75, name)
        assert job["state"] == "Suspended"
        more = f"train.steps={job['step'] + 5}"
        cluster.run("sgang", "run", f"{name}.yaml", "--set", more)
        assert cluster.get(name)["resumed_from"] == job["step"]


def test_scancel_saves_and_never_requeues(cluster):
    cluster.run("sgang", "submit", write_job(cluster))
    step = cluster.training(2)["step"]
    cluster.run("scancel", 1)
    assert cluster.ended()["state"] == "Cancelled"
    assert cluster.saved_steps()[-1] >= step
    assert cluster.queue() == []


def test_a_signal_sent_by_hand_saves_and_does_not_requeue(cluster):
    cluster.run("sgang", "submit", write_job(cluster))
    cluster.kill(cluster.training(2)["ranks"][1]["pid"], "TERM")
    job = cluster.wait_until(lambda job: job["exit_code"])
    assert (job["state"], job["exit_code"], job["saved_step"]) == ("Suspended", 75, job["step"])
    wait_for(lambda: cluster.queue() == [], "the allocation to end")


def assert_cancelled_for_good(cluster):
    state = ("squeue", "--noheader", "--states=all", "--jobs=1", "--format=%T")
    passing = ("RUNNING", "SIGNALING", "COMPLETING")
    wait_for(lambda: cluster.run(*state).out.strip() not in passing, "its end")
    assert cluster.run(*state).out == "CANCELLED\n"
    job = cluster.get()
    assert (job["state"], job["restarts"]) == ("Cancelled", 0)


@pytest.mark.parametrize("slurmctld", ["prompt", "slow"])
def test_scancel_in_a_preemptions_grace_time_is_still_a_stop(cluster, slurmctld):
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=60")
    command = "trap 'echo warned' TERM; echo listening; until [ -e go ]; do sleep 0.1; done"
    # Slurm's signal may come while the supervisor is asking it about the job.
    squeue = """#!/bin/sh
        [ -n "$SLURM_JOB_ID" ] || exec /usr/bin/squeue "$@"
        kill $$
        while [ -e slow ] && [ ! -e go ]; do sleep 0.1; done
        /usr/bin/squeue "$@" | tee -a answers
    """
    cluster.write_program("bin/squeue", squeue)
    cluster.run("sgang", "submit", cluster.write_job(command=command), env=cluster.path_with("bin"))
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    # Backfill would have given it a limit, and with that an end.
    cluster.run("scontrol", "update", "JobId=1", "TimeLimit=UNLIMITED")
    assert cluster.run("squeue", "--noheader", "--format=%e").out == "NONE\n"
    (cluster.path / slurmctld).touch()
    cluster.run(*URGENT)
    wait_for(lambda: "warned" in cluster.logs(), "the warning")
    if slurmctld == "slow":
        warned = time.time()
        wait_for(lambda: time.time() > warned + 3, "Slurm's clock to tell the two apart")
    else:
        answers = cluster.path / "answers"
        answers.touch()
        wait_for(lambda: re.search(r"ING\|0\|\d", answers.read_text()), "the time of preemption")
    cluster.run("scancel", 1)
    (cluster.path / "go").touch()
    assert_cancelled_for_good(cluster)


@pytest.mark.parametrize("cause", ["preemption", "suspend"])
def test_scancel_just_before_the_requeue_is_still_a_stop(cluster, cause):
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=60")
    scontrol = """#!/bin/sh
        case $1 in requeue*) scancel "$SLURM_JOB_ID" ;; esac
        exec /usr/bin/scontrol "$@"
    """
    cluster.write_program("bin/scontrol", scontrol)
    job = cluster.write_job(command="echo listening; sleep 600")
    cluster.run("sgang", "submit", job, env=cluster.path_with("bin"))
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    if cause == "preemption":
        cluster.run(*URGENT)
    else:
        cluster.start("sgang suspend job", "suspend")
    assert_cancelled_for_good(cluster)


def test_a_suspended_job_keeps_its_name_while_slurm_still_cleans_up(cluster):
    cluster.write_program(
        "bin/squeue", '#!/bin/sh\n/usr/bin/squeue "$@" | sed s/^PENDING/COMPLETING/'
    )
    job = cluster.write_job(command="echo listening; sleep 600")
    cluster.run("sgang", "submit", job)
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    cluster.run("sgang", "suspend", "job")
    said = cluster.run("sgang", "submit", job, env=cluster.path_with("bin"), status=2).err
    assert "has not ended" in said


def pause_at(cluster, program, first_word):
    """A PATH on which the supervisor's call makes the file `paused`, and waits for `go`."""
    script = f"""#!/bin/sh
        trap '' TERM
        case $SLURM_JOB_ID:$1 in
          1:{first_word}) touch paused; until [ -e go ]; do sleep 0.1; done ;;
        esac
        exec /usr/bin/{program} "$@"
    """
    cluster.write_program(f"bin/{program}", script)
    return cluster.path_with("bin")


@pytest.mark.parametrize(("program", "word"), [("squeue", "*"), ("scontrol", "requeue")])
def test_cancel_ends_a_job_that_slurm_is_already_preempting(cluster, program, word):
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=0", "PreemptMode=CANCEL")
    job = cluster.write_job(command="touch listening; sleep 600")
    cluster.run("sgang", "submit", job, env=pause_at(cluster, program, word))
    wait_for((cluster.path / "listening").exists, "the program")
    cluster.run(*URGENT)
    wait_for((cluster.path / "paused").exists, "the supervisor's call")
    # It has no effect on a job that is ending.
    cluster.write_program("late/scancel", '#!/bin/sh\n/usr/bin/scancel "$@"\ntouch go\n')
    cluster.run("sgang", "cancel", "job", env=cluster.path_with("late"))
    state = ("squeue", "--noheader", "--states=all", "--jobs=1", "--format=%T")
    wait_for(lambda: cluster.run(*state).out in ("CANCELLED\n", "PREEMPTED\n"), "its end")
    assert (cluster.get()["state"], cluster.get()["restarts"]) == ("Cancelled", 0)
    assert ("requeued" in story(cluster)) == (program == "scontrol")


def test_a_job_that_is_preempted_while_it_suspends_stays_suspended(cluster):
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=0", "PreemptMode=CANCEL")
    job = cluster.write_job(command="echo listening; sleep 600")
    cluster.run("sgang", "submit", job, env=pause_at(cluster, "scontrol", "requeuehold"))
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    cluster.start("sgang suspend job", "suspend")
    wait_for((cluster.path / "paused").exists, "the supervisor's call")
    cluster.run(*URGENT)
    state = ("squeue", "--noheader", "--jobs=1", "--format=%T")
    wait_for(lambda: cluster.run(*state).out == "COMPLETING\n", "the preemption")
    (cluster.path / "go").touch()
    assert cluster.finish("suspend").status == 0
    wait_for(lambda: cluster.run(*state).out == "PENDING\n", "Slurm to hold it")
    assert cluster.run("squeue", "--noheader", "--jobs=1", "--format=%Q").out == "0\n"
    assert cluster.get()["state"] == "Suspended"


def test_a_job_keeps_its_name_until_slurm_holds_it(cluster):
    job = cluster.write_job(command="echo listening; sleep 600")
    cluster.run("sgang", "submit", job, env=pause_at(cluster, "scontrol", "requeuehold"))
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    cluster.start("sgang suspend job", "suspend")
    wait_for((cluster.path / "paused").exists, "the supervisor's call")
    assert "has not ended" in cluster.run("sgang", "submit", job, status=2).err
    (cluster.path / "go").touch()
    assert cluster.finish("suspend").status == 0
    wait_for(lambda: cluster.queue() == ["PENDING"], "Slurm to hold it")
    cluster.run("scontrol", "release", 1)
    wait_for(lambda: cluster.logs().count("listening") == 2, "the program to run again")


def test_suspend_frees_the_nodes_until_resume(cluster):
    cluster.run("sgang", "submit", write_job(cluster))
    step = cluster.training(2)["step"]
    cluster.run("sgang", "suspend", "job")
    assert cluster.get()["state"] == "Suspended"
    wait_for(lambda: cluster.queue() == ["PENDING"], "Slurm to hold it")
    assert "has not ended" in cluster.run("sgang", "submit", "job.yaml", status=2).err
    cluster.run("sgang", "resume", "job")
    assert_resumed(cluster, step)


def test_a_suspended_job_can_be_resumed_after_slurm_has_forgotten_it(tmp_path):
    with Cluster(tmp_path) as first:
        first.run("sgang", "submit", write_job(first))
        step = first.training(2)["step"]
        first.run("sgang", "suspend", "job")
    with Cluster(tmp_path) as second:
        second.run("sgang", "resume", "job")
        assert_resumed(second, step)


def test_below_its_least_size_a_job_saves_and_moves(cluster):
    cluster.run("sgang", "submit", write_job(cluster))
    step = cluster.training(2)["step"]
    cluster.node("kill", "n2")
    assert_resumed(cluster, step)
    assert "requeued: 1 replica left without n2, and the job needs 2" in story(cluster)


@pytest.mark.parametrize("roles", [{"a": {"nodes": 3}}, {"a": {"nodes": 1}, "b": {"nodes": 2}}])
def test_a_job_moves_off_a_node_that_was_dead_when_slurm_gave_it(cluster, roles):
    cluster.node("kill", "n2")
    cluster.run("sgang", "submit", cluster.write_job(roles=roles, command="true"))
    job = cluster.ended()
    assert job["state"] == "Succeeded"
    assert sorted(rank["node"] for rank in job["ranks"]) == ["n1", "n3", "n4"]
    assert "requeued: Slurm cannot start a task on n2" in story(cluster)


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_the_agents_move_a_job_that_loses_its_batch_host(cluster, fault):
    cluster.run("sgang", "submit", write_job(cluster, checkpoint={"every": 50}))
    saved = cluster.wait_until(lambda job: job["saved_step"])["saved_step"]
    cluster.node(fault, "n1")
    assert_resumed(cluster, saved)
    assert "lost its batch host n1" in story(cluster)
    assert cluster.get()["slurm_jobs"] == [1, 2]
    assert cluster.queue() == []


def test_joining_jobs_move_a_job_whose_own_nodes_are_all_lost(cluster):
    worker = {"replicas": {"min": 1, "max": 2}, "cpus": 8}
    restart = {"silence": "3s"}
    quiet = {"OMP_WAIT_POLICY": "passive"}
    job = cluster.write_train_job(worker=worker, train=ENDLESS, restart=restart, env=quiet)
    cluster.run("sgang", "submit", job)
    assert [rank["node"] for rank in cluster.training(2)["ranks"]] == ["n1", "n2"]
    cluster.node("kill", "n1")
    cluster.wait_until(lambda job: job["restarts"] == 1)
    cluster.training(2)


def test_a_preempted_command_gets_its_own_signal_through_a_wrapper(cluster):
    cluster.run("sgang", "submit", write_saver(cluster, 1, restart={"signal": "USR2"}))
    wait_for(lambda: "listening" in cluster.logs(), "the program")
    cluster.run(*URGENT)
    job = cluster.ended()
    assert (job["state"], job["restarts"]) == ("Succeeded", 1)
    assert "saved at restart 0" in cluster.logs()


def test_a_command_asks_for_a_requeue_by_its_exit_code_up_to_the_cap(cluster):
    job = cluster.write_job(command="exit 42", restart={"requeue": 1, "requeue_on_exit": [42]})
    result = cluster.run("sgang", "submit", "--wait", job, status=75)
    assert "restart.requeue allows 1 requeue" in result.err
    assert cluster.get()["restarts"] == 1


@pytest.mark.parametrize("signal", ["TERM", "USR2"])
def test_slurms_own_sigterm_ends_neither_a_program_that_saves_nor_its_tee(cluster, signal):
    (cluster.path / "saves.py").write_text(
        "import pathlib, signal, time\n"
        "warned = []\n"
        f"signal.signal(signal.SIG{signal}, lambda *_: warned.append(1))\n"
        "print('waiting', flush=True)\n"
        "while not warned or not pathlib.Path('go').exists(): time.sleep(0.02)\n"
        "print('saved', flush=True)\n"
    )
    job = cluster.write_job(
        command=f"{sys.executable} saves.py | tee out", restart={"signal": signal}
    )
    cluster.run("sgang", "submit", job)
    wait_for(lambda: "waiting" in cluster.logs(), "the program")
    cluster.run("scancel", "1")
    wait_for(lambda: "stopping the ranks" in cluster.logs(), "the warning")
    (cluster.path / "go").touch()
    cluster.ended()
    assert (cluster.path / "out").read_text() == "waiting\nsaved\n"
