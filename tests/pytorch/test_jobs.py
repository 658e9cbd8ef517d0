"""PyTorch programs on several ranks."""

import gzip
import random
import re

import numpy as np
from safetensors.numpy import load

from harness.faults import pids, saved_beyond
from harness.paths import FASHION
from harness.workspace import wait_for


def test_a_run_matches_ddp(cluster, python, package):
    command = ("sgang", "run", "-N2", "--framework", "pytorch", python, "together.py")
    result = cluster.run(*command, env=package | {"SGANG_CHECKPOINT_DIR": "x"}, seconds=300)
    output = result.out
    assert output.count("agrees") == 2
    assert cluster.saved_steps("differing") == [1]


def test_kills_resizes_and_a_preemption_change_no_bit(cluster, python, package):
    chance = random.Random(1)
    # Members are numbered as they start. One dies with an epoch's last step reduced, which leaves
    # another an epoch behind the third. Its replacement dies as soon as it has the state.
    dead, behind = chance.sample([1, 2, 3], 2)
    step = 3 * chance.randint(1, 4)
    faults = f"{dead}:step.reduced:{step},4:join.caught_up:1"
    job = cluster.write_job(
        roles={"worker": {"replicas": {"min": 1, "max": 3}, "per_node": 1}},
        command=f"{python} elastic.py --workers=1 ${{EPOCHS:-}} | cat",
        checkpoint={"dir": "job.ckpt", "every": 7, "keep": 1},
        reproducible=True,
        shards=4,
        env={"SGANG_FAULTS": faults, "SPLIT": f"{dead}:{behind}:{step}"},
    )
    cluster.run("sgang", "submit", job)
    cluster.wait_until(lambda job: job["replacements"] == 2, seconds=180)
    before = pids(cluster.training(3, seconds=180))
    assert f"caught up from step {step - 1} to {step}" in cluster.logs()
    victim = chance.choice(list(before))
    cluster.kill(before.pop(victim))
    cluster.wait_until(lambda job: job["replacements"] == 3)
    after = cluster.training(3, seconds=180)
    assert before.items() <= pids(after).items()
    assert (after["restarts"], after["resumed_from"]) == (0, None)
    assert after["metrics"]["loss"] > 0
    assert after["metrics"]["accuracy"] == 0.25

    cluster.run("sgang", "scale", "job", 1)
    cluster.wait_until(saved_beyond(cluster.training(1)["step"]))
    cluster.run("sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap=true")
    resumed = cluster.wait_until(lambda job: job["resumed_from"], seconds=180)
    assert f"stopped at step {resumed['resumed_from']}\n" in cluster.logs()
    cluster.run("sgang", "scale", "job", 2)
    cluster.training(2, seconds=180)
    cluster.run("sgang", "cancel", "job")
    stopped = cluster.get()
    # No loss has proved the last one yet.
    assert cluster.saved_steps()[1:] == [stopped["saved_step"]] == [stopped["step"]]

    epochs = f"--epochs={stopped['step'] // 3 + 2}"
    changes = (f"env={{EPOCHS: {epochs}}}", "roles.worker.replicas=2")
    cluster.run(
        "sgang",
        "submit",
        "--wait",
        "--resume",
        job,
        *(f"--set={each}" for each in changes),
        seconds=300,
    )
    assert (cluster.path / "after-job").exists()
    assert len(cluster.saved_steps()) == 1
    cluster.run("sgang", "checkpoint", "verify", "job.ckpt")
    cluster.run(python, "elastic.py", "--alone", epochs, env=package, seconds=300)
    assert cluster.export() == cluster.export("undisturbed")
    assert {"embed.weight", "norm.running_mean"} <= load(cluster.export()).keys()


def test_each_sample_is_used_once_and_the_script_has_the_last_word(cluster, python):
    job = cluster.write_job(
        roles={"worker": {"replicas": 2}},
        command=[python, "tally.py"],
        checkpoint={"dir": "job.ckpt", "every": "1h"},
        restart={"policy": "exit-code"},
        env={"SGANG_FAULTS": "1:round.posted:15"},
    )
    cluster.run("sgang", "submit", job)
    cluster.wait_until(lambda job: job["restarts"] == 1, seconds=180)
    cluster.training(2, past=40, seconds=180)
    cluster.run("bash", "-c", "echo 7 >draft; mv draft enough")
    ended = cluster.ended()
    assert (ended["state"], ended["exit_code"], ended["resumed_from"]) == ("Failed", 7, None)
    counts = load(cluster.export())["weight"]
    assert np.allclose(counts, ended["step"] / 11)


def test_a_preempted_evaluation_loses_no_step_and_a_nan_is_not_replayed(cluster, python):
    job = cluster.write_job(
        roles={"worker": {"replicas": 2}},
        command=[python, "preempted.py"],
        checkpoint={"dir": "job.ckpt", "every": 25},
    )
    cluster.run("sgang", "submit", job)
    wait_for((cluster.path / "evaluating").exists, "the evaluation", 180)
    cluster.run("sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap=true")
    ended = cluster.ended(seconds=180)
    assert (ended["state"], ended["resumed_from"], ended["restarts"]) == ("Failed", 10, 1)
    shown = cluster.run("sgang", "get", "job").out
    assert "every step is saved; ending the ranks" in shown
    assert "the loss of step 30 is not finite" in shown
    assert re.findall(r"took step (\d+)\.", cluster.logs()) == [str(i) for i in range(1, 30)]
    assert cluster.saved_steps() == [10, 25]


def test_resume_does_not_pass_old_weights_off_as_those_of_new_settings(cluster, python):
    command = [python, "configured.py", "exp.json"]
    job = cluster.write_job(command=command, checkpoint={"dir": "job.ckpt", "every": 25})
    settings = cluster.path / "exp.json"
    settings.write_text('{"value": 1.0}')
    cluster.run("sgang", "run", job, seconds=180)
    cluster.run("sgang", "run", job, "--resume", "--", *command, "--eval-only", seconds=180)
    settings.write_text('{"value": 2.0}')
    cluster.run("sgang", "submit", "--resume", job)
    ended = cluster.ended(seconds=180)
    assert ended["state"] == "Failed"
    assert re.search("it took no step.*has changed: exp.json", ended["reason"])
    assert "has changed: exp.json" in cluster.run("sgang", "submit", job, status=2).err


def test_a_stage_that_takes_no_step_does_not_pass_off_the_last_ones_weights(cluster, python):
    source = (cluster.path / "configured.py").read_text()
    (cluster.path / "exp.json").write_text('{"value": 1.0}')
    (cluster.path / "pretrain.py").write_text(source)
    (cluster.path / "notify.py").write_text("print('done')")
    job = cluster.write_job(
        command=[python, "pretrain.py", "exp.json"], checkpoint={"dir": "job.ckpt", "every": 25}
    )

    def stages(last_step, status=0):
        (cluster.path / "finetune.py").write_text(source.replace("steps(2)", f"steps({last_step})"))
        scripts = ("pretrain", "finetune", "notify")
        lines = [f"sgang run {job} -- {python} {script}.py exp.json" for script in scripts]
        options = ("--wait", "--output=out", "--wrap", " && ".join(lines))
        cluster.run("sbatch", *options, status=status, seconds=180)
        return (cluster.path / "out").read_text()

    assert "it took no step" in stages(2, status=2)
    stages(4)
    assert cluster.saved_steps() == [2, 4]


def test_the_cnn_template_learns(cluster, python):
    cluster.run("sgang", "new", "pytorch-cnn")
    # The start of each file, since Debian's PyTorch is slow.
    for path in FASHION.glob("*.gz"):
        header, size = (16, 784) if "images" in path.name else (8, 1)
        with gzip.open(path) as file:
            (cluster.path / path.name).write_bytes(
                gzip.compress(file.read(header + 2000 * size), 1)
            )
    changes = (f"command=[{python}, pytorch_cnn_train.py, .]", "roles.worker.replicas=2")
    options = [f"--set={each}" for each in changes]
    cluster.run("sgang", "submit", "--wait", "pytorch-cnn.yaml", *options, seconds=300)
    job = cluster.get("pytorch-cnn")
    assert job["step"] == job["saved_step"] == job["total_steps"] == 32
    assert job["metrics"]["accuracy"] > 0.5
