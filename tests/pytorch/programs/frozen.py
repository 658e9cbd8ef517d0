"""Frozen weights and exports of plain modules, in one process."""

import copy
import json
import os
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import sgang

BASE = 4 * 1024 * 512
TYPES = {
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "I8": torch.int8,
    "BOOL": torch.bool,
}


def command(*words, status=0):
    done = subprocess.run(["sgang", "checkpoint", *words], capture_output=True, text=True)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def load_file(path):
    """As the format is published. This Python may lack the safetensors package."""
    content = Path(path).read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    tensors = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, end = (start + each for each in entry["data_offsets"])
            values = torch.empty(0, dtype=TYPES[entry["dtype"]])
            assert first % values.element_size() == 0
            if end > first:
                values = torch.frombuffer(bytearray(content[first:end]), dtype=values.dtype)
            tensors[name] = values.view(entry["shape"])
    return tensors


def size(folder="run"):
    return int(subprocess.check_output(["du", "-sb", folder]).split()[0])


class Adapted(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(1024, 512).requires_grad_(False)
        self.middle = nn.Linear(512, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.middle(self.base(x.to(self.base.weight.dtype))))


def train(model, steps, *others, folder="run", after_step=lambda step: None):
    parameters = [*model.middle.parameters(), *model.head.parameters()]
    optimizer = torch.optim.SGD(parameters, 0.01)
    loader = DataLoader(torch.arange(8 * 1024.0).view(8, -1).sin(), 2)
    run = sgang.Run(model, optimizer, loader, *others, checkpoint=folder, every=2)
    for batch in run.steps(steps):
        optimizer.zero_grad()
        run.backward((model(batch) - 1).square().mean())
        optimizer.step()
        after_step(run.step)
    return model


class Frozen(unittest.TestCase):
    def setUp(self):
        os.chdir(tempfile.mkdtemp(dir=HOME))

    def assert_same(self, one, other):
        self.assertEqual(one.keys(), other.keys())
        for name in one:
            self.assertTrue(torch.equal(one[name], other[name].to(one[name].dtype)), name)

    def assert_resumes(self, trained, steps, folder="run"):
        """Into a model that starts with other values, so that all come from the checkpoint."""
        resumed = train(Adapted(seed=1), steps, folder=folder)
        self.assert_same(trained.state_dict(), resumed.state_dict())

    def test_the_base_is_stored_once_through_resumes_and_copies(self):
        train(Adapted(), 6)
        trained = train(Adapted(), 12)
        self.assertLess(size(), 1.1 * BASE)
        listing = json.loads(command("list", "run", "--json"))
        self.assertEqual([each["frozen_bytes"] for each in listing], [BASE + 2048] * 3)

        os.mkdir("one")
        subprocess.check_call(["cp", "-r", listing[-1]["path"], "one"])
        subprocess.check_call(["cp", "-a", "run", "all"])
        # As a bucket, or a file system with no links, has it.
        shutil.copytree("run", "unlinked")
        for path in Path("unlinked").glob("step-*/frozen-*"):
            path.unlink()
        shutil.rmtree("run")
        for folder in ("one", "all", "unlinked"):
            command("verify", folder)
            self.assert_resumes(trained, 12, folder)
            train(Adapted(), 16, folder=folder)
            self.assertLess(size(folder), 1.1 * BASE)

    def test_a_frozen_tensor_that_changes_is_never_stale_and_leaves_nothing_behind(self):
        model, seen = Adapted(), {}
        model.average = nn.Linear(1024, 64).requires_grad_(False)
        best = {}

        def change(step):
            model.average.weight.data.add_(1)
            model.middle.requires_grad_(step not in range(12, 16))
            seen[step] = best["weights"] = copy.deepcopy(model.state_dict())
            if step == 4:
                self.files = {path: path.stat().st_ino for path in Path("run/frozen").iterdir()}

        train(model, 2, best, after_step=change)
        for last in (8, 14, 20):
            train(model, last, best, after_step=change)
            for step in (last - 4, last - 2, last):
                command("export", "run", "out.safetensors", f"--step={step}")
                self.assert_same(seen[step], load_file("out.safetensors"))
        self.assertLess(size(), 1.1 * BASE + 4 * 4 * 1024 * 64)
        (base,) = (path for path in Path("run/frozen").iterdir() if path.stat().st_size == BASE)
        self.assertEqual(base.stat().st_ino, self.files[base])

    def test_a_quantized_base_keeps_its_size(self):
        model = Adapted()
        model.register_buffer("packed", torch.randint(-128, 127, (BASE,), dtype=torch.int8))
        model.base.bfloat16()
        model.forward = lambda x: model.head(model.middle(model.base(x.bfloat16()).float()))
        train(model, 6)
        self.assertLess(size(), 1.6 * BASE)

    def test_damage_is_found_and_is_mended_from_the_programs_own_base(self):
        trained = train(Adapted(), 6)
        base = max(Path("run/frozen").iterdir(), key=os.path.getsize)
        with base.open("r+b") as file:
            file.write(b"damage")
        self.assertEqual(command("verify", "run", status=1).count("weights/base.weight"), 3)
        command("export", "run", "out.safetensors", status=2)
        self.assertFalse(os.path.exists("out.safetensors"))
        with self.assertRaisesRegex(sgang.Error, "every checkpoint in .* is damaged"):
            train(Adapted(seed=1), 8)
        self.assert_same(trained.state_dict(), train(Adapted(), 6).state_dict())
        trained = train(Adapted(), 8)
        command("verify", "run")
        self.assert_resumes(trained, 8)

    def test_files_that_vanish_during_a_run_are_written_again(self):
        def remove(step):
            if step == 2:
                shutil.rmtree("run/frozen")

        train(Adapted(), 1)
        self.assert_resumes(train(Adapted(), 8, after_step=remove), 8)
        self.assertLess(size(), 1.1 * BASE)

    def test_a_frozen_nan_replaces_no_checkpoint(self):
        model = Adapted()
        model.average = nn.Linear(512, 4).requires_grad_(False)
        train(model, 2)
        with self.assertRaisesRegex(sgang.Error, "cannot write the checkpoint of step 3"):
            train(model, 3, after_step=lambda _: model.average.weight.data.fill_(float("nan")))

    def test_an_export_loads_strictly_and_gives_the_same_outputs(self):
        def make(seed, dtype):
            model = Adapted(seed)
            model.twin = nn.Linear(512, 4)
            model.twin.weight = model.middle.weight
            model.again, model.norm = model.base, nn.BatchNorm1d(3)
            model.register_buffer("flags", torch.rand(301) > 0.5)
            model.register_buffer("large", torch.randint(2**60, (3,)))
            model.register_buffer("none", torch.empty(0, 3))
            model.register_buffer("no_numbers", torch.empty(0, dtype=torch.int64))
            model.to(dtype)
            # Every value that float16 has, but for the NaNs.
            halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
            model.register_buffer("halves", halves[~halves.float().isnan()].roll(seed))
            return model

        probe = torch.randn(2, 1024)
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            trained = train(make(0, dtype), 3, folder=str(dtype))
            command("export", str(dtype), "out/")
            self.assertEqual(os.listdir("out"), ["model.safetensors"])
            exported = make(1, dtype)
            exported.load_state_dict(load_file("out/model.safetensors"), strict=True)
            for loaded in exported, train(make(1, dtype), 3, folder=str(dtype)):
                self.assert_same(trained.state_dict(), loaded.state_dict())
                self.assertTrue(torch.equal(trained(probe), loaded(probe)))


HOME = os.getcwd()
unittest.main()
