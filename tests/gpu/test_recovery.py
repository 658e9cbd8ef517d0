"""The engine's ranks die on real NCCL, and the job ends with an undisturbed run's bytes."""

import random
import time

import pytest

from harness.faults import pids
from harness.gpu_jobs import train, write_model_job

ELASTIC = {"min": 1, "max": 3}


def undisturbed(cluster, model, gpus, settings):
    return train(cluster, write_model_job(cluster, "calm", model, gpus, 1, settings))


@pytest.mark.parametrize(
    ("model", "strategy", "precision"),
    [("cnn", "allreduce", "fp32"), ("bert", "allreduce", "bf16"), ("bert", "zero3", "fp16")],
)
def test_kills_at_chosen_moments_change_no_bit(cluster, gpus, model, strategy, precision):
    settings = {"reproducible": True, "shards": 4, "precision": precision, "steps": 30}
    faults = "1:step.reduced:4,3:join.caught_up:1,2:step.updating:15"
    sections = {"env": {"SGANG_FAULTS": faults}, "checkpoint": {"every": 7}}
    disturbed = settings | {"strategy": strategy}
    job = write_model_job(cluster, "job", model, gpus, 2, disturbed, **sections)
    assert train(cluster, job) == undisturbed(cluster, model, gpus, settings)
    assert cluster.logs().count("injected fault") >= 2
    assert strategy == "zero3" or cluster.get()["resumed_from"] is None


def test_kills_inside_collectives_and_a_lost_node_change_no_bit(cluster, gpus):
    """The layers are so wide that a rank is nearly always in a collective."""
    chance = random.Random(1)
    settings = {"reproducible": True, "shards": 4, "hidden": [1500, 1500], "steps": 10**9}
    restart = {"silence": "5s", "max": 10}
    write_model_job(cluster, "job", "mlp", gpus, ELASTIC, settings, restart=restart)
    cluster.run("sgang", "submit", "job.yaml")
    for deaths in range(1, 5):
        before = pids(cluster.training(3))
        time.sleep(chance.random() / 4)
        cluster.kill(before.pop(chance.choice(list(before))))
        cluster.wait_until(lambda job, deaths=deaths: job["replacements"] == deaths)
        assert before.items() <= pids(cluster.training(3)).items(), cluster.logs()
    cluster.node("kill", cluster.training(3)["ranks"][2]["node"])
    assert cluster.training(2)["restarts"] == 0
    cluster.run("sgang", "cancel", "job")
    settings["steps"] = cluster.get()["step"]
    assert cluster.export() == undisturbed(cluster, "mlp", gpus, settings)
