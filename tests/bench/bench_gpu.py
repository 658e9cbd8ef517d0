"""BERT-base at 32 x 512 in bf16 on one GPU, beside eager PyTorch.

It needs a Python that has PyTorch, and the programs in SGANG_BUILD. A miss is no error.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("SGANG_BUILD", HERE.parents[1] / "build")).absolute()
TARGET = 1.1
BATCH, TOKENS, WORDS = 32, 512, 30522
STEPS = 250
JOB = f"""\
name: bert-base-gpu
roles:
  worker: {{replicas: 1, gpus: 1}}
train:
  model: bert
  data: text.txt
  bert:
    vocabulary: vocab.txt
    layers: 12
    heads: 12
    hidden: 768
    feed_forward: 3072
    sequence: {TOKENS}
    dropout: 0.1
  precision: bf16
  batch: {BATCH}
  steps: {STEPS}
  optimizer: {{type: adamw, lr: 0.0001, weight_decay: 0.01}}
"""


def output_of(command: list[str], directory: Path) -> str:
    done = subprocess.run(
        command,
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}")
    return done.stdout


def write_job(directory: Path) -> None:
    """Random words, which fill every sample."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [f"w{number}" for number in range(WORDS - len(special))]
    text = random.Random(1).choices(words, k=(TOKENS - 2) * BATCH * 32)
    (directory / "vocab.txt").write_text("\n".join(special + words))
    (directory / "text.txt").write_text(" ".join(text))
    (directory / "job.yaml").write_text(JOB)


def ours(directory: Path) -> tuple[float, int]:
    """Samples per second, and MiB on the GPU."""
    log = output_of([str(BUILD / "bin/sgang"), "engine", "job.yaml", "--fresh"], directory)
    found = re.findall(r"step (\d+)/\d+: .* ([\d.]+) samples/s.* (\d+) on the GPU", log)
    # Each line gives the rate since the line before. The steps up to the second are the warm-up.
    lines = [(int(step), float(rate)) for step, rate, _ in found[1:]]
    if len(lines) < 2:
        sys.exit(f"the engine's log has too few steps on a GPU:\n{log}")
    seconds_over_batch = sum((step - last) / rate for (last, _), (step, rate) in pairwise(lines))
    return (lines[-1][0] - lines[0][0]) / seconds_over_batch, int(found[-1][2])


def describe(rates: list[float]) -> str:
    median = statistics.median(rates)
    each = ", ".join(f"{rate:.0f}" for rate in rates)
    return f"{median:5.0f} samples/s, {1000 * BATCH / median:.1f} ms a step (rounds: {each})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side takes")
    rounds = max(parser.parse_args().rounds, 1)
    mine = []
    theirs: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["SGANG_HOME"] = str(directory / "home")
        write_job(directory)
        for _ in range(rounds):
            rate, mebibytes = ours(directory)
            mine.append(rate)
            output = output_of([sys.executable, "-B", "-m", "bench.pytorch_bert_gpu"], HERE.parent)
            peer = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
            for attention, rate in peer["samples_per_second"].items():
                theirs.setdefault(attention, []).append(rate)
    print(f"bert-base-gpu on {peer['gpu']}, beside PyTorch {peer['version']}")
    print(f"{'sgang':28}{describe(mine)}, {mebibytes} MiB")
    for attention, rates in theirs.items():
        print(f"{'PyTorch with ' + attention:28}{describe(rates)}, {peer['mebibytes']} MiB")
    ratio = statistics.median(mine) / max(map(statistics.median, theirs.values()))
    print(f"ratio {ratio:.2f}, {'which meets' if ratio >= TARGET else 'a miss of'} {TARGET}")


if __name__ == "__main__":
    main()
