"""A plain loop under `sgang.keep`.

rescue_loop.py FOLDER ddp|fsdp2
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from bench.rescue_common import BATCH, Transformer, pin, record, samples
from torch.distributed.fsdp import fully_shard

import sgang

folder, sharded, rank = Path(sys.argv[1]), sys.argv[2] == "fsdp2", int(os.environ["RANK"])
pin(rank)
dist.init_process_group("gloo")
torch.manual_seed(1)
torch.set_flush_denormal(True)
model = Transformer()
if sharded:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=1000)
batches = samples()[rank :: dist.get_world_size()].split(BATCH)
for step in sgang.keep(model, optimizer, scheduler).steps(10**6):
    optimizer.zero_grad()
    model(batches[step % len(batches)]).backward()
    optimizer.step()
    scheduler.step()
    record(folder, rank, step)
