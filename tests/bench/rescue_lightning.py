"""A Lightning script that knows nothing of sgang.

rescue_lightning.py FOLDER EVERY      saves every so many steps, or for 0 never
"""

import os
import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from bench.rescue_common import BATCH, Transformer, pin, record, samples
from torch.utils.data import DataLoader

folder, every, rank = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
latest = folder / "latest.ckpt"


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = Transformer()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=True)


class Progress(lightning.Callback):  # type: ignore[misc]
    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        record(folder, rank, trainer.global_step)
        if every and trainer.global_step % every == 0:
            trainer.save_checkpoint(folder / "new.ckpt")
            if rank == 0:
                (folder / "new.ckpt").replace(latest)
                record(folder, rank, trainer.global_step, "saves")


pin(rank)
lightning.seed_everything(1)
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    max_steps=10**6,
    callbacks=[Progress()],
    default_root_dir=folder,
    enable_checkpointing=False,
    enable_model_summary=False,
    enable_progress_bar=False,
    logger=False,
)
loader = DataLoader(samples(), BATCH, shuffle=True)
trainer.fit(Module(), loader, ckpt_path=latest if latest.exists() else None)
