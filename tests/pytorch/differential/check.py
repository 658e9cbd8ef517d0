"""Draws programs, runs each under sgang.Run with deaths, and compares it with plain PyTorch.

PYTHONPATH=tests:build/share/sgang/python python3 check.py FIRST [LAST] [--parallel N]
"""

import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from distributed import record_order, train
from loaders import change_data, make_loader
from plain import StepWithNoTokenError, train_plainly
from recipe import draw_recipe

from harness.seeds import check_seeds
from harness.supervisor import Supervisor
from sgang._run import batch_stream

# The most that a value may differ by. In float32, rounding makes up to 1e-6, and a lost sample
# about 1e-2.
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def differences(found, wanted):
    """Those that are more than rounding."""
    assert list(found) == list(wanted)
    faults = []
    for name, right in wanted.items():
        tensor = found[name]
        if (tensor.dtype, tensor.shape) != (right.dtype, right.shape):
            faults.append(
                f"{name} is {tensor.dtype} {tensor.shape}, not {right.dtype} {right.shape}"
            )
            continue
        distance = (tensor.double() - right.double()).abs().max().item()
        if not distance <= TOLERANCES.get(right.dtype, 0):
            faults.append(f"{name}, of {right.dtype}, is {distance:.1e} off")
    return faults


def bytes_of(result):
    return {
        name: tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        for name, tensor in result.items()
    }


def result_in(directory):
    results = [torch.load(path) for path in directory.glob("result-*.pt")]
    assert results, "no rank has finished"
    same = all(bytes_of(other) == bytes_of(results[0]) for other in results[1:])
    assert same, "the ranks have ended with different weights"
    return results[0]


def run_undisturbed(program, directory, **job):
    outcome = Supervisor(program, directory, **job).run()
    assert outcome.state == "succeeded", outcome


def shuffled_order(recipe, directory):
    """sgang's own shuffle must give batches like the loader's, with no sample twice in an epoch."""
    run_undisturbed(partial(record_order, recipe), directory)
    order = json.loads((directory / "order.json").read_text())
    loader = make_loader(recipe)
    for epoch, batches in enumerate(order):
        change_data(recipe, loader, epoch)
        assert list(map(len, batches)) == list(map(len, loader.batch_sampler))
        ids = [each for batch in batches for each in batch]
        assert len(set(ids)) == len(ids)
        assert set(ids) <= set(range(len(loader.dataset)))
        assert ids != sorted(ids)
        assert epoch == 0 or batches != order[epoch - 1]
    return order


def answer_to(recipe, order=None):
    """Returns the recipe too, since one with an undefined step has to be changed."""
    try:
        return recipe, train_plainly(recipe, order)
    except StepWithNoTokenError:
        return answer_to(replace(recipe, empty_samples=False), order)


def check(seed):
    recipe = draw_recipe(seed)
    job = recipe.job
    # So that these short epochs are also read in several chunks, as long ones are.
    batch_stream.CHUNK_SAMPLES = (1, 12, 1000)[seed % 3]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        order = shuffled_order(recipe, directory / "order") if recipe.sampler == "shuffle" else None
        recipe, wanted = answer_to(recipe, order)
        outcome = job.run(partial(train, recipe, job.deaths), directory / "job")
        found = result_in(directory / "job")
        faults = differences(found, wanted)
        assert not faults, f"not plain PyTorch's weights: {faults}\n{outcome}"
        if job.shards:
            calm = directory / "undisturbed"
            program = partial(train, recipe, [])
            run_undisturbed(program, calm, ranks=recipe.other_ranks, shards=job.shards)
            same = bytes_of(found) == bytes_of(result_in(calm))
            assert same, f"not an undisturbed run's bytes\n{outcome}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    check_seeds(check, draw_recipe)
