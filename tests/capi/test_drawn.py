"""Drawn tensors and deaths against the C API. For other seeds than the sample's:

SGANG_BUILD=build/asan PYTHONPATH=tests python3 tests/capi/test_drawn.py FIRST LAST --parallel 2
"""

import random
import tempfile
from pathlib import Path

from harness.capi import program
from harness.draws import BUCKET_BYTES, WIDTHS, draw_job
from harness.seeds import check_seeds

TYPES = {"int64": 2, "float16": 3, "bfloat16": 4, "float32": 5, "float64": 6}
SAMPLE = range(40)


def write_plan(job, directory):
    """Returns the number of tensors that are summed."""
    draw = random.Random(f"sum {job.seed}")
    wire, scale = (-1, 1) if job.shards else (draw.choice((-1, -1, -1, 3, 4)), draw.choice((1, 2)))
    # As a backward pass has them, and then a few figures such as the loss.
    tensors = [(each.count, each.dtype) for each in reversed(job.tensors) if each.use != "frozen"]
    tensors.append((5, "float32" if job.shards else draw.choice(("float32", "float32", "int64"))))
    after_broken = draw.choice(("keep", "keep", "reopen", "repeat"))
    # The Python package sends the small ones last, when it has gathered enough of them.
    if draw.random() < 0.6:
        tensors.sort(key=lambda each: each[0] * WIDTHS.get(each[1], 8) < BUCKET_BYTES // 4)
    lines = [
        f"{job.steps} {job.steps_in_epoch} {wire} {scale} {after_broken} {len(tensors)}",
        *(f"{count} {TYPES[dtype]}" for count, dtype in tensors),
        *(f"{each.member} {each.step} {each.phase} {each.others_late:d}" for each in job.deaths),
    ]
    (directory / "plan").write_text("\n".join(lines))
    return len(tensors)


def check(seed):
    job = draw_job(seed)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        tensors = write_plan(job, directory)
        job.run(program("drawn"), directory)
        found = {path.read_text() for path in directory.glob("weights-*")}
    samples = [(step, sample) for step in range(job.steps) for sample in range(8)]
    wanted = [
        sum((step * 31 + tensor * 17 + sample**2) % 11 for step, sample in samples)
        for tensor in range(tensors)
    ]
    assert found == {"".join(f"{weight}\n" for weight in wanted)}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", SAMPLE)


def test_every_sum_is_right_and_stays_in_its_buffers(seed):
    check(seed)


if __name__ == "__main__":
    check_seeds(check, draw_job)
