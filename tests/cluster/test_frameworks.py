"""The templates for PyTorch and MPI, and other tools' launchers."""

import shlex
import sys

import pytest

from harness.ranks import REPORT, assert_reduced, column


@pytest.fixture
def debian(cluster):
    """Debian's Python, which has PyTorch, and an ssh that must not be used."""
    cluster.write_program("bin/ssh", "#!/bin/sh\necho used >ssh\nexit 255\n")
    # Debian 12's torchrun fails on its own defaults for the first two, and 13's on the third.
    defaults = {"PET_REDIRECTS": "1", "PET_TEE": "1", "USE_LIBUV": "0"}
    yield cluster.path_with("bin", "/usr/bin") | defaults
    assert not (cluster.path / "ssh").exists()


def test_the_pytorch_template_trains_through_a_preemption(cluster, debian):
    cluster.run("sgang", "new", "pytorch")
    cluster.run("sgang", "submit", "pytorch.yaml", "--set", "args=[--steps=9999999]", env=debian)
    before = cluster.wait_until(lambda job: job["step"] > 100, "pytorch")["step"]
    cluster.run("sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap=true")
    job = cluster.wait_until(lambda job: job["step"] > (job["resumed_from"] or 10**9), "pytorch")
    assert job["resumed_from"] >= before
    assert job["metrics"]["loss"] < 1e-6


@pytest.mark.parametrize("template", ["sbatch-run", "sbatch-plugin"])
def test_a_batch_script_template_runs_as_it_is(cluster, debian, template):
    cluster.run("sgang", "new", template)
    output = cluster.batch((cluster.path / f"{template}.sbatch").read_text(), env=debian)
    assert_reduced(output, 2)
    assert "slope 3.00" in output


@pytest.mark.usefixtures("working_torchrun")
def test_torchrun_gives_one_process_for_each_rank(cluster, debian):
    cluster.run("sgang", "new", "pytorch")
    torchrun = "python3 -m torch.distributed.run --nnodes 2 --nproc_per_node 2 pytorch_train.py"
    replaced = cluster.write_job(command=f"cd . && {torchrun} --steps $((2 + 3))")
    kept = cluster.write_job(
        "kept",
        roles={"worker": {"nodes": 2, "per_node": 2}},
        launch="per-node",
        command=["python3", "-m", "torch.distributed.run", "pytorch_train.py"],
    )
    for job in (replaced, kept):
        assert_reduced(cluster.run("sgang", "submit", "--wait", job, env=debian).out, 4)
    assert len(cluster.get()["ranks"]) == 4
    assert len(cluster.get("kept")["ranks"]) == 2
    # As most scripts have it: one task on each node, and a launcher in each.
    script = f"#SBATCH -N2 --ntasks-per-node=1 -c2\nsgang run {torchrun}"
    assert_reduced(cluster.batch(script, env=debian), 4)


@pytest.mark.usefixtures("pmix")
def test_the_mpi_template_runs_with_and_without_mpirun(cluster, debian):
    cluster.run("sgang", "new", "mpi")
    assert_reduced(cluster.run("sgang", "submit", "--wait", "mpi.yaml", env=debian).out, 4)
    mpirun = ("mpirun", "-np", "3", "-H", "a:2,b:1", "--bind-to", "none", "./mpi_sum")
    assert_reduced(cluster.run("sgang", "run", *mpirun, env=debian).out, 3)


@pytest.mark.usefixtures("pmix")
def test_an_mpi_program_is_restarted_when_a_rank_dies(cluster, debian):
    cluster.run("sgang", "new", "mpi")
    source = cluster.path / "mpi_sum.cpp"
    dies = 'if (rank == 1 && *getenv("SGANG_RESTART_COUNT") == 48) { puts("bad"); return 9; }'
    source.write_text(
        "#include <cstdlib>\n" + source.read_text().replace("int total", dies + "int total")
    )
    output = cluster.run("sgang", "submit", "--wait", "mpi.yaml", env=debian).out
    assert_reduced(output, 4)
    assert cluster.get("mpi")["restarts"] == 1


@pytest.mark.parametrize(
    ("launcher", "more"),
    [
        ("torchrun --nnodes=2 --nproc-per-node=2 --rdzv_endpoint=elsewhere:1 -m report", []),
        ("accelerate launch --num_machines 2 --num_processes 4 --cpu report.py", []),
        ("deepspeed --num_nodes 2 --num_gpus 2 --hostfile none report.py", ["--local_rank=1"]),
        (f"horovodrun -np 4 -H a:2,b:2,c:2 {shlex.join(REPORT)}", []),
        (f"mpirun -np 4 --map-by ppr:2:node -x A=b {shlex.join(REPORT)}", []),
    ],
)
def test_a_launcher_gives_way_to_its_own_interpreter(cluster, reports, request, launcher, more):
    if launcher.startswith("mpirun"):
        request.getfixturevalue("pmix")
    words = [*shlex.split(launcher), "a b", ""]
    cluster.write_program(f"bin/{words[0]}", f"#!{sys.executable}\nraise SystemExit(99)\n")
    as_list = cluster.write_job("list", command=words)
    as_line = cluster.write_job("line", command=shlex.join(words))
    for command in (words, [as_list], [as_line]):
        cluster.run("sgang", "run", *command, env=cluster.path_with("bin") | {"HOSTNAME": "here"})
        ranks = reports()
        assert column(ranks, "HOSTNAME") == column(ranks, "SLURMD_NODENAME")
        by_mpi = words[0] in ("horovodrun", "mpirun")
        for name, values in {
            "RANK": "0123",
            "SIZE": "4444",
            "LOCAL_RANK": "0101",
            "LOCAL_SIZE": "2222",
        }.items():
            wanted = list(values) if by_mpi else [None] * 4
            assert column(ranks, f"OMPI_COMM_WORLD_{name}") == wanted
        assert column(ranks, "SGANG_LOCAL_RANK") == ["0", "1", "0", "1"]
        assert ranks[3]["arguments"] == [*more, "a b", ""]


def test_caches_are_on_the_node_unless_the_user_has_chosen(cluster, reports):
    cluster.run("sgang", "run", "--framework=pytorch", *REPORT, env={"CUDA_CACHE_PATH": "mine"})
    [report] = reports()
    assert report["TRITON_CACHE_DIR"].startswith("/tmp/sgang-")
    assert (report["CUDA_CACHE_PATH"], report["GLOO_SOCKET_IFNAME"]) == ("mine", "eth0")
