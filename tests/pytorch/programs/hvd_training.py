"""Checks of DistributedOptimizer on two ranks, which hvd_values.py runs."""

import importlib
import os

import torch
from hvd_ranks import raises, warns
from torch import nn

hvd = importlib.import_module(os.environ.get("HVD", "sgang.torch"))


def line(weight=0.0, **options):
    """One weight, and its optimizer."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, weight)
    return model, torch.optim.SGD(model.parameters(), **{"lr": 1.0} | options)


def sample(rank):
    """The weight's gradient is 1 or 3."""
    return torch.tensor([[1.0 + 2 * rank]])


def train(model, optimizer, rank):
    optimizer.zero_grad()
    model(sample(rank)).sum().backward()
    optimizer.step()


def options(rank):
    class Doubled:
        compress = staticmethod(lambda tensor: (2 * tensor.double(), tensor.dtype))
        decompress = staticmethod(lambda tensor, dtype: (tensor / 4).to(dtype))

    for option, right in (
        ({}, -2),
        ({"op": hvd.Sum}, -4),
        ({"op": hvd.Max}, -3),
        ({"gradient_predivide_factor": 4.0}, -2),
        ({"compression": hvd.Compression.fp16}, -2),
        ({"compression": Doubled}, -1),
        ({"groups": 1}, -2),
    ):
        model, plain = line()
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(), **option)
        train(model, optimizer, rank)
        assert isinstance(optimizer, torch.optim.SGD)
        assert model.weight.item() == right, option


def wrong_arguments(_):
    model, plain = line()
    for option in (
        {"named_parameters": [("same", model.weight), ("same", torch.ones(1))]},
        {"named_parameters": []},
        {"named_parameters": model.parameters()},
        {"backward_passes_per_step": 0},
        {"op": hvd.Sum, "gradient_predivide_factor": 2},
        {"groups": -1},
        {"groups": [[model.weight], [model.weight]]},
    ):
        with raises(ValueError, "named_parameters|backward_passes|predivide|groups"):
            hvd.DistributedOptimizer(plain, **option)


def wrong_orders(rank):
    model, plain = line()
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2, op=hvd.Sum)
    for _ in range(2):
        model(sample(rank)).sum().backward()
        with raises(AssertionError, "zero_grad"):
            optimizer.zero_grad()
    optimizer.synchronize()
    assert model.weight.grad.item() == 8
    with warns(UserWarning, "skip_synchronize"):
        optimizer.step()
    assert model.weight.item() == -16
    optimizer.set_backward_passes_per_step(1)
    model(sample(rank)).sum().backward()
    with raises(AssertionError, "backward_passes_per_step"):
        model(sample(rank)).sum().backward()
    optimizer.synchronize()


def scheduler_of_the_plain_optimizer(rank):
    model, plain = line(momentum=0.5, lr=1.0 + rank)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, root_rank=0, model=model)
    for _ in range(4):
        train(model, optimizer, rank)
        scheduler.step()
    assert (optimizer.param_groups[0]["lr"], model.weight.item()) == (0.0625, -4.84375)


def state_of_a_new_and_a_resumed_optimizer(rank):
    model, _ = line()
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.5))
    hvd.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, rank)
    # Adam's second step, since making the state took one.
    assert abs(model.weight.item() + 0.5 * (0.2 / 0.19) / (0.004 / 0.001999) ** 0.5) < 1e-5
    resumed = torch.optim.Adam(model.parameters(), 0.1)
    if rank == 1:
        resumed.load_state_dict(optimizer.state_dict())
    hvd.broadcast_optimizer_state(resumed, 1)
    state = resumed.state[model.weight]
    assert (resumed.param_groups[0]["lr"], int(state["step"])) == (0.5, 2)
    assert torch.equal(state["exp_avg"], optimizer.state[model.weight]["exp_avg"])


def state_that_is_broadcast_before_the_wrapping(rank):
    model, _ = line()
    plain = torch.optim.Adam(model.parameters(), 0.5)
    for root in (0, 1):
        hvd.broadcast_optimizer_state(plain, root)
    train(model, hvd.DistributedOptimizer(plain, model.named_parameters("late")), rank)
    # Adam's first step is as long as its rate.
    assert abs(model.weight.item() + 0.5) < 1e-5


def gradients_that_the_script_holds(rank):
    model, plain = line()
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters("held"))
    held = model.weight.grad = sample(rank)
    optimizer.synchronize()
    assert held.item() == 2


def networks_that_thaw_in_turn(rank):
    networks = [line(1.0, lr=0.125) for _ in range(2)]
    optimizers = [
        hvd.DistributedOptimizer(plain, model.named_parameters(prefix=f"net{number}"))
        for number, (model, plain) in enumerate(networks)
    ]
    both = nn.Sequential(*(model for model, _ in networks)).requires_grad_(False)
    for turn in range(4):
        model, optimizer = both[turn % 2], optimizers[turn % 2]
        optimizer.zero_grad()
        model.requires_grad_(True)
        both(sample(rank)).sum().backward()
        model.requires_grad_(False)
        optimizer.step()
    assert [model.weight.item() for model in both] == [0.546875, 0.67578125]


def unused_parameters(rank):
    """One that only rank 0 uses, and one that nobody does, which decays all the same."""
    weights = nn.ParameterList(torch.ones(300, 300) for _ in range(3))
    plain = torch.optim.SGD(weights.parameters(), lr=0.25, weight_decay=1)
    optimizer = hvd.DistributedOptimizer(plain, weights.named_parameters())
    loss = sum(each.sum() for each in weights[: 2 - rank])
    loss.backward()
    assert hvd.allreduce(loss.detach(), name="loss").item() == 135000
    optimizer.step()
    assert [each.unique().item() for each in weights] == [0.5, 0.625, 0.75]


def sparse_gradients(rank):
    for as_dense in (False, True):
        table = nn.Embedding(4, 1, sparse=True)
        nn.init.zeros_(table.weight)
        plain = torch.optim.SGD(table.parameters(), lr=1.0)
        optimizer = hvd.DistributedOptimizer(plain, sparse_as_dense=as_dense)
        hvd.broadcast_optimizer_state(optimizer, 0, table)
        for _ in range(2):
            optimizer.zero_grad()
            table(torch.tensor([rank, 3])).sum().backward()
            optimizer.step()
        assert table.weight.grad.is_sparse
        assert table.weight.flatten().tolist() == [-1, -1, 0, -2]


def unequal_numbers_of_batches(rank):
    model, plain = line()
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters(prefix="uneven"))
    for _ in range([3, 1][rank]):
        train(model, optimizer, 0)
    last = hvd.join()
    hvd.broadcast_parameters(model.state_dict(), root_rank=last)
    assert (last, model.weight.item()) == (0, -2)


CHECKS = [
    options,
    wrong_arguments,
    wrong_orders,
    scheduler_of_the_plain_optimizer,
    state_of_a_new_and_a_resumed_optimizer,
    state_that_is_broadcast_before_the_wrapping,
    gradients_that_the_script_holds,
    networks_that_thaw_in_turn,
    unused_parameters,
    sparse_gradients,
    unequal_numbers_of_batches,
]
