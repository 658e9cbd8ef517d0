"""Horovod's collectives on two ranks. Every check passes under Horovod 0.28.1 too, which
HVD=horovod.torch selects."""

import collections
import faulthandler
import importlib
import os
import time
from pathlib import Path

import hvd_training
import torch
from hvd_ranks import raises

hvd = importlib.import_module(os.environ.get("HVD", "sgang.torch"))


def types_and_reductions(rank):
    base = torch.tensor([[1, 2, 3], [4, 5, 0]])
    for dtype in (torch.int32, torch.int64, torch.half, torch.float32, torch.double):
        first, own = base.to(dtype), (base * (rank + 1)).to(dtype)
        for op, right in ((hvd.Sum, 3 * base), (hvd.Min, base), (hvd.Product, 2 * base * base)):
            result = hvd.allreduce(own, op=op)
            assert result.dtype == dtype and result.tolist() == right.tolist(), (dtype, op)
        assert torch.equal(hvd.allgather(own[: 2 * rank]), first * 2)
        assert torch.equal(hvd.broadcast(own, 1), first * 2)
        assert hvd.allreduce_(own, op=hvd.Max) is own
        assert torch.equal(own, first * 2)
    assert hvd.allreduce(torch.tensor(1 + 2**-12), compression=hvd.Compression.fp16).item() == 1


def integers_round_toward_zero(rank):
    values = torch.tensor([-3, 3, -1, 8]) * rank
    assert hvd.allreduce(values).tolist() == [-1, 1, 0, 4]
    assert hvd.allreduce(values, postscale_factor=3).tolist() == [-4, 4, -1, 12]
    assert hvd.allreduce(values, op=hvd.Sum, prescale_factor=0.5).tolist() == [-1, 1, 0, 4]
    assert hvd.reducescatter(values).tolist() == [[-1, 1], [0, 4]][rank]


def arguments_by_position(rank):
    own, everyone, none = torch.full((2,), 1.0 + rank), hvd.global_process_set, hvd.Compression.none
    assert hvd.allreduce(own, None, "a", none, hvd.Sum, 2, 5, everyone).tolist() == [30, 30]
    assert hvd.allreduce_(own.clone(), None, "a", hvd.Sum, 2, 5, everyone).tolist() == [30, 30]
    assert hvd.reducescatter(own, "a", none, hvd.Sum, everyone, 2, 5).tolist() == [30]
    handle = hvd.grouped_reducescatter_async([own, 2 * own], "a", hvd.Sum, everyone, 2, 5)
    assert [each.item() for each in hvd.synchronize(handle)] == [30, 60]
    rows, counts = hvd.synchronize(hvd.alltoall_async(own, None, "a", everyone))
    assert (rows.tolist(), counts.tolist(), counts.dtype) == ([1, 2], [1, 1], torch.int32)
    assert hvd.allreduce(own, False).tolist() == [3, 3]
    with raises(ValueError, "average"):
        hvd.allreduce(own, average=True, op=hvd.Sum)
    assert hvd.init(comm=None) is None


def names_in_any_order(rank):
    figures = [("loss", 4.0), ("accuracy", 0.5)] if rank else [("accuracy", 1.0), ("loss", 2.0)]
    handles = {key: hvd.allreduce_async(torch.tensor(value), name=key) for key, value in figures}
    gathering = hvd.allgather_async(torch.tensor([rank]), name="loss")
    means = {key: hvd.synchronize(handle).item() for key, handle in handles.items()}
    assert means == {"loss": 3, "accuracy": 0.75}
    assert hvd.synchronize(gathering).tolist() == [0, 1]


def mismatches_leave_the_group_usable(rank):
    four_bytes = torch.ones(1, dtype=[torch.int32, torch.float32][rank])
    table = torch.ones([(2, 3), (3, 2)][rank])
    calls = [
        lambda: hvd.allgather(four_bytes),
        lambda: hvd.broadcast(four_bytes, 0),
        lambda: hvd.allreduce(table),
        lambda: hvd.allgather(table),
        lambda: hvd.reducescatter(table),
        lambda: hvd.alltoall(table, [1, 1]),
        lambda: hvd.broadcast(torch.ones(1), rank),
        lambda: hvd.allreduce(torch.ones(1), op=[hvd.Min, hvd.Max][rank]),
        lambda: hvd.allreduce(torch.ones(1), prescale_factor=1 + rank),
    ]
    for call in calls:
        with raises(hvd.HorovodInternalError, "disagree|Mismatched"):
            call()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2


def poll_does_not_wait_and_a_name_is_used_once(rank):
    if rank == 0:
        handle = hvd.allreduce_async(torch.ones(1), name="late")
        assert not hvd.poll(handle)
        with raises(ValueError, "name"):
            hvd.allreduce_async(torch.ones(1), name="late")
    hvd.barrier()
    if rank == 1:
        handle = hvd.allreduce_async(torch.zeros(1), name="late")
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert hvd.synchronize(handle).item() == 0.5


def progress_while_a_rank_is_elsewhere(_):
    for absent in range(2):
        done = Path(f"done-without-{absent}")
        handle = hvd.allreduce_async(torch.ones(1 << 20), name="behind", op=hvd.Sum)
        while hvd.rank() == absent and not done.exists():
            time.sleep(0.001)
        assert hvd.synchronize(handle).unique().tolist() == [2]
        done.touch()


def gradients(rank):
    def gradient(operation, rows=2):
        leaf = torch.ones(rows, requires_grad=True)
        result = operation(leaf)
        (result * (torch.arange(len(result)) + 1 + 2 * rank)).sum().backward()
        return leaf.grad.tolist()

    assert gradient(hvd.allreduce) == [2, 3]
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, postscale_factor=2)) == [8, 12]
    assert gradient(hvd.allgather, 1 + rank) == [[2], [3, 4]][rank]
    assert gradient(lambda x: hvd.broadcast(x, 1)) == [2 * rank, 3 * rank]
    assert gradient(hvd.reducescatter) == [1, 3]
    assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), 3) == [2, 4, 6]
    assert gradient(lambda x: hvd.reducescatter(x, prescale_factor=2)) == [2, 6]
    splits = [[1, 2], [3, 0]][rank]
    assert gradient(lambda x: hvd.alltoall(x, splits)[0], 3) == [[1, 3, 4], [2, 3, 4]][rank]
    assert gradient(lambda x: sum(hvd.grouped_allreduce([x, 2 * x]))) == [6, 9]
    assert gradient(lambda x: sum(hvd.grouped_allgather([x, 2 * x])), 1) == [[6], [9]][rank]
    assert gradient(lambda x: sum(hvd.grouped_reducescatter([x, 2 * x]))) == [3, 9]


def sparse_tensors(rank):
    own = torch.tensor([[[0, 2.0], [0, 0]], [[0, 4.0], [6, 0]]][rank]).to_sparse()
    for op, right in ((hvd.Average, [[0, 3], [3, 0]]), (hvd.Sum, [[0, 6], [6, 0]])):
        assert hvd.sparse_allreduce_async(own, "sparse", op)().to_dense().tolist() == right


def objects_that_pickle_refuses(rank):
    offset = 10 * rank

    class Point:
        def __init__(self, x):
            self.x = x

        @property
        def moved(self):
            return self.x + offset

    def factorial(number):
        return 1 if number < 2 else number * factorial(number - 1)

    counts = collections.defaultdict(lambda: offset, rank=rank)
    assert [(each["rank"], each["new"]) for each in hvd.allgather_object(counts)] == [
        (0, 0),
        (1, 10),
    ]
    own = Point(rank), factorial, lambda: torch.full((1,), rank), {rank: 0}.keys()
    point, function, maker, keys = hvd.broadcast_object(own, root_rank=1)
    assert (point.moved, function(5), maker().item(), list(keys)) == (11, 120, 1, [1])


def process_sets(rank):
    sets = [hvd.add_process_set([0]), hvd.add_process_set(hvd.ProcessSet([1]))]
    own, other = sets[rank], sets[1 - rank]
    assert (own.included(), own.rank(), other.included(), other.size()) == (True, 0, False, 1)
    assert (hvd.global_process_set.ranks, hvd.global_process_set.rank()) == ([0, 1], rank)
    assert hvd.allreduce(torch.tensor([rank + 1.0]), op=hvd.Sum, process_set=own).item() == rank + 1
    assert hvd.broadcast_object(rank, rank, process_set=own) == rank
    with raises(ValueError, "rank|Rank"):
        hvd.allreduce(torch.ones(1), process_set=other)
    with raises(ValueError, "duplicate"):
        hvd.add_process_set([0])
    assert [hvd.remove_process_set(each) for each in (*sets, own)] == [True, True, False]
    assert own.process_set_id is None
    assert not hvd.remove_process_set(hvd.global_process_set)


def join_stands_in_only_for_an_allreduce(rank):
    for early in range(2):
        if rank != early:
            assert hvd.allreduce(torch.tensor([4.0, -6]), name="mean").tolist() == [2, -3]
            for call in (hvd.allgather, hvd.reducescatter, hvd.alltoall):
                with raises(hvd.HorovodInternalError, "[Jj]oin"):
                    call(torch.ones(2), name="refused")
        assert hvd.join() == 1 - early


CHECKS = [
    types_and_reductions,
    integers_round_toward_zero,
    arguments_by_position,
    names_in_any_order,
    mismatches_leave_the_group_usable,
    progress_while_a_rank_is_elsewhere,
    gradients,
    sparse_tensors,
    objects_that_pickle_refuses,
    process_sets,
    *hvd_training.CHECKS,
    # These come last: Horovod's ranks now count unnamed operations differently, and hang in one.
    poll_does_not_wait_and_a_name_is_used_once,
    join_stands_in_only_for_an_allreduce,
]

if __name__ == "__main__":
    faulthandler.dump_traceback_later(120, exit=True)
    os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    hvd.init()
    assert hvd.size() == 2
    for check in CHECKS:
        check(hvd.rank())
    print(f"rank {hvd.rank()} has Horovod's values")
