"""Counts in its weights how often each sample has been used."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sgang

SAMPLES = 101
model = torch.nn.Linear(SAMPLES, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
loader = DataLoader(torch.eye(SAMPLES), 10, shuffle=True)
run = sgang.Run(model, optimizer, loader)
for epoch in run.epochs(10**6):
    for batch in run:
        optimizer.zero_grad()
        run.backward(-model(batch).mean())
        if run.stepping:
            # The gradient is the mean over the whole batch.
            model.weight.grad.mul_((model.weight.grad != 0).sum())
        optimizer.step()
        time.sleep(0.01)
    assert (model.weight.round() == epoch + 1).all(), model.weight
    try:
        done = sgang.broadcast_object(Path("enough").exists())
    except sgang.Broken:
        continue
    if done:
        # Its replacement must end with the other rank, and not begin another epoch.
        if sgang.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        run.finish()
        break
print("counted", file=sys.stderr)
sys.exit(int(Path("enough").read_text()) if sgang.rank() == 0 else 0)
