"""Random rounds of named operations on 1 to 4 ranks. Each rank draws the same round, starts its
part in an order of its own, and compares each result with what it works out alone."""

import functools
import random
import sys
from dataclasses import dataclass

import torch
from hvd_ranks import on_ranks, raises

import sgang.torch as hvd

KINDS = ["allreduce"] * 4 + ["allgather", "broadcast", "alltoall", "reducescatter"]
TYPES = [torch.int16, torch.int32, torch.int64, torch.half, torch.float32, torch.float64]
SHAPES = [(0,), (1,), (2,), (7, 3), (5, 0), (4, 2, 3), (9000,), (3, 15000)]
COMBINE = {
    hvd.Sum: torch.add,
    hvd.Average: torch.add,
    hvd.Min: torch.minimum,
    hvd.Max: torch.maximum,
    hvd.Product: torch.mul,
}


@dataclass
class Operation:
    name: str
    kind: str
    members: hvd.ProcessSet
    op: int
    root: int
    tensors: dict  # by rank; none for one that has joined
    splits: dict
    error: str = ""


def draw(chance, name, sets, joined):
    kind, members, dtype = (chance.choice(each) for each in (KINDS, sets, TYPES))
    ranks, (rows, *rest) = members.ranks, chance.choice(SHAPES)
    ops = list(COMBINE) if kind == "allreduce" else [hvd.Sum, hvd.Average]
    operation = Operation(name, kind, members, chance.choice(ops), chance.choice(ranks), {}, {})
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    for rank in sorted(set(ranks) - joined):
        splits = operation.splits[rank] = [chance.randint(0, min(rows, 3)) for _ in ranks]
        own_rows = {"allgather": chance.randint(0, rows), "alltoall": sum(splits)}.get(kind, rows)
        values = torch.randint(-4, 5, (own_rows, *rest), generator=generator)
        operation.tensors[rank] = values.to(dtype)
    if len(operation.tensors) > 1 and chance.random() < 0.15:
        odd = chance.choice(list(operation.tensors))
        spoil = chance.choice([lambda each: each.to(torch.uint8), lambda each: each[..., None]])
        operation.tensors[odd], operation.error = spoil(operation.tensors[odd]), "disagree"
    elif kind != "allreduce" and len(operation.tensors) < len(ranks):
        operation.error = "join"
    return operation


def start(operation, rank):
    extra = {
        "allgather": {},
        "broadcast": {"root_rank": operation.root},
        "alltoall": {"splits": operation.splits[rank]},
    }.get(operation.kind, {"op": operation.op})
    function = getattr(hvd, operation.kind + "_async")
    own = operation.tensors[rank]
    return function(own, name=operation.name, process_set=operation.members, **extra)


def expected(operation, rank):
    tensors, ranks = operation.tensors, operation.members.ranks
    place = ranks.index(rank)
    if operation.kind == "broadcast":
        return tensors[operation.root]
    if operation.kind == "allgather":
        return torch.cat([tensors[each] for each in ranks])
    if operation.kind == "alltoall":
        return torch.cat([tensors[each].split(operation.splits[each])[place] for each in ranks])
    terms = [tensors.get(each, torch.zeros_like(tensors[rank])).double() for each in ranks]
    result = functools.reduce(COMBINE[operation.op], terms)
    result = (result / len(ranks) if operation.op == hvd.Average else result).to(
        tensors[rank].dtype
    )
    return result if operation.kind == "allreduce" else result.tensor_split(len(ranks))[place]


def check(operation, handle, rank):
    if operation.error:
        with raises(hvd.Error, operation.error):
            hvd.synchronize(handle)
        return
    result, right = hvd.synchronize(handle), expected(operation, rank)
    result = result[0] if operation.kind == "alltoall" else result
    assert (result.dtype, result.shape) == (right.dtype, right.shape), operation
    assert torch.allclose(result.double(), right.double(), 1e-3, 0), operation


def play_round(seed):
    rank, everyone = hvd.rank(), range(hvd.size())
    chance, own_chance = random.Random(seed), random.Random(f"{seed} {rank}")
    some = {tuple(sorted(chance.sample(everyone, chance.randint(1, hvd.size())))) for _ in range(3)}
    sets = [hvd.add_process_set(each) for each in sorted(some - {tuple(everyone)})]
    joined = {each for each in everyone if chance.random() < 0.15}
    choices = [hvd.global_process_set] * 2 + sets
    drawn = [draw(chance, f"n{number}", choices, joined) for number in range(chance.randint(1, 25))]
    own = [each for each in drawn if rank in each.tensors]
    own_chance.shuffle(own)
    started = []
    for operation in own:
        started.append((operation, start(operation, rank)))
        hvd.poll(own_chance.choice(started)[1])
    own_chance.shuffle(started)
    for operation, handle in started:
        check(operation, handle, rank)
    last = hvd.allgather_object(hvd.join())
    assert last == last[:1] * hvd.size()
    for each in sets:
        assert hvd.remove_process_set(each)


def play(seeds):
    hvd.init()
    for seed in seeds:
        try:
            play_round(seed)
        except BaseException:
            print(f"seed {seed} fails on {hvd.size()} ranks", file=sys.stderr)
            raise


rounds = int(sys.argv[1])
for size in range(1, 5):
    seeds = range(size * rounds, (size + 1) * rounds)
    assert on_ranks(size, functools.partial(play, seeds)) == [0] * size
