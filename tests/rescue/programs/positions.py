"""Draws loaders, stops each somewhere, and resumes it with new objects and other random states. The
batches and the script's own draws must be those of a loader that nobody has touched.

    positions.py FIRST LAST [more]       `more` adds torchdata, datasets and Accelerate
"""

import faulthandler
import itertools
import random
import sys
import warnings

import numpy
import torch
from torch.utils import data

from sgang._keep.state import State
from sgang._keep.values import decode, encode

MORE = len(sys.argv) > 3
warnings.simplefilter("ignore")
reads = torch.zeros(1, dtype=torch.int64).share_memory_()


def noise():
    return [random.random(), numpy.random.rand(), torch.rand(1).item()]


class Samples(data.Dataset):
    def __init__(self, size):
        self.size, self.own = size, numpy.random.default_rng(size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        reads.add_(1)
        return torch.tensor([index, self.own.random(), *noise()])


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size, self.next = size, 0

    def __iter__(self):
        worker = data.get_worker_info()
        own = range(worker.id, self.size, worker.num_workers) if worker else range(self.size)
        while self.next < len(own):
            self.next += 1
            reads.add_(1)
            yield torch.tensor([own[self.next - 1], *(noise() if self.is_noisy else ())])
        self.next = 0

    is_noisy = False


class StatefulStream(Stream):
    is_noisy = True

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Lazy(data.Sampler):
    """Draws each index when it is asked for, between the script's own draws."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return (random.randrange(self.size) for _ in range(self.size))


class InPlace(Lazy):
    def __init__(self, size):
        self.size, self.order, self.own = size, list(range(size)), random.Random(size)

    def __iter__(self):
        self.own.shuffle(self.order)
        return iter(self.order)


SAMPLERS = {
    "plain": lambda samples: {},
    "shuffle": lambda samples: {"shuffle": True},
    "generator": lambda samples: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda s: {"sampler": data.WeightedRandomSampler(range(1, len(s) + 1), len(s))},
    "distributed": lambda samples: {"sampler": data.DistributedSampler(samples, 2, 1)},
    "lazy": lambda samples: {"sampler": Lazy(len(samples))},
    "in place": lambda samples: {"sampler": InPlace(len(samples))},
}


def hugging_face(size, how):
    import datasets

    stream = datasets.Dataset.from_dict({"n": list(range(size))}).to_iterable_dataset(3)
    if how == "shuffled":
        stream = stream.shuffle(seed=1, buffer_size=4)
    if how == "joined":
        stream = datasets.concatenate_datasets([stream, stream.map(lambda row: {"n": -row["n"]})])
    return stream.filter(lambda row: row["n"] % 5 != 4).with_format("torch")


def draw_case(seed):
    draw = random.Random(seed)
    streams = ["stream", "stateful stream", *(["hub", "shuffled", "joined"] if MORE else [])]
    case = {
        "data": draw.choice([*SAMPLERS, *streams]),
        "size": draw.randint(9, 22),
        "batch": draw.randint(1, 4),
        "drop_last": draw.random() < 0.3,
        "workers": draw.choice([0, 0, 0, 1, 2, 3]),
        "persistent": draw.random() < 0.4,
        "wrapper": draw.choice([None, "accelerate", "torchdata"]) if MORE else None,
        "stops": sorted(draw.sample(range(16), 2)),
    }
    # Its own state leaves out what such a sampler has drawn ahead.
    if case["wrapper"] == "torchdata" and case["data"] == "lazy":
        case["workers"] = 0
    # Accelerate fails if no worker has a whole batch.
    if case["wrapper"] == "accelerate" and case["size"] < 4 * case["batch"]:
        case["drop_last"] = False
    return case


def make_loader(case):
    kind, size = case["data"], case["size"]
    if kind in SAMPLERS:
        samples = Samples(size)
        options = SAMPLERS[kind](samples)
    else:
        kinds = {"stream": Stream, "stateful stream": StatefulStream}
        samples, options = kinds[kind](size) if kind in kinds else hugging_face(size, kind), {}
    make = data.DataLoader
    if case["wrapper"] == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as make
    loader = make(
        samples,
        case["batch"],
        drop_last=case["drop_last"],
        num_workers=case["workers"],
        persistent_workers=case["persistent"] and case["workers"] > 0,
        **options,
    )
    if case["wrapper"] == "accelerate":
        import accelerate

        return accelerate.Accelerator(cpu=True).prepare(loader)
    return loader


def cycle(loader):
    for epoch in itertools.count():
        if isinstance(getattr(loader, "sampler", None), data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        yield from loader


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def take(batches, count):
    return [(repr(next(batches)), noise()) for _ in range(count)]


def check(seed):
    case, total = draw_case(seed), 22
    seed_all(seed)
    expected = take(cycle(make_loader(case)), total)
    got, saved = [], None
    for attempt, stop in enumerate([*case["stops"], total]):
        seed_all(seed + 1000 * attempt)
        state, loader = State(), make_loader(case)
        position = state.add_loader(loader)
        if saved is not None:
            _, states, (where,), random_states = decode(saved[0])
            state.load_small(states, random_states)
            position.load(where, decode(saved[1]), 1, 1)
        reads.zero_()
        batches = cycle(loader)
        count = stop - len(got)
        got += take(batches, min(count, 1))
        # A pass may end, and the next begin.
        most = 2 * case["batch"] * (3 + 2 * case["workers"])
        assert position.notices or reads.item() <= most, f"{seed} {case}: it has read what it skips"
        got += take(batches, count - min(count, 1))
        position.take_beginning()
        saved = state.small(None), encode(position.beginning())
        state.patches.undo()
    first = next((n for n in range(total) if got[n] != expected[n]), None)
    assert first is None, f"{seed} {case}: batch {first}\n{got[first]}\n{expected[first]}"


failures = 0
for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        check(seed)
    except Exception as error:
        failures += 1
        print(seed, draw_case(seed), repr(error)[-500:], flush=True)
sys.exit(failures != 0)
