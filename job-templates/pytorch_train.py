"""Fits a line with DistributedDataParallel. It saves when it is told to stop, and resumes."""

import argparse
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after init_process_group, it would keep the group alive
from torch.nn.parallel import DistributedDataParallel


def save(state: dict[str, object], path: Path) -> None:
    """Under another name first, so that a kill cannot leave half a checkpoint."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("."))
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    # The handler only sets a flag. The ranks then agree on a step to stop at.
    warned = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: warned.set())

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    total = torch.tensor(rank + 1, device=device)
    dist.all_reduce(total)
    print(f"rank {rank} of {size}: the ranks add up to {total.item()}", flush=True)

    line = torch.nn.Linear(1, 1).to(device)
    path, step = options.out / "line.pt", 0
    if path.exists():
        state = torch.load(path, map_location=device)
        line.load_state_dict(state["line"])
        step = state["step"]
        print(f"resumed from step {step}", flush=True)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    stop = torch.zeros(1, device=device)
    while step < options.steps and not stop.item():
        torch.manual_seed(step * size + rank)
        x = torch.randn(32, 1, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x).backward()
        optimizer.step()
        step += 1
        dist.all_reduce(stop.fill_(warned.is_set()))

    if rank == 0:
        save({"line": line.state_dict(), "step": step}, path)
        print(f"slope {line.weight.item():.2f} at step {step}")
    dist.barrier()
    # gloo's threads can abort the process if they still run as Python exits. They end with the
    # last reference to the group.
    del model
    dist.destroy_process_group()
    sys.exit(0 if step >= options.steps else 75)


if __name__ == "__main__":
    main()
