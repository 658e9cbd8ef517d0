"""A short loop under sgang.keep, for what happens around it. Its arguments are Python, to be run
at the top, in each step and at the end. It prints a line for each step."""

import os
import signal
import sys
import time  # noqa: F401  For the arguments.

import torch
import torch.distributed as dist

import sgang

top, each, end = [*sys.argv[1:], "", "", ""][:3]
lr, width, steps, options = 0.1, 4, 12, {}
attempt, rank = int(os.environ.get("SGANG_RESTART_COUNT", 0)), int(os.environ.get("RANK", 0))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(name):
    torch.manual_seed(len(name))
    model = torch.nn.Linear(width, width)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    for step in sgang.keep(wrapped, optimizer, **options).steps(steps):
        optimizer.zero_grad()
        wrapped(torch.randn(2, width)).square().mean().backward()
        optimizer.step()
        exec(each, globals(), {"step": step, "name": name})
        print(name, "step", step + 1, "at", optimizer.param_groups[0]["lr"], flush=True)
    print(name, "ends with", model.weight.sum().item(), flush=True)


if "RANK" in os.environ:
    dist.init_process_group("gloo")
exec(top)
train("first")
exec(end)
if dist.is_initialized():
    dist.barrier()
os._exit(0)
