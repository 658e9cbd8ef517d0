"""A range of replicas for an ordinary command, and the elastic PyTorchJob that becomes one."""

import json

import pytest

from harness.manifests import (
    assert_refused,
    job,
    limits,
    manifest,
    pods,
    shapes,
    translate,
    variables,
    write,
)

TORCHRUN = ["torchrun", "t.py"]
AT_ETCD = ["torchrun", "--rdzv_backend=etcd", "--rdzv_endpoint", "etcd:2379", "t.py"]
POLICY = {"minReplicas": 1, "maxReplicas": 4}
RANGE = {"worker": {"replicas": {"min": 1, "max": 4}, "per_node": 1}}


def elastic(roles, **policy):
    return job("PyTorchJob", roles, elasticPolicy=POLICY | policy)


def read(workspace, *documents):
    return translate(workspace, write(workspace, *documents))


def etcd(kind="Deployment", **container):
    pod = {"spec": {"containers": [{"name": "a", **(container or {"image": "etcd"})}]}}
    return manifest(kind, "etcd", **(pod if kind == "Pod" else {"spec": {"template": pod}}))


@pytest.mark.parametrize("keys", [{"launch": "per-node"}, {"restart": {"signal": "USR1"}}])
def test_an_ordinary_command_may_have_a_range(workspace, keys):
    file = workspace.write_job(roles=RANGE, command=["./train"], **keys)
    rendered = json.loads(workspace.run("sgang", "render", "--json", file).out)
    assert "#SBATCH --nodes=1-4\n" in rendered["script"]
    assert "every" not in rendered["job"]["checkpoint"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"roles": RANGE | {"ps": {}}}, "has one role"),
        ({"roles": RANGE, "success": "worker-1"}, "at its smallest size"),
    ],
)
def test_a_range_must_not_leave_the_job_in_doubt(workspace, keys, cause):
    file = workspace.write_job(command=["./train"], **keys)
    assert cause in workspace.run("sgang", "validate", file, status=2).err


def test_an_elastic_policy_gives_a_range_of_nodes(workspace):
    roles = {"Worker": pods(2, "Never", command=TORCHRUN)}
    rendered, script, warnings = read(workspace, elastic(roles, maxRestarts=9, rdzvBackend="c10d"))
    assert shapes(rendered) == {"worker": ({"min": 1, "max": 4}, 1, 1, 0, None)}
    assert "#SBATCH --nodes=1-4\n" in script
    assert (rendered["restart"]["policy"], rendered["restart"]["max"]) == ("on-failure", 9)
    assert "rdzvBackend is ignored" in warnings


@pytest.mark.parametrize(
    ("command", "launch", "replicas"),
    [
        (TORCHRUN, "per-node", {"min": 2, "max": 8}),
        (["torchrun", "--nnodes=2:3", "t.py"], "per-node", {"min": 4, "max": 6}),
        (["torchrun", "--nnodes=2", "t.py"], "per-node", 4),
        (AT_ETCD, "per-node", {"min": 2, "max": 8}),
    ],
)
def test_the_range_counts_pods_of_several_processes(workspace, command, launch, replicas):
    roles = {"Worker": pods(2, command=command, resources=limits(2))}
    rendered, _, _ = read(workspace, elastic(roles), etcd())
    assert rendered["launch"] == launch
    assert shapes(rendered) == {"worker": (replicas, 2, 1, 1, None)}


def test_a_master_is_in_the_range_only_if_it_is_as_a_worker(workspace):
    role = pods(command=[*TORCHRUN, "--host=job-master-0"])
    rendered, _, _ = read(workspace, elastic({"Worker": role, "Master": role}))
    assert shapes(rendered) == {"worker": ({"min": 1, "max": 4}, 1, 1, 0, None)}
    assert rendered["command"][-1] == "--host=${MASTER_ADDR}"

    other = pods(command=TORCHRUN)
    rendered, _, warnings = read(workspace, elastic({"Worker": other, "Master": role}))
    assert [role["replicas"] for role in rendered["roles"].values()] == [1, 1]
    assert "the job keeps its 2 replicas" in warnings


@pytest.mark.parametrize(
    "server",
    [
        etcd(),
        etcd("StatefulSet", image="registry.example:5000/bitnami/etcd:3.5"),
        etcd("Pod", image="own", command=["/usr/local/bin/etcd", "--enable-v2"]),
    ],
)
def test_the_etcd_of_a_pytorchjob_is_passed_over(workspace, server):
    policy = {"rdzvBackend": "etcd", "rdzvHost": "etcd", "rdzvPort": 2379}
    role = pods(2, command=TORCHRUN, env=variables(PET_RDZV_BACKEND="etcd"))
    training = job("PyTorchJob", {"Worker": role}, elasticPolicy=policy)
    rendered, _, warnings = read(workspace, server, manifest("Service", "etcd"), training)
    assert "of etcd is ignored" in warnings
    assert "etcd" not in json.dumps(rendered["env"])


@pytest.mark.parametrize(
    ("documents", "marker", "cause"),
    [
        (
            [elastic({"Worker": pods(command=TORCHRUN)}), etcd(image="redis")],
            "Deployment",
            "cannot run",
        ),
        ([etcd(), job("TFJob", {"Worker": pods(command=["a"])})], "Deployment", "cannot run"),
        (
            [etcd(), elastic({"Worker": pods(command=[*TORCHRUN, "--store=etcd:2379"])})],
            "--store",
            "is not started here",
        ),
        ([elastic({"Worker": pods(5, command=TORCHRUN)})], "elasticPolicy", "allows 1 to 4"),
    ],
)
def test_what_would_need_the_cluster_is_refused(workspace, documents, marker, cause):
    assert_refused(workspace, documents, marker, cause)
