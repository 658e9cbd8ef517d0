"""Text files, their vocabulary and their samples."""

import gzip

import numpy as np
import pytest
from data.data_dump import load, refusal, run
from data.tokens import PROSE, assert_same_tokens, varied_text
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from harness.paths import ROOT

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def load_text(path, **options):
    return load(path, model="bert", **options)


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("size", [2000, 200_000])
def test_the_tokens_are_those_of_hugging_face(tmp_path, lowercase, size):
    """With room for every character, no [UNK] hides a difference."""
    path = tmp_path / "text.txt"
    path.write_bytes(varied_text().encode())
    options = {"lowercase": int(lowercase), "vocabulary_size": size, "cache": tmp_path / "cache"}
    vocabulary = load_text(path, ids="", **options).vocabulary
    ids = {token: index for index, token in enumerate(vocabulary)}
    assert len(ids) == len(vocabulary) <= size
    tokenizer = Tokenizer(models.WordPiece(ids, max_input_chars_per_word=100))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    assert_same_tokens(path, tokenizer, **options)


def test_a_built_vocabulary_has_the_characters_and_then_the_commonest_pieces(tmp_path):
    (tmp_path / "a.txt").write_text("Low low low lower lower newest")
    vocabulary = load_text(tmp_path).vocabulary
    assert vocabulary[:5] == SPECIAL
    assert vocabulary[5:13] == ["##w", "##o", "l", "##e", "##r", "##s", "##t", "n"]
    assert vocabulary[13:] == ["##ow", "low", "##er", "lower"]
    assert load_text(tmp_path, vocabulary_size=7).vocabulary == vocabulary[:7]


def test_a_built_vocabulary_covers_its_text_in_few_tokens():
    data = load_text(ROOT / "README.md", vocabulary_size=350)
    assert len(data.vocabulary) == 350
    assert 1 not in data.train.labels
    assert data.train.labels.size < (ROOT / "README.md").stat().st_size / 2


def test_samples_run_through_the_files_in_name_order(tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(["a", "b", *SPECIAL, "##b", ""]))
    (tmp_path / "train-2.txt").write_text("b b c")
    (tmp_path / "train-1.txt").write_text("a ab a")
    (tmp_path / "valid.txt").write_text("b a b")
    (tmp_path / "README.txt").write_text("a")
    data = load_text(tmp_path, sequence=5, vocabulary=tmp_path / "vocab.txt")
    assert data.train.labels.tolist() == [[4, 0, 0, 7, 5], [4, 0, 1, 1, 5], [4, 3, 5, -1, -1]]
    assert data.test.labels.tolist() == [[4, 1, 0, 1, 5]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gzip"])
def test_the_encoding_makes_no_difference(tmp_path, encoding):
    text = PROSE * 300
    (tmp_path / "plain.txt").write_bytes(text.encode())
    saved = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    (tmp_path / "saved.txt").write_bytes(saved)
    plain, other = (load_text(tmp_path / name).train for name in ("plain.txt", "saved.txt"))
    np.testing.assert_array_equal(plain.labels, other.labels)
    assert plain.fingerprint == other.fingerprint


def test_the_cache_and_the_fingerprint_follow_the_text_and_its_settings(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("One one two")

    def fingerprint(**options):
        found = load_text(path, cache=tmp_path / "cache", **options).train.fingerprint
        assert found == load_text(path, **options).train.fingerprint
        return found

    seen = [fingerprint(), fingerprint(lowercase=0), fingerprint(sequence=4)]
    seen.append(fingerprint(vocabulary_size=7))
    path.write_text("One two one")
    assert len({*seen, fingerprint()}) == 5


@pytest.mark.parametrize("check", [{}, {"check": 1}])
def test_what_is_amiss_is_named(tmp_path, check):
    path = tmp_path / "a.txt"
    path.write_bytes("one\ntwo\ncafé\n".encode("latin-1"))
    assert f"{path}:3:4: this is not UTF-8" in refusal(path, model="bert", **check)
    path.write_bytes("раз два".encode("utf-16-le"))
    assert f"{path}:1:8: text cannot hold a NUL" in refusal(path, model="bert", **check)
    (tmp_path / "a.jsonl").write_text('{"text": "one"}')
    assert "is not plain text" in refusal(tmp_path / "a.jsonl", model="bert", **check)
    path.write_text(" \n")
    assert "holds no text" in refusal(path, model="bert", **check)
    assert "is text, but cnn trains on" in refusal(tmp_path, model="cnn", **check)
    (tmp_path / "v").write_text("\n".join(SPECIAL[:-1]))
    assert "no line [MASK]" in refusal(path, model="bert", vocabulary=tmp_path / "v", **check)
    (tmp_path / "the-train-robbery.txt").write_text("a")
    assert "which to train on is unclear" in refusal(tmp_path, model="bert", **check)


def test_only_a_little_text_is_for_the_login_node(tmp_path):
    for megabytes, verdict in ((1, "small\n"), (17, "large\n")):
        (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a " * (megabytes << 19), 1))
        assert run(tmp_path, model="./own.so", check=1) == verdict
