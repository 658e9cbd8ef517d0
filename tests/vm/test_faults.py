"""The engine, sgang.Run and a rescued DDP program go through the same faults, side by side.

The tests share those three jobs, and run in this order.
"""

import pytest

from harness.vm_cluster import PATIENCE
from harness.workspace import wait_for

NAMES = ("engine", "run", "ddp")
# Takes the server's link down while each job's newest checkpoint is unfinished, and a file is open.
CUT_OFF_IN_MID_WRITE = """
cd /nfs/export/ada/.sgang/checkpoints
writing() {
  for job in engine run ddp; do
    steps=($job/step-*)
    [[ -d ${steps[-1]} && ! -e ${steps[-1]}/manifest.json ]] || return
  done
  compgen -G '*/step-*/.tmp-*'
}
until writing && ip link set eth0 down && writing; do ip link set eth0 up; sleep 0.5; done
"""


@pytest.fixture(scope="module")
def site(booted, ada, engine_job):
    booted.slow_down_verbs("200ms")
    saves = {"checkpoint": {"every": "20s"}}
    workers = {"worker": {"nodes": 2, "per_node": 1, "memory": "1200M"}}
    ada.submit("engine", **engine_job, **saves)
    for name, more in (
        ("run", {"reproducible": True, "shards": 2}),
        ("ddp", {"framework": "pytorch"}),
    ):
        ada.submit(name, roles=workers, command=["python3", f"{name}.py", name], **saves, **more)
    yield booted
    booted.clear()
    booted.slow_down_verbs(None)


@pytest.fixture
def before(site, ada):
    jobs = {name: ada.training(name) for name in NAMES}
    # So that one node's fault is every job's.
    assert len({nodes_of(job) for job in jobs.values()}) == 1
    return jobs


def nodes_of(job):
    return tuple(rank["node"] for rank in job["ranks"])


def processes_of(job):
    return [(rank["node"], rank["pid"]) for rank in job["ranks"]]


def moved_off(ada, node):
    for name in NAMES:
        ada.wait_until(name, lambda job: job["ranks"] and node not in nodes_of(job))
    return {name: ada.training(name) for name in NAMES}


def test_the_engine_and_run_train_over_verbs(site, ada, before):
    for name in ("engine", "run"):
        assert [rank["transport"] for rank in before[name]["ranks"]] == ["infiniband"] * 2
    for node in nodes_of(before["engine"]):
        counters = site[node].shell("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts")
        assert int(counters) > before["engine"]["step"]


def test_a_kill(site, ada, before):
    for job in before.values():
        node, pid = processes_of(job)[1]
        site[node].shell(f"kill -KILL {pid}")
    for name, old in before.items():
        ada.wait_until(name, lambda job, old=old: processes_of(job)[1:] != processes_of(old)[1:])
        new = ada.training(name)
        assert (new["restarts"], new["slurm_jobs"]) == (1, old["slurm_jobs"])
        # The survivor of the first two keeps its process.
        assert (processes_of(new)[0] == processes_of(old)[0]) == (name != "ddp")


def test_the_nfs_server_restarts_in_the_middle_of_a_checkpoint(site, ada, before):
    # Slow answers make the saves overlap. The server then loses what it had not synced.
    with site.netem("files", "delay 1s"):
        site["files"].shell(CUT_OFF_IN_MID_WRITE)
        site["files"].power_off()
    site.power_on()
    for name, old in before.items():
        step = ada.training(name)["step"]
        new = ada.wait_until(name, lambda job, step=step: (job["saved_step"] or 0) > step)
        assert processes_of(new) == processes_of(old)


def test_the_batch_host_loses_power(site, ada, before):
    victim = nodes_of(before["engine"])[0]
    site[victim].power_off()
    for job in moved_off(ada, victim).values():
        assert job["resumed_from"] > 0
    site.power_on()
    site.slow_down_verbs("200ms")


def test_a_node_is_cut_off(site, ada, before):
    victim = nodes_of(before["engine"])[1]
    with site.netem(victim, "loss 100%"), site.dropping(victim):
        after = moved_off(ada, victim)
        # Its ranks have ended by themselves, so none goes on beside the new ones.
        pids = " ".join(f"/proc/{processes_of(job)[1][1]}/exe" for job in before.values())
        assert site[victim].shell(f"readlink {pids} || true") == ""
    for name, job in after.items():
        assert job["resumed_from"] >= before[name]["step"]
    site.power_on()
    site.slow_down_verbs("200ms")


def test_a_preemption(site, ada, before):
    ada.run("sbatch", "-p", "urgent", "-N3", "--exclusive", "-o", "/dev/null", "--wrap=true")
    for name, old in before.items():
        new = ada.wait_until(name, lambda job, old=old: job["resumed_from"] != old["resumed_from"])
        assert new["resumed_from"] >= old["step"]
        assert new["slurm_jobs"] == old["slurm_jobs"]
        news = " ".join(event["text"] for event in new["events"][len(old["events"]) :])
        assert "preempted" in news
        assert "not saved" not in news


def test_they_end_with_an_undisturbed_runs_weights(site, ada, before):
    ada.run("sgang", "cancel", "engine")
    site.slow_down_verbs(None)
    ada.write("hurry", "")
    for name in ("run", "ddp"):
        assert ada.ended(name)["state"] == "Succeeded"

    # On a guest, since another kind of processor may round otherwise.
    stopped = ada.get("engine")
    alone = ["name=alone", "checkpoint.dir=alone", "roles={worker: {}}", "checkpoint.every=1d"]
    alone.append(f"train.steps={stopped['saved_step']}")
    ranks = "export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2 OMP_NUM_THREADS=1"
    ada.run(
        *("sbatch", "-c2", "-o", "plain-ddp.out", "--wrap"),
        f"{ranks}; RANK=1 python3 ddp.py plain-ddp & RANK=0 python3 ddp.py plain-ddp; wait",
    )
    ada.run("sgang", "engine", "engine.yaml", *(f"--set={each}" for each in alone))
    ada.shell("PYTHONPATH=/opt/sgang/share/sgang/python OMP_NUM_THREADS=1 python3 run.py plain-run")
    wait_for(lambda: not ada.shell("squeue --noheader"), "plain DDP", PATIENCE, 3)

    ada.run("sgang", "checkpoint", "export", stopped["checkpoint_dir"], "engine.safetensors")
    ada.run("sgang", "checkpoint", "export", "alone", "alone.safetensors")
    ada.run("cmp", "engine.safetensors", "alone.safetensors")
    for name in ("run", "ddp"):
        ada.run("cmp", f"{name}.weights", f"plain-{name}.weights")
