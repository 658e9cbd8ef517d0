"""Seeing and controlling jobs that wait, run, fail and vanish. The tests share one sandbox."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.paths import BUILD
from harness.records import write_record
from harness.workspace import wait_for

TERMINAL = {"TERM": "xterm"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = (
        "MessageTimeout=4",
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherParams=OverMemoryKill",
        "JobAcctGatherFrequency=1",
        "SelectTypeParameters=CR_Core_Memory",
        "DefMemPerCPU=2000",
    )
    options = ("--nodes", 2, "--gpus", "a100:2", *(f"--conf={line}" for line in settings))
    with Cluster(tmp_path_factory.mktemp("inspect"), *options) as sandbox:
        yield sandbox


@pytest.fixture(autouse=True)
def _leave_the_nodes_free(shared):
    yield
    shared.run("scancel", "--me")


def ask(cluster, *command, env=None):
    return json.loads(cluster.run("sgang", *command, "--json", env=env).out)


def running(cluster, name):
    return cluster.wait_until(lambda job: job["state"] == "Running", name)


def on_terminal(cluster, command):
    return cluster.run(
        "script", "--quiet", "--return", "-c", command, "/dev/null", env=TERMINAL
    ).out


def test_gpus_by_job_and_node_a_wait_and_attach(shared):
    holder = shared.write_job(
        "holder",
        roles={"worker": {"nodes": 2, "gpus": 2}},
        slurm={"time": "1h"},
        env={"GREETING": "a b"},
        workdir="/usr/share",
        command="exec sleep 600",
    )
    shared.run("sgang", "submit", holder, env={"LD_LIBRARY_PATH": str(BUILD / "tests/nvml")})
    shared.wait_until(lambda job: len(job["gpus"]["devices"]) == 4 and job["time_limit"], "holder")
    next_job = shared.write_job("next", roles={"worker": {"gpus": 1}}, command="true")
    shared.start(f"sgang submit --wait {next_job}", "next")
    out = shared.path / "next.out"
    wait_for(lambda: out.exists() and "waiting: Resources" in out.read_text(), "the reason")
    shared.wait_until(lambda job: job["waiting"]["expected_start"], "next")
    assert re.search(r"May start: .* in (59m|1h)", shared.run("sgang", "get", "next").out)

    jobs = {job["name"]: job["gpus"] for job in ask(shared, "top", "job")}
    assert (jobs["next"]["requested"], jobs["next"]["allocated"]) == (1, 0)
    assert (jobs["holder"]["allocated"], jobs["holder"]["utilization"]) == (4, 40.5)
    assert (jobs["holder"]["memory_used"], jobs["holder"]["memory_total"]) == (6 << 30, 320 << 30)
    assert "requested: 4/5" in shared.run("sgang", "top", "job").out
    first, _ = ask(shared, "top", "nodes", env={"SINFO_PARTITION": "nowhere"})
    assert (first["partitions"], first["jobs"]) == (["main", "urgent"], ["holder"])
    gpus = first["gpus"]
    assert (gpus["allocated"], gpus["total"], gpus["types"]) == (2, 2, ["a100"])
    assert re.search(r"GPU-n2-1 +41% +2.0 GiB of 80", shared.run("sgang", "top", "node", "n2").out)

    script = 'read -r word; echo "$word $(hostname) $SGANG_RANK $GREETING $(pwd -P) $0"; exit 7'
    attach = ("sgang", "attach", "holder", "--rank", "worker-1", "--", "sh", "-c", script, ":")
    assert shared.run(*attach, stdin="hi\n", status=7).out == "hi n2 1 a b /usr/share :\n"
    assert "/dev/pts/" in on_terminal(shared, "sgang attach holder tty")
    assert ask(shared, "attach", "holder")["node"] == "n1"
    assert "it is Pending" in shared.run("sgang", "attach", "next", status=2).err

    [deleted] = ask(shared, "delete", "holder")
    assert deleted["cancelled"]
    assert shared.finish("next").status == 0
    assert [job["name"] for job in ask(shared, "list")] == ["next"]


def test_progress_restarts_and_their_causes(shared):
    job = shared.write_train_job(
        "train", worker={"nodes": 2}, train={"steps": 10**7}, checkpoint={"every": "1s"}
    )
    shared.run("sgang", "submit", job)
    shared.start("sgang logs train -f --rank sgang --json", "follower")
    before = shared.training(2, name="train")
    shared.kill(before["ranks"][1]["pid"])
    shared.wait_until(lambda job: job["restarts"] == 1, "train")
    shared.training(2, name="train")
    said = shared.run("sh", "-c", f"sgang suspend train && sgang submit {job}", status=2).err
    assert "has not ended" in said
    assert shared.get("train")["seconds_left"] is None
    shared.run("sgang", "resume", "train")
    shared.wait_until(lambda job: job["restarts"] == 2, "train")
    job = shared.training(2, name="train")
    causes = [restart["cause"] for restart in job["restart_causes"]]
    assert causes == ["worker-1 on n2 was killed by SIGKILL", "resumed"]
    assert job["seconds_left"] * job["metrics"]["steps_per_second"] == pytest.approx(
        10**7 - job["step"]
    )
    assert 0 < job["useful_share"] < 1
    text = shared.run("sgang", "get", "train").out
    assert all(word in text for word in ("Throughput:", "Time left:", "Useful steps:", causes[0]))
    assert ask(shared, "cancel", "train") == [{"name": "train", "state": "Cancelled"}]
    followed = [json.loads(line)["text"] for line in shared.finish("follower").out.splitlines()]
    assert causes[0] in followed


@pytest.mark.parametrize("verb", ["submit --wait", "run"])
def test_progress_is_live_on_a_terminal_and_leaves_nothing_behind(shared, verb):
    name = verb.split()[0]
    job = shared.write_train_job(name, train={"steps": 10**7})
    terminal = f"TERM=xterm script --quiet --flush -c 'sgang {verb} {job}' /dev/null </dev/null"
    shared.start(terminal, name)
    out = shared.path / f"{name}.out"
    drawn = r"\x1b\[K\[ +\] step (\d+)/10000000  \S+ left  loss"
    wait_for(lambda: out.exists() and len(set(re.findall(drawn, out.read_text()))) > 1, "progress")
    shared.run("sgang", "cancel", name)
    shared.finish(name)
    left = [line.split("\r\x1b[K")[-1] for line in out.read_bytes().decode().split("\r\n")]
    assert any("training mlp on 1 rank" in line for line in left)
    assert not any("samples/s" in line and " left " in line for line in left)


def test_a_program_that_runs_out_of_memory(shared):
    greedy = f"ulimit -v 1000000; exec {sys.executable} -c 'bytearray(1 << 32)'"
    command = f'[ "$SGANG_RANK" = 0 ] && exec sleep 600; {greedy}'
    job = shared.write_job(
        "greedy", roles={"worker": {"nodes": 2}}, command=command, restart={"max": 1}
    )
    assert "\x1b" not in shared.run("sgang", "submit", "--wait", job, status=1).out
    status = shared.get("greedy")
    failure = status["failure"]
    assert (failure["rank"], failure["node"], failure["out_of_memory"]) == (
        "worker-1",
        "n2",
        "host",
    )
    assert failure["last_lines"][-1] == "MemoryError"
    assert status["restart_causes"][0]["cause"].startswith("worker-1 on n2 exited with status 1")
    [deleted] = ask(shared, "delete", "greedy", "--checkpoints")
    assert not deleted["cancelled"]


def test_a_step_that_slurm_kills_for_its_memory(shared):
    job = shared.write_job(
        "large",
        roles={"worker": {"memory": "60Mi"}},
        command=[sys.executable, "-c", "import time; x = b'x' * (200 << 20); time.sleep(600)"],
        restart={"max": 1},
    )
    shared.run("sgang", "submit", "--wait", job, status=1)
    assert "out of memory on the node" in shared.run("sgang", "get", "large").out


def test_attach_sees_the_volumes_and_the_code_that_the_rank_sees(shared):
    shared.write_program("set/mark", "volume\n")
    shared.write_program("source/mark", "code\n")
    bar = r"printf '\rup\rand drawn over'; exec sleep 600"
    job = {"code": "source", "volumes": ["./set:/sg-set:ro"], "command": bar}
    shared.run("sgang", "submit", shared.write_job("apart", **job))
    running(shared, "apart")
    wait_for(lambda: "up\n" in shared.logs("apart"), "its progress bar, which ends no line")
    attach = ("sgang", "attach", "apart", "--")
    assert shared.run(*attach, "cat", "mark", "/sg-set/mark").out == "code\nvolume\n"
    assert "Read-only" in shared.run(*attach, "touch", "/sg-set/new", status=1).err


def test_delete_takes_the_checkpoints_in_a_volume_and_not_those_behind_its_mount(shared):
    shared.run("sgang", "engine", shared.write_train_job("behind"))
    job = shared.write_train_job("behind", volumes=["./real.ckpt:" + f"{shared.path}/behind.ckpt"])
    shared.run("sgang", "submit", "--wait", job)
    assert shared.get("behind")["checkpoint_dir"] == f"{shared.path}/real.ckpt"
    assert shared.saved_steps("real") == [20]
    shared.run("sgang", "delete", "behind", "--checkpoints")
    assert shared.saved_steps("behind") == [20]
    assert list(shared.path.glob("real.ckpt/*")) == []


def test_a_snapshot_goes_with_its_last_record_unless_it_was_written_to(shared):
    script = 'mkdir -p __pycache__; touch __pycache__/a.pyc "$SGANG_CHECKPOINT_DIR/model"'
    shared.write_program("project/main.sh", script)
    job = {"code": "project", "command": "sh main.sh"}
    sweep = shared.write_job("sweep", slurm={"array": "0-1"}, **job)
    writer = shared.write_job("writer", code="project", command="echo 1 >result")
    shared.run("sgang", "submit", "--wait", sweep, writer)
    first, results = (Path(shared.get(name)["code"]) for name in ("sweep_0", "writer"))
    shared.run("sgang", "submit", "--wait", sweep, "--set", "slurm.array=2")
    shared.run("sgang", "delete", "sweep_0", "--checkpoints")
    assert (first / "main.sh").exists()

    tasks, other = ask(shared, "delete", "sweep", "writer", "--checkpoints")
    assert (tasks["records"], tasks["code_kept"], other["code_kept"]) == (2, [], [str(results)])
    assert (results / "result").read_text() == "1\n"
    assert list(shared.path.glob("home/*/sweep*")) == []


def test_attach_finds_a_rank_in_any_part_of_the_allocation(shared):
    roles = {"a": {"cpus": 1}, "b": {"cpus": 2}}
    shared.run("sgang", "submit", shared.write_job("parts", roles=roles, command="sleep 600"))
    for rank in running(shared, "parts")["ranks"]:
        out = shared.run("sgang", "attach", "parts", "-i", rank["role"] + "-0", "hostname").out
        assert out == rank["node"] + "\n"


def test_a_program_s_own_directory_is_never_removed(shared):
    job = shared.write_job("own", command="touch own/model", checkpoint={"dir": "own"})
    shared.run("sgang", "submit", "--wait", job)
    assert "yourself" in shared.run("sgang", "delete", "own", "--checkpoints", status=2).err
    assert f"kept its checkpoints in {shared.path}/own" in shared.run("sgang", "delete", "own").out
    assert (shared.path / "own/model").exists()


def test_a_job_that_waits_outside_the_sandbox_is_not_taken_for_dead(shared):
    record = write_record(shared.path / "home", "outside", 1e9, state="Pending")
    (record / "origin.json").write_text('{"version": 1, "slurm_job": 99999}')
    assert ask(shared, "prune", "--older-than", "1d") == []
    assert "outside this sandbox" in shared.get("outside")["slurm_error"]
    assert "still be in the queue" in shared.run("sgang", "delete", "outside", status=1).err
    shutil.rmtree(record.parent)


def test_list_asks_slurm_once_however_many_jobs_wait(shared):
    held = {"command": "true", "slurm": {"hold": True}}
    files = [shared.write_job(f"held{i}", **held) for i in range(3)]
    files.append(shared.write_job("many", command="true", slurm={"hold": True, "array": "1-5"}))
    roles = {"a": {"cpus": 1}, "b": {"cpus": 2}}
    files.append(shared.write_job("mixed", roles=roles, **held))
    shared.run("sgang", "submit", *files)
    for name in ("sacct", "scontrol", "sinfo", "squeue"):
        shared.write_program(
            f"bin/{name}", f'#!/bin/sh\necho {name} >>calls\nexec /usr/bin/{name} "$@"'
        )
    jobs = ask(shared, "list", "--state", "pending", env=shared.path_with("bin"))
    assert [job["reason"] for job in jobs] == ["JobHeldUser"] * 9
    assert (shared.path / "calls").read_text() == "squeue\n"
    # Both the job and the array that has since taken its name must leave the queue.
    shared.run("sgang", "submit", files[0], "--set", "slurm.array=1")
    shared.run("sgang", "delete", "held0", "held1", "held2", "many", "mixed")
    assert list((shared.path / "home/arrays").iterdir()) == []
    wait_for(lambda: shared.queue() == [], "an empty queue")


def test_get_stays_right_when_slurm_is_down_and_when_it_has_forgotten(shared):
    """The last here, since it leaves slurmctld with no memory."""
    names = ("seen", "unseen", "shot")
    for name in names:
        shared.run("sgang", "submit", shared.write_job(name, command="echo alive; exec sleep 600"))
    shared.run("sgang", "submit", shared.write_job("held", command="true", slurm={"hold": True}))
    for name in names:
        number = running(shared, name)["slurm_jobs"][0]
        wait_for(lambda name=name: "alive" in shared.logs(name), "its output")
        frozen = shared.freeze_supervisor(name)
        if name == "unseen":
            shared.run("scancel", "--signal=KILL", number)
            output = next(shared.path.glob("home/jobs/unseen/*/slurm.out"))
            wait_for(lambda output=output: "*** JOB" in output.read_text(), "Slurm's line")
        shared.run("bash", "-c", f"kill -KILL {frozen}", status=None)
    seen = shared.ended("seen")
    assert seen["reason"].startswith("Slurm ended the job as FAILED")
    assert "[worker-0] alive" in seen["failure"]["last_lines"]
    wait_for(lambda: shared.queue() == ["PENDING"], "the others to end")

    controller = shared.run("cat", "/run/sgang/slurmctld.pid").out.strip()
    shared.kill(controller)
    shared.start("sgang list", "list")
    held = shared.get("held")
    assert (held["state"], held["slurm_jobs"] != []) == ("Pending", True)
    assert "Unable to contact slurm controller" in held["slurm_error"]
    listing = shared.finish("list")
    assert "Slurm cannot be asked" in listing.err
    assert re.search(r"held +Pending .* as last stored", listing.out)

    shared.start("/usr/sbin/slurmctld -D -c", "controller")
    wait_for(lambda: shared.run("squeue", status=None).status == 0, "slurmctld")
    assert shared.get("seen") == seen
    jobs = {job["name"]: (job["state"], job["reason"]) for job in ask(shared, "list")}
    assert jobs["unseen"] == ("Cancelled", "cancelled")
    assert jobs["shot"] == ("Failed", "it was killed before it could say why")
    assert jobs["held"] == ("Cancelled", "it left the queue as it waited")
