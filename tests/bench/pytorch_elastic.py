"""Our side of the `restart` case of `./dev bench pytorch`: the model of pytorch_recovery.py.

Whenever the number of ranks has changed, each says when it finished its next step.
"""

import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgang

os.sched_setaffinity(0, {int(sys.argv[1 + int(os.environ["SGANG_ROLE_INDEX"])])})
model = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
samples = TensorDataset(torch.rand(12800, 784), torch.randint(10, (12800,)))
run = sgang.Run(model, optimizer, DataLoader(samples, 128, shuffle=True))
ranks = 0
for inputs, labels in run.steps(10**9):
    optimizer.zero_grad()
    run.backward(nn.functional.cross_entropy(model(inputs), labels))
    optimizer.step()
    if run.stepping and ranks != (ranks := sgang.size()):
        print(f"stepped on {ranks} at {time.time()}", flush=True)
