"""sgang.Run and Horovod's functions on CUDA tensors."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness.paths import BUILD

PROGRAMS = Path(__file__).parent / "programs"
PACKAGE = {"PYTHONPATH": f"{BUILD / 'share/sgang/python'}:{BUILD.parent / 'python'}"}


@pytest.fixture
def device(gpus):
    return "cuda" if gpus else "cpu"


def run_job(cluster, gpus, ranks, command, **sections):
    worker = {"replicas": ranks, "per_node": 1, "gpus": gpus}
    job = cluster.write_job(roles={"worker": worker}, command=list(map(str, command)), **sections)
    cluster.run("sgang", "submit", job)
    ended = cluster.ended(seconds=200)
    assert ended["state"] == "Succeeded", cluster.logs()
    return ended


@pytest.mark.parametrize("options", ["", "large side-stream"])
def test_a_run_with_a_death_ends_as_plain_pytorch_does(cluster, python, gpus, device, options):
    loop = python, PROGRAMS / "loop.py", device
    cluster.run(*loop, "plain", "plain", *options.split(), env=PACKAGE)
    faults = {"SGANG_FAULTS": "1:step.reduced:7"}
    job = run_job(cluster, gpus, 2, [*loop, "found", *options.split()], env=faults)
    assert "interrupted after step" in cluster.logs()
    assert ("nccl" in {rank["transport"] for rank in job["ranks"]}) == bool(gpus)
    found = load_file(cluster.path / "found")
    for name, wanted in load_file(cluster.path / "plain").items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-5, err_msg=name)


def test_kills_change_no_bit_of_a_reproducible_run(cluster, python, gpus, device):
    loop, options = (python, PROGRAMS / "loop.py", device), ("dropout", "amp")
    cluster.run(*loop, "calm", "alone", *options, env=PACKAGE | {"OMP_NUM_THREADS": "1"})
    faults = "2:step.reduced:3,4:join.caught_up:1,1:step.reduced:12"
    sections = {"reproducible": True, "shards": 4, "checkpoint": {"dir": "job.ckpt", "every": 5}}
    job = run_job(
        cluster, gpus, 3, [*loop, "found", *options], env={"SGANG_FAULTS": faults}, **sections
    )
    assert (cluster.logs().count("injected fault"), job["resumed_from"]) == (3, None)
    assert (cluster.path / "found").read_bytes() == (cluster.path / "calm").read_bytes()
    cluster.export()
    exported = load_file(cluster.path / "job.safetensors")
    np.testing.assert_equal(exported, load_file(cluster.path / "calm"))


def test_a_model_on_the_host_does_not_go_through_the_gpu(cluster, python, gpus):
    job = run_job(cluster, gpus, 2, [python, PROGRAMS / "loop.py", "cpu", "found"])
    assert {rank["transport"] for rank in job["ranks"]} == {"tcp"}


def test_horovods_values(cluster, python, gpus, device):
    command = [python, PROGRAMS / "horovod_values.py", device]
    run_job(cluster, gpus, 2, command, env=PACKAGE)
    assert cluster.logs().count("has Horovod's values") == 2
