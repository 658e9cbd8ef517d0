"""Fine-tunes a causal language model, and leaves a folder that from_pretrained() loads."""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import sgang

IGNORED = -100  # the label of padding, which fills the last block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="blocks, over all workers")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    parser.add_argument("--block", type=int, default=64, help="tokens in a sample")
    options = parser.parse_args()

    torch.manual_seed(1)
    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{sgang.local_rank()}" if on_gpu else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).float().to(device).train()
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.block:
        parser.error(f"{options.text} has {len(tokens)} tokens, which is less than one block")
    padding = tokens.new_full([-len(tokens) % options.block], IGNORED)
    blocks = torch.cat([tokens, padding]).view(-1, options.block)

    loader = DataLoader(blocks, batch_size=options.batch, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    run = sgang.Run(model, optimizer, loader, scheduler, accumulate=options.accumulate)
    for batch in run.steps(options.steps):
        optimizer.zero_grad()
        labels = batch.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=labels.clamp(min=0), labels=labels).loss
        # The loss is a mean over the tokens that are predicted, and so is the whole step's.
        run.backward(loss, count=int((labels[:, 1:] != IGNORED).sum()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if run.stepping and sgang.rank() == 0:
            print(f"step {run.step}: loss {run.loss:.3f}", flush=True)

    if sgang.rank() == 0:
        model.save_pretrained(options.out)
        tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
