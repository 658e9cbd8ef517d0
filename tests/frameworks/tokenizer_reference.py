"""Run with transformers: saves a small BERT with a tokenizer, or shows the tokenizer that it loads.

tokenizer_reference.py save FOLDER VOCABULARY SEED
tokenizer_reference.py load FOLDER...    writes each one's as FOLDER.json
"""

import sys
from pathlib import Path

from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, BertTokenizer


def save(folder, vocabulary, seed):
    tokens = Path(vocabulary).read_text().removesuffix("\n").split("\n")
    tokenizer = BertTokenizer(
        {token: index for index, token in enumerate(tokens)},
        do_lower_case=seed % 2 == 0,
        strip_accents=[None, True, False][seed % 3],
        tokenize_chinese_chars=seed < 3,
    )
    tokenizer.add_tokens(["Naïve façades", "quick", "lazy_", "漢字"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[mask]", "(really?!)"]})
    tokenizer.save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        hidden_dropout_prob=0.25,
        attention_probs_dropout_prob=0.25,
    )
    BertForMaskedLM(config).save_pretrained(folder)


if sys.argv[1] == "save":
    save(sys.argv[2], sys.argv[3], int(sys.argv[4]))
else:
    for name in sys.argv[2:]:
        AutoTokenizer.from_pretrained(name).backend_tokenizer.save(f"{name}.json")
