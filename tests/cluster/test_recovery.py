"""The first two rungs: ranks die, and the job goes on in its allocation."""

import re

import pytest

from harness.faults import pids
from harness.workspace import wait_for

ENDLESS = {"steps": 10**9, "reproducible": True, "hidden": 32, "evaluate_every": 10**9}
QUICK = {"silence": "3s"}


def submit(cluster, worker, **sections):
    job = cluster.write_train_job(worker=worker, train=ENDLESS, restart=QUICK, **sections)
    cluster.run("sgang", "submit", job)


def replaced(cluster, before, index, ranks):
    cluster.wait_until(lambda job: pids(job).get(index) != pids(before)[index])
    return cluster.training(ranks)


def assert_unharmed(cluster, before, after, lost=()):
    """Survivors kept their processes, no checkpoint was read, and no bit of the weights differs."""
    for index, pid in pids(before).items():
        assert (pids(after).get(index) == pid) == (index not in lost)
    cluster.run("sgang", "cancel", "job")
    job = cluster.get()
    assert job["resumed_from"] is None
    assert cluster.export() == cluster.undisturbed("job.yaml", job["saved_step"])
    wait_for(lambda: cluster.queue() == [], "every Slurm job to end")


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_name_a_killed_rank_and_go_on_with_its_replacement(cluster, victim):
    submit(cluster, {"nodes": 2, "per_node": 2})
    before = cluster.training(4)
    cluster.kill(pids(before)[victim])
    after = replaced(cluster, before, victim, 4)
    named = re.findall(r"\[worker-(\d)\] interrupted .*: lost (worker-\d)", cluster.logs())
    assert sorted(named) == [(str(i), f"worker-{victim}") for i in range(4) if i != victim]
    assert_unharmed(cluster, before, after, [victim])


def test_only_a_command_needs_its_working_directory_and_it_is_named(cluster):
    (cluster.path / "gone").mkdir()
    submit(cluster, {"replicas": 2}, workdir="gone")
    before = cluster.training(2)
    command = cluster.write_job("plain", command='rmdir "$PWD"; exit 1', workdir="gone")
    cluster.run("sgang", "submit", command)
    assert f"cannot enter {cluster.path}/gone: " in cluster.ended("plain")["reason"]
    cluster.kill(pids(before)[1])
    assert_unharmed(cluster, before, replaced(cluster, before, 1, 2), [1])


def test_with_no_restarts_allowed_a_killed_rank_ends_the_job(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, train=ENDLESS, restart={"max": 0})
    cluster.run("sgang", "submit", job)
    cluster.kill(pids(cluster.training(2))[1])
    job = cluster.ended()
    assert (job["state"], job["reason"]) == ("Failed", "worker-1 on n2 was killed by SIGKILL")
    wait_for(lambda: cluster.queue() == [], "the allocation to end")


def test_replacements_do_not_use_up_restarts_while_training_progresses(cluster):
    worker = {"replicas": {"min": 1, "max": 2}, "per_node": 1}
    job = cluster.write_train_job(worker=worker, train=ENDLESS, restart={"max": 0})
    cluster.run("sgang", "submit", job)
    first = job = cluster.training(2)
    for victim in (0, 1, 0):
        cluster.kill(pids(job)[victim])
        job = replaced(cluster, job, victim, 2)
    assert (job["restarts"], job["replacements"]) == (0, 3)
    assert_unharmed(cluster, first, job, [0, 1])


def test_a_frozen_rank_is_named_and_evicted(cluster):
    submit(cluster, {"nodes": 3})
    before = cluster.training(3)
    cluster.kill(pids(before)[1], "STOP")
    after = replaced(cluster, before, 1, 3)
    assert "worker-1 on n2 was frozen, and has been evicted" in cluster.logs()
    assert_unharmed(cluster, before, after, [1])


@pytest.mark.parametrize("stall", ["1h", "2s"])
def test_a_rank_that_is_only_slow_is_waited_for_until_the_stall_limit(cluster, stall):
    # Rank 0 reads the directory's claims. A pipe among them holds it until the test writes.
    claim = "job.ckpt/claims/000000001"
    (cluster.path / claim).parent.mkdir(parents=True)
    job = cluster.write_train_job(
        worker={"nodes": 2},
        restart={"silence": "2s", "stall": stall},
        node_setup=f"mkfifo {claim} || true",
    )
    cluster.run("sgang", "submit", job)
    pid = pids(cluster.wait_until(lambda job: job["state"] == "Running"))[0]
    if stall == "2s":
        wait_for(lambda: "worker-0 on n1 has made no progress for 2s" in cluster.logs(), "eviction")
        return
    wait_for(lambda: int(cluster.run("ps", "-o", "etimes=", "-p", pid).out) > 6, "a long read")
    cluster.run("sh", "-c", f"exec 3>{claim}; touch empty; mv empty {claim}")
    job = cluster.ended()
    assert (job["state"], job["restarts"], pids(job)[0]) == ("Succeeded", 0, pid)


def test_a_killed_agent_is_replaced_on_its_node(cluster):
    submit(cluster, {"nodes": 2, "per_node": 2})
    before = cluster.training(4)
    cluster.kill(cluster.parent_of(pids(before)[3]))
    after = replaced(cluster, before, 3, 4)
    assert (after["ranks"][3]["node"], after["slurm_jobs"]) == ("n2", [1])
    assert_unharmed(cluster, before, after, [3])


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_an_elastic_job_outlives_a_node_and_finds_another(cluster, fault):
    submit(cluster, {"replicas": {"min": 2, "max": 3}, "per_node": 1, "cpus": 1})
    before = cluster.training(3)
    cluster.node(fault, "n3")
    after = replaced(cluster, before, 2, 3)
    assert after["ranks"][2]["node"] != "n3"
    assert "worker-2 on n3 has been silent for 3s" in cluster.logs()
    if fault == "cut":
        cluster.node("mend", "n3")
        gone = ("kill", "-0", pids(before)[2])
        wait_for(lambda: cluster.run(*gone, status=None).status != 0, "the evicted rank to end")
    assert_unharmed(cluster, before, cluster.training(3), [2])


def test_the_ranks_outlive_their_supervisor(cluster):
    submit(cluster, {"nodes": 3})
    before = cluster.training(3)
    cluster.kill(cluster.supervisor())
    wait_for(lambda: "generation 2" in cluster.logs(), "the next supervisor")
    cluster.kill(pids(cluster.training(3))[1])
    assert_unharmed(cluster, before, replaced(cluster, before, 1, 3), [1])


def test_scale_gives_nodes_back_and_grows_on_another_partition(cluster):
    submit(
        cluster, {"replicas": {"min": 1, "max": 4}, "per_node": 1}, slurm={"partition": "urgent"}
    )
    before = cluster.training(4)
    assert "1 to 4 replicas" in cluster.run("sgang", "scale", "job", 5, status=2).err
    cluster.run("sgang", "scale", "job", 2)
    cluster.training(2)
    held = ("squeue", "--noheader", "--states=R", "--sort=i", "--format=%P %D")
    wait_for(lambda: cluster.run(*held).out == "urgent 2\n", "the nodes to be given back")

    cluster.run("sgang", "scale", "job", 3, "--partition", "main")
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=0")
    guest = cluster.training(3)["ranks"][2]
    assert cluster.run(*held).out == "urgent 2\nmain 1\n"
    cluster.run("sbatch", "-p", "urgent", "-w", guest["node"], "--exclusive", "--wrap", "sleep 600")
    cluster.wait_until(lambda job: pids(job).get(2) != guest["pid"])
    after = cluster.training(3)
    assert "interrupted" not in cluster.logs()
    cluster.run("scancel", "--name=wrap")
    assert_unharmed(cluster, before, after, [2, 3])


def test_an_elastic_job_starts_with_what_fits(cluster):
    cluster.run("sbatch", "-N2", "--exclusive", "--wrap", "sleep 600")
    submit(
        cluster,
        {"replicas": {"min": 2, "max": 4}, "per_node": 1, "cpus": 1},
        slurm={"exclusive": True},
    )
    before = cluster.training(2)
    # It asks again for joining jobs that are taken from it.
    wait_for(lambda: "PENDING" in cluster.queue(), "the joining jobs")
    cluster.run("scancel", "--name=job-join")
    cluster.run("scancel", 1)
    assert_unharmed(cluster, before, cluster.training(4))


def test_a_command_is_restarted_in_its_allocation(cluster):
    command = """echo "$SGANG_RESTART_COUNT $SGANG_CHECKPOINT_DIR $SLURM_JOB_ID"
        touch "$SGANG_CHECKPOINT_DIR/state" || exit 1
        [ "$SGANG_RESTART_COUNT" = 2 ] && exit
        [ "$SGANG_RANK" = 1 ] && exit 3
        sleep 600"""
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command=command)
    log = cluster.run("sgang", "submit", "--wait", job).out
    directory = cluster.path / "home/checkpoints/job"
    assert re.findall(r"\[worker-1\] (.*)", log) == [f"{i} {directory} 1" for i in range(3)]
    assert cluster.get()["restarts"] == 2
    cluster.run("pgrep", "sleep", status=1)


def test_a_command_that_always_fails_stops_with_the_first_error(cluster):
    command = """[ "$SGANG_RANK" = 1 ] && echo "the real cause" && exit 3
        trap 'echo "peer gone"; exit 1' TERM; sleep 600 & wait"""
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command=command, restart={"max": 2})
    result = cluster.run("sgang", "submit", "--wait", job, status=3)
    assert re.findall(r"restarting every rank in (\S+) s", result.out) == ["0.5", "1"]
    assert result.err == "job failed: worker-1 on n2 exited with status 3\n  the real cause\n"
