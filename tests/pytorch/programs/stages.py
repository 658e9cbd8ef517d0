"""Two Runs of 10 steps each, through one directory or two. Rank 1 dies once, in the second."""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sgang

shared = sys.argv[1] == "shared"
for stage, goal in enumerate((10, 20 if shared else 10)):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    directory = "all" if shared else f"stage-{stage}"
    loader = DataLoader(torch.ones(8, 1), 4)
    run = sgang.Run(model, optimizer, loader, checkpoint=directory, every=2 if shared else 100)
    for batch in run.steps(goal):
        if (stage, run.step, sgang.rank()) == (1, goal - 2, 1) and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        run.backward(model(batch).mean())
        optimizer.step()
print("both stages are done")
