"""modules, setup, node_setup, teardown, per-node launch and arrays."""

import json
import shlex

import pytest

from harness.cluster import Cluster
from harness.ranks import REPORT, column
from harness.text import AWKWARD
from harness.workspace import wait_for

TWO_BY_TWO = {"worker": {"nodes": 2, "per_node": 2}}


def lines(cluster, name):
    return (cluster.path / name).read_text().splitlines()


def test_hooks_run_once_where_they_should_through_a_restart(cluster, reports):
    text = "|".join(AWKWARD)
    # A node_setup that the first failure cut short would rightly run again.
    meet = "touch on-$(hostname); until [ -e on-n1 -a -e on-n2 ]; do sleep 0.05; done; "
    job = cluster.write_job(
        roles=TWO_BY_TWO,
        setup=[f"export TEXT={shlex.quote(text)} OUT=$PWD/out; unset GONE", "echo x >>setups"],
        env={"SEEN": "${TEXT}", "LOCAL": "${SGANG_TMPDIR}/f"},
        checkpoint={"dir": "${OUT}/ckpt"},
        node_setup='hostname | tee -a nodes >"$LOCAL"',
        command=meet + f'[ "$SGANG_RESTART_COUNT" = 1 ] && FILE=$(<"$LOCAL") {shlex.join(REPORT)}',
        teardown='echo "$SGANG_STATE $SGANG_EXIT_CODE $(<"$LOCAL") $SGANG_CHECKPOINT_DIR" >>ends',
    )
    cluster.run("sgang", "submit", "--wait", job, env={"GONE": "1", **cluster.path_with("own")})
    ranks = reports()
    assert column(ranks, "SEEN") == [text] * 4
    assert column(ranks, "FILE") == ["n1", "n1", "n2", "n2"]
    assert "GONE" not in ranks[0]
    assert ranks[0]["PATH"].startswith(f"{cluster.path}/own:")
    assert (lines(cluster, "setups"), sorted(lines(cluster, "nodes"))) == (["x"], ["n1", "n2"])
    assert lines(cluster, "ends") == [f"Succeeded 0 n1 {cluster.path}/out/ckpt"]
    assert not list(cluster.path.rglob("pwned"))
    look = ("srun", "-wn1,n2", "sh", "-c", "ls -d /tmp/sgang-*/jobs/* 2>/dev/null; true")
    wait_for(lambda: cluster.run(*look).out == "", "the nodes' directories to go")


def test_the_plugin_alone_runs_setup_and_node_setup(cluster, reports):
    job = cluster.write_job(
        roles=TWO_BY_TWO,
        setup='export WORD="a b ${SGANG_CHECKPOINT_DIR##*/}"; echo x >>setups',
        node_setup="hostname >>nodes",
        command="true",
    )
    cluster.run("srun", "-N2", "--ntasks-per-node=2", f"--sgang-job={job}", *REPORT)
    assert column(reports(), "WORD") == ["a b job"] * 4
    assert (lines(cluster, "setups"), sorted(lines(cluster, "nodes"))) == (["x"], ["n1", "n2"])


def test_a_new_supervisor_keeps_the_exports_and_they_reach_no_file(cluster, reports):
    job = cluster.write_job(
        setup="echo x >>setups; export TOKEN=$(echo hunter)2",
        command=f'[ "$SGANG_RESTART_COUNT" = 0 ] && exec sleep 600; {shlex.join(REPORT)}',
    )
    cluster.run("sgang", "submit", job)
    pid = cluster.wait_until(lambda job: job["state"] == "Running")["ranks"][0]["pid"]
    assert "hunter" not in cluster.run("ps", "-eww", "-o", "args").out
    cluster.kill(cluster.supervisor())
    wait_for(lambda: "taken over" in cluster.logs(), "the new supervisor")
    cluster.kill(pid)
    assert cluster.ended()["state"] == "Succeeded"
    assert (column(reports(), "TOKEN"), lines(cluster, "setups")) == (["hunter2"], ["x"])
    files = [path for path in (cluster.path / "home").rglob("*") if path.is_file()]
    assert not [path for path in files if "hunter2" in path.read_text()]


@pytest.mark.parametrize(
    ("keys", "status", "reason"),
    [
        ({"setup": "echo why\n(exit 4)\ntouch ran"}, 4, "setup exited with status 4"),
        ({"setup": "echo why; false && true"}, 1, "setup exited with status 1"),
        ({"node_setup": "echo why; false", "restart": {"max": 0}}, 1, "node_setup exited"),
        ({"command": "echo why; exit 3", "restart": {"max": 0}}, 3, "worker-0 on n1 exited"),
    ],
)
def test_a_failure_is_named_and_teardown_still_runs(cluster, keys, status, reason):
    job = cluster.write_job(
        **{"command": "touch ran", "teardown": "echo $SGANG_STATE >end", **keys}
    )
    error = cluster.run("sgang", "submit", "--wait", job, status=status).err
    assert reason in error
    assert "\n  why" in error
    assert (lines(cluster, "end"), (cluster.path / "ran").exists()) == (["Failed"], False)


def test_a_teardown_that_hangs_is_ended(cluster):
    job = cluster.write_job(command="true", teardown="sleep 600", teardown_timeout="1s")
    assert "teardown_timeout" in cluster.run("sgang", "submit", "--wait", job, status=143).err


def test_a_job_can_be_cancelled_in_its_setup(cluster):
    job = cluster.write_job(
        command="touch ran", setup="sleep 600", teardown="echo $SGANG_STATE >end"
    )
    cluster.run("sgang", "submit", job)
    cluster.wait_until(lambda job: job["reason"] == "running setup")
    cluster.run("sgang", "cancel", "job")
    assert (lines(cluster, "end"), (cluster.path / "ran").exists()) == (["Cancelled"], False)
    wait_for(lambda: cluster.queue() == [], "the allocation to end")


def test_the_engine_reads_what_node_setup_staged(cluster):
    job = cluster.write_train_job(
        worker={"nodes": 2},
        train={"data": "${SGANG_TMPDIR}/data"},
        node_setup='cp -r data "$SGANG_TMPDIR"',
    )
    cluster.run("sgang", "submit", "--wait", job)
    assert cluster.saved_steps() == [20]


def test_modules_are_loaded_for_the_ranks(cluster, reports, module_system):
    for name in ("tool", "old"):
        cluster.write_program(f"modules/{name}/1.0", f"#%Module\nsetenv {name.upper()} loaded\n")
    (cluster.path / ".bash_profile").write_text(module_system)
    modules = {"purge": True, "use": ["modules"], "load": ["tool/1.0"]}
    job = cluster.write_job(modules=modules, setup='export COPY="$TOOL"', command=REPORT)
    submit = f'module use "$PWD/modules"; module load old; sgang submit --wait {job} "$@"'
    shell, home = ("bash", "-c", f"{module_system}; {submit}", "bash"), {"HOME": str(cluster.path)}
    cluster.run(*shell, env=home)
    [report] = reports()
    assert (report["COPY"], report.get("OLD")) == ("loaded", None)
    assert "nothing" in cluster.run(*shell, "--set", "modules=nothing", env=home, status=1).err


def test_a_launcher_for_each_node_gets_the_nodes_whole_share(tmp_path, reports):
    with Cluster(tmp_path, "--gpus", 4) as cluster:
        worker = {"nodes": 2, "per_node": 4, "cpus": 2, "gpus": 1}
        job = cluster.write_job(
            roles={"worker": worker}, launch="per-node", command=REPORT, srun={"comment": "x"}
        )
        cluster.run("sgang", "submit", "--wait", job)
    ranks = reports()
    assert column(ranks, "PET_NODE_RANK") == ["0", "1"]
    for name, value in {
        "SLURM_CPUS_PER_TASK": "8",
        "OMP_NUM_THREADS": "2",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "PET_NPROC_PER_NODE": "4",
        "SGANG_WORLD_SIZE": "8",
        "RANK": None,
    }.items():
        assert column(ranks, name) == [value] * 2, name


def test_each_task_of_an_array_is_a_job_of_its_own(cluster):
    # The last task has the array's own id, by which a requeue would reach them all.
    command = (
        'echo "task $SLURM_ARRAY_TASK_ID" >>"$SGANG_CHECKPOINT_DIR/runs"; case '
        "$SLURM_ARRAY_TASK_ID-$SGANG_RESTART_COUNT in "
        "1-*) exit 4;; 3-*) sleep 600;; 5-0) exit 75;; esac"
    )
    restart = {"max": 0, "requeue": 1, "requeue_on_exit": [75]}
    job = cluster.write_job(
        slurm={"array": "1-5:2"}, command=command, restart=restart, checkpoint={"dir": "out"}
    )
    cluster.run("sgang", "submit", job)
    assert (cluster.ended("job_5")["state"], cluster.ended("job_1")["exit_code"]) == (
        "Succeeded",
        4,
    )
    assert [task["state"] for task in cluster.get()["tasks"]] == ["Failed", "Running", "Succeeded"]
    assert "job_3 has not ended" in cluster.run("sgang", "submit", job, status=2).err
    cluster.run("sgang", "cancel", "job")
    assert cluster.get("job_3")["state"] == "Cancelled"
    assert [len(lines(cluster, f"out/{task}/runs")) for task in (1, 3, 5)] == [1, 1, 2]


def test_cancel_ends_an_array_whose_tasks_wait_their_turn(cluster):
    job = cluster.write_job(slurm={"array": "0-19%1"}, command="echo x >>started; sleep 600")
    cluster.run("sgang", "submit", job)
    wait_for((cluster.path / "started").exists, "the first task")
    assert [task["state"] for task in cluster.get()["tasks"]].count("Pending") >= 19
    cluster.run("sgang", "cancel", "job")
    assert {task["state"] for task in cluster.get()["tasks"]} == {"Cancelled"}
    assert (cluster.queue(), lines(cluster, "started")) == ([], ["x"])


def test_an_array_of_the_users_own_keeps_its_runs_apart(cluster):
    job = cluster.write_train_job()
    cluster.run("sbatch", "--array=0-1", "--output=/dev/null", "--wrap", f"sgang run {job}")
    for task in (0, 1):
        wait_for((cluster.path / f"job.ckpt/{task}").exists, "its directory")
        assert cluster.ended(f"job_{task}")["state"] == "Succeeded"
        listing = cluster.run("sgang", "checkpoint", "list", f"job.ckpt/{task}", "--json").out
        assert [entry["step"] for entry in json.loads(listing)] == [20]


def test_a_supervisor_that_dies_in_teardown_does_not_run_the_job_again(cluster):
    teardown = "[ -e once ] || { touch once; kill -9 $PPID; sleep 600; }"
    job = cluster.write_job(command="echo x >>runs", teardown=teardown)
    assert "taken over" in cluster.run("sgang", "submit", "--wait", job).out
    assert lines(cluster, "runs") == ["x"]


def test_exports_reach_the_ranks_whatever_srun_passes_on(cluster):
    job = cluster.write_job(setup="export A=b", srun={"export": "NONE"}, command="echo $A$V")
    assert cluster.run("sgang", "run", job, env={"V": "x"}).out == "b\n"


def test_an_array_that_slurm_cancels_before_it_starts_is_cancelled(cluster):
    cluster.run(
        "sgang", "submit", cluster.write_job(slurm={"array": "0-2", "hold": True}, command="true")
    )
    cluster.run("scancel", "1")
    assert (cluster.get()["state"], cluster.get("job_1")["state"]) == ("Cancelled", "Cancelled")
