"""Fits a line with DistributedDataParallel. With sgang.keep it loses no step to a dead worker, a
preemption or the time limit."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after init_process_group, it would keep the group alive
from torch.nn.parallel import DistributedDataParallel

import sgang


def train(steps: int, device: torch.device) -> float:
    torch.manual_seed(dist.get_rank())
    line = torch.nn.Linear(1, 1).to(device)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kept = sgang.keep(model, optimizer)
    for _ in kept.steps(steps):
        x = torch.randn(32, 1, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x).backward()
        optimizer.step()
    return float(line.weight.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    total = torch.tensor(rank + 1, device=device)
    dist.all_reduce(total)
    print(f"rank {rank} of {size}: the ranks add up to {total.item()}", flush=True)

    slope = train(options.steps, device)
    if rank == 0:
        print(f"slope {slope:.2f} at step {options.steps}")
    dist.barrier()
    # gloo's threads can abort the process if they still run as Python exits. They end with the
    # last reference to the group, which the model had.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
