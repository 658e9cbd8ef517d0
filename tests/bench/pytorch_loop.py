"""One rank of `./dev bench pytorch`: the same model, data and loop under sgang, DDP or Horovod.

It prints its pid, and stops itself before each round. Rank 0 prints the round's samples a second.
"""

from __future__ import annotations

import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from bench.pytorch_bert import Bert, Sizes
from torch import Tensor, nn
from torch.utils.data import DataLoader

BATCH = {"mlp": 64, "bert": 8}  # a rank
SIZES = Sizes()


class Samples:
    """Gives a whole batch at once, so that no contender is held up by its loader."""

    def __init__(self, model: str) -> None:
        if model == "mlp":
            self.columns = torch.rand(60032, 784), torch.randint(10, (60032,))
        else:
            masked = torch.rand(4096, SIZES.tokens).topk(SIZES.masked).indices
            self.columns = torch.randint(5, SIZES.words, (4096, SIZES.tokens)), masked

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        chosen = torch.tensor(indices)
        return [column.index_select(0, chosen) for column in self.columns]


def steps(contender: str, name: str, rank: int) -> Iterator[None]:
    torch.manual_seed(1)
    layers = nn.Linear(784, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)
    model: Any = Bert(SIZES) if name == "bert" else nn.Sequential(*layers)
    # Horovod's PyTorch is too old for a fused Adam on CPUs.
    fastest = {"fused": True} if torch.__version__ >= "2.4" else {"foreach": True}
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, **fastest)
    samples, backward = Samples(name), Tensor.backward
    batches: Iterator[Any]
    if contender == "sgang":
        import sgang

        loader = DataLoader(samples, 2 * BATCH[name], shuffle=True, collate_fn=tuple)
        run = sgang.Run(model, optimizer, loader)
        batches, backward = run.steps(10**9), run.backward
    else:
        sampler = torch.utils.data.DistributedSampler(samples, 2, rank)
        loader = DataLoader(samples, BATCH[name], sampler=sampler, collate_fn=tuple)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
    if contender == "ddp":
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    if contender == "horovod":
        import horovod.torch as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    for first, second in batches:
        optimizer.zero_grad()
        if name == "bert":
            backward(model(first, second))
        else:
            backward(nn.functional.cross_entropy(model(first), second))
        optimizer.step()
        yield


def main() -> None:
    contender, name, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    rank = int(os.environ.get("PMI_RANK") or os.environ["RANK"])
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    loop = steps(contender, name, rank)
    for _ in range(2 + count // 4):
        next(loop)
    os.write(1, f"{os.getpid()}\n".encode())
    while True:
        # Horovod's thread would spin on the cores while another contender has them.
        os.kill(os.getpid(), signal.SIGSTOP)
        next(loop)
        start = time.perf_counter()
        for _ in range(count):
            next(loop)
        if rank == 0:
            print(2 * BATCH[name] * count / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
