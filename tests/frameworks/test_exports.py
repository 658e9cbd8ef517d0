"""Exports of Transformers' and PEFT's models, as those libraries load them."""

import os
from pathlib import Path

from harness.paths import BUILD

PYTHON = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin/python"


def test_an_export_is_the_model_that_was_trained(workspace):
    env = {
        "PYTHONPATH": str(BUILD / "share/sgang/python"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    workspace.run(PYTHON, Path(__file__).parent / "exports.py", env=env, seconds=600)
