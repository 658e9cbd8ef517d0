"""Fits a line with Lightning's Trainer."""

import os

import lightning
import torch
from torch.utils.data import DataLoader


class Line(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def on_train_start(self) -> None:
        rank, size = self.global_rank, self.trainer.world_size
        total = self.trainer.strategy.reduce(
            torch.tensor(rank + 1, device=self.device), reduce_op="sum"
        )
        print(f"rank {rank} of {size}: the ranks add up to {total.item()}")

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.line(x), 3 * x)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    lightning.seed_everything(1)
    model = Line()
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=int(os.environ["SGANG_NODES"]),
        devices=int(os.environ["SGANG_LOCAL_SIZE"]),
        max_steps=100,
        default_root_dir=os.environ["SGANG_CHECKPOINT_DIR"],
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model, DataLoader(torch.randn(6400, 1), batch_size=32))
    trainer.print(f"slope {model.line.weight.item():.2f}")


if __name__ == "__main__":
    main()
