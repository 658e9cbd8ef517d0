"""Trains the awkward model, with work between epochs that must happen exactly once."""

import argparse
import contextlib
import ctypes
import os
import time
from pathlib import Path

import torch
from awkward import Awkward, Samples, loss_of
from torch.utils.data import DataLoader

import sgang
from sgang import _library
from sgang._group import group
from sgang._tensors import buffer_of


def split_the_survivors(dead, behind, step):
    """As when a death leaves only one of two survivors with the sum: too rare to wait for."""
    reduce, room = _library.library().sgang_step_reduce, torch.empty(1)

    def once(*arguments):
        status = reduce(*arguments)
        if run.step + 1 < step:
            return status
        _library.library().sgang_step_reduce = reduce
        with contextlib.suppress(sgang.Broken):
            # The death comes only when all have the sum.
            sgang.barrier()
            if member == behind:
                library, handle, ticket = _library.library(), group().handle, ctypes.c_uint64()
                never = buffer_of(room)
                library.sgang_start(handle, _library.RECEIVE, never, 0, dead - 1, None, ticket)
                library.sgang_wait(handle, ticket)
        return _library.BROKEN if member == behind else status

    _library.library().sgang_step_reduce = once


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10**6)
parser.add_argument("--alone", action="store_true")
parser.add_argument("--workers", type=int, default=0)
options = parser.parse_args()

torch.manual_seed(3)
model = Awkward(dropout=0.2)
fused = {"fused": True} if torch.__version__ >= "2.4" else {}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **fused)
each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
each_epoch = torch.optim.lr_scheduler.MultiStepLR(optimizer, range(1, 500, 2), 0.99)
scaler = torch.amp.GradScaler("cpu", growth_interval=3) if fused else None
# 5 batches, the last of 3 samples, in 3 steps.
loader = DataLoader(Samples(67, noisy=True), 16, shuffle=True, num_workers=options.workers)
own = {"epochs": 0}
alone = {"checkpoint": "undisturbed.ckpt", "shards": 4} if options.alone else {}

run = sgang.Run(model, optimizer, loader, each_step, each_epoch, scaler, own, accumulate=2, **alone)
member = int(os.environ.get("SGANG_MEMBER", 0))
if "SPLIT" in os.environ and member <= 3 and run.step == 0:
    split_the_survivors(*map(int, os.environ["SPLIT"].split(":")))
for epoch in run.epochs(options.epochs):
    optimizer.param_groups[0]["weight_decay"] *= 1.001
    own["epochs"] += 1
    if epoch == 2:
        model.frozen.requires_grad_(True)
    for batch in run:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=epoch % 8 == 1):
            loss = loss_of(model, batch) / 2
        run.backward(scaler.scale(loss) if scaler else loss)
        if scaler:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        model.out.bias.grad.mul_(0.5)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        each_step.step()
        # Fewer steps for the undisturbed run to repeat.
        if run.stepping and not options.alone:
            time.sleep(0.05)
    each_epoch.step()
    run.report(accuracy=0.25)

assert own["epochs"] == each_epoch.last_epoch == options.epochs, own
assert each_step.last_epoch == run.step == 3 * options.epochs
assert sgang.allreduce(torch.ones(()), op=sgang.Sum) == sgang.size()
if sgang.rank() == 0:
    Path(f"after-{os.environ.get('SGANG_JOB_NAME')}").touch()
