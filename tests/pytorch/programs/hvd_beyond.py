"""What sgang.torch does where Horovod refuses, hangs, or needs GPUs; and what it refuses itself."""

import copy
import dataclasses
import importlib
import os
import pickle
import sys
import threading

import torch
from awkward import Awkward, Samples, assert_close, loss_of
from hvd_ranks import on_ranks, raises, warns
from hvd_training import line, sample, train
from torch import nn
from torch.utils.data import default_collate

import sgang.torch as hvd
from sgang import _pickling


def other_types_and_layouts(rank):
    for dtype in (torch.int8, torch.uint8, torch.int16):
        own = torch.tensor([1, 40], dtype=dtype) * (rank + 1)
        assert torch.equal(hvd.allreduce(own, op=hvd.Sum), torch.tensor([3, 120], dtype=dtype))
        assert hvd.allgather(own).tolist() == [1, 40, 2, 80]
    turned = torch.arange(6.0).view(2, 3).t() * (rank + 1)
    assert hvd.allreduce_(turned) is turned
    assert turned.tolist() == [[0, 4.5], [1.5, 6], [3, 7.5]]
    assert hvd.allreduce(torch.tensor([1 + 2j]) * (rank + 1)).tolist() == [1.5 + 3j]
    assert hvd.allreduce(torch.ones(1, dtype=torch.bfloat16) * rank).item() == 0.5
    assert hvd.allreduce(torch.tensor([rank, 0]).bool(), op=hvd.Max).tolist() == [True, False]
    assert hvd.allgather(torch.tensor(rank == 1)).tolist() == [False, True]
    assert hvd.allreduce(torch.tensor(2**60 + 2 * rank)).item() == 2**60 + 1
    assert hvd.allgather(torch.ones(rank, 0)).shape == (1, 0)
    assert hvd.allreduce(torch.ones(0)).shape == (0,)


def more_mismatches(rank):
    one = torch.ones(1)
    with raises(hvd.Error, "rank 0 has called allreduce, and rank 1 has called allgather"):
        [hvd.allreduce, hvd.allgather][rank](one)
    with raises(hvd.Error, "a group of 1.*a group of 2"):
        hvd.grouped_allreduce([one] * (1 + rank))
    with raises(hvd.Error, 'allreduce "small".*type int8.*type int16'):
        hvd.allreduce(one.to([torch.int8, torch.int16][rank]), name="small")
    with raises(hvd.Error, "shape"):
        hvd.sparse_allreduce_async(torch.ones(2 + rank).to_sparse(), "sparse", hvd.Sum)()
    with raises(hvd.Error, "add_process_set"):
        hvd.add_process_set([rank])
    with raises(hvd.Error, "optimizers differ"):
        hvd.broadcast_optimizer_state(
            torch.optim.SGD(nn.Linear(1, 1, rank == 0).parameters(), 1), 0
        )
    with raises(ValueError, "no rank 2"):
        hvd.broadcast(one, 2)
    with raises(ValueError, "not registered"):
        hvd.allreduce(one, process_set=hvd.ProcessSet([rank]))
    assert hvd.allreduce(one, op=hvd.Sum).item() == 2


def refusals(_):
    from sgang.torch.elastic import TorchState

    for name, call in {
        "Adasum": lambda: hvd.allreduce(torch.ones(1), op=hvd.Adasum),
        "no Adasum": lambda: hvd.DistributedOptimizer(line()[1], op=hvd.Adasum),
        "elastic.run": lambda: hvd.elastic.run(print),
        "elastic.TorchState": type("Derived", (TorchState,), {}),
        "horovod.run": lambda: hvd.run(print, np=2),
        "start_timeline": lambda: hvd.start_timeline("file"),
        "is_homogeneous": hvd.mpi_ops.is_homogeneous,
        "MPI communicator": lambda: hvd.init(comm=object()),
    }.items():
        with raises(NotImplementedError, name):
            call()
    assert importlib.import_module("sgang.torch.mpi_ops").Sum is hvd.Sum
    assert hvd.compression.NoneCompressor is hvd.Compression.none
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16


def threads(rank):
    results = {}

    def work(number):
        values = torch.full((5,), float(number + rank))
        results[number] = [hvd.allreduce(values, name=f"t{number}")[0].item() for _ in range(20)]

    workers = [threading.Thread(target=work, args=(each,)) for each in range(4)]
    for worker in workers[:: 1 - 2 * rank]:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == {number: [number + 0.5] * 20 for number in range(4)}


def one_handle_in_two_threads(_):
    def keep_polling(handle):
        while not hvd.poll(handle):
            pass

    for _ in range(100):
        handle = hvd.allgather_async(torch.ones(2))
        poller = threading.Thread(target=keep_polling, args=(handle,))
        poller.start()
        assert hvd.synchronize(handle).tolist() == [1] * 4
        poller.join()


def unnamed_operations_after_a_join(rank):
    assert [hvd.allreduce(torch.ones(1)).item() for _ in range(3 * rank)] == [0.5] * 3 * rank
    assert hvd.join() == 1
    assert hvd.allgather_object(rank) == [0, 1]


def shared_batch_norm(rank):
    whole = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(1)) + 2
    own = [slice(0, 2), slice(2, 5)][rank]
    for tracks in (True, False):
        results = []
        for kind, part in ((hvd.SyncBatchNorm, own), (nn.BatchNorm1d, slice(5))):
            # With no running statistics, an evaluation takes the batch's too.
            norm = kind(3, track_running_stats=tracks).train(tracks)
            values = whole.clone().requires_grad_()
            (norm(values[part]) ** 3).sum().backward()
            results.append({**norm.state_dict(), "in": values.grad[own], "scale": norm.weight.grad})
        hvd.allreduce_(results[0]["scale"], op=hvd.Sum)
        assert_close(*results, 1e-5)


def an_awkward_model_with_accumulation_and_clipping(rank):
    """Against one process that takes both ranks' batches."""
    torch.manual_seed(rank)
    model, data = Awkward(), Samples(8 * 24)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    alone = copy.deepcopy(model)
    plain, own = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (alone, model))
    optimizer = hvd.DistributedOptimizer(own, model.named_parameters(), backward_passes_per_step=2)
    batches = [default_collate([data[i] for i in range(at, at + 8)]) for at in range(0, 192, 8)]
    for first in range(0, len(batches), 4):
        for batch in batches[first : first + 4]:
            (loss_of(alone, batch) / 2).backward()
        for batch in batches[first + rank : first + 4 : 2]:
            loss_of(model, batch).backward()
        optimizer.synchronize()
        for each in (alone, model):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
        plain.step()
        with optimizer.skip_synchronize():
            optimizer.step()
        plain.zero_grad(set_to_none=False)
        optimizer.zero_grad(set_to_none=True)
    assert_close(dict(model.named_parameters()), dict(alone.named_parameters()), 1e-5)


def gradients_in_one_memory(rank):
    weights = nn.ParameterList(torch.ones(shape) for shape in [(300, 300), 90000])
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights.parameters(), 0), op=hvd.Sum)
    ((1 + rank) * (weights[0][None] + weights[1].view(1, 300, 300)) ** 2).sum().backward()
    optimizer.step()
    assert [each.grad.unique().tolist() for each in weights] == [[12], [12]]


def parameters_that_come_later(rank):
    model, added = nn.Linear(1, 1), nn.Parameter(torch.zeros(1))
    model.bias.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    optimizer.add_param_group({"params": [added]})
    for thawed in (False, True, True):
        model.bias.requires_grad_(thawed)
        optimizer.zero_grad()
        ((model(torch.ones(1)) + added) * (2 * rank + 1)).backward()
        optimizer.step()
        assert model.weight.grad.item() == added.grad.item() == 2
        assert model.bias.grad.item() == 2 if thawed else model.bias.grad is None


def two_models_with_the_same_names(rank):
    models, plains = zip(line(1.0), line(2.0), strict=True)
    optimizers = [
        hvd.DistributedOptimizer(plain, model.named_parameters())
        for model, plain in zip(models, plains, strict=True)
    ]
    nn.Sequential(*models[:: 1 - 2 * rank])(sample(rank)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [model.weight.item() for model in models] == [-3, 0]


def parameters_in_another_order(rank):
    named = [(name, nn.Parameter(torch.zeros(1))) for name in "abc"]
    own = named[:: 1 - 2 * rank]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([each for _, each in own], 1), own)
    sum(each * 10**index * (1 + 2 * rank) for index, (_, each) in enumerate(named)).backward()
    optimizer.step()
    assert [each.item() for _, each in named] == [-2, -20, -200]


def sparse_gradients_that_a_rank_lacks(rank):
    for as_dense in (False, True):
        table, dense = nn.Embedding(2, 2, sparse=True), nn.Parameter(torch.zeros(1))
        plain = torch.optim.SGD([table.weight, dense], lr=1)
        optimizer = hvd.DistributedOptimizer(plain, sparse_as_dense=as_dense)
        for used, right in ((True, [0.5, 0.5]), (rank == 0, [0.5, 0])):
            optimizer.zero_grad(set_to_none=True)
            (dense * rank + (table(torch.tensor([rank])).sum() if used else 0)).backward()
            optimizer.step()
            assert table.weight.grad.to_dense().mean(1).tolist() == right
            assert dense.grad.item() == 0.5


def a_closure(rank):
    model, plain = line()
    optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum)
    optimizer.step(lambda: model(sample(rank)).sum().backward())
    assert model.weight.item() == -4


def a_resumed_root_leaves_the_weights_equal(rank):
    model, optimizer = line(1.0, lr=0.5, momentum=0.5, weight_decay=1)
    if rank == 0:
        train(model, optimizer, 0)
    hvd.broadcast_parameters(model.named_parameters(), 0)
    groups = list(optimizer.param_groups)
    nn.init.ones_(model.weight)
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert optimizer.param_groups[0] is groups[0]
    assert (model.weight.item(), optimizer.state[model.weight]["momentum_buffer"].item()) == (1, 2)


def loaded_state_outlasts_the_wrapping(rank):
    model, earlier = line(momentum=0.5)
    train(model, earlier, 0)
    plain = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    hvd.broadcast_optimizer_state(plain, 0)
    if rank == 0:
        plain.load_state_dict(earlier.state_dict())
    hvd.broadcast_optimizer_state(plain, 0)
    train(model, hvd.DistributedOptimizer(plain), rank)
    assert model.weight.item() == -1 - (0.5 + 2)


def pickling_without_cloudpickle(_):
    @dataclasses.dataclass
    class Base:
        size: int = 2

        @classmethod
        def make(cls):
            return cls(3)

    class Derived(Base):
        __slots__ = ("extra",)

        def __repr__(self):
            return os.path.basename(f"a/{super().__repr__()[-8:]}")

    def count(step=1, *, times=1):
        nonlocal total
        total += step * times

    total = 5
    sys.modules["cloudpickle"] = None
    kind, add, read = pickle.loads(_pickling.dumps((Derived, count, lambda: total)))
    add(times=2)
    assert (repr(kind.make()), read(), total) == ("(size=3)", 7, 5)


def shutdown_and_init_again(rank):
    own = hvd.add_process_set([0])
    if rank == 0:
        with raises(hvd.Error, '"never" cannot finish: rank 1 has shut down'):
            hvd.allreduce(torch.ones(1), name="never")
    hvd.shutdown()
    assert not hvd.is_initialized()
    assert own.process_set_id is None
    with raises(ValueError, "init"):
        hvd.rank()
    with raises(ValueError, "duplicate"):
        hvd.init(process_sets=[own, hvd.ProcessSet([0])])
    hvd.init(process_sets=[own])
    assert (hvd.rank(), own.process_set_id) == (rank, 1)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2


def on_two_ranks():
    hvd.init()
    for check in (
        other_types_and_layouts,
        more_mismatches,
        refusals,
        threads,
        one_handle_in_two_threads,
        unnamed_operations_after_a_join,
        shared_batch_norm,
        an_awkward_model_with_accumulation_and_clipping,
        gradients_in_one_memory,
        parameters_that_come_later,
        two_models_with_the_same_names,
        parameters_in_another_order,
        sparse_gradients_that_a_rank_lacks,
        a_closure,
        a_resumed_root_leaves_the_weights_equal,
        loaded_state_outlasts_the_wrapping,
        pickling_without_cloudpickle,
        shutdown_and_init_again,
    ):
        check(hvd.rank())


def two_worlds():
    """Ranks 3 and 1 go on after ranks 0 and 2 have reached their end."""
    own = int(os.environ["SGANG_RANK"])
    world = [[0, 2], [3, 1]][own % 2]
    hvd.init(world)
    assert (hvd.rank(), hvd.local_rank()) == (world.index(own),) * 2
    assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (2, 2, 1)
    for _ in range([1, 200][own % 2]):
        assert hvd.allgather(torch.tensor([own])).tolist() == world
    assert hvd.broadcast_object(own, 1) == world[1]
    if hvd.rank() == 0:
        assert hvd.allreduce(torch.ones(1)).item() == 0.5
    assert hvd.join() == 0


def left_out():
    if os.environ["SGANG_RANK"] == "0":
        with warns(UserWarning, "not among"):
            hvd.init([1])
    else:
        hvd.init([1])
        assert (hvd.rank(), hvd.size(), hvd.allgather_object(7), hvd.join()) == (0, 1, [7], 0)


assert on_ranks(2, on_two_ranks) == [0, 0]
assert on_ranks(4, two_worlds) == [0] * 4
assert on_ranks(2, left_out) == [0, 0]
