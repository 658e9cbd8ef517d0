"""Trains for 20 steps, with what its argument names."""

import sys

import torch
from torch.utils.data import DataLoader

import sgang

sgang.init()
if sys.argv[1] == "torch.distributed":
    torch.distributed.init_process_group("gloo")
if sys.argv[1] == "collective":
    sgang.broadcast_object("settings")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
run = sgang.Run(model, optimizer, DataLoader(torch.ones(8, 1), 4), every=2)
for batch in run.steps(20):
    optimizer.zero_grad()
    run.backward(model(batch).mean())
    optimizer.step()
    if sys.argv[1] == "typo" and sgang.rank() == 0 and run.step % 4 == 0:
        print(run.los)
