"""What the programs of `./dev bench rescue` share: the model, its data, and the record of steps."""

import os
import time
from pathlib import Path

import torch
from torch import Tensor, nn

WORDS, TOKENS, WIDTH, HEADS, LAYERS = 2048, 128, 256, 4, 2
BATCH = 4  # a rank


def pin(rank: int) -> None:
    os.sched_setaffinity(0, {int(os.environ["BENCH_CORES"].split(",")[rank])})


def record(folder: Path, rank: int, step: int, name: str = "steps") -> None:
    """Not through the job's log, so that every side is read in the same way and at no cost."""
    with open(folder / name, "a") as file:
        file.write(f"{rank} {os.getpid()} {step} {time.time()}\n")


def samples() -> Tensor:
    return torch.randint(WORDS, (16384, TOKENS), generator=torch.Generator().manual_seed(1))


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
                for _ in range(LAYERS)
            )
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        scores = self.head(self.layers(self.embedding(tokens)))
        return nn.functional.cross_entropy(scores.flatten(0, 1), tokens.flatten())
