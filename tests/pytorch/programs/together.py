"""On each of two ranks: sgang.Run beside DistributedDataParallel."""

import os
import unittest

import torch
import torch.distributed as dist
from awkward import Awkward, Samples, assert_close, loss_of
from torch import nn
from torch.utils.data import DataLoader, default_collate

import sgang

sgang.init()
rank = sgang.rank()
assert (rank, sgang.size(), sgang.local_rank()) == (int(os.environ["RANK"]), 2, 0)
dist.init_process_group("gloo")
STEPS, BATCH = 20, 16


def states_that_differ():
    """A checkpoint has rank 0's plain values, and is refused if the ranks' tensors cannot fit."""

    def train(own, steps):
        model, optimizer = fresh(0)
        run = sgang.Run(
            model, optimizer, DataLoader(Samples(16), 8), own, checkpoint="differing.ckpt"
        )
        for batch in run.steps(steps):
            optimizer.zero_grad()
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
    with unittest.TestCase().assertRaisesRegex(
        sgang.Error, "cannot write the checkpoint of step 2"
    ):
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
    run = sgang.Run(model, optimizer, DataLoader(data, BATCH), accumulate=accumulate)
    for i, batch in enumerate(run.steps(STEPS), 1):
        run.backward(loss_of(model, batch) / accumulate)
        if i % accumulate == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    assert model.never.weight not in optimizer.state
    return model.state_dict()


def overlap():
    """The last layer has its sum before the backward pass has reached the first."""
    model = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    run = sgang.Run(model, optimizer, DataLoader(torch.tensor([[1.0] * 4, [2.0] * 4]), 2))
    early = []

    def midway(_):
        # A barrier ends only after the operations that were started before it.
        sgang.barrier()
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
    run = sgang.Run(model, optimizer, DataLoader(torch.tensor([1.0, 3.0]), 2))
    for batch in run.steps(2):
        optimizer.zero_grad()
        both = ((model[0][None] + model[1].view(1, 300, 300)) ** 2).sum()
        run.backward(batch[0] * (both + Optional.apply(model[2]).sum()))
        optimizer.step()
        assert [each.grad.unique().tolist() for each in model[:3]] == [[8], [8], [1.5]]
        assert model[3].grad is None


del os.environ["SGANG_CHECKPOINT_DIR"]
overlap()
large_gradients()
states_that_differ()
for accumulate in (1, 2):
    samples = Samples(STEPS * BATCH * accumulate)
    expected = under_ddp(samples, accumulate)
    assert (expected["norm.bias"] - fresh(0)[0].norm.bias).norm() > 0.1
    assert_close(under_run(samples, accumulate), expected, 1e-5)
dist.destroy_process_group()
print(f"rank {rank} agrees")
