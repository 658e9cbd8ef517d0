"""Prints when the first allreduce has finished."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"reduced at {time.time():.6f}", flush=True)
assert total.item() == 2
dist.destroy_process_group()
