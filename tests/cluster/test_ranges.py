"""An ordinary command with a range of replicas."""

import pytest

from harness.cluster import Cluster
from harness.manifests import job, pods, write
from harness.ranks import PROGRAM, REPORT, column, take_reports
from harness.workspace import wait_for


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "report.py").write_text(PROGRAM)
    with Cluster(tmp_path, "--nodes", 3) as sandbox:
        yield sandbox


def sizes(cluster, ranks, *names):
    """What the ranks of one start were told, once they all run."""
    wait_for(lambda: len(list(cluster.path.glob("up-*"))) == ranks, f"{ranks} ranks")
    for mark in cluster.path.glob("up-*"):
        mark.unlink()
    reports = take_reports(cluster.path)
    assert len(reports) == ranks
    return {tuple(map(report.get, names)) for report in reports}


def test_an_elastic_pytorchjob_starts_on_the_nodes_that_are_free(cluster):
    policy = {"minReplicas": 1, "maxReplicas": 5, "nProcPerNode": 2}
    file = write(cluster, job("PyTorchJob", {"Worker": pods(command=REPORT)}, elasticPolicy=policy))
    cluster.run("sgang", "submit", "--wait", file)
    reports = take_reports(cluster.path)
    assert column(reports, "PET_NODE_RANK") == ["0", "1", "2"]
    assert {(one["PET_NNODES"], one["WORLD_SIZE"]) for one in reports} == {("3", "6")}


@pytest.mark.parametrize(
    ("launch", "name", "tasks"), [("per-rank", "WORLD_SIZE", 2), ("per-node", "PET_NNODES", 1)]
)
def test_it_takes_a_new_size_with_each_allocation(cluster, launch, name, tasks):
    def assert_started_on(nodes):
        assert sizes(cluster, nodes * tasks, name) == {(str(nodes * tasks),)}

    def set_last_node(state):
        cluster.run("scontrol", "update", f"nodename={last}", f"state={state}", "reason=test")

    last = cluster.run("sinfo", "--noheader", "--Node", "--format=%N").out.split()[-1]
    set_last_node("drain")
    file = cluster.write_job(
        roles={"worker": {"replicas": {"min": 2, "max": 8}, "per_node": 2}},
        framework="pytorch",
        launch=launch,
        restart={"signal": "USR2"},
        command=f"{' '.join(REPORT)}; echo $$ >pid-$SGANG_RANK; touch up-$SGANG_RANK; "
        "exec sleep infinity",
    )
    cluster.run("sgang", "submit", file)
    assert_started_on(2)
    set_last_node("resume")
    assert "keeps the size" in cluster.run("sgang", "scale", "job", 6, status=2).err

    cluster.kill((cluster.path / "pid-0").read_text().strip())
    assert_started_on(2)
    cluster.run("sgang", "suspend", "job")
    cluster.run("sgang", "resume", "job")
    assert_started_on(3)
