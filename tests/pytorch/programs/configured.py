"""Its data is in a file of settings, which the optimizer knows nothing of."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sgang

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
samples = torch.full((8, 1), json.loads(Path(sys.argv[1]).read_text())["value"])
run = sgang.Run(model, optimizer, DataLoader(samples, 4))
for batch in run.steps(2):
    optimizer.zero_grad()
    run.backward(model(batch).square().mean())
    optimizer.step()
