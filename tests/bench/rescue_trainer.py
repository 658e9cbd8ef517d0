"""A Hugging Face Trainer script that knows nothing of sgang.

rescue_trainer.py FOLDER EVERY      saves every so many steps, or for 0 never
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from bench.rescue_common import BATCH, HEADS, LAYERS, TOKENS, WIDTH, WORDS, pin, record, samples
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

folder, every, rank = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
latest = folder / "latest"


class Progress(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        record(folder, rank, state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer writes in place, so its newest checkpoint may be one that a kill has torn."""
        torch.distributed.barrier()
        if rank == 0:
            link = folder / f"latest.{os.getpid()}"
            link.symlink_to(f"out/checkpoint-{state.global_step}")
            link.replace(latest)
            record(folder, rank, state.global_step, "saves")


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = torch.stack(rows)
    return {"input_ids": tokens, "labels": tokens}


pin(rank)
set_seed(1)
sizes = {"n_positions": TOKENS, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS}
model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes))
arguments = TrainingArguments(
    str(folder / "out"),
    max_steps=10**6,
    per_device_train_batch_size=BATCH,
    save_strategy="steps" if every else "no",
    save_steps=every,
    save_total_limit=3,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(
    model, arguments, data_collator=collate, train_dataset=list(samples()), callbacks=[Progress()]
)
trainer.train(resume_from_checkpoint=str(latest.resolve()) if latest.exists() else None)
