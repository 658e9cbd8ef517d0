"""One loop, under sgang.Run or in plain PyTorch. Its arguments are the device, the file for the
weights, and any of: plain, alone, dropout, amp, side-stream, large."""

import contextlib
import os
import sys

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sgang

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
device, result, *options = sys.argv[1:]
torch.manual_seed(1)
# The middle layer is a bucket by itself.
width = 4200 if "large" in options else 1100
drop = nn.Dropout(0.2 if "dropout" in options else 0)
layers = nn.Linear(20, width), nn.Tanh(), drop, nn.Linear(width, width), nn.Tanh()
model = nn.Sequential(*layers, nn.Linear(width, 3)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
amp = "amp" in options and device == "cuda"
scaler = torch.cuda.amp.GradScaler(growth_interval=3, enabled=amp)
data = TensorDataset(torch.randn(120, 20), torch.randint(3, (120,)))
loader = DataLoader(data, 24, pin_memory=device == "cuda")
aside = "side-stream" in options and device == "cuda"


@contextlib.contextmanager
def stream_for(step):
    """Every other step is in a new stream, and its gradients are late in coming."""
    if not aside or step % 2 == 0:
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def train(step, x, y, backward):
    with stream_for(step):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=amp):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        if aside:
            loss.register_hook(lambda _: torch.cuda._sleep(50_000_000))
        backward(scaler.scale(loss))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


if "plain" in options:
    for number, batch in enumerate([batch for _ in range(4) for batch in loader]):
        train(number, *batch, torch.Tensor.backward)
else:
    alone = {"shards": 4} if "alone" in options else {}
    run = sgang.Run(model, optimizer, loader, scheduler, scaler, **alone)
    for _ in run.epochs(4):
        for batch in run:
            train(run.step, *batch, run.backward)
if "plain" in options or sgang.rank() == 0:
    save_file(model.state_dict(), result)
