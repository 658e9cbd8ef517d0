"""Horovod's functions on tensors of the given device, and on the host beside them."""

import sys

import torch

import sgang.torch as hvd

hvd.init()
rank, size = hvd.rank(), hvd.size()
total = size * (size + 1) // 2
for device in (sys.argv[1], "cpu"):
    for dtype in (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32):
        base = (torch.arange(100_003, device=device) % 7).to(dtype)
        own = base * (rank + 1)
        assert torch.equal(hvd.allreduce(own, op=hvd.Sum), base * total)
        assert torch.equal(hvd.allreduce(own, op=hvd.Max), base * size)
        assert torch.equal(hvd.broadcast(own, size - 1), base * size)
        parts = [base[: each + 1] * (each + 1) for each in range(size)]
        assert torch.equal(hvd.allgather(parts[rank]), torch.cat(parts))
        assert torch.equal(
            hvd.alltoall(own[1].repeat(size)), torch.stack([base[1]] * size).cumsum(0)
        )
    # In another order on each rank.
    names = [f"{device}-{number}" for number in range(20)][:: 1 if rank else -1]
    handles = [hvd.allreduce_async(own[:1000], name=name, op=hvd.Average) for name in names]
    for handle in handles:
        assert torch.allclose(hvd.synchronize(handle), base[:1000] * total / size)
    assert hvd.broadcast_object({"from": rank}, 1) == {"from": 1}


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1)
    model = torch.nn.Sequential(*layers).to(sys.argv[1])
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


(model, optimizer), (plain, plain_optimizer) = network(), network()
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), 0)
hvd.broadcast_optimizer_state(optimizer, 0)
for batch in torch.randn(10, size, 4, 8).to(sys.argv[1]):
    for each, its_optimizer, x in (
        (model, optimizer, batch[rank]),
        (plain, plain_optimizer, batch),
    ):
        its_optimizer.zero_grad()
        each(x).square().mean().backward()
        its_optimizer.step()
torch.testing.assert_close(model.state_dict(), plain.state_dict())
print("has Horovod's values")
