"""Rescue on the real frameworks. Each run must end with the bytes of one that had no fault."""

import os
import re
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.paths import BUILD
from harness.trials import PROGRAMS, Trial, draw_faults

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
PYTHON = str(ENVIRONMENTS / "frameworks/bin/python")
OLDER = [line.split()[0] for line in Path(__file__).with_name("older.txt").read_text().splitlines()]
SEED = int(os.environ.get("SGANG_FAULT_SEED", 1))
KILLS = [
    (3, "forward", [1], "kill"),
    (7, "updated", [0], "kill"),
    (11, "end", [1], "kill"),
    (12, "loaded", [1], "kill"),
    (14, "evaluating", [1], "kill"),
    (23, "end", [0], "kill"),
    (24, "after", [1], "kill"),
]
# The program, its options, and how many finished steps a death may have it take again. A step is
# over only with its evaluation, which Trainer and Lightning run after they have announced it.
PROGRAMS_AND_LOSSES = {
    "trainer": ("hf_trainer.py", {"workers": 1}, 1),
    "lightning": ("lightning_fit.py", {"workers": 1}, 1),
    "ddp": ("loop.py", {"style": "ddp"}, 0),
    "accelerate": ("loop.py", {"style": "accelerate", "by_epochs": True}, 0),
    "fsdp2": ("loop.py", {"style": "fsdp2"}, 10),
    "zero2": ("loop.py", {"style": "zero2"}, 10),
    "zero3": ("loop.py", {"style": "zero3"}, 10),
}


@pytest.mark.parametrize("name", PROGRAMS_AND_LOSSES)
def test_thirty_drawn_faults(tmp_path, name):
    program, options, most_lost = PROGRAMS_AND_LOSSES[name]
    seed = 100 * SEED + list(PROGRAMS_AND_LOSSES).index(name)
    faults = draw_faults(seed, count=30, gap=4, costly=2)
    steps = max(fault[0] for fault in faults) + 8
    with Cluster(tmp_path, "--nodes", 6) as cluster:
        trial = Trial(cluster, PYTHON, program, steps=steps, **options)
        outcome = trial.run(faults, seconds=900, restart={"max": 30})
        print(name, "steps taken again:", outcome.repeated, outcome.repeated_with_a_survivor)
        assert trial.struck() == 30
        assert outcome.most_repeated_with_a_survivor() <= most_lost


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("hf_trainer.py", {"lora": True, "workers": 2, "resumes": True, "save_steps": 4}),
        ("hf_trainer.py", {"stream": "plain", "workers": 2}),
        ("hf_trainer.py", {"stream": "shuffled", "runs": 2, "faulty_run": 1}),
        ("lightning_fit.py", {"workers": 2, "resumes": True, "validate_every": 2}),
        ("lightning_fit.py", {"stream": True}),
    ],
)
def test_unchanged_scripts(cluster, program, options):
    outcome = Trial(cluster, PYTHON, program, steps=24, **options).run(KILLS)
    assert max(outcome.repeated) <= 1
    is_replayed = options.get("stream") in (True, "shuffled")
    assert ("so it is replayed" in cluster.logs()) == is_replayed
    assert not (cluster.path / "job.ckpt/.sgang-rescue").exists()
    assert outcome.job["saved_step"] is None


@pytest.mark.parametrize("own_checkpoint", [False, True])
@pytest.mark.parametrize("release", ["transformers", "lightning", *OLDER])
def test_each_release(cluster, release, own_checkpoint):
    """An epoch has 13 batches, so its last step is a short one. Step 9 is in its middle."""
    program, options = "lightning_fit.py", {"samples": 104}
    if release.startswith("transformers"):
        program, options = "hf_trainer.py", {"runs": 2, "faulty_run": 1} if own_checkpoint else {}
    options |= {"goes_on_from": 9} if own_checkpoint else {"workers": 1, "resumes": True}
    trial = Trial(cluster, PYTHON, program, steps=24, **options)
    if release in OLDER:
        trial.env = {"PYTHONPATH": str(ENVIRONMENTS / "older" / release), "USE_TF": "0"}
    outcome = trial.run(KILLS[2:] if own_checkpoint else KILLS)
    assert max(outcome.repeated) <= 1
    assert release not in OLDER or release.endswith(outcome.results[0]["release"])


def test_trainer_on_deepspeed(cluster):
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = auto | {"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}
    trial = Trial(cluster, PYTHON, "hf_trainer.py", steps=24, deepspeed=config)
    assert max(trial.run(KILLS[-3:]).repeated) <= 10


def test_a_new_submission_goes_on_only_from_its_own_state(cluster):
    trial = Trial(cluster, PYTHON, "hf_trainer.py", steps=10**4, save_steps=4, lora=True)

    def first_step(stop, *flags):
        for name in ("events.0", "events.1", "fault.0", "fault.0.0", "done.0"):
            (trial.folder / name).unlink(missing_ok=True)
        trial.submit([(stop, "loaded", [0], "cancel")], *flags)
        outcome = trial.finish()
        assert outcome.job["state"] == "Cancelled"
        assert cluster.saved_steps()[-1] == outcome.job["step"]
        return outcome.events[0][2], outcome.job["step"]

    first, last = first_step(9)
    assert first == 1
    cluster.run("sgang", "checkpoint", "export", "job.ckpt", "adapter/")
    load = (
        "import peft, transformers as t; base = t.GPT2LMHeadModel.from_pretrained('trial/base.0'); "
        "peft.PeftModel.from_pretrained(base, 'adapter')"
    )
    cluster.run(PYTHON, "-W", "error:Found missing", "-c", load)

    first, last, before = *first_step(last + 5), last
    assert first == before + 1
    assert "of an earlier submission" in cluster.logs()

    trial.options["resumes"] = True
    named = max(int(path.name.split("-")[1]) for path in trial.folder.glob("out0/checkpoint-*"))
    first, last = first_step(last + 5)
    assert first == named + 1
    assert cluster.saved_steps() == [last]
    assert "the script names a checkpoint" in cluster.logs()

    trial.options |= {"resumes": False, "lr": 0.02}
    assert first_step(3)[0] == 1
    assert "learning_rate was 0.01, and is now 0.02" in cluster.logs()
    trial.options["lr"] = 0.01
    assert first_step(last + 2)[0] == last + 1
    assert len(cluster.saved_steps()) == 1
    assert first_step(3, "--fresh")[0] == 1


def test_the_time_limit_requeues_an_unchanged_script(cluster):
    trial = Trial(cluster, PYTHON, "lightning_fit.py", steps=10**6)
    trial.submit(slurm={"time": 1}, restart={"grace": "15s"})
    cluster.wait_until(lambda job: job["restarts"] == 1 and job["resumed_from"], seconds=180)
    job = cluster.wait_until(lambda job: job["step"] > job["resumed_from"])
    assert "time limit" in job["restart_causes"][0]["cause"]
    cluster.run("sgang", "cancel", "job")
    assert trial.finish().repeated == [0]


def test_an_unknown_release_is_left_alone(cluster):
    trial = Trial(cluster, PYTHON, "hf_trainer.py", steps=8)
    script = cluster.path / "hf_trainer.py"
    script.write_text(
        script.read_text().replace(
            "\nweights,", "\nimport sys; sys.modules['transformers'].__version__ = '6'\nweights,"
        )
    )
    assert trial.run([(5, "forward", [1], "kill")]).repeated == [5]
    assert re.search("rescue is off for this loop: .* transformers 6", cluster.logs())


def test_drawn_loaders_of_torchdata_datasets_and_accelerate(workspace):
    package = {"PYTHONPATH": str(BUILD / "share/sgang/python"), "OMP_NUM_THREADS": "1"}
    workspace.run(PYTHON, PROGRAMS / "positions.py", 1, 400, "more", env=package, seconds=600)


def test_a_copy_that_does_not_fit_on_the_disk_never_stops_the_job(tmp_path):
    mount = 'mkdir small; mount -t tmpfs -o size=128k none small; exec "$@"'
    under = ("unshare", "--map-current-user", "--keep-caps", "--mount", "sh", "-ec", mount, "-")
    with Cluster(tmp_path, under=under) as cluster:
        trial = Trial(cluster, PYTHON, "hf_trainer.py", steps=24)
        outcome = trial.run(KILLS[:2], checkpoint={"dir": "small/ckpt", "every": 4})
        assert max(outcome.repeated) == 0
        assert re.search("skipped.* MB are free in", cluster.logs())


def test_delete_takes_the_copy_and_leaves_the_scripts_own_checkpoints(cluster):
    trial = Trial(cluster, PYTHON, "hf_trainer.py", steps=10**4, save_steps=4)
    trial.submit([(5, "loaded", [0], "cancel")])
    assert trial.finish().job["state"] == "Cancelled"
    assert (cluster.path / "job.ckpt/.sgang-rescue").exists()
    cluster.run("sgang", "delete", "--checkpoints", "job")
    assert not (cluster.path / "job.ckpt").exists()
    assert (trial.folder / "out0/checkpoint-4").exists()
