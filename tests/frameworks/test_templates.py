"""Each template on the real package. `./dev test --frameworks` installs them and runs this."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.ranks import assert_reduced

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
HUB = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")


def submit(cluster, template, *changes):
    environment = ENVIRONMENTS / ("horovod" if template == "horovod" else "frameworks")
    cluster.run("sgang", "new", template)
    cluster.write_program("bin/ssh", "#!/bin/sh\nexit 255\n")
    setup = f"setup=export PATH={cluster.path}/bin:{environment}/bin:$PATH"
    options = [word for change in (setup, "restart.max=0", *changes) for word in ("--set", change)]
    output = cluster.run("sgang", "submit", "--wait", f"{template}.yaml", *options, seconds=600).out
    assert len({rank["node"] for rank in cluster.get(template)["ranks"]}) >= 2
    return output


@pytest.mark.parametrize("template", ["pytorch", "deepspeed", "horovod", "lightning", "jax"])
def test_the_template_reduces_and_trains(cluster, template):
    output = submit(cluster, template)
    assert_reduced(output, 2)
    assert "slope 3.00" in output


def test_the_trainer_template_trains_and_is_watched(cluster):
    fetch = "import transformers as t; t.pipeline('text-generation', 'distilbert/distilgpt2')"
    subprocess.run([ENVIRONMENTS / "frameworks/bin/python", "-c", fetch], check=True)
    hub = f"env={{HF_HUB_OFFLINE: '1', HF_HOME: '{HUB}'}}"
    submit(cluster, "trainer", hub, "args=[--steps=3]")
    assert cluster.get("trainer")["step"] == 3
    assert (cluster.path / "finetuned/model.safetensors").exists()


def test_tensorflow_trains_with_every_role(cluster):
    output = submit(cluster, "tensorflow")
    assert "steps add up to 100 on /job:ps" in output
    assert "slope 3.00" in output
    assert "[evaluator-0] the evaluator waits" in output


def test_tensorflow_reduces_among_its_chief_and_workers(cluster):
    (cluster.path / "mirrored.py").write_text(
        "import tensorflow as tf\n"
        "strategy = tf.distribute.MultiWorkerMirroredStrategy()\n"
        "context = tf.distribute.get_replica_context\n"
        "rank = strategy.run(lambda: context().replica_id_in_sync_group)\n"
        "total = strategy.reduce('SUM', strategy.run(lambda r: r + 1, (rank,)), axis=None)\n"
        "print(f'rank {rank} of {strategy.num_replicas_in_sync}: the ranks add up to {total}')\n"
    )
    roles = "roles={chief: {}, worker: {nodes: 2}}"
    changes = (roles, "command=python3 mirrored.py", "success=all")
    assert_reduced(submit(cluster, "tensorflow", *changes), 3)


@pytest.mark.parametrize(
    "changes",
    [
        ["command=accelerate launch --cpu --num_processes 2 accelerated.py"],
        [
            "command=python -m torch.distributed.run --nnodes 2 accelerated.py",
            "env.ACCELERATE_USE_CPU=true",
        ],
    ],
)
def test_accelerate_sees_the_whole_job(cluster, changes):
    (cluster.path / "accelerated.py").write_text(
        "import accelerate, torch\n"
        "a = accelerate.Accelerator()\n"
        "total = a.reduce(torch.tensor(a.process_index + 1), 'sum').item()\n"
        "print(f'rank {a.process_index} of {a.num_processes}: the ranks add up to {total}')\n"
        "a.end_training()\n"
    )
    assert_reduced(submit(cluster, "pytorch", *changes), 2)


def test_lightning_with_several_ranks_on_a_node(cluster):
    assert_reduced(submit(cluster, "lightning", "roles.worker={replicas: 4, nodes: 2}"), 4)


def test_setup_activates_a_conda_environment(cluster):
    activate = f"setup=micromamba activate {ENVIRONMENTS}/pytorch"
    if cluster.run("which", "micromamba", status=None).status != 0:
        activate = activate.replace("micromamba", "conda")
    line = 'command=python -m torch.distributed.run pytorch_train.py && test -n "$CONDA_PREFIX"'
    assert_reduced(submit(cluster, "pytorch", activate, line), 2)
