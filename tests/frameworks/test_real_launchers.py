"""Launchers and frameworks that Debian lacks, with programs that really use them."""

import os
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.ranks import assert_reduced, column

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
TOOLS = (ENVIRONMENTS / "frameworks/bin", ENVIRONMENTS / "pytorch/bin")


def submit(cluster, tools=TOOLS, env=None, **keys):
    job = cluster.write_job(restart={"max": 0}, **keys)
    env = cluster.path_with(*tools) | (env or {})
    return cluster.run("sgang", "submit", "--wait", "--fresh", job, env=env, seconds=300).out


@pytest.mark.parametrize("srun", [{}, {"gpu-bind": "map_gpu:1,0"}])
def test_lightning_takes_a_gpu_that_the_rank_sees(tmp_path, srun):
    (tmp_path / "ask.py").write_text(
        "import os\n"
        "from lightning.fabric.plugins.environments import SLURMEnvironment\n"
        "seen, slurm = os.environ['CUDA_VISIBLE_DEVICES'].split(','), SLURMEnvironment()\n"
        "slurm.validate_settings(len(seen), slurm.world_size() // len(seen))\n"
        "print('takes', seen[slurm.local_rank()])\n"
    )
    roles = {"worker": {"replicas": 2, "gpus": 1}}
    with Cluster(tmp_path, "--nodes", 1, "--gpus", 2) as cluster:
        keys = {"framework": "lightning", "srun": srun, "command": ["python", "ask.py"]}
        output = submit(cluster, roles=roles, **keys)
    assert output.count("takes 0") == output.count("takes 1") == 1


def test_accelerates_saved_default_reaches_each_rank(cluster, reports):
    saved = "distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_processes: 2\nuse_cpu: false\n"
    cluster.write_program("hub/accelerate/default_config.yaml", saved)
    env = {"HF_HOME": str(cluster.path / "hub")}
    submit(cluster, env=env, command="accelerate launch report.py")
    ranks = reports()
    assert column(ranks, "ACCELERATE_MIXED_PRECISION") == ["bf16", "bf16"]
    assert column(ranks, "RANK") == column(ranks, "SGANG_RANK") == ["0", "1"]


def test_a_launcher_that_is_built_on_torchrun_is_not_doubled(cluster, reports):
    line = "fabric run --accelerator cpu --devices 2 report.py"
    submit(cluster, roles={"worker": {"per_node": 2}}, command=line)
    ranks = reports()
    assert (column(ranks, "RANK"), column(ranks, "LT_DEVICES")) == (["0", "1"], ["2", "2"])


@pytest.mark.parametrize(
    ("template", "line"),
    [
        ("pytorch", "torchrun --nnodes 2 pytorch_train.py"),
        ("deepspeed", "deepspeed --num_nodes 2 --num_gpus 1 deepspeed_train.py"),
        ("horovod", "horovodrun -np 2 -H a:1,b:1 python3 horovod_train.py"),
    ],
)
def test_the_launcher_itself_trains_on_two_nodes(cluster, template, line):
    cluster.run("sgang", "new", template)
    tools = [ENVIRONMENTS / "horovod/bin"] if template == "horovod" else TOOLS
    launch = "per-node" if template == "pytorch" else "once"
    output = submit(cluster, tools, launch=launch, command=line)
    assert_reduced(output, 2)
    assert "slope 3.00" in output
