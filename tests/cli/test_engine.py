"""The engine and its checkpoints with no Slurm: alone, or under mpirun."""

import gzip
import re
import shutil

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load, load_file

from harness.paths import FASHION, ROOT
from harness.workspace import MPIRUN, write_data, write_idx


def read_fashion(name, header):
    return np.frombuffer(gzip.decompress((FASHION / name).read_bytes())[header:], np.uint8)


def forward(weights, images):
    """The models as PyTorch would run them."""
    x = images[:, None] / np.float32(255)
    for layer in ("conv1", "conv2") if "conv1.weight" in weights else ():
        patches = sliding_window_view(x, (3, 3), axis=(2, 3))
        x = np.einsum("nihwab,oiab->nohw", patches, weights[f"{layer}.weight"], optimize=True)
        x = np.maximum(x + weights[f"{layer}.bias"][:, None, None], 0)
        x = sliding_window_view(x, (2, 2), axis=(2, 3))[:, :, ::2, ::2].max(axis=(4, 5))
    x = np.maximum(x.reshape(len(x), -1) @ weights["fc1.weight"].T + weights["fc1.bias"], 0)
    return x @ weights["fc2.weight"].T + weights["fc2.bias"]


@pytest.mark.parametrize(("model", "cpus"), [("mlp", 1), ("cnn", 2)])
def test_the_export_gives_the_reported_accuracy_in_numpy(workspace, model, cpus):
    images = read_fashion("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read_fashion("t10k-labels-idx1-ubyte.gz", 8)
    (workspace.path / "data").mkdir()
    for split, part in (("train", slice(300, None)), ("t10k", slice(300))):
        write_idx(workspace.path / f"data/{split}-images-idx3-ubyte", images[part])
        write_idx(workspace.path / f"data/{split}-labels-idx1-ubyte", labels[part])
    train = {"model": model, "steps": 150, "batch": 64}
    job = workspace.write_train_job(worker={"cpus": cpus}, train=train)
    log = workspace.run("sgang", "engine", job, env={"OMP_WAIT_POLICY": "passive"}).err
    reported = float(re.findall(r"test accuracy ([\d.]+)%", log)[-1])
    weights = load(workspace.export())
    assert {tensor.dtype for tensor in weights.values()} == {np.dtype(np.float32)}

    right = 100 * np.mean(forward(weights, images[:300]).argmax(1) == labels[:300])
    assert right == pytest.approx(reported, abs=0.01)
    assert right > 70


def test_resuming_on_other_ranks_changes_no_bit_of_a_reproducible_run(workspace):
    job = workspace.write_train_job(train={"reproducible": True})
    workspace.run(*MPIRUN, 3, "sgang", "engine", job, "--set", "train.steps=7")
    log = workspace.run(*MPIRUN, 2, "sgang", "engine", job).err
    assert "resumed from step 7" in log
    assert "on 2 ranks from step 7 to 20" in log
    assert workspace.export() == workspace.undisturbed(job, 20)


def test_only_the_newest_are_kept_and_each_shard_is_safetensors(workspace):
    job = workspace.write_train_job(checkpoint={"every": 6, "keep": 3})
    workspace.run(*MPIRUN, 2, "sgang", "engine", job)
    assert workspace.saved_steps() == [12, 18, 20]
    shards = list(workspace.path.glob("job.ckpt/step-*20.*/*.safetensors"))
    values = sum(tensor.size for shard in shards for tensor in load_file(shard).values())
    assert (len(shards), values) == (2, 3 * (145 * 500 + 501 * 10))


def test_a_damaged_checkpoint_fails_verify_and_is_passed_over(workspace):
    job = workspace.write_train_job(checkpoint={"every": 10})
    workspace.run("sgang", "engine", job)
    whole = workspace.export()
    workspace.run("sgang", "checkpoint", "verify", "job.ckpt")
    [shard] = workspace.path.glob("job.ckpt/step-*20.*/*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-9] ^= 1
    shard.write_bytes(content)

    assert "damaged" in workspace.run("sgang", "checkpoint", "verify", "job.ckpt", status=1).out
    log = workspace.run("sgang", "engine", job).err
    assert "warning: passing over the damaged checkpoint" in log
    assert "resumed from step 10" in log
    assert workspace.export() == whole


def test_a_changed_model_is_refused_by_tensor_even_with_resume(workspace):
    job = workspace.write_train_job()
    workspace.run("sgang", "engine", job)
    before = workspace.export()
    changed = ("--resume", "--set", "train.hidden=7", "--set", "train.steps=30")
    refusal = workspace.run("sgang", "engine", job, *changed, status=2).err
    assert "fc1.weight was [500, 144], and is now [7, 144]" in refusal
    assert workspace.export() == before
    assert len(list(workspace.path.glob("job.ckpt/claims/*"))) == 1


def test_one_checkpoint_can_be_copied_read_and_gone_back_to(workspace):
    job = workspace.write_train_job(checkpoint={"every": 10})
    workspace.run("sgang", "engine", job)
    [tenth] = workspace.path.glob("job.ckpt/step-*10.*")
    shutil.copytree(tenth, workspace.path / "best")
    assert "step 10" in workspace.run("sgang", "checkpoint", "export", "best", "out").out
    engine = ("sgang", "engine", job, "--set")
    assert "is one checkpoint" in workspace.run(*engine, "checkpoint.dir=best", status=2).err
    shutil.copytree(tenth, workspace.path / "again" / tenth.name)
    assert "resumed from step 10" in workspace.run(*engine, "checkpoint.dir=again").err


def test_data_is_known_by_its_content_and_not_its_path(workspace):
    job = workspace.write_train_job()
    workspace.run("sgang", "engine", job)
    (workspace.path / "data").rename(workspace.path / "moved")
    workspace.run("sgang", "engine", job, "--set", "train.data=moved")
    write_data(workspace.path / "data", seed=1)
    assert "train.data was 500 samples" in workspace.run("sgang", "engine", job, status=2).err


def test_a_setting_that_leaves_or_returns_to_its_default_is_a_change(workspace):
    engine = ("sgang", "engine", workspace.write_train_job())
    workspace.run(*engine)
    clipped = (*engine, "--set", "train.clip=2", "--set", "train.steps=21")
    assert "train.clip was the default, and is now 2" in workspace.run(*clipped, status=2).err
    workspace.run(*clipped, "--resume")
    assert "and is now the default" in workspace.run(*engine, status=2).err


def test_a_loss_that_is_not_finite_ends_the_run(workspace):
    job = workspace.write_train_job(train={"optimizer": {"type": "sgd", "lr": 1e30}})
    assert "the loss is not finite" in workspace.run("sgang", "engine", job, status=2).err
    assert workspace.saved_steps() == []


def test_what_the_first_release_stored_still_opens(workspace):
    shutil.copytree(ROOT / "tests/cli/stored-v1", workspace.path, dirs_exist_ok=True)
    job = workspace.get("stored")
    assert (job["state"], job["step"], len(job["ranks"])) == ("Succeeded", 5, 2)
    assert "[worker-0] finished at step 5" in workspace.logs("stored")

    # The weights that it reached show that the order of samples, too, is as it was.
    wanted = load_file(workspace.path / "step-10.safetensors")
    log = workspace.run("sgang", "engine", "stored.yaml", "--set", "train.steps=10").err
    assert "resumed from step 5" in log
    for name, tensor in load(workspace.export("stored")).items():
        np.testing.assert_allclose(tensor, wanted[name], atol=1e-5)


@pytest.mark.parametrize(("source", "copy"), [(0o700, 0o600), (0o750, 0o640), (0o755, 0o644)])
def test_an_export_is_no_more_readable_than_its_checkpoints(workspace, source, copy):
    shutil.copytree(ROOT / "tests/cli/stored-v1/stored.ckpt", workspace.path / "ckpt")
    workspace.run("chmod", "-R", "a+rX", "ckpt")
    (workspace.path / "ckpt").chmod(source)
    workspace.run("sh", "-c", "umask 022; sgang checkpoint export ckpt out.safetensors")
    assert (workspace.path / "out.safetensors").stat().st_mode & 0o777 == copy


@pytest.mark.parametrize(("out", "mode"), [("out", 0o600), ("private/out", 0o644)])
def test_an_export_that_leaves_a_private_folder_is_private(workspace, out, mode):
    shutil.copytree(ROOT / "tests/cli/stored-v1/stored.ckpt", workspace.path / "private/run/ckpt")
    workspace.run("chmod", "-R", "a+rX", "private")
    (workspace.path / "private").chmod(0o700)
    workspace.run("sh", "-c", f"umask 022; sgang checkpoint export private/run/ckpt {out}")
    assert (workspace.path / out).stat().st_mode & 0o777 == mode


def test_the_rescued_copy_is_read_where_a_directory_has_no_checkpoint_of_its_own(workspace):
    stored = ROOT / "tests/cli/stored-v1/stored.ckpt"
    shutil.copytree(stored, workspace.path / "ckpt/.sgang-rescue")
    shutil.copytree(stored, workspace.path / "ckpt/.sgang-rescue/loop-2")
    listing = workspace.run("sgang", "checkpoint", "list", "ckpt")
    assert ".sgang-rescue/step-" in listing.out
    assert ": ok" in workspace.run("sgang", "checkpoint", "verify", "ckpt").out
    workspace.run("sgang", "checkpoint", "export", "ckpt", "out.safetensors")
    assert "ckpt/.sgang-rescue/loop-2" in listing.err
    shutil.copytree(stored, workspace.path / "ckpt", dirs_exist_ok=True)
    assert ".sgang-rescue" not in workspace.run("sgang", "checkpoint", "list", "ckpt").out


def test_an_export_replaces_only_an_earlier_one(workspace):
    shutil.copytree(ROOT / "tests/cli/stored-v1/stored.ckpt", workspace.path / "ckpt")
    export = ("sgang", "checkpoint", "export", "ckpt")
    for out in ("weights", "weights", "out/", "out/"):
        workspace.run(*export, out)
    (workspace.path / "job.yaml").write_text('{"name":{}}')
    assert "no earlier export" in workspace.run(*export, "job.yaml", status=2).err
    assert (workspace.path / "job.yaml").read_text() == '{"name":{}}'
    (workspace.path / "out/classes.txt").write_text("cat\ndog\n")
    assert "of another model" in workspace.run(*export, "out/", status=2).err
