"""Each step adds 1 to its weight. Rank 1 fails once, while rank 0 waits for it in a collective."""

import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import sgang

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
run = sgang.Run(model, optimizer, DataLoader(torch.ones(24, 1), 2))
for _ in run.epochs(1):
    for batch in run:
        if (run.step, sgang.rank(), os.environ["SGANG_RESTART_COUNT"]) == (11, 1, "0"):
            raise ValueError("the script's own error")
        optimizer.zero_grad()
        run.backward(-model(batch).mean())
        optimizer.step()
if sgang.rank() == 0:
    # Long enough for Slurm to end the step, if rank 1 left without finalizing MPI.
    time.sleep(1)
    Path("weights").write_text(str(model.weight[0].tolist()))
