import os
from pathlib import Path

import pytest


@pytest.fixture
def python():
    """A Python with PyTorch: Debian's, unless `./dev test --frameworks` names a newer one."""
    return os.environ.get("SGANG_TEST_PYTHON", "/usr/bin/python3")


@pytest.fixture
def new_python():
    """One with FSDP2."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    found = cache / "sgang/pytorch/bin/python"
    if not found.exists():
        pytest.skip("FSDP2 needs conda-forge's PyTorch, and there was no micromamba to install it")
    return str(found)
