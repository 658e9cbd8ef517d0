"""The engine's tokens beside Hugging Face's, on the published vocabularies, which it downloads."""

import json
import os
from pathlib import Path

import pytest
from data.tokens import assert_same_tokens, varied_text
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness.paths import ROOT

PYTHON = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin/python"


@pytest.mark.parametrize("name", ["bert-base-uncased", "bert-base-cased"])
def test_the_tokens_are_those_of_the_published_model(tmp_path, name):
    path = tmp_path / "text.txt"
    manual = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    path.write_bytes((manual + varied_text()).encode())
    assert_same_tokens(
        path,
        Tokenizer.from_file(hf_hub_download(f"google-bert/{name}", "tokenizer.json")),
        vocabulary=hf_hub_download(f"google-bert/{name}", "vocab.txt"),
        lowercase=int(name.endswith("uncased")),
    )


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_tokens_are_those_that_transformers_loads_from_the_folder(workspace, seed):
    """And an export's folder gives them again."""
    path = workspace.path / "text.txt"
    path.write_bytes(varied_text().encode())
    script = Path(__file__).parent / "tokenizer_reference.py"
    published = hf_hub_download("google-bert/bert-base-multilingual-cased", "vocab.txt")
    workspace.run(PYTHON, script, "save", "base", published, seed, seconds=600)
    train = {"model": "bert", "bert": {"pretrained": "base"}, "data": "text.txt", "steps": 1}
    workspace.run("sgang", "engine", workspace.write_job(train=train, checkpoint={"dir": "ck"}))
    workspace.run("sgang", "checkpoint", "export", "ck", "out/")
    workspace.run(PYTHON, script, "load", "base", "out", seconds=600)
    assert (
        json.loads((workspace.path / "out/config.json").read_text())["hidden_dropout_prob"] == 0.25
    )
    for folder in ("base", "out"):
        loaded = Tokenizer.from_file(str(workspace.path / f"{folder}.json"))
        assert_same_tokens(path, loaded, pretrained=workspace.path / "base")
        assert_same_tokens(path, loaded, pretrained=workspace.path / "out")
