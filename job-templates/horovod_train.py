"""Fits a line with Horovod's optimizer."""

import horovod.torch as hvd
import torch


def main() -> None:
    hvd.init()
    device = torch.device(f"cuda:{hvd.local_rank()}" if torch.cuda.is_available() else "cpu")
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum)
    print(f"rank {hvd.rank()} of {hvd.size()}: the ranks add up to {total.item()}")

    line = torch.nn.Linear(1, 1).to(device)
    hvd.broadcast_parameters(line.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(line.parameters(), lr=0.1), named_parameters=line.named_parameters()
    )
    torch.manual_seed(hvd.rank())
    for _ in range(100):
        x = torch.randn(32, 1, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(line(x), 3 * x).backward()
        optimizer.step()
    if hvd.rank() == 0:
        print(f"slope {line.weight.item():.2f}")


if __name__ == "__main__":
    main()
