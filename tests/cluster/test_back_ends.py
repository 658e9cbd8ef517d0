"""The job key `collectives`."""

import shutil

import pytest

from harness.faults import pids, saved_beyond
from harness.paths import ROOT

ENDLESS = {"steps": 10**9, "reproducible": True, "hidden": 32, "evaluate_every": 10**9}
TWO_NODES = {"nodes": 2, "per_node": 1}


def transports(job):
    return {rank["transport"] for rank in job["ranks"]}


@pytest.mark.usefixtures("pmix")
def test_the_engine_on_mpi_restarts_from_its_checkpoint_and_saves_when_it_is_stopped(cluster):
    job = cluster.write_train_job(
        worker=TWO_NODES, train=ENDLESS, checkpoint={"every": 50}, collectives="mpi"
    )
    cluster.run("sgang", "submit", job)
    before = cluster.training(2)
    assert transports(before) == {"mpi"}
    assert "a death restarts every rank from the last checkpoint" in cluster.logs()
    cluster.wait_until(saved_beyond(0))
    cluster.kill(pids(before)[1])
    resumed = cluster.wait_until(lambda job: job["resumed_from"])
    assert (resumed["restarts"], resumed["resumed_from"] % 50) == (1, 0)
    assert "worker-1 on " in cluster.logs().partition("restarting every rank")[0].splitlines()[-2]
    assert pids(cluster.training(2))[0] != pids(before)[0]

    cluster.run("sgang", "cancel", "job")
    stopped = cluster.get()["saved_step"]
    assert f"stopped at step {stopped}\n" in cluster.logs()
    cluster.run("sgang", "submit", "--wait", job, "--set", f"train.steps={stopped + 5}")
    assert (cluster.get()["state"], cluster.get()["restarts"]) == ("Succeeded", 0)
    assert cluster.export() == cluster.undisturbed(job, stopped + 5)


@pytest.mark.usefixtures("pmix")
def test_a_script_on_mpi_outlives_its_own_error_and_rank_0_may_end_last(cluster):
    shutil.copy(ROOT / "tests/pytorch/programs/on_mpi.py", cluster.path)
    job = cluster.write_job(
        roles={"worker": TWO_NODES},
        command=["/usr/bin/python3", "on_mpi.py"],
        checkpoint={"dir": "job.ckpt", "every": 4},
        collectives="mpi",
    )
    cluster.run("sgang", "submit", "--wait", job)
    ended = cluster.get()
    assert (transports(ended), ended["restarts"]) == ({"mpi"}, 1)
    assert ended["resumed_from"] in (4, 8)
    assert "the script's own error" in cluster.logs()
    assert (cluster.path / "weights").read_text() == "[12.0]"


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"collectives": "gloo"}, "ucx"),
        ({"collectives": "nccl"}, "needs GPUs"),
        ({"collectives": "mpi", "worker": {"replicas": {"min": 1, "max": 2}}}, "cannot be a range"),
        ({"collectives": "mpi", "train": {"strategy": "ps"}, "servers": 1}, "use ucx"),
        ({"collectives": "mpi", "srun": {"mpi": "none"}}, "needs PMIx"),
    ],
)
def test_a_job_that_its_back_end_cannot_carry_is_refused(workspace, sections, cause):
    job = workspace.write_train_job(**sections)
    line = next(
        number
        for number, text in enumerate((workspace.path / job).read_text().splitlines(), 1)
        if "collectives" in text
    )
    error = workspace.run("sgang", "validate", job, status=2).err
    assert f"job.yaml:{line}:" in error
    assert cause in error


def test_a_script_with_no_gpu_does_not_take_another_back_end_than_nccl(cluster):
    job = cluster.write_job(
        roles={"worker": {"replicas": 2}},
        command=["/usr/bin/python3", "-c", "import sgang; sgang.init()"],
        slurm={"exclusive": True},
        restart={"max": 0},
        collectives="nccl",
    )
    assert cluster.run("sgang", "submit", "--wait", job, status=None).status != 0
    assert "is not on a GPU" in cluster.logs()
