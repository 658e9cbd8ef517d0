"""The peers of `./dev bench recovery`."""

import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn


def restart(directory: Path) -> None:
    """One rank under torchrun. It has no data to load, and says when its first step is done."""
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    store = dist.FileStore(str(directory / f"store-{attempt}"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))
    if (saved := directory / "model.pt").exists():
        model.load_state_dict(torch.load(saved))
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    inputs, labels = torch.rand(64, 784), torch.randint(10, (64,))
    for step in range(10**9):
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(inputs), labels).backward()
        optimizer.step()
        if step == 0 and rank == 1:
            finished = time.time()
            torch.save(model.state_dict(), saved)
            print(finished, os.getpid(), flush=True)


def stall(directory: Path, megabytes: int) -> None:
    """Prints the median milliseconds that torch.save with fsync, and async_save, hold up a loop."""
    state = {str(i): torch.rand(megabytes * 10**6 // 4 // 10) for i in range(10)}
    blocking, background = [], []
    for _ in range(3):
        start = time.perf_counter()
        with open(directory / "state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        blocking.append(time.perf_counter() - start)
        (directory / "state.pt").unlink()
        start = time.perf_counter()
        future = dcp.async_save(state, checkpoint_id=directory / "async", no_dist=True)
        background.append(time.perf_counter() - start)
        future.result()
    print(1000 * statistics.median(blocking), 1000 * statistics.median(background))


if __name__ == "__main__":
    if sys.argv[1] == "restart":
        restart(Path(sys.argv[2]))
    else:
        stall(Path(sys.argv[2]), int(sys.argv[3]))
