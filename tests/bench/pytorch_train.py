"""The peer of `./dev bench train`: one rank of PyTorch training the same model on the same data.

Prints one JSON object from rank 0. More than one rank needs RANK, WORLD_SIZE, MASTER_ADDR and
MASTER_PORT.
"""

import argparse
import gzip
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def read_idx(path: Path, header: int) -> torch.Tensor:
    with gzip.open(path) as file:
        file.read(header)
        return torch.from_numpy(np.frombuffer(bytearray(file.read()), dtype=np.uint8))


def make_model(name: str) -> nn.Module:
    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 500), nn.ReLU(inplace=True), nn.Linear(500, 10))
    # Pooling before ReLU gives the same values for a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(1600, 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=["mlp", "cnn"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--batch", type=int, required=True, help="samples a rank")
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    rank = int(os.environ.get("RANK", "0"))
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(1)
    # Adam's moments for dead units decay into denormals, which are slow. sgang flushes them too.
    torch.set_flush_denormal(True)
    torch.manual_seed(1)
    images = read_idx(args.data / "train-images-idx3-ubyte.gz", 16).view(-1, 784)
    labels = read_idx(args.data / "train-labels-idx1-ubyte.gz", 8).long()

    model = make_model(args.model)
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    order = torch.randperm(len(labels))
    steps_per_epoch = len(labels) // (args.batch * ranks)

    start = 0.0
    for step in range(args.warmup + args.steps):
        if step == args.warmup:
            start = time.perf_counter()
        first = (step % steps_per_epoch * ranks + rank) * args.batch
        chosen = order[first : first + args.batch]
        inputs = images.index_select(0, chosen).float().mul_(1 / 255)
        if args.model == "cnn":
            # Pooling drops what the last two rows and columns give. sgang skips them too.
            inputs = inputs.view(-1, 28, 28, 1)[:, :26, :26].contiguous().permute(0, 3, 1, 2)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels.index_select(0, chosen))
        loss.backward()
        optimizer.step()
    seconds = time.perf_counter() - start

    if rank == 0:
        rate = args.steps * args.batch * ranks / seconds
        print(json.dumps({"samples_per_second": rate, "version": torch.__version__}))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
