"""What the programs share: the faults that they bring on themselves, and what they report.

trial.json has a program's options, and its faults as [step, phase, ranks, kind].
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

OPTIONS = json.loads(Path(os.environ["TRIAL"], "trial.json").read_text())
FOLDER = Path(os.environ["TRIAL"])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ATTEMPT = int(os.environ.get("SGANG_RESTART_COUNT", 0))
STEPS = OPTIONS["steps"]
DEVICE = "cuda" if OPTIONS.get("gpus") else "cpu"


def record(*words):
    with open(FOLDER / f"events.{RANK}", "a") as file:
        print(json.dumps([ATTEMPT, *words]), file=file)


def _strike(number, kind):
    mark = FOLDER / f"fault.{number}.{RANK}"
    # Each strikes in one attempt, though a rank may not live to do its part.
    first = FOLDER / f"fault.{number}"
    if mark.exists() or (first.exists() and first.read_text() not in ("", str(ATTEMPT))):
        return
    with open(first, "a") as file:
        file.write(str(ATTEMPT) if file.tell() == 0 else "")
    mark.write_text(os.environ.get("SLURMD_NODENAME", ""))
    record("fault", kind)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "agent":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    elif kind == "raise":
        raise ValueError("the script's own error")
    else:
        # The test does the rest.
        while not (FOLDER / f"done.{number}").exists():
            time.sleep(0.01)


def at(step, phase):
    """`step` is how many are finished."""
    for number, (when, where, ranks, kind) in enumerate(OPTIONS.get("faults", [])):
        # Not every step has an evaluation.
        is_due = step >= when if phase == "evaluating" else step == when
        if is_due and where == phase and RANK in ranks:
            _strike(number, kind)


def resuming():
    """Faults that come during a rescue: their step is the number of the fault that they follow."""
    for number, (after, where, ranks, kind) in enumerate(OPTIONS.get("faults", [])):
        if where == "start" and RANK in ranks and (FOLDER / f"fault.{after}").exists():
            _strike(number, kind)


class Noisy(torch.utils.data.Dataset):
    """Each sample draws from all the global generators, as augmentation does."""

    def __init__(self, size=None, tokens=False):
        self.size, self.tokens = size or OPTIONS.get("samples", 52), tokens

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        import random

        import numpy

        if OPTIONS.get("record_reads"):
            record("read", index)
        own = torch.Generator().manual_seed(index)
        noise = random.random() + numpy.random.rand() + torch.rand(1).item()
        if self.tokens:
            ids = (torch.randint(50, (12,), generator=own) + int(10 * noise)) % 50
            return {"input_ids": ids, "labels": ids}
        return torch.randn(8, generator=own) + noise / 10, index % 3


def network(batch_norm=True, width=32):
    nn = torch.nn
    norm = nn.BatchNorm1d(width) if batch_norm else nn.LayerNorm(width)
    layers = [nn.Linear(8, width), norm, nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, width)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(width, 3))


def hook_phases(model, step):
    """`step` gives how many are finished."""
    modules = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]

    def forward(module, _, output):
        if module.training and output.requires_grad:
            at(step(), "forward")
            output.register_hook(lambda _: at(step(), "backward"))

    modules[0].register_forward_hook(forward)


def report(tensors, **more):
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(
            name.encode()
            + tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        )
    (FOLDER / f"result.{RANK}").write_text(json.dumps({"weights": hashed.hexdigest(), **more}))
    sys.stdout.flush()


def leave():
    """gloo's threads can abort a process that exits in the ordinary way."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)
