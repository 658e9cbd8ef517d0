"""ZeRO and parameter servers on Slurm, through deaths and changes of size."""

import re

from harness.elasticdl import tutorial_flags
from harness.faults import committed_samples, pids, run_faults
from harness.workspace import write_data

ELASTIC = {"replicas": {"min": 1, "max": 3}, "cpus": 1}


def test_zero_goes_back_to_its_checkpoint_after_each_kill(tmp_path):
    assert run_faults(3, 4, tmp_path, "zero3").total() == 4


def test_zero_loses_no_step_in_a_planned_resize(cluster):
    train = {"strategy": "zero2", "steps": 10**9, "reproducible": True, "hidden": 8}
    job = cluster.write_train_job(worker=ELASTIC, train=train)
    cluster.run("sgang", "submit", job)
    before = cluster.training(3)["step"]
    cluster.run("sgang", "scale", "job", 2)
    after = cluster.training(2)
    assert after["resumed_from"] >= before
    cluster.run("sgang", "cancel", "job")
    assert cluster.export() == cluster.undisturbed(job, cluster.get()["step"])


def test_a_dead_worker_costs_servers_no_checkpoint_and_a_dead_server_is_restored(cluster):
    train = {"strategy": "ps", "steps": 10**9, "reproducible": True, "hidden": 8}
    job = cluster.write_train_job(worker=ELASTIC, servers=2, train=train, checkpoint={"every": 50})
    cluster.run("sgang", "submit", job)

    def replace(rank):
        victim = pids(cluster.training(5, past=60))[rank]
        cluster.kill(victim)
        cluster.wait_until(lambda job: pids(job).get(rank) not in (victim, None))
        return cluster.training(5)

    assert replace(0)["resumed_from"] is None
    assert replace(4)["resumed_from"] >= 50
    # The other server never had to hold the whole model.
    assert cluster.logs().count("resumed from step") == 1
    cluster.run("sgang", "scale", "job", 1)
    assert [rank["role"] for rank in cluster.training(3)["ranks"]] == ["worker", "ps", "ps"]
    cluster.run("sgang", "cancel", "job")
    assert cluster.export() == cluster.undisturbed(job, cluster.get()["step"])


def test_asynchronous_servers_finish_and_use_every_sample_through_deaths(cluster):
    # Members 4 and 5 are the servers.
    faults = "1:round.posted:200,2:round.posted:301,5:step.reduced:230,6:round.posted:102"
    job = cluster.write_train_job(
        worker={"replicas": 3, "cpus": 1},
        servers=2,
        train={"strategy": "ps", "ps": {"async": True}, "steps": None, "epochs": 40, "hidden": 32},
        checkpoint={"every": 100},
        env={"SGANG_FAULTS": faults, "SGANG_LOG_SAMPLES": "1"},
    )
    log = cluster.run("sgang", "submit", "--wait", job).out
    assert log.count("injected fault") >= 3
    epochs = committed_samples(log)
    assert [sorted(set(epochs[epoch])) for epoch in range(40)] == [list(range(500))] * 40
    assert cluster.get()["metrics"]["accuracy"] > 0.9


def test_the_bert_template_learns(cluster):
    cluster.run("sgang", "new", "bert")
    log = cluster.run("sgang", "submit", "--wait", "bert.yaml", "--set", "train.steps=40").out
    first, *_, last = map(float, re.findall(r"step \d+/40: loss ([\d.]+)", log))
    assert last < first - 0.5


def test_the_line_of_elasticdls_tutorial_trains(cluster):
    write_data(cluster.path / "data", samples=2000)
    log = cluster.run("sgang", "train", *tutorial_flags("data", "data"), "--wait").out
    job = cluster.get("test-mnist")
    assert [rank["role"] for rank in job["ranks"]] == ["worker", "ps"]
    losses = dict(re.findall(r"step (\d+): test loss ([\d.]+)", log))
    assert list(losses) == ["50", "64"]
    assert float(losses["64"]) < float(losses["50"])


def test_servers_may_have_an_earlier_node_than_the_workers(cluster):
    worker = {"nodes": 2, "slurm": {"nodelist": "n3,n4"}}
    job = cluster.write_train_job(worker=worker, train={"strategy": "ps"}, servers=2)
    cluster.run("sgang", "submit", "--wait", job, "--set", "restart.max=0")
    assert [rank["node"] for rank in cluster.get()["ranks"]] == ["n3", "n4", "n1", "n1"]
