"""A loop on sgang.Run. Its argument names its weights, and outside a job its checkpoints."""

import os
import sys

import torch
from common import EPOCHS, data, model, optimizer, pace, report

import sgang

alone = {} if "SGANG_ROLE" in os.environ else {"checkpoint": sys.argv[1], "shards": 2}
run = sgang.Run(model, optimizer, torch.utils.data.DataLoader(data, 8, shuffle=True), **alone)
for _ in run.epochs(EPOCHS):
    for inputs, labels in run:
        optimizer.zero_grad()
        run.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
        optimizer.step()
        if run.stepping:
            pace()
if sgang.rank() == 0:
    report(sys.argv[1])
