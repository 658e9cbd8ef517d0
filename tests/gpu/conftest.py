"""Every node of these sandboxes computes on the machine's first GPU. NCCL allows that, since each
has a host name of its own, and joins them by sockets."""

import importlib.util
import os
import sys

import pytest

from harness.cluster import Cluster
from harness.paths import BUILD


@pytest.fixture
def gpus():
    """For each rank. None in a rehearsal."""
    return int(os.environ["SGANG_TEST_GPUS"])


@pytest.fixture
def cluster(tmp_path):
    plugins = f"PluginDir={BUILD.parent / 'slurm/plugins'}"
    with Cluster(tmp_path, "--gpus", 1, "--conf", plugins, "--share", BUILD.parent) as sandbox:
        yield sandbox


@pytest.fixture
def python():
    if not importlib.util.find_spec("torch"):
        pytest.skip("this Python has no PyTorch")
    return sys.executable
