"""The engine's tokens beside Hugging Face's, on the published vocabularies, which it downloads."""

import pytest
from data.tokens import assert_same_tokens, varied_text
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness.paths import ROOT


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
