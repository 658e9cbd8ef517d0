import os
import shutil
from pathlib import Path

import pytest

from harness.paths import BUILD


@pytest.fixture
def python(tmp_path):
    """A Python with PyTorch: Debian's, unless `./dev test --frameworks` names a newer one. The
    programs beside this file are put in the test's directory."""
    shutil.copytree(Path(__file__).parent / "programs", tmp_path, dirs_exist_ok=True)
    return os.environ.get("SGANG_TEST_PYTHON", "/usr/bin/python3")


@pytest.fixture
def package():
    """Variables for a process that is not in a job that takes steps."""
    return {"PYTHONPATH": str(BUILD / "share/sgang/python"), "OMP_NUM_THREADS": "1"}
