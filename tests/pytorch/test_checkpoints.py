"""Frozen weights, exports, and the checkpoints of earlier releases, under sgang.Run."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file

HERE = Path(__file__).parent
BASE = 4 * 1024 * 512

ADAPTER = """
import os, torch, sgang
from torch import nn

# Only the first run has the base that the checkpoint has.
torch.manual_seed(int(os.environ["SEED"]))
model = nn.Sequential(nn.Linear(1024, 512).requires_grad_(False), nn.Linear(512, 1))
optimizer = torch.optim.SGD(model[1].parameters(), 0.001)
loader = torch.utils.data.DataLoader(torch.arange(12 * 1024.0).view(12, -1).sin(), 6)
run = sgang.Run(model, optimizer, loader)
for batch in run.steps(int(os.environ["STEPS"])):
    optimizer.zero_grad()
    run.backward(model(batch).square().mean())
    optimizer.step()
print("the base adds up to", model[0].weight.double().sum().item())
"""


def test_frozen_weights_and_exports_in_one_process(workspace, python, package):
    workspace.run(python, "frozen.py", env=package)


def test_a_file_system_without_hard_links_holds_the_base_once(workspace, python, package):
    refusing = (
        "#include <errno.h>\nint link(const char* a, const char* b) { return errno = EPERM, -1; }"
    )
    workspace.run("cc", "-shared", "-fPIC", "-o", "no_links.so", "-xc", "-", stdin=refusing)
    (workspace.path / "adapter.py").write_text(ADAPTER)
    env = package | {"LD_PRELOAD": "./no_links.so", "SGANG_CHECKPOINT_DIR": "job.ckpt"}
    sums = [
        workspace.run(python, "adapter.py", env=env | {"SEED": steps, "STEPS": steps}).out
        for steps in ("2", "4")
    ]
    assert sums[0] == sums[1]
    assert workspace.saved_steps() == [2, 4]
    assert {path.parent.name for path in workspace.path.glob("job.ckpt/*/frozen-*")} == {"frozen"}
    assert int(workspace.run("du", "-sb", "job.ckpt").out.split()[0]) < 1.1 * BASE


def test_the_base_is_written_once_whatever_happens_to_the_ranks(cluster, python):
    (cluster.path / "adapter.py").write_text(ADAPTER)
    pool = cluster.path / "job.ckpt/frozen"

    def submit(ranks, *flags, **env):
        job = cluster.write_job(
            roles={"worker": {"replicas": ranks}},
            command=[python, "adapter.py"],
            checkpoint={"dir": "job.ckpt", "every": 2},
            env=env,
        )
        lines = cluster.run("sgang", "submit", "--wait", job, *flags).out.splitlines()
        sums = [line.split()[-1] for line in lines if "the base adds up" in line]
        assert sums == sums[:1] * ranks
        return sums[0], {path.name: path.stat().st_mtime_ns for path in pool.iterdir()}

    first = submit(1, SEED="0", STEPS="4")
    # Rank 0 dies, and another has to find out what is stored.
    assert submit(2, "--resume", SEED="1", STEPS="12", SGANG_FAULTS="1:step.reduced:4") == first
    assert "injected fault" in cluster.logs()
    assert int(cluster.run("du", "-sb", "job.ckpt").out.split()[0]) < 1.1 * BASE

    assert submit(1, "--fresh", SEED="2", STEPS="2")[1].keys().isdisjoint(first[1])
    (aside,) = cluster.path.glob("job.ckpt/replaced-*")
    assert set(os.listdir(aside / "frozen")) == first[1].keys()
    cluster.run("sgang", "checkpoint", "verify", aside)
    (pool / "notes.txt").write_text("mine")
    cluster.run("sgang", "delete", "job", "--checkpoints")
    assert list(cluster.path.glob("job.ckpt/**/*")) == [pool, pool / "notes.txt"]


@pytest.mark.parametrize("stored", sorted(path.name for path in HERE.glob("stored-v*")))
def test_what_each_release_stored_opens_whole(workspace, python, package, stored):
    shutil.copytree(HERE / stored, workspace.path, dirs_exist_ok=True)
    workspace.run("sgang", "checkpoint", "verify", "stored.ckpt")
    assert load(workspace.export("stored"))["1.weight"].shape == (12, 12)

    result = workspace.run(python, "stored.py", env=package)
    assert "resumed from step 7" in result.err
    found, wanted = json.loads(result.out), json.loads((HERE / stored / "output.json").read_text())
    assert found["facts"] == wanted["facts"]
    # The batch norm leaves this bias a gradient of rounding errors alone, which differ from one
    # PyTorch to another, and Adam makes whole steps of them. The running mean follows the bias.
    wrote_it = found["pytorch"].startswith("1.13.")
    loose = {} if wrote_it else {"0.bias": 0.025, "2.running_mean": 0.005}
    for name, values in wanted["weights"].items():
        limit = loose.get(name, 1e-5)
        np.testing.assert_allclose(found["weights"][name], values, atol=limit, err_msg=name)
    assert workspace.saved_steps("stored") == [7, 10]


def test_format_1_resumes_with_objects_that_its_run_was_not_given(workspace, python, package):
    shutil.copytree(HERE / "stored-v1", workspace.path, dirs_exist_ok=True)
    script = workspace.path / "stored.py"
    more = "torch.optim.lr_scheduler.ConstantLR(optimizer, 1), scheduler, own,"
    script.write_text(script.read_text().replace("scheduler, own,", more))
    result = workspace.run(python, "stored.py", env=package)
    assert "resumed from step 7" in result.err
    wanted = json.loads((workspace.path / "output.json").read_text())
    assert json.loads(result.out)["facts"] == wanted["facts"]
    script.write_text(script.read_text().replace("own, checkpoint", "own, {}, checkpoint"))
    assert "was given" in workspace.run(python, "stored.py", env=package, status=1).err


def test_format_1_exports_a_compiled_model_and_refuses_an_adapter(workspace):
    shutil.copytree(HERE / "stored-v1", workspace.path, dirs_exist_ok=True)
    workspace.run("sgang", "checkpoint", "export", "compiled", "out/")
    assert load_file(workspace.path / "out/model.safetensors").keys() == {"inner.weight"}

    refusal = workspace.run("sgang", "checkpoint", "export", "adapter", "no/", status=2).err
    assert "lacks the settings of its PEFT adapter" in refusal
    assert not (workspace.path / "no").exists()
    workspace.run("sgang", "checkpoint", "export", "adapter", "bare.safetensors")
