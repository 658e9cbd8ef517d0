"""One cluster serves the whole suite. Its logs are in build/tests/vm/cluster0/logs."""

from contextlib import closing
from pathlib import Path

import pytest

from harness.vm_cluster import User, VmCluster
from harness.workspace import write_data


@pytest.fixture(scope="session")
def booted(tmp_path_factory):
    work = tmp_path_factory.mktemp("cluster")
    with closing(VmCluster(work)) as cluster:
        write_data(work / "site/data")
        cluster.power_on()
        ada = User("ada", cluster["login"])
        for program in (Path(__file__).parent / "programs").glob("*.py"):
            ada.write(program.name, program.read_text())
        yield cluster


@pytest.fixture
def site(booted):
    yield booted
    booted.clear()


@pytest.fixture(scope="session")
def ada(booted):
    return User("ada", booted["login"])


@pytest.fixture(scope="session")
def engine_job():
    """The sections of a job that trains on two nodes until it is stopped."""
    endless = {"steps": 10**9, "evaluate_every": 10**9, "reproducible": True, "shards": 2}
    return {
        "roles": {"worker": {"nodes": 2, "per_node": 1, "memory": "500M"}},
        "train": {"data": "/site/data", "batch": 8, "hidden": 16, **endless},
    }
