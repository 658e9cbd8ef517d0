"""On each of two ranks: Horovod's functions, and sgang.Run beside DistributedDataParallel."""

import os

import torch
import torch.distributed as dist
from awkward import Awkward, Samples, assert_close, loss_of
from torch import nn
from torch.utils.data import DataLoader, default_collate

import sgang.torch as hvd

hvd.init()
rank = hvd.rank()
assert (rank, hvd.size(), hvd.local_rank()) == (int(os.environ["RANK"]), 2, 0)
dist.init_process_group("gloo")
STEPS, BATCH = 20, 16


def collectives():
    for dtype in (torch.int8, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.double):
        mine = torch.arange(6).view(2, 3).t().to(dtype) * (rank + 1)
        first = torch.arange(6).view(2, 3).t().to(dtype)
        assert torch.equal(hvd.allreduce(mine, op=hvd.Sum), first * 3)
        assert torch.equal(hvd.allreduce(mine, op=hvd.Min), first)
        assert torch.equal(hvd.allgather(mine[: 3 * rank]), first * 2)
        assert torch.equal(hvd.allgather(mine), torch.cat([first, first * 2]))
        assert torch.equal(hvd.broadcast(mine, 1), first * 2)
        assert hvd.allreduce_(mine, average=False) is mine
        assert torch.equal(mine, first * 3)
    assert hvd.allreduce(torch.tensor(rank + 0.0), name="mean").item() == 0.5
    assert hvd.allreduce(torch.tensor(3 * rank)).item() == 1
    assert hvd.allreduce(torch.tensor(1 + 2**-12), compression=hvd.Compression.fp16).item() == 1
    handles = [hvd.allreduce_async(torch.full((9,), float(i + rank))) for i in range(3)]
    assert [hvd.synchronize(each)[0].item() for each in reversed(handles)] == [2.5, 1.5, 0.5]
    assert hvd.broadcast_object({"from": rank}, root_rank=1) == {"from": 1}
    assert hvd.allgather_object("x" * rank) == ["", "x"]
    leaf = torch.ones(2, requires_grad=True)
    (hvd.allreduce(leaf * (rank + 1), op=hvd.Sum).sum() + hvd.allgather(leaf).sum()).backward()
    assert leaf.grad.tolist() == [2 * (rank + 1) + 1] * 2
    hvd.barrier()


def fresh(seed):
    torch.manual_seed(seed)
    model = Awkward()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def own_batches(data):
    for first in range(0, len(data), BATCH):
        start = first + rank * BATCH // 2
        yield default_collate([data[i] for i in range(start, start + BATCH // 2)])


def under_ddp(data, accumulate):
    model, optimizer = fresh(0)
    parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for i, batch in enumerate(own_batches(data), 1):
        (loss_of(parallel, batch) / accumulate).backward()
        if i % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    state = model.state_dict()
    for value in state.values():
        dist.broadcast(value, 0)
    return state


def under_run(data, accumulate):
    model, optimizer = fresh(rank)
    run = hvd.Run(model, optimizer, DataLoader(data, BATCH), accumulate=accumulate)
    for i, batch in enumerate(run.steps(STEPS), 1):
        run.backward(loss_of(model, batch) / accumulate)
        if i % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert model.never.weight not in optimizer.state
    return model.state_dict()


def under_horovod(data, accumulate):
    model, optimizer = fresh(rank)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer.param_groups[0]["lr"] += rank
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), backward_passes_per_step=accumulate
    )
    assert isinstance(optimizer, torch.optim.SGD)
    for i, batch in enumerate(own_batches(data), 1):
        (loss_of(model, batch) / accumulate).backward()
        if i % accumulate == 0:
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with optimizer.skip_synchronize():
                optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    hvd.broadcast_parameters(model.named_buffers(), root_rank=0)
    return model.state_dict()


def thawing_and_compression():
    line = nn.Linear(1, 1)
    hvd.broadcast_parameters(line.named_parameters(), 0)
    line.bias.requires_grad_(False)
    plain = torch.optim.SGD(line.parameters(), lr=1)
    optimizer = hvd.DistributedOptimizer(plain, compression=hvd.Compression.fp16)
    for thawed in (False, True, True):
        line.bias.requires_grad_(thawed)
        optimizer.zero_grad()
        (line(torch.ones(1)) * (2 * rank + 2**-12 * rank + 1)).backward()
        optimizer.step()
        assert line.weight.grad.item() == 2
        assert not thawed or line.bias.grad.item() == 2


def overlap():
    """The last layer has its sum before the backward pass has reached the first."""
    model = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run = hvd.Run(model, optimizer, DataLoader(torch.tensor([[1.0] * 4, [2.0] * 4]), 2))
    early = []

    def midway(_):
        # A barrier ends only after the operations that were started before it.
        hvd.barrier()
        early.append(model[1].weight.grad.clone())

    for batch in run.steps(1):
        hidden = model[0](batch)
        hidden.register_hook(midway)
        run.backward(model[1](hidden).mean())
        assert torch.equal(early[0], model[1].weight.grad)
        optimizer.step()


def large_gradients():
    """Two that autograd leaves in one memory, one that only rank 1 has, and one that none has."""
    model = nn.ParameterList(torch.ones(shape) for shape in [(300, 300), 90000, 90000, 90000])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run = hvd.Run(model, optimizer, DataLoader(torch.tensor([1.0, 3.0]), 2))
    for batch in run.steps(2):
        both = ((model[0][None] + model[1].view(1, 300, 300)) ** 2).sum()
        run.backward(batch[0] * (both + model[2].sum() if rank else both))
        optimizer.step()
        assert [each.grad.unique().tolist() for each in model[:3]] == [[8], [8], [1.5]]
        assert model[3].grad is None


collectives()
thawing_and_compression()
del os.environ["SGANG_CHECKPOINT_DIR"]
overlap()
large_gradients()
for accumulate in (1, 2):
    samples = Samples(STEPS * BATCH * accumulate)
    expected = under_ddp(samples, accumulate)
    assert (expected["norm.bias"] - fresh(0)[0].norm.bias).norm() > 0.1
    assert_close(under_run(samples, accumulate), expected, 1e-5)
    assert_close(under_horovod(samples, accumulate), expected, 1e-5)
dist.destroy_process_group()
print(f"rank {rank} agrees")
try:
    hvd.allreduce(torch.ones(rank + 1))
except hvd.Error as error:
    print(error)
