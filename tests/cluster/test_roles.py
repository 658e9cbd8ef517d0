"""Roles that differ, their GPUs, and what restarts and ends them."""

import json
import shlex

import pytest

from harness.cluster import Cluster
from harness.ranks import REPORT, column
from harness.workspace import wait_for


@pytest.fixture
def gpus(tmp_path):
    with Cluster(tmp_path, "--nodes", 5, "--gpus", "a100:4", "--gpus", "t4:1") as cluster:
        yield cluster


def devices(ranks, index="LOCAL_RANK"):
    """The GPUs that the ranks would pick."""
    return [
        (rank["SLURMD_NODENAME"], rank["CUDA_VISIBLE_DEVICES"].split(",")[int(i)])
        for rank in ranks
        for i in rank[index].split(",")
    ]


def test_each_rank_gets_a_gpu_of_its_own_in_every_style_of_request(gpus, reports):
    own = [("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")]
    worker = {"nodes": 2, "per_node": 2, "gpus": "a100:1"}
    job = gpus.write_job(roles={"worker": worker}, framework="pytorch", command=REPORT)
    run = ["sgang", "run", "-wn1,n2"]
    shape = ["--framework=pytorch", "-N2", "--ntasks-per-node=2"]
    for seen, command in (
        (2, [job]),
        (2, [job, "--set", "gpu_request=gpus-per-node"]),
        (1, [job, "--set", "gpu_request=gpus-per-task"]),
        (2, [job, "--set", "roles.worker.gpus=0", "--gres=gpu:a100:2"]),
        (2, [*shape, "--gres=gpu:a100:2", *REPORT]),
        (2, [*shape, "--gpus-per-node=a100:2", *REPORT]),
        (1, [*shape, "-n4", "--gpus-per-task=a100:1", *REPORT]),
    ):
        gpus.run(*run, *command)
        ranks = reports()
        assert devices(ranks) == devices(ranks, "SGANG_GPUS") == own, command
        assert {len(r["CUDA_VISIBLE_DEVICES"].split(",")) for r in ranks} == {seen}, command
        assert column(ranks, "CUDA_DEVICE_ORDER") == ["PCI_BUS_ID"] * 4
    gpus.run(*run, job, "--set", "roles.worker.gpus=a100:2")
    assert len(set(devices(reports(), "SGANG_GPUS"))) == 8


@pytest.mark.parametrize("start", [["submit", "--wait"], ["run"]])
def test_roles_get_their_own_resources_and_tf_config(gpus, reports, start):
    job = gpus.write_job(
        roles={
            "chief": {"gpus": "t4:1", "memory": "1Gi", "command": [*REPORT, "chief"]},
            "worker": {"nodes": 2, "per_node": 2, "cpus": 2, "gpus": "a100:1"},
            "ps": {"replicas": 2, "cpus": 3, "slurm": {"nodelist": "n4"}},
            "evaluator": {},
        },
        framework="tensorflow",
        success="all",
        command=REPORT,
    )
    gpus.run("sgang", *start, job)
    ranks = reports()
    assert column(ranks, "arguments") == [["chief"]] + [[]] * 7
    assert column(ranks, "SLURM_CPUS_PER_TASK") == list("12222331")
    assert column(ranks, "SLURM_CPUS_ON_NODE") == list("14444661")
    assert column(ranks[5:7], "SLURMD_NODENAME") == ["n4"] * 2
    assert ranks[0]["CUDA_VISIBLE_DEVICES"] == "4"
    assert len(set(devices(ranks[:5], "SGANG_GPUS"))) == 5
    assert column(ranks[5:], "CUDA_VISIBLE_DEVICES") == [None] * 3
    configs = [json.loads(config) for config in column(ranks, "TF_CONFIG")]
    members = configs[0]["cluster"]
    assert {role: len(hosts) for role, hosts in members.items()} == {
        "chief": 1,
        "worker": 4,
        "ps": 2,
    }
    assert len({host for hosts in members.values() for host in hosts}) == 7
    assert configs[7]["task"] == {"type": "evaluator", "index": 0}
    for rank, config in zip(ranks[:7], configs, strict=False):
        own = config["cluster"][config["task"]["type"]][config["task"]["index"]]
        assert config["cluster"] == members
        assert own.startswith(f"10.77.0.1{rank['SLURMD_NODENAME'][1]}:")


def test_a_heterogeneous_job_is_restarted_and_moved_whole(cluster, reports):
    fail = "case $SGANG_RESTART_COUNT in 0) exit 1;; 1) exit 75;; esac"
    job = cluster.write_job(
        roles={"a": {"cpus": 2, "command": fail}, "b": {"nodes": 2}},
        command=f'[ "$SGANG_RESTART_COUNT" = 2 ] || sleep 600; {shlex.join(REPORT)}',
        restart={"requeue": 1, "requeue_on_exit": [75]},
    )
    cluster.run("sgang", "submit", "--wait", job)
    assert column(reports(), "SGANG_RANK") == ["1", "2"]


def test_the_rest_are_stopped_when_the_deciding_role_ends(cluster):
    job = cluster.write_job(
        roles={
            "chief": {"command": "until [ -e a -a -e b ]; do sleep 0.05; done"},
            "worker": {"command": "trap 'touch warned; exit 1' TERM; touch a; sleep 600 & wait"},
            "ps": {"command": "trap '' TERM; touch b; sleep 600"},
        },
        framework="tensorflow",
        restart={"grace": "1s"},
    )
    assert "grace has run out" in cluster.run("sgang", "submit", "--wait", job).out
    assert (cluster.path / "warned").exists()
    assert cluster.get()["restarts"] == 0


@pytest.mark.parametrize(
    ("policy", "code", "runs"),
    [("never", 137, 1), ("OnFailure", 3, 2), ("exit-code", 127, 1), ("ExitCode", 128, 2)],
)
def test_a_roles_policy_decides_whether_its_failure_is_final(cluster, policy, code, runs):
    job = cluster.write_job(
        roles={"a": {"command": "sleep 600"}, "b": {"restart": policy}},
        command=f"echo >>runs; exit {code}",
        restart={"policy": "never" if runs == 2 else "on-failure", "max": 1},
    )
    cluster.run("sgang", "submit", "--wait", job, status=code)
    assert (cluster.path / "runs").read_text() == "\n" * runs


def test_a_role_that_always_restarts_does_so_alone(cluster):
    job = cluster.write_job(
        roles={
            "main": {"command": "echo >>main; until [ -e twice ]; do sleep 0.05; done"},
            "side": {"restart": "always", "command": "[ -e once ] && touch twice; touch once"},
        },
    )
    cluster.run("sgang", "submit", "--wait", job)
    assert (cluster.path / "main").read_text() == "\n"


def test_a_job_fails_at_its_deadline_however_many_restarts_are_left(cluster):
    job = cluster.write_job(command="sleep 0.3; false", deadline="2s", restart={"max": 1000})
    assert (
        "passed its deadline of 2s" in cluster.run("sgang", "submit", "--wait", job, status=1).err
    )


def test_a_failure_that_follows_the_deciding_success_changes_nothing(cluster):
    after = "until [ -e {} ]; do sleep 0.02; done".format
    job = cluster.write_job(
        roles={"ps": {"command": after("fail") + "; exit 1"}, "chief": {"command": after("go")}},
        success="chief",
    )
    cluster.run("sgang", "submit", job)
    ranks = cluster.wait_until(lambda job: job["state"] == "Running")["ranks"]
    supervisor = cluster.supervisor()
    cluster.kill(supervisor, "STOP")
    files = ("ls", "-l", f"/proc/{cluster.parent_of(ranks[-1]['pid'])}/fd")
    pipes = cluster.run(*files).out.count("pipe:")
    for mark, rank in zip(("go", "fail"), reversed(ranks), strict=True):
        (cluster.path / mark).touch()
        wait_for(
            lambda pid=rank["pid"]: cluster.run("kill", "-0", pid, status=None).status, "its end"
        )
    # The agent closes the program's pipes once it has reported the exit.
    wait_for(lambda: cluster.run(*files).out.count("pipe:") < pipes, "the chief's report")
    cluster.kill(supervisor, "CONT")
    assert (cluster.ended()["state"], cluster.get()["restarts"]) == ("Succeeded", 0)


def test_a_launcher_that_counts_gpus_gets_a_rank_for_each(gpus, reports):
    deepspeed = ("--gres=gpu:a100:2", "deepspeed", "--no_python", "--no_local_rank", *REPORT)
    gpus.run("sgang", "run", "-N1", *deepspeed)
    assert column(reports(), "SGANG_GPUS") == ["0", "1"]
    four = ("-n2", "--gres=gpu:a100:4", *deepspeed[1:])
    assert "a rank for each GPU" in gpus.run("sgang", "run", *four, status=2).err
