import pytest

from harness.cluster import Cluster
from harness.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as sandbox:
        yield sandbox
