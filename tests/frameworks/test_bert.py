"""One step on the published bert-base-uncased, which it downloads, beside transformers."""

import json
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from harness.paths import ROOT

PYTHON = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin/python"
# High enough that the weights' rounding does not hide the gradient.
LR = 1000


def test_the_loss_and_gradients_are_transformers_and_it_loads_the_export(workspace):
    for name in ("config.json", "vocab.txt", "tokenizer_config.json", "model.safetensors"):
        published = Path(hf_hub_download("google-bert/bert-base-uncased", name)).parent
    (workspace.path / "text.txt").write_text((ROOT / "README.md").read_text()[:900])
    train = {
        "model": "bert",
        "bert": {"pretrained": str(published), "sequence": 64, "dropout": 0},
        "data": "text.txt",
        "steps": 1,
        "optimizer": {"type": "sgd", "lr": LR},
    }
    job = workspace.write_job(train=train, checkpoint={"dir": "job.ckpt"})
    log = workspace.run("sgang", "engine", job).err
    workspace.run("sgang", "checkpoint", "export", "job.ckpt", "out/")

    script = Path(__file__).parent / "bert_reference.py"
    run = workspace.run(PYTHON, script, published, "out", "text.txt", LR, seconds=600)
    theirs = json.loads(run.out)
    print(theirs["loss"], max(theirs["errors"].values()))
    assert theirs["unread"] == []
    assert float(re.search(r"1/1: loss ([\d.]+)", log)[1]) == pytest.approx(
        theirs["loss"], abs=1e-4
    )
    assert len(theirs["errors"]) == 190
    assert {name: error for name, error in theirs["errors"].items() if not error < 1e-4} == {}
