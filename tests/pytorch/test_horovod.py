"""sgang.torch, in the place of horovod.torch."""

import os
import subprocess
from pathlib import Path

import pytest


def test_horovods_values_on_two_nodes(cluster, python, package):
    command = ("sgang", "run", "-N2", "--framework", "horovod", python, "hvd_values.py")
    assert cluster.run(*command, env=package, seconds=300).out.count("has Horovod's values") == 2


@pytest.mark.parametrize("command", ["hvd_beyond.py", "hvd_random.py 40", "hvd_faults.py"])
def test_on_forked_ranks(command, python, package, tmp_path):
    package["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1])
    result = subprocess.run(
        [python, *command.split()],
        cwd=tmp_path,
        env=os.environ | package,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
