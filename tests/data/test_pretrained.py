"""The tokenizer and the settings in a Hugging Face folder."""

import json
import random
import re

import pytest
from data.data_dump import load, refusal
from data.tokens import PROSE, assert_same_tokens
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ADDED = ["Año", "año nuevo", "漢字", "c++", "<e1>", "<e1>>", "Straße"]


def noise(seed):
    draw = random.Random(seed)
    pools = (PROSE, PROSE.split(), "  ", ADDED, [word.upper() for word in ADDED])
    return "".join(draw.choice(draw.choice(pools)) for _ in range(20_000))


def make_folder(path, lowercase=True, strip_accents=None, chinese=True):
    """As transformers 5 saves it, with room for every character."""
    normalizer = normalizers.BertNormalizer(True, chinese, strip_accents, lowercase)
    letters = sorted(set(normalizer.normalize_str(PROSE + noise(0))) - {" "})
    tokens = [*SPECIAL, *letters, *(f"##{c}" for c in letters)]
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(ADDED[:4])
    tokenizer.add_special_tokens([AddedToken(word, normalized=False) for word in ADDED[4:]])
    tokenizer.save(str(path / "tokenizer.json"))
    settings = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": lowercase,
        "strip_accents": strip_accents,
        "tokenize_chinese_chars": chinese,
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (path / "config.json").write_text('{\n "model_type": "bert"\n}')
    (path / "text.txt").write_bytes((PROSE + noise(0)).encode())
    return tokenizer


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize(("strip_accents", "chinese"), [(None, False), (True, True), (False, True)])
def test_the_tokens_follow_the_folders_settings(tmp_path, lowercase, strip_accents, chinese):
    tokenizer = make_folder(tmp_path, lowercase, strip_accents, chinese)
    assert_same_tokens(tmp_path / "text.txt", tokenizer, pretrained=tmp_path)


def test_the_files_of_older_releases_give_the_same_tokens(tmp_path):
    tokenizer = make_folder(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    pieces = tokenizer.get_vocab(with_added_tokens=False)
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(pieces, key=pieces.get)) + "\n")
    added = {word: tokenizer.token_to_id(word) for word in ADDED}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added, sort_keys=True))
    names = {"mask_token": "[MASK]", "additional_special_tokens": ADDED[4:]}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(names))
    assert_same_tokens(tmp_path / "text.txt", tokenizer, pretrained=tmp_path)


def test_a_cache_does_not_serve_another_tokenizers_tokens(tmp_path):
    make_folder(tmp_path)
    options = {"model": "bert", "pretrained": tmp_path, "cache": tmp_path / "cache", "ids": ""}
    first = load(tmp_path / "text.txt", **options).train.fingerprint
    (tmp_path / "tokenizer_config.json").write_text('{"tokenize_chinese_chars": false}')
    assert load(tmp_path / "text.txt", **options).train.fingerprint != first


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("tokenizer_config", "BertTokenizer", "BertJapaneseTokenizer", ":2:2: tokenizer_class is"),
        ("tokenizer_config", "{", '{"mask_token": "<mask>",', ':1:2: mask_token is "<mask>"'),
        ("tokenizer_config", "{", '{"never_split": ["e.g."],', ':1:18: never_split has "e.g."'),
        ("tokenizer_config", "{", '{"do_basic_tokenize": false,', ":1:2: do_basic_tokenize is"),
        ("tokenizer_config", "true", '"false"', ":3:2: do_lower_case must be true or false"),
        ("tokenizer_config", "true", "True", ":3:19: not valid JSON"),
        ("tokenizer", '"BertNormalizer"', '"NFKC"', r':\d+:5: type is "NFKC"'),
        ("tokenizer", '"single_word": false', '"single_word": true', r":\d+:7: single_word is"),
        ("tokenizer", '"##",', '"@@",', r":\d+:5: continuing_subword_prefix is"),
        ("config", "{", '{"tokenizer_class": "x", "hidden_act": "relu",', ":1:26: hidden_act is"),
        ("config", "{", '{"auto_map": {"AutoModel": "own.Bert"},', ":1:2: auto_map makes another"),
        ("config", "{", '{"hidden_size": 1.024,', ":1:2: hidden_size must be a whole number"),
    ],
)
def test_what_the_engine_cannot_follow_is_refused_at_its_place(tmp_path, name, old, new, cause):
    make_folder(tmp_path)
    path = tmp_path / f"{name}.json"
    path.write_text(path.read_text().replace(old, new, 1))
    message = refusal(tmp_path / "text.txt", model="bert", pretrained=tmp_path)
    assert re.search(f"/{name}.json{cause}", message), message
