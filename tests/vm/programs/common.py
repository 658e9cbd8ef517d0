"""The model and data of both scripts, and how a test paces them."""

import hashlib
import os
import time
from pathlib import Path

import torch

EPOCHS = 40
torch.manual_seed(1)
data = torch.utils.data.TensorDataset(torch.randn(80, 8), torch.randint(3, (80,)))
nn = torch.nn
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def pace():
    """The script lasts for as long as the test has faults for it."""
    if "SGANG_RESTART_COUNT" in os.environ and "hurry" not in os.listdir():
        time.sleep(4)


def report(name):
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    Path(f"{name}.weights").write_text(hashlib.sha256(weights).hexdigest())
