"""It is preempted in an evaluation that never ends, and later meets a bad sample."""

import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sgang

model, samples = torch.nn.Linear(1, 1), torch.ones(40, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
validation = DataLoader(samples, 8, num_workers=1, persistent_workers=True)
assert len(list(validation)) == 5
run = sgang.Run(model, optimizer, DataLoader(samples, 4))
resumed = run.step > 0
for epoch in run.epochs(3):
    if epoch == 2:
        samples[-1] = float("nan")
    for batch in run:
        optimizer.zero_grad()
        run.backward(model(batch).square().mean())
        optimizer.step()
        if run.stepping and sgang.rank() == 0:
            print(f"took step {run.step}.", flush=True)
    while not resumed:
        assert len(list(validation)) == 5
        Path("evaluating").touch()
        time.sleep(0.05)
