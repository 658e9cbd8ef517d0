"""Fits a line with DeepSpeed's ZeRO. With sgang.keep it outlives dead workers."""

import argparse

import deepspeed
import torch
import torch.distributed as dist

import sgang


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local_rank", type=int)
    parser.parse_args()

    deepspeed.init_distributed()
    line = torch.nn.Linear(1, 1)
    engine, *_ = deepspeed.initialize(
        model=line,
        optimizer=torch.optim.Adam(line.parameters(), lr=0.1, betas=(0.5, 0.999)),
        config={"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 1}},
    )
    rank, size = dist.get_rank(), dist.get_world_size()
    total = torch.tensor(rank + 1, device=engine.device)
    dist.all_reduce(total)
    print(f"rank {rank} of {size}: the ranks add up to {total.item()}")

    torch.manual_seed(rank)
    for _ in sgang.keep(engine).steps(200):
        x = torch.randn(32, 1, device=engine.device)
        engine.backward(torch.nn.functional.mse_loss(engine(x), 3 * x))
        engine.step()
    if rank == 0:
        print(f"slope {line.weight.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
