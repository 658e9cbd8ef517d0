"""The suite of tests/comm on real processes, and what the engine makes of the communicator."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load

from harness.cluster import Cluster
from harness.paths import BUILD

RANK = BUILD / "tests/comm-rank"
SRUN = ("srun", "--mpi=pmix")


@pytest.mark.parametrize("backend", ["ucx", "mpi"])
@pytest.mark.usefixtures("pmix")
def test_each_back_end_passes_the_suite_across_nodes(cluster, backend):
    assert cluster.run(*SRUN, "-N2", "-n3", RANK, backend, "suite").out == "right\n" * 3


@pytest.mark.parametrize(("backend", "nodes"), [("ucx", 1), ("ucx", 2), ("mpi", 1)])
@pytest.mark.usefixtures("pmix")
def test_buffers_may_be_over_2_gib(cluster, backend, nodes):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("it needs 12 GiB of memory")
    assert (
        cluster.run(*SRUN, "-N", nodes, "-n2", RANK, backend, "huge", seconds=300).out
        == "right\n" * 2
    )


@pytest.mark.usefixtures("pmix")
def test_ranks_that_disagree_on_mpi_get_an_error(cluster):
    ways = ",".join(f"disagree-{way}" for way in range(6))
    assert cluster.run(*SRUN, "-N2", "-n3", RANK, "mpi", ways).out.count("the ranks disagree") == 18


@pytest.mark.parametrize("backend", ["ucx", "mpi"])
@pytest.mark.usefixtures("pmix")
def test_a_receive_of_another_size_is_an_error(cluster, backend):
    out = cluster.run(*SRUN, "-n2", RANK, backend, "short-send", status=None).out
    assert "the ranks disagree" in out


@pytest.mark.usefixtures("pmix")
def test_64_ranks_on_16_nodes(tmp_path):
    with Cluster(tmp_path, "--nodes", 16) as cluster:
        out = cluster.run(
            *SRUN, "-N16", "--ntasks-per-node=4", RANK, "ucx", "suite", seconds=400
        ).out
    assert out == "right\n" * 64


@pytest.mark.parametrize("algorithm", ["doubling", "ring", "two-level", "exchange"])
@pytest.mark.parametrize("work", ["for-ever", "large-for-ever"])
@pytest.mark.usefixtures("pmix")
def test_every_algorithm_survives_a_death_in_any_round(cluster, algorithm, work):
    nodes = 1 if algorithm == "exchange" else 2
    # Each rank is well past PMIx by then, and these counts fall in small and large operations.
    for count in range(40, 61, 2):
        victim = count // 2 % 4
        fault = {"SGANG_FAULTS": f"{victim + 1}:round.posted:{count}"}
        command = (
            *SRUN,
            "-K0",
            f"-N{nodes}",
            f"--ntasks-per-node={4 // nodes}",
            RANK,
            "ucx",
            work,
            algorithm,
        )
        result = cluster.run(*command, env=fault, status=None)
        said = [line.split(" (")[0] for line in result.out.splitlines()]
        assert said == [f"lost rank-{victim}"] * 3, (count, result.err)


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compressed_gradients_train_to_nearly_the_same_weights(cluster, compression):
    job = cluster.write_train_job(
        worker={"nodes": 2}, train={"optimizer": {"type": "sgd", "lr": 0.1}}
    )
    cluster.run("sgang", "run", job, "--set", f"train.compression={compression}")
    exact = load(cluster.undisturbed(job, 20))
    for name, tensor in load(cluster.export()).items():
        assert 1e-6 < np.linalg.norm(tensor - exact[name]) / np.linalg.norm(exact[name]) < 1e-2
    changes = ("--set", "train.compression=bf16", "--set", "train.reproducible=true")
    assert "cannot be reproducible" in cluster.run("sgang", "validate", job, *changes, status=2).err


def test_the_timeline_has_every_operation_of_every_rank(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, env={"SGANG_TIMELINE": "trace"})
    cluster.run("sgang", "run", job)
    files = sorted((cluster.path / "trace").iterdir())
    assert [path.name.split(".")[0] for path in files] == ["worker-0", "worker-1"]
    for path in files:
        events = json.loads(path.read_text())
        begun, ended = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "be")
        assert all(begun[key]["ts"] <= ended[key]["ts"] for key in begun)
        assert sum(event["name"] == "allreduce" for event in begun.values()) >= 2 * 20
    error = cluster.run("sgang", "run", job, "--set", "env.SGANG_TIMELINE=job.yaml", status=2).err
    assert ("SGANG_TIMELINE" in error, cluster.get()["restarts"]) == (True, 0)


def test_the_check_for_gpus_passes_on_stand_ins_and_fails_with_no_gpu(workspace):
    check = BUILD / "tests/gpu/gpu-check"
    if not check.exists():
        pytest.skip("there is no CUDA toolkit")
    double = {"LD_LIBRARY_PATH": str(BUILD / "tests/comm")}
    assert "ok: NCCL on 2" in workspace.run(check, "--stand-in", env=double).out
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"}
    assert "CUDA cannot find a GPU" in workspace.run(check, env=hidden, status=1).out
