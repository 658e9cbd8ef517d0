"""Texts that try a tokenizer, and a comparison with Hugging Face's."""

import random
import unicodedata

import numpy as np
from data.data_dump import load

PROSE = (
    "The quick brown fox didn't jump over 1,024.5 lazy_dogs (really?!) at $3^2 ~ `50%`.\r\n"
    "Ça va? Naïve façades, Ångström, STRASSE, Straße, İstanbul, ǅ, ﬁne, é and e\u0301.\n"
    "ΟΔΥΣΣΕΥΣ Οδυσσεύς. Съешь же ещё этих булок — «да»… \u1fef\u037e\u2260\n"
    "漢字かな交じり文、ガギグ。豈𠀀 한국어 문장. हिन्दी भाषा। ภาษาไทย مَرْحَبًا، שָׁלוֹם\n"
    "soft\xadhyphen zero\u200bwidth no\xa0break line\u2028end bell\a form\x0cfeed x\x85y \ufffd\n"
    "👩\u200d👩\u200d👧 ❤\ufe0f a[MASK]b [mask] [SEP][CLS] [[UNK]] [PAD ##ing\n"
    f"{'a' * 100} {'a' * 101} {'é' * 100} {'é' * 101} x\U0001d16d\u0301\U0001d165\u034f\u1b44\n"
)


def characters():
    """Those that Python knows, which ICU then does too, but for the bulk of the ideographs."""
    known = (chr(code) for code in range(1, 0x110000))
    return [
        c
        for c in known
        if unicodedata.category(c) not in ("Cn", "Cs", "Co")
        and (
            ord(c) % 128 in (0, 31, 32, 63, 64, 127) or "CJK UNIFIED" not in unicodedata.name(c, "")
        )
    ] + ["\u0378", "\ue000", "\U000f0000", "\U0010ffff"]


def varied_text():
    every = characters()
    marks = [c for c in every if unicodedata.combining(c)]
    draw = random.Random(1)
    pools = (every, marks, PROSE, PROSE, PROSE.split(), "   ")
    noise = "".join(draw.choice(draw.choice(pools)) for _ in range(60_000))
    return PROSE + " ".join(f"a{c}b" for c in every) + noise


def assert_same_tokens(path, tokenizer, **options):
    expected = tokenizer.encode(path.read_bytes().decode(), add_special_tokens=False).ids
    found = load(path, model="bert", **options).train.labels
    # Each sample's last token is [SEP].
    found = np.concatenate([sample[sample >= 0][1:-1] for sample in found])
    np.testing.assert_array_equal(found, expected)
