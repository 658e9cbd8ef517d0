"""What runs before a pod's program, and what a TrainJob's nodes are told."""

import pytest

from harness.cluster import Cluster
from harness.manifests import (
    job,
    manifest,
    pods,
    replicated,
    runtime,
    train_job,
    variables,
    write,
)
from harness.ranks import PROGRAM, REPORT, column, take_reports
from harness.servers import files_holding
from harness.text import AWKWARD

SPACE = {"name": "space", "mountPath": "/space"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = tmp_path_factory.mktemp("startup")
    (path / "report.py").write_text(PROGRAM)
    with Cluster(path) as sandbox:
        yield sandbox


def submit(cluster, *documents, options=(), status=0):
    file = write(cluster, *documents)
    return cluster.run("sgang", "submit", "--wait", "--fresh", file, *options, status=status)


def sh(text, name=None, **container):
    return {"command": ["sh", "-c", text], **({"name": name} if name else {}), **container}


def reporting(text):
    """A command that reports what the text prints, as FOUND."""
    return ["sh", "-c", f'export FOUND="$({text})"; exec "$@"', "-", *REPORT]


def take_lines(cluster, name):
    lines = (cluster.path / name).read_text().split()
    (cluster.path / name).unlink()
    return sorted(lines)


def test_init_containers_fill_each_pods_emptydir_in_order(cluster):
    token = "hunter2-of-the-hub"
    env = variables(
        WHO={"fieldRef": {"fieldPath": "metadata.name"}},
        TOKEN={"secretKeyRef": {"name": "hub", "key": "token"}},
    )
    first = [
        sh('echo "$WHO ${#TOKEN} ${MAIN:-unset}" > /space/a', "a", env=env, volumeMounts=[SPACE]),
        sh("cp /in/a /in/b", "b", volumeMounts=[SPACE | {"mountPath": "/in"}]),
        sh("until nslookup job-master-0; do sleep 2; done", "wait", image="busybox"),
        {"name": "c", "command": [*REPORT, *AWKWARD], "env": variables(REPORTS="first")},
    ]
    role = {
        "pod": {"initContainers": first, "volumes": [{"name": "space", "emptyDir": {}}]},
        "command": reporting("cat /made"),
        "env": variables(MAIN="set"),
        "volumeMounts": [{"name": "space", "mountPath": "/made", "subPath": "b", "readOnly": True}],
    }
    (cluster.path / "first").mkdir()
    secret = manifest("Secret", "hub", stringData={"token": token})
    submit(cluster, job("PyTorchJob", {"Master": pods(**role), "Worker": pods(2, **role)}), secret)
    reports = take_reports(cluster.path)
    names = ["master-0", "worker-0", "worker-1"]
    assert column(reports, "FOUND") == [f"job-{name} {len(token)} unset" for name in names]
    assert not any(token in str(report) or "SGANG_SETUP" in str(report) for report in reports)
    earlier = take_reports(cluster.path / "first")
    assert column(earlier, "arguments") == [list(AWKWARD)] * 3
    assert column(earlier, "PET_NNODES") == [None] * 3
    assert files_holding(token, cluster.path / "home") == []


def test_only_an_init_container_that_failed_runs_again(cluster):
    first = [sh("echo a >> runs", "a"), sh("echo b >> runs; exit 3", "b")]
    role = pods(pod={"initContainers": first}, command=REPORT)
    submit(cluster, job("PyTorchJob", {"Master": role}, runPolicy={"backoffLimit": 1}), status=1)
    assert "b in node_setup exited with" in cluster.logs()
    assert (take_lines(cluster, "runs"), take_reports(cluster.path)) == (["a", "b", "b"], [])


def test_a_program_for_the_job_is_awaited_and_may_make_the_ranks_directory(cluster):
    fetch = "test $SGANG_RESTART_COUNT = 1 && mkdir made && cp report.py made"
    file = cluster.write_job(
        roles={"worker": {"nodes": 2, "workdir": "made"}},
        node_setup={"fetch": {"command": fetch, "each": "job"}},
        command=REPORT,
    )
    cluster.run("sgang", "submit", "--wait", "--fresh", file)
    assert column(take_reports(cluster.path / "made"), "SGANG_RESTART_COUNT") == ["1", "1"]


@pytest.mark.usefixtures("pmix")
def test_the_slots_of_an_mpi_worker_share_what_was_made_once(cluster):
    def pod(text):
        first = [sh(text, "a", volumeMounts=[SPACE] if "/space" in text else [])]
        return {"initContainers": first, "volumes": [{"name": "space", "emptyDir": {}}]}

    roles = {
        "Launcher": pods(
            pod=pod("echo launcher >> runs"), command=["mpirun", *reporting("ls /space")]
        ),
        "Worker": pods(2, pod=pod("echo worker >> runs; mkdir /space/made"), volumeMounts=[SPACE]),
    }
    submit(cluster, job("MPIJob", roles, slotsPerWorker=2))
    assert column(take_reports(cluster.path), "FOUND") == ["made"] * 4
    assert take_lines(cluster, "runs") == ["launcher", "worker", "worker"]


def test_an_initializer_fills_the_claim_once_for_all_nodes(cluster):
    fetch = sh("echo $STORAGE_URI >> /space/set", volumeMounts=[SPACE])
    jobs = [
        replicated("fetch", "dataset-initializer", **fetch),
        replicated("node", "trainer", volumeMounts=[SPACE]),
    ]
    claims = [{"templates": [{"metadata": {"name": "space"}}]}]
    own = runtime({"torch": {}}, *jobs, volumeClaimPolicies=claims)
    spec = {"initializer": {"dataset": {"storageUri": "hf://lab/set"}}}
    command = reporting("cat /space/set")
    submit(cluster, train_job("own", spec, command=command, numNodes=2, numProcPerNode=2), own)
    names = ("FOUND", "PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "RANK")
    assert [tuple(map(report.get, names)) for report in take_reports(cluster.path)] == [
        ("hf://lab/set", "2", "2", "0", None),
        ("hf://lab/set", "2", "2", "1", None),
    ]


@pytest.mark.parametrize(
    ("name", "index", "size", "address"),
    [
        ("jax", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "JAX_COORDINATOR_ADDRESS"),
        ("xgboost", "DMLC_TASK_ID", "DMLC_NUM_WORKER", "DMLC_TRACKER_URI"),
    ],
)
def test_a_standard_runtime_tells_each_node_its_place(cluster, name, index, size, address):
    document = train_job(f"{name}-distributed", command=REPORT, numNodes=2)
    submit(cluster, document, options=["--set", "image.runtime=host"])
    reports = take_reports(cluster.path)
    assert (column(reports, index), column(reports, size)) == (["0", "1"], ["2", "2"])
    assert all(one[address].startswith(reports[0]["SGANG_NODE_ADDR"]) for one in reports)
