"""Two epochs of five steps, with a checkpoint at step 7. It prints all that it ends with.

Each tests/pytorch/stored-v* holds that checkpoint and that output, as one release wrote them.
"""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgang

torch.manual_seed(0)
layers = nn.Linear(4, 12), nn.Linear(12, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh()
model = nn.Sequential(*layers, nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12), nn.Linear(12, 1))
model[1].requires_grad_(False)
model[6].weight = model[4].weight
model.register_buffer("mask", torch.tensor([True, False, True]))
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
x = torch.arange(160.0).view(40, 4).sin()
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8, shuffle=True)
own = {"steps": 0, "large": torch.tensor([2**40 + 1]), "name": ("a", None)}

run = sgang.Run(model, optimizer, loader, scheduler, own, checkpoint="stored.ckpt", every=7)
for _ in run.epochs(2):
    for inputs, wanted in run:
        optimizer.zero_grad()
        run.backward(nn.functional.mse_loss(model(inputs), wanted))
        optimizer.step()
        scheduler.step()
        own["steps"] += 1

ends = {name: each.flatten().tolist() for name, each in model.state_dict().items()}
facts = [own["steps"], own["large"].item(), own["name"], scheduler.get_last_lr()]
print(json.dumps({"weights": ends, "facts": facts, "pytorch": torch.__version__}))
