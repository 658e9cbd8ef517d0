"""Kubeflow's manifests and Arena's lines on the real frameworks."""

import os
from pathlib import Path

import pytest

from harness.manifests import (
    claim_of,
    job,
    manifest,
    mounting,
    pods,
    train_job,
    variables,
    volume_and_claim,
    write,
)
from harness.ranks import assert_reduced

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
TORCHRUN = "python3 -m torch.distributed.run"


def submit(cluster, template, *arguments):
    cluster.run("sgang", "new", template)
    programs = ENVIRONMENTS / ("horovod" if template == "horovod" else "frameworks") / "bin"
    options = ("--wait", "--set", "restart.max=0")
    path = cluster.path_with(programs)
    return cluster.run("sgang", "submit", *options, *arguments, env=path, seconds=600).out


def test_a_tfjob_trains_on_parameter_servers_and_writes_to_its_claim(cluster):
    (cluster.path / "share").mkdir()
    fields = {
        "command": ["python3", "tensorflow_train.py"],
        "env": variables(SGANG_CHECKPOINT_DIR="/models/line"),
        **mounting("/models", claim_of("models")),
    }
    roles = {"PS": pods(2, **fields), "Worker": pods(2, **fields), "Chief": pods(**fields)}
    storage = volume_and_claim("models", hostPath={"path": str(cluster.path / "share")})
    output = submit(cluster, "tensorflow", write(cluster, job("TFJob", roles), *storage))
    assert "steps add up to 100 on /job:ps" in output
    load = (
        "import tensorflow as tf; "
        "print(tf.train.load_variable('share/line/ckpt-1', 'slope/.ATTRIBUTES/VARIABLE_VALUE'))"
    )
    saved = cluster.run(ENVIRONMENTS / "frameworks/bin/python3", "-c", load, seconds=600).out
    assert float(saved) == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("line", "spec", "ranks"),
    [
        ("python3 pytorch_train.py", {}, 2),
        (f"{TORCHRUN} pytorch_train.py", {"nprocPerNode": "2"}, 4),
        ("./start.sh", {}, 2),
        (
            f"{TORCHRUN} --nnodes=$WORLD_SIZE --node_rank=$RANK --nproc_per_node=2 "
            "--master_addr=$MASTER_ADDR --master_port=$MASTER_PORT pytorch_train.py",
            {},
            4,
        ),
    ],
)
def test_a_pytorchjob_reduces(cluster, line, spec, ranks):
    cluster.write_program("start.sh", f"#!/bin/sh\nexec {TORCHRUN} pytorch_train.py\n")
    role = pods(command=["sh", "-c", line])
    file = write(cluster, job("PyTorchJob", {"Master": role, "Worker": role}, **spec))
    assert_reduced(submit(cluster, "pytorch", file), ranks)


def test_an_elastic_pytorchjob_meets_through_c10d(cluster):
    roles = {
        "Worker": pods(
            2, command=TORCHRUN.split(), args=["--rdzv_backend=c10d", "pytorch_train.py"]
        )
    }
    policy = {"minReplicas": 1, "maxReplicas": 2, "nProcPerNode": 2}
    file = write(cluster, job("PyTorchJob", roles, elasticPolicy=policy))
    assert_reduced(submit(cluster, "pytorch", file), 4)


def test_an_elastic_pytorchjob_needs_no_etcd(cluster):
    options = ["--nnodes=1:2", "--rdzv_backend=etcd", "--rdzv_endpoint=etcd:2379"]
    roles = {"Worker": pods(command=TORCHRUN.split(), args=[*options, "pytorch_train.py"])}
    policy = {"minReplicas": 1, "maxReplicas": 3, "nProcPerNode": 2}
    etcd = manifest("Pod", "etcd", spec={"containers": [{"name": "etcd", "image": "etcd"}]})
    file = write(cluster, etcd, job("PyTorchJob", roles, elasticPolicy=policy))
    assert_reduced(submit(cluster, "pytorch", file), 4)


def test_a_train_job_runs_a_function_that_its_script_writes_out(cluster):
    script = (
        "read -r -d '' TEXT << END\nimport runpy\n"
        "runpy.run_path('pytorch_train.py', run_name='__main__')\nEND\n"
        f'printf "%s" "$TEXT" > "node$PET_NODE_RANK.py"\n{TORCHRUN} "node$PET_NODE_RANK.py"'
    )
    file = write(cluster, train_job(command=["bash", "-c", script], numNodes=2, numProcPerNode=2))
    assert_reduced(submit(cluster, "pytorch", file, "--set=image.runtime=host"), 4)


def test_a_train_job_runs_mpirun(cluster):
    command = ["mpirun", "--hostfile", "/etc/mpi/hostfile", "python3", "horovod_train.py"]
    file = write(cluster, train_job("deepspeed-distributed", command=command, numNodes=2))
    assert_reduced(submit(cluster, "horovod", file, "--set=image.runtime=host"), 2)


def test_an_mpijob_runs_horovod(cluster):
    launcher = pods(command=["mpirun", "-np", "2"], args=["python3", "horovod_train.py"])
    file = write(cluster, job("MPIJob", {"Launcher": launcher, "Worker": pods(2)}, "v2beta1"))
    assert_reduced(submit(cluster, "horovod", file), 2)


def test_an_arena_line_runs_deepspeed(cluster):
    line = ("deepspeedjob", "--name=job", "--workers=2", "deepspeed deepspeed_train.py")
    assert_reduced(submit(cluster, "deepspeed", *line), 2)
