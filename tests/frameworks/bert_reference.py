"""Prints how far sgang's step of BERT is from transformers'. Run in the frameworks' environment.

Arguments: the model before the step, the model after it, the text, and the learning rate.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, BertForMaskedLM

SEQUENCE, SHARE, SEED = 64, 0.15, 1
BITS = (1 << 64) - 1


def scramble(x):
    x = (x + 0x9E3779B97F4A7C15) & BITS
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & BITS
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & BITS
    return x ^ (x >> 31)


def derive(key, *values):
    for value in values:
        key = scramble(scramble(key) ^ value)
    return key


def masked(tokens, sample, tokenizer):
    """The inputs and labels, with the masks that the engine draws in epoch 0."""
    key = derive(SEED, *b"mask", 0, sample)
    draws = sorted((derive(key, at), at) for at in range(1, len(tokens) - 1))
    inputs, labels = list(tokens), [-100] * len(tokens)
    for draw, at in draws[: max(1, int(SHARE * len(draws) + 0.5))]:
        labels[at] = tokens[at]
        other, choice = divmod(scramble(draw), 10)
        if choice < 9:
            inputs[at] = tokenizer.mask_token_id if choice < 8 else other % tokenizer.vocab_size
    return {"input_ids": torch.tensor([inputs]), "labels": torch.tensor([labels])}


def main():
    before, after, text, lr = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(after)
    words = tokenizer(Path(text).read_text(), add_special_tokens=False)["input_ids"]
    model = BertForMaskedLM.from_pretrained(before).eval()
    losses = []
    for sample, first in enumerate(range(0, len(words), SEQUENCE - 2)):
        part = words[first : first + SEQUENCE - 2]
        tokens = [tokenizer.cls_token_id, *part, tokenizer.sep_token_id]
        losses.append(model(**masked(tokens, sample, tokenizer)).loss)
    loss = torch.stack(losses).mean()
    loss.backward()

    stepped, report = BertForMaskedLM.from_pretrained(after, output_loading_info=True)
    errors = {}
    for (name, start), end in zip(model.named_parameters(), stepped.parameters(), strict=True):
        # The keys' bias has no effect, so its gradient is only rounding.
        if not name.endswith("key.bias"):
            gradient = (start - end) / float(lr)
            errors[name] = ((gradient - start.grad).norm() / start.grad.norm()).item()
    unread = sorted({*report["missing_keys"], *report["unexpected_keys"]})
    print(json.dumps({"loss": loss.item(), "errors": errors, "unread": unread}))


if __name__ == "__main__":
    main()
