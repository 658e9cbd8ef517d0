"""On each of two ranks: Horovod's functions, and sgang.Run beside DistributedDataParallel."""

import os
import unittest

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


def composed_collectives():
    rows = (torch.arange(3.0) + 10 * rank).requires_grad_()
    got, counts = hvd.alltoall(rows, [[1, 2], [3, 0]][rank])
    assert (got.tolist(), counts.tolist()) == [([0, 10, 11, 12], [1, 3]), ([1, 2], [2, 0])][rank]
    (got * (rank + 1)).sum().backward()
    assert rows.grad.tolist() == [[1, 2, 2], [1, 1, 1]][rank]
    assert hvd.synchronize(hvd.alltoall_async(rows[:2])).tolist() == [rank, 10 + rank]
    assert hvd.reducescatter(rows).tolist() == [[5, 6], [7]][rank]
    handle = hvd.grouped_reducescatter_async([rows, rows[1:]], op=hvd.Sum)
    assert [each[-1].item() for each in hvd.synchronize(handle)] == [12 + 2 * rank] * 2
    assert hvd.join() == 1


def shared_batch_norm():
    whole = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(1)) + 2
    own = [slice(0, 2), slice(2, 5)][rank]
    results = []
    for norm, part in ((hvd.SyncBatchNorm(3), own), (nn.BatchNorm1d(3), slice(5))):
        values = whole.clone().requires_grad_()
        (norm(values[part]) ** 3).sum().backward()
        results.append({**norm.state_dict(), "in": values.grad[own], "scale": norm.weight.grad})
    hvd.allreduce_(results[0]["scale"], op=hvd.Sum)
    assert_close(*results, 1e-5)


def states_that_differ():
    """A checkpoint has rank 0's plain values, and is refused if the ranks' tensors cannot fit."""

    def train(own, steps):
        model, optimizer = fresh(0)
        run = hvd.Run(
            model, optimizer, DataLoader(Samples(16), 8), own, checkpoint="differing.ckpt"
        )
        for batch in run.steps(steps):
            run.backward(loss_of(model, batch))
            optimizer.step()
            yield
        yield model.state_dict()

    own, back = {}, {}
    for weights in train(own, 1):  # noqa: B007
        own |= {"text": "x" * 99 * rank} | {
            k: torch.full((9999,), ord(k) / 1) for k in ["ab", "ba"][rank]
        }
    assert_close(next(train(back, 1)), weights, 0)
    assert (back["text"], back["a"].unique().item(), back["b"].unique().item()) == ("", 97, 98)
    with unittest.TestCase().assertRaisesRegex(hvd.Error, "cannot write the checkpoint of step 2"):
        for _ in train(own, 2):
            own["a"] = torch.ones(rank + 1)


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
        # As a scheduler would that was given each rank's own loss.
        optimizer.param_groups[0]["lr"] *= 1 + rank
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

    class Optional(torch.autograd.Function):
        forward = staticmethod(lambda _, values: values.clone())
        backward = staticmethod(lambda _, gradient: gradient if rank else None)

    model = nn.ParameterList(torch.ones(shape) for shape in [(300, 300), 90000, 90000, 90000])
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run = hvd.Run(model, optimizer, DataLoader(torch.tensor([1.0, 3.0]), 2))
    for batch in run.steps(2):
        both = ((model[0][None] + model[1].view(1, 300, 300)) ** 2).sum()
        run.backward(batch[0] * (both + Optional.apply(model[2]).sum()))
        optimizer.step()
        assert [each.grad.unique().tolist() for each in model[:3]] == [[8], [8], [1.5]]
        assert model[3].grad is None


collectives()
composed_collectives()
shared_batch_norm()
thawing_and_compression()
del os.environ["SGANG_CHECKPOINT_DIR"]
overlap()
large_gradients()
states_that_differ()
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
