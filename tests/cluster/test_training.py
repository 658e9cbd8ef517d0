"""The engine on Slurm."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load

from harness.paths import BUILD, ROOT
from harness.workspace import wait_for

TWO_BY_TWO = {"nodes": 2, "per_node": 2}


def test_the_template_reaches_87_percent_on_two_nodes(cluster):
    template = shutil.copy(ROOT / "job-templates/fashion-mnist.yaml", cluster.path)
    cluster.run("sgang", "submit", "--wait", template, seconds=400)
    job = cluster.get("fashion-mnist")
    assert [rank["node"] for rank in job["ranks"]] == ["n1", "n1", "n2", "n2"]
    assert job["metrics"]["accuracy"] >= 0.87
    assert (job["state"], job["restarts"], job["resumed_from"]) == ("Succeeded", 0, None)


@pytest.mark.parametrize(
    ("worker", "transports"),
    [({"per_node": 2}, ["shm", "shm"]), (TWO_BY_TWO, ["shm", "tcp", "shm", "tcp"])],
)
def test_gradients_take_shared_memory_in_a_node_and_tcp_between(cluster, worker, transports):
    cluster.run("sgang", "submit", "--wait", cluster.write_train_job(worker=worker))
    assert [rank["transport"] for rank in cluster.get()["ranks"]] == transports

    # The kernel's count, as a check on what UCX says.
    counters = [f"/sys/class/net/{device}/statistics/tx_bytes" for device in ("eth0", "lo")]
    network, loopback = map(int, cluster.run("srun", "-w", "n1", "cat", *counters).out.split())
    gradients = 20 * 4 * 145 * 500
    assert (network > gradients) if "tcp" in transports else (network < gradients / 10)
    assert loopback < gradients / 10


@pytest.mark.usefixtures("pmix")
def test_ranks_meet_through_pmix_with_no_name_or_fixed_port(cluster):
    env = {"LD_PRELOAD": str(BUILD / "tests/libno-lookups.so")}
    for name in ("one", "two"):
        job = cluster.write_train_job(name, {"nodes": 2}, {"steps": 10**9}, env=env)
        cluster.run("sgang", "submit", job, "--set", "slurm.nodelist=n1,n2")
    for name in ("one", "two"):
        job = cluster.training(2, name=name)
        assert job["restarts"] == 0
        variables = cluster.run("cat", f"/proc/{job['ranks'][1]['pid']}/environ").out.split("\0")
        assert {"PMIX_RANK=1", "SGANG_PMIX_GENERATION=1"} <= set(variables)


def test_the_supervisor_issues_the_first_generation_where_slurm_has_no_pmix(cluster):
    srun = cluster.path / "bin/srun"
    srun.parent.mkdir()
    srun.write_text(
        '#!/bin/sh\ncase "$*" in *--mpi=list*) echo none pmi2;; *=pmix*) exit 1;;\n'
        '*) exec /usr/bin/srun "$@";; esac\n'
    )
    srun.chmod(0o755)
    job = cluster.write_train_job(worker=TWO_BY_TWO)
    path = {"PATH": f"{srun.parent}:{cluster.env['PATH']}"}
    assert "on 4 ranks" in cluster.run("sgang", "submit", "--wait", job, env=path).out


def test_four_ranks_match_one(cluster):
    train = {"batch": 166, "optimizer": {"type": "sgd", "lr": 0.02, "momentum": 0.9}}
    job = cluster.write_train_job(worker=TWO_BY_TWO, train=train)
    cluster.run("sgang", "submit", "--wait", job)
    alone = load(cluster.undisturbed(job, 20))
    for name, tensor in load(cluster.export()).items():
        assert np.linalg.norm(tensor - alone[name]) <= 1e-5 * np.linalg.norm(alone[name])


@pytest.mark.parametrize("worker", [TWO_BY_TWO, {"per_node": 4}])
@pytest.mark.usefixtures("pmix")
def test_with_no_supervisor_survivors_name_a_killed_rank_and_exit(cluster, worker):
    job = cluster.write_train_job(worker=worker, train={"steps": 10**9})
    shape = f"-N{worker.get('nodes', 1)} --ntasks-per-node={worker['per_node']}"
    cluster.start(f"srun -l -K0 --mpi=pmix {shape} --sgang-job={job} sgang engine", "srun")
    errors = cluster.path / "srun.err"
    wait_for(lambda: errors.exists() and "test accuracy" in errors.read_text(), "training")
    [victim] = [
        pid
        for pid in cluster.run("pgrep", "sgang-engine").out.split()
        if "SGANG_RANK=2" in cluster.run("cat", f"/proc/{pid}/environ").out.split("\0")
    ]
    cluster.kill(victim)
    named = re.findall(r"^(\d): lost (worker-\d)", cluster.finish("srun").err, re.MULTILINE)
    assert sorted(named) == [(rank, "worker-2") for rank in "013"]


def test_submitting_again_resumes_unless_a_setting_has_changed(cluster):
    job = cluster.write_train_job(worker=TWO_BY_TWO)

    def submit(*options, status=0):
        return cluster.run("sgang", "submit", "--wait", job, *options, status=status)

    def outcome():
        now = cluster.get()
        return now["resumed_from"], now["step"], len(now["ranks"]), cluster.saved_steps()

    submit()
    submit()
    assert outcome() == (20, 20, 4, [20])
    assert cluster.get()["metrics"]["accuracy"] > 0.5
    submit("--set", "roles.worker.replicas=3", "--set", "train.steps=30")
    assert outcome() == (20, 30, 3, [20, 30])

    changed = ("--set", "train.steps=40", "--set", "train.optimizer.lr=0.01")
    assert "train.optimizer.lr was 0.001, and is now 0.01" in submit(*changed, status=2).err
    assert cluster.get()["slurm_jobs"] == [3]
    submit(*changed, "--resume")
    assert outcome() == (30, 40, 4, [20, 30, 40])

    submit("--fresh")
    assert outcome() == (None, 20, 4, [20])
    [aside] = cluster.path.glob("job.ckpt/replaced-*")
    assert cluster.run("sgang", "checkpoint", "verify", aside).out.count(": ok") == 3


def test_a_job_whose_checkpoints_have_gone_fails_and_goes_on_once_they_are_back(cluster):
    job = cluster.write_train_job(train={"steps": 10**9})
    cluster.run("sgang", "submit", job, env={"SGANG_OUTAGE_SECONDS": "0"})
    cluster.training(1)
    cluster.run("sgang", "suspend", "job")
    saved = cluster.wait_until(lambda job: job["state"] == "Suspended")["saved_step"]
    directory, away = cluster.path / "job.ckpt", cluster.path / "away"
    directory.rename(away)
    cluster.run("sgang", "resume", "job")
    ended = cluster.ended()
    assert ended["state"] == "Failed"
    assert f"has saved step {saved} in {directory}" in ended["reason"]

    wait_for(lambda: cluster.queue() == [], "the Slurm job to end")
    shutil.rmtree(directory)
    away.rename(directory)
    cluster.run("sgang", "submit", job)
    assert cluster.training(1)["resumed_from"] == saved
    cluster.run("sgang", "cancel", "job")


def test_a_survivor_with_only_its_share_knows_that_checkpoints_have_gone(cluster):
    train = {"steps": 10**9, "strategy": "zero1"}
    cluster.run("sgang", "submit", cluster.write_train_job(worker={"replicas": 2}, train=train))
    first, second = (rank["pid"] for rank in cluster.training(2)["ranks"])
    cluster.kill(first, "USR1")
    saved = cluster.wait_until(lambda job: job["saved_step"])["saved_step"]
    for checkpoint in cluster.path.glob("job.ckpt/step-*"):
        checkpoint.rename(cluster.path / checkpoint.name)
    cluster.kill(second)
    assert f"has saved step {saved} in" in cluster.ended()["reason"]


def test_a_directory_that_the_nodes_do_not_share_fails_the_job(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, checkpoint={"dir": "/dev/shm/own"})
    failure = cluster.run("sgang", "submit", "--wait", job, status=2)
    assert "checkpoint.dir must be one directory that all nodes share" in failure.err


def test_a_variable_in_the_directory_is_read_once_for_all_ranks(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, checkpoint={"dir": "at-${SLURMD_NODENAME}"})
    cluster.run("sgang", "submit", "--wait", job)
    cluster.run("sgang", "checkpoint", "verify", "at-n1")


def test_ranks_that_cannot_reach_each_other_fail_the_job(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, env={"UCX_TLS": "sm,self"})
    assert "cannot reach each other" in cluster.run("sgang", "submit", "--wait", job, status=1).err


@pytest.mark.parametrize("slurm", [{}, {"hold": True}])
def test_two_jobs_cannot_write_one_directory(cluster, slurm):
    cluster.run("sgang", "submit", cluster.write_train_job(train={"steps": 10**9}, slurm=slurm))
    if not slurm:
        cluster.training(1)
    other = cluster.write_train_job("other", checkpoint={"dir": "job.ckpt"})
    assert "the job job is using" in cluster.run("sgang", "submit", other, status=2).err
    assert "the job job is using" in cluster.run("sgang", "engine", other, "--fresh", status=2).err
