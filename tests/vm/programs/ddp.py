"""DDP on gloo. It is kept in a job, and is plain PyTorch outside one."""

import os
import sys

import torch
import torch.distributed as dist
from common import EPOCHS, data, model, optimizer, pace, report
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
shared = torch.nn.parallel.DistributedDataParallel(model)
sampler = DistributedSampler(data)
loader = DataLoader(data, 4, sampler=sampler)
epochs = range(EPOCHS)
if "SGANG_ROLE" in os.environ:
    import sgang

    epochs = sgang.keep(shared, optimizer, loader).epochs(EPOCHS)
for epoch in epochs:
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(shared(inputs), labels).backward()
        optimizer.step()
        pace()
if dist.get_rank() == 0:
    report(sys.argv[1])
dist.barrier()
