"""Runs data-dump, which prints what the engine makes of some data."""

import subprocess
from dataclasses import dataclass

import numpy as np

from harness.paths import BUILD


@dataclass
class Split:
    size: int
    shape: tuple[int, ...]
    fingerprint: str
    inputs: np.ndarray
    labels: np.ndarray


@dataclass
class Data:
    vocabulary: list[str]
    classes: list[str]
    train: Split
    test: Split | None = None


def command(data, **options):
    return [
        BUILD / "tests/data/data-dump",
        f"data={data}",
        *(f"{k}={v}" for k, v in options.items()),
    ]


def run(data, status=0, before=(), **options):
    result = subprocess.run([*before, *command(data, **options)], capture_output=True, timeout=300)
    assert result.returncode == status, result.stderr
    return (result.stderr if status else result.stdout).decode()


def refusal(data, **options):
    return run(data, status=2, **options)


def load(data, **options):
    vocabulary, names, *lines = run(data, **options).split("\n")[:-1]
    splits = []
    for head, inputs, labels in zip(lines[::3], lines[1::3], lines[2::3], strict=True):
        _, size, *shape, tokens, fingerprint = head.split(" ", 6)
        classes = np.array(labels.split(), np.int32)
        splits.append(
            Split(
                int(size),
                tuple(map(int, shape)),
                fingerprint,
                np.array(inputs.split(), np.float32),
                classes.reshape(-1, int(tokens)) if int(tokens) else classes,
            )
        )
    return Data(vocabulary.split(" "), names.split("\x1f") if names else [], *splits)
