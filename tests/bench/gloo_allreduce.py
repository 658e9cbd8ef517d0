"""The other peer in `./dev bench allreduce`. It prints as tests/comm/timing.h does."""

import os
import statistics
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for size in map(int, os.environ["SIZES"].split()):
    values = torch.zeros(size // 4)
    times = min(max((16 << 20) // size, 1), 10)
    batches = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(times):
            dist.all_reduce(values)
        batches.append(1e6 * (time.perf_counter() - began) / times)
    if dist.get_rank() == 0:
        print(size, statistics.median(batches[1:]), 0)
dist.destroy_process_group()
