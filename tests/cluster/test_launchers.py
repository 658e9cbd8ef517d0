"""What becomes of a launcher when it starts: Debian's torchrun, and Open MPI's mpirun."""

import shlex
import sys

import pytest

from harness.cluster import Cluster
from harness.ranks import REPORT, assert_reduced, column
from harness.workspace import wait_for

GRID = {"worker": {"nodes": 2, "per_node": 2}}
REPORTS = shlex.join(REPORT)
# Debian 12's torchrun fails on its own defaults for the first two, and 13's on the third.
DEBIAN = {"PET_REDIRECTS": "1", "PET_TEE": "1", "USE_LIBUV": "0"}
# Debian testing's Open MPI is set to use only the loopback.
DEBIAN["OMPI_MCA_btl_tcp_if_include"] = "eth0"
# No text tells what this starts.
HIDE = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1].split('+')))"


def hidden(line):
    return [sys.executable, "-c", HIDE, line.replace(" ", "+")]


def submit(cluster, status=0, **keys):
    job = cluster.write_job(**keys)
    result = cluster.run("sgang", "submit", "--wait", "--fresh", job, status=status, env=DEBIAN)
    return result.out + result.err


def values(reports, *names):
    return sorted(tuple(report.get(name) for name in names) for report in reports)


def test_torchrun_gives_one_world_wherever_it_is_called_from(cluster, reports):
    line = "torchrun --nproc_per_node 2 --role trainer report.py"
    cluster.write_program("run.sh", f"#!/bin/sh\nexec {line}\n")
    options = ["--nnodes=2", "--node_rank=${SGANG_NODE_RANK}", *line.split()[1:]]
    in_process = "from torch.distributed.run import main; main()"
    for command in (
        line.replace("--role", "--nnodes 2 --node_rank $SLURM_PROCID --role"),
        ["bash", "-c", line],
        ["./run.sh"],
        hidden(line),
        hidden(f"env PYTHONPATH=. {line}"),
        hidden(line.replace("torchrun", "/usr/bin/python3 -m torch.distributed.run")),
        ["/usr/bin/python3", "-c", in_process, *options],
    ):
        submit(cluster, roles={"worker": GRID["worker"] | {"cpus": 2}}, command=command)
        ranks = reports()
        assert column(ranks, "RANK") == column(ranks, "ROLE_RANK") == ["0", "1", "2", "3"], command
        assert column(ranks, "LOCAL_RANK") == ["0", "1", "0", "1"]
        names = ("WORLD_SIZE", "ROLE_NAME", "TORCHELASTIC_RESTART_COUNT", "OMP_NUM_THREADS")
        assert set(values(ranks, *names)) == {("4", "trainer", "0", "2")}
        assert len(set(values(ranks, "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))) == 1
        assert "TORCHELASTIC_RUN_ID" in ranks[0]


@pytest.mark.usefixtures("working_torchrun")
def test_torchrun_itself_runs_on_each_node_where_the_line_needs_that(cluster, reports):
    line = "torchrun --nproc_per_node 2 report.py"
    at_etcd = line.replace("torchrun", "torchrun --rdzv_backend etcd --rdzv_endpoint etcd:2379")
    submit(cluster, roles=GRID, command=f"echo $SGANG_NODE_RANK >>marks; {at_etcd}")
    assert values(reports(), "RANK", "WORLD_SIZE") == [(rank, "4") for rank in "0123"]
    assert sorted((cluster.path / "marks").read_text().split()) == ["0", "1"]
    alone = line.replace("torchrun", "torchrun --standalone")
    cluster.write_program("run.sh", f"#!/bin/bash\nexport PATH=/usr/bin PYTHONPATH=.\n{alone}\n")
    submit(cluster, roles=GRID, command="./run.sh")
    assert values(reports(), "RANK", "WORLD_SIZE") == [(rank, "2") for rank in "0011"]


@pytest.mark.usefixtures("working_torchrun")
def test_steps_keep_the_wiring_that_the_user_gives_them(cluster, reports):
    line = "torchrun --nnodes 2 --nproc_per_node 2 --node_rank $i --master_addr $MASTER_ADDR"
    cluster.write_program("node.sh", f"#!/bin/sh\n{line} --master_port $MASTER_PORT report.py\n")
    script = f"""#SBATCH -N2 --ntasks-per-node=1 -c4
        hosts=($(scontrol show hostnames)); export MASTER_ADDR=${{hosts[0]}} MASTER_PORT=29555
        i=0; sgang run -N1 -n1 -c4 -w ${{hosts[0]}} {line} --master_port 29555 report.py &
        i=1 sgang run -N1 -n1 -c4 -w ${{hosts[1]}} ./node.sh && wait $!"""
    cluster.batch(script, env=DEBIAN)
    wanted = [(rank, "4", "29555", "2") for rank in "0123"]
    assert values(reports(), "RANK", "WORLD_SIZE", "MASTER_PORT", "OMP_NUM_THREADS") == wanted


@pytest.mark.usefixtures("working_torchrun")
def test_a_launcher_in_one_task_shares_its_cpus_out(cluster, reports):
    lines = [hidden("torchrun --standalone --nproc_per_node 4 report.py")]
    lines.append(["mpirun", "-np", "4", *REPORT])
    for line in lines:
        cluster.batch(f"#SBATCH -N1 -n1 -c8\nsgang run {shlex.join(line)}", env=DEBIAN)
        assert column(reports(), "OMP_NUM_THREADS") == ["2"] * 4


def test_what_would_hang_or_double_is_refused_by_name(cluster, reports):
    twice = "torchrun --nnodes 2 --nproc_per_node 2 --node_rank 0 report.py"
    one_a_node = {"worker": {"nodes": 2, "per_node": 1}}
    for roles, line, cause in (
        (GRID, twice, "--node_rank is 0 on node 1"),
        (one_a_node, twice, "--node_rank is 0 on node 1"),
        (one_a_node, "torchrun --nnodes 3 report.py", "--nnodes asks for 3 nodes"),
        (one_a_node, "torchrun --nnodes 2 --master_addr localhost report.py", "--master_addr is"),
        (GRID, "torchrun --nproc_per_node 3 report.py", "with --nproc_per_node"),
        (GRID, "torchrun --nproc_per_node=a100:4 report.py", "--nproc_per_node must be"),
        (GRID, "torchrun --redirects 3 report.py", '"--redirects"; set launch: per-node'),
        (GRID, "mpirun -np 4 sleep 600", "set launch: once"),
        (GRID, "/usr/bin/mpirun --allow-run-as-root -np 4 sleep 600", "set launch: once"),
        (GRID, "torchrun --nproc_per_node 2 report.py ${SGANG_RANK}", "set launch: per-node"),
        (one_a_node, "torchrun --nproc_per_node 2 report.py", "set launch: per-node"),
        (one_a_node, "torchrun --nnodes 1 --node_rank 1 report.py", "--node_rank is 1, and"),
        (GRID, "srun true", "leave it out"),
    ):
        assert cause in submit(cluster, roles=roles, command=hidden(line), status=None), line
        assert (cluster.get()["state"], cluster.get()["restarts"]) == ("Failed", 0)

    cluster.write_program("run.sh", "#!/bin/sh\ntorchrun --nnodes ${N:-1} report.py | tee log\n")
    assert "--nnodes is 1, and the job has 2" in submit(cluster, 2, roles=GRID, command="./run.sh")

    for line, cause in (
        (twice, "--node_rank is 0 on each"),
        ("--framework=pytorch " + shlex.join(hidden(twice)), "--node_rank is 0 on node 1"),
        ("torchrun --nproc_per_node=${NEVER_SET:-} report.py", "--nproc_per_node must be"),
    ):
        assert cause in cluster.batch(f"#SBATCH -N2\n! sgang run {line}", env=DEBIAN)


@pytest.fixture
def mpi_sum(cluster):
    cluster.run("sgang", "new", "mpi")
    cluster.run("mpicxx", "-o", "mpi_sum", "mpi_sum.cpp")
    cluster.write_program("ssh", "#!/bin/sh\nexit 255\n")
    (cluster.path / "hosts").write_text("alpha slots=1\nbeta slots=3\n")


@pytest.mark.usefixtures("mpi_sum")
def test_the_commands_around_mpirun_run_once(cluster, reports):
    # The ranks meet before they fail. Open MPI 6 may hang, or return 255, if one fails while it is
    # still starting another.
    script = f"""#!/bin/bash
        echo before >>marks; late() {{ echo yes; }}; export -f late
        /usr/bin/mpirun -np 4 ./mpi_sum >four; mpirun -np 2 --map-by node ./mpi_sum >two
        mpirun -np 4 sh -c './mpi_sum; exit 3' || echo $? >>marks
        mpirun --hostfile hosts --bind-to none bash -c 'LATE=$(late) {REPORTS}'
        echo after >>marks"""
    cluster.write_program("run.sh", script)
    for start in (
        lambda: submit(cluster, roles=GRID, command=["./run.sh"]),
        lambda: cluster.batch("#SBATCH -N2 --ntasks-per-node=2\nsgang run ./run.sh", env=DEBIAN),
    ):
        start()
        assert (cluster.path / "marks").read_text().split() == ["before", "3", "after"]
        (cluster.path / "marks").unlink()
        assert_reduced((cluster.path / "four").read_text(), 4)
        assert_reduced((cluster.path / "two").read_text(), 2)
        wanted = [("0", "n1", "yes"), *((rank, "n2", "yes") for rank in "123")]
        assert values(reports(), "OMPI_COMM_WORLD_RANK", "SLURMD_NODENAME", "LATE") == wanted


def test_mpiruns_ranks_are_warned_and_started_again_on_every_node(cluster):
    cluster.write_program(
        "saver.py",
        "import os, pathlib, signal, sys\n"
        "rank = os.environ['OMPI_COMM_WORLD_RANK']\n"
        "if os.path.exists('saved' + rank): sys.exit()\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path('saved' + rank).touch()))\n"
        "pathlib.Path('up-' + rank).touch()\n"
        "signal.pause()\n",
    )
    command = f"echo start; mpirun -np 4 {sys.executable} saver.py"
    cluster.run("sgang", "submit", cluster.write_job(roles=GRID, command=command))
    wait_for(lambda: len(list(cluster.path.glob("up-*"))) == 4, "the ranks")
    cluster.run("sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap=true")
    assert cluster.ended()["state"] == "Succeeded"
    assert len(list(cluster.path.glob("saved?"))) == 4
    assert cluster.logs().count("start\n") == 2


def test_deepspeeds_saved_variables_reach_several_nodes(cluster, reports):
    (cluster.path / ".deepspeed_env").write_text("\ufeff# ours\r\nSAVED=a b\r\n")
    submit(cluster, command="deepspeed --num_nodes 2 --num_gpus 1 report.py")
    assert column(reports(), "SAVED") == ["a b", "a b"]


def test_the_hook_keeps_an_environments_own_sitecustomize(cluster):
    cluster.write_program("site/sitecustomize.py", "OWN = 'kept'\n")
    script = "import sitecustomize, sys; print(sitecustomize.OWN, 'subprocess' in sys.modules)"
    output = submit(cluster, env={"PYTHONPATH": "site"}, command=[sys.executable, "-c", script])
    assert "kept False" in output


def test_a_local_rank_indexes_the_gpus_that_the_rank_sees(tmp_path, reports, has_pmix):
    def chosen(variable="CUDA_VISIBLE_DEVICES", index="LOCAL_RANK"):
        ranks = reports()
        assert column(ranks, "SGANG_GPUS") == column(ranks, index)
        return [rank[variable].split(",")[int(rank[index])] for rank in ranks]

    two = {"worker": {"per_node": 2, "gpus": 1}}
    loose = {"worker": {"replicas": 2, "gpus": 1}}
    with Cluster(tmp_path, "--nodes", 1, "--gpus", 4) as cluster:
        own = {"CUDA_VISIBLE_DEVICES": "${SGANG_LOCAL_RANK}"}
        submit(cluster, roles=two, framework="pytorch", env=own, command=REPORT)
        assert chosen() == ["0", "1"]
        both = {"CUDA_VISIBLE_DEVICES": "3,2"}
        submit(cluster, roles=loose, framework="pytorch", env=both, command=REPORT)
        assert chosen() == ["3", "2"]
        submit(cluster, roles=loose, command="CUDA_VISIBLE_DEVICES=3,2 torchrun report.py")
        assert chosen() == ["3", "2"]
        submit(cluster, command="deepspeed --include localhost:5,6 report.py")
        assert chosen() == ["0", "1"]
        for framework, index in {
            "lightning": "SLURM_LOCALID",
            "pytorch": "SLURM_LOCALID",
            "horovod": "HOROVOD_LOCAL_RANK",
            **({"mpi": "OMPI_COMM_WORLD_LOCAL_RANK"} if has_pmix else {}),
        }.items():
            for srun in ({}, {"gpu-bind": "map_gpu:1,0"}):
                submit(cluster, roles=loose, framework=framework, srun=srun, command=REPORT)
                assert sorted(chosen(index=index)) == ["0", "1"]

        bound = {"roles": two, "srun": {"gpu-bind": "single:1"}}
        assert "--gpu-bind" in submit(cluster, 2, command="date; mpirun true", **bound)

        amd = cluster.write_program("amd", "#!/bin/sh\necho unset CUDA_VISIBLE_DEVICES\n")
        step = ("sgang", "run", "--framework=pytorch")
        cluster.run(*step, f"--task-prolog={amd}", "-n4", "--gpus-per-task=1", *REPORT)
        assert chosen("ROCR_VISIBLE_DEVICES") == ["0", "1", "2", "3"]
        cluster.run(*step, "-n2", "--gres=gpu:4", "deepspeed", "-i", "localhost:1,3", "report.py")
        assert chosen() == ["1", "3"]
        cluster.run("sgang", "run", "deepspeed", "--num_gpus=2", "report.py")
        assert chosen() == ["0", "1"]


def test_an_exclusive_nodes_cpus_go_to_its_ranks(cluster):
    line = "echo has $OMP_NUM_THREADS $(scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID)"
    output = submit(cluster, slurm={"exclusive": True}, roles=GRID, command=line)
    cpus = int(cluster.run("sinfo", "--noheader", "--format=%c").out)
    assert output.count(f"has {cpus // 2} ") == output.count(f" CPUs={2 * cpus} ") == 4


def test_a_job_that_a_rank_submits_has_nothing_of_its_place(cluster, reports):
    child = cluster.write_job("child", roles={"worker": {"cpus": 4}}, command=REPORT)
    cluster.run("sgang", "submit", "--wait", child, env=DEBIAN)
    [outside] = reports()
    cluster.write_program("parent.py", f"import os\nos.system('sgang submit --wait {child}')\n")
    env = {"KEPT": "yes", "CACHE": "${SGANG_TMPDIR}/cache"}
    submit(cluster, env=env, command="torchrun parent.py")
    [inside] = reports()
    assert set(inside) - set(outside) - {"_"} == {"KEPT"}
    assert inside["OMP_NUM_THREADS"] == "4"
    assert inside["PATH"].count("stand-ins") == outside["PATH"].count("stand-ins")

    cluster.write_job("child", command="date; mpirun -np 2 true")
    submit(cluster, command="date; mpirun --timeout 600 -np 1 python3 parent.py")
    assert cluster.get("child")["state"] == "Succeeded"
