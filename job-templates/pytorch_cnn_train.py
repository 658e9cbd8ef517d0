"""Trains a small CNN on Fashion-MNIST. The five marked lines are all that it has of sgang."""

import argparse
import gzip
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgang  # 1


def read(directory: Path, split: str) -> TensorDataset:
    def values(kind: str, header: int) -> torch.Tensor:
        content = gzip.decompress((directory / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    images, labels = values("images-idx3", 16), values("labels-idx1", 8)
    return TensorDataset(images.view(-1, 1, 28, 28), labels.long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    torch.manual_seed(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 6 * 6, 10)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
    loader = DataLoader(read(options.data, "train"), batch_size=128, shuffle=True)

    run = sgang.Run(model, optimizer, loader, scheduler)  # 2
    for epoch in run.epochs(options.epochs):  # 3, in place of range()
        print(f"epoch {epoch + 1}", flush=True)
        for images, labels in run:  # 4, in place of the loader
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device) / 255), labels.to(device))
            run.backward(loss)  # 5, in place of loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        scheduler.step()

    model.eval()
    images, labels = read(options.data, "t10k").tensors
    with torch.no_grad():
        guesses = [model(part.to(device) / 255).argmax(1).cpu() for part in images.split(500)]
    accuracy = (torch.cat(guesses) == labels).float().mean().item()
    print(f"test accuracy {accuracy:.1%}")
    run.report(accuracy=accuracy)  # Optional: for `sgang get`.


if __name__ == "__main__":
    main()
