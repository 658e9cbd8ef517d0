"""What the engine continues from, what it outlasts, and what its checkpoints cost. No Slurm."""

import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from harness.paths import BUILD

SPY = {"LD_PRELOAD": str(BUILD / "tests/nfs/libcall-spy.so")}
TINY = {"hidden": 4}
# So that permissions bind root too.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def engine(job, *options, **changes):
    sets = [f"--set=train.{key.replace('__', '.')}={value}" for key, value in changes.items()]
    return ("sgang", "engine", job, *options, *sets)


def test_a_job_never_ends_with_the_weights_of_another_request(workspace):
    job = workspace.write_train_job(train=TINY)
    workspace.run(*engine(job))
    before = workspace.export()
    for options, changes, cause in [
        ([], {"steps": 5}, "train.steps is 5, and the checkpoint .* is past that, at step 20"),
        (["--resume"], {"steps": 19}, "Steps cannot be taken back"),
        ([], {"steps": "null", "epochs": 1}, "train.epochs is 1, and the checkpoint"),
        (["--resume"], {"optimizer__lr": 0.5}, "no step would be taken.*\n.*lr was 0.001"),
    ]:
        refusal = workspace.run(*engine(job, *options, **changes), status=2).err
        assert re.search(cause, refusal), refusal
    assert "nothing is left to train" in workspace.run(*engine(job)).err
    assert workspace.export() == before
    log = workspace.run(*engine(job, "--resume", optimizer__lr=0.5, steps=21)).err
    assert "lr was 0.001, and is now 0.5" in log
    assert re.search("step 21/21: .* lr 0.5,", log)


def test_a_pretrained_model_is_known_by_its_content(workspace):
    (workspace.path / "text.txt").write_text("one two three four five six seven\n" * 30)
    sizes = {"layers": 1, "heads": 1, "hidden": 4, "feed_forward": 4, "sequence": 8}
    common = {"model": "bert", "data": "text.txt", "batch": 4, "steps": 1}
    for seed, name in enumerate(("first", "second")):
        train = common | {"bert": sizes, "seed": seed}
        workspace.run(*engine(workspace.write_train_job(name, train=train)))
        workspace.run("sgang", "checkpoint", "export", f"{name}.ckpt", f"{name}/")
    job = workspace.write_train_job(train=common | {"bert": {"pretrained": "first", "sequence": 8}})
    workspace.run(*engine(job))

    refusal = workspace.run(*engine(job, bert__pretrained="second"), status=2).err
    assert re.search("pretrained was .*/first with checksum .*, and is now .*/second", refusal)
    shutil.copytree(workspace.path / "first", workspace.path / "moved")
    assert "resumed" in workspace.run(*engine(job, bert__pretrained="moved", steps=2)).err
    shutil.copy(workspace.path / "second/model.safetensors", workspace.path / "first")
    assert (
        "--resume cannot apply it" in workspace.run(*engine(job, "--resume", steps=3), status=2).err
    )


def through_outage(workspace, job, point, fail, mend, seconds="60"):
    """Freezes the engine at the point to begin an outage, which ends once the engine is waiting."""
    env = workspace.env | {"SGANG_FAULTS": f"0:{point}:stop", "SGANG_OUTAGE_SECONDS": seconds}
    with subprocess.Popen(
        [*UNPRIVILEGED, *engine(job)],
        cwd=workspace.path,
        env=env,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        fail()
        process.send_signal(signal.SIGCONT)
        log = ""
        for line in process.stderr:
            log += line
            if "trying again" in line and "events" not in line and mend:
                mend, _ = None, mend()
    assert mend is None, log
    return process.returncode, log


@pytest.mark.parametrize(
    ("point", "fault"),
    [
        ("step.reduced:7", "away"),
        ("step.reduced:20", "away"),
        ("checkpoint.committing:2", "away"),
        ("step.reduced:20", "read-only"),
    ],
)
def test_an_outage_costs_no_checkpoint(workspace, point, fault):
    job = workspace.write_train_job(train=TINY, checkpoint={"every": 10})
    folder, away = workspace.path / "job.ckpt", workspace.path / "away"
    fail, mend = {
        "away": (lambda: folder.rename(away), lambda: away.rename(folder)),
        "read-only": (lambda: folder.chmod(0o500), lambda: folder.chmod(0o700)),
    }[fault]
    status, log = through_outage(workspace, job, point, fail, mend)
    assert (status, workspace.saved_steps()) == (0, [10, 20]), log


@pytest.mark.parametrize("file", ["manifest.json", "shard-00000.safetensors"])
def test_an_unreadable_checkpoint_is_waited_for_and_not_passed_over(workspace, file):
    job = workspace.write_train_job(train=TINY, checkpoint={"every": 10})
    workspace.run(*engine(job))
    [path] = workspace.path.glob(f"job.ckpt/step-*20.*/{file}")
    fail, mend = lambda: path.chmod(0), lambda: path.chmod(0o600)
    status, log = through_outage(workspace, job, "join.issued:1", fail, mend)
    assert status == 0, log
    assert "resumed from step 20" in log


def test_saves_that_keep_failing_end_the_run(workspace):
    job = workspace.write_train_job(train=TINY | {"steps": 10**9}, checkpoint={"every": 10})
    folder = workspace.path / "job.ckpt"
    status, log = through_outage(
        workspace, job, "step.reduced:1", lambda: folder.chmod(0o500), None, seconds="0"
    )
    folder.chmod(0o700)
    assert status == 1
    assert re.search("3 checkpoints in a row could not be saved in .*: Permission denied\n$", log)


def test_data_whose_handle_goes_stale_is_opened_again(workspace):
    # Too large to be held in memory, and sparse.
    np.lib.format.open_memmap(workspace.path / "data_x.npy", "w+", np.uint8, (70_000, 1000))
    (workspace.path / "large").mkdir()
    (workspace.path / "data_x.npy").rename(workspace.path / "large/x_train.npy")
    np.save(workspace.path / "large/y_train.npy", np.arange(70_000, dtype=np.uint8) % 10)
    job = workspace.write_train_job(train=TINY | {"data": "large", "steps": 40})
    log = workspace.run(*engine(job), env=SPY | {"SPY_STALE_READ": "1000"}).err
    assert re.search("from step 0 to 40\n(.*\n)*.*Stale file handle; trying again", log), log
    assert workspace.saved_steps() == [40]


def calls(workspace, *argv):
    """The listings and the comparisons of the process that exits last."""
    counts = re.findall(r"spy: (\d+) listings, (\d+)", workspace.run(*argv, env=SPY).err)
    return np.array(counts[-1], int)


@pytest.mark.parametrize("kept_share", [1, 0.5])
def test_a_save_costs_no_more_for_the_checkpoints_that_are_kept(workspace, kept_share):
    listings = []
    for steps in (30, 300):
        keep = int(steps * kept_share)
        job = workspace.write_train_job(
            f"j{steps}", train=TINY | {"steps": steps}, checkpoint={"every": 1, "keep": keep}
        )
        listings.append(calls(workspace, *engine(job))[0])
        assert workspace.saved_steps(f"j{steps}") == list(range(steps - keep + 1, steps + 1))
    assert 10 * 30 < listings[1] < 15 * listings[0]


def test_saving_and_exporting_grow_in_proportion_to_the_tensors(workspace):
    comparisons = []
    for layers in (100, 1000):
        train = {"hidden": [2] * layers, "steps": 1, "evaluate_every": 9, "batch": 128}
        saving = calls(workspace, *engine(workspace.write_train_job(f"j{layers}", train=train)))
        export = ("sgang", "checkpoint", "export", f"j{layers}.ckpt", "out.safetensors")
        comparisons.append(np.array([saving[1], calls(workspace, *export)[1]]))
    assert all(comparisons[0] > 0)
    assert all(comparisons[1] < 20 * comparisons[0]), comparisons
