import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.paths import BUILD
from harness.workspace import Workspace, wait_for


def processes_in(namespace):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(entry / "ns/pid") == namespace and (entry / "cmdline").read_bytes():
                found.append(entry.name)
        except OSError:
            continue
    return found


def test_streams_status_environment_and_directory_pass_through(workspace):
    script = 'read -r line; echo "$line $GREETING $PWD"; echo oops >&2; exit 7'
    command = ("sgang", "sandbox", "--nodes", 1, "--", "srun", "--quiet", "sh", "-c", script)
    result = workspace.run(*command, status=7, stdin="typed\n", env={"GREETING": "a  b"})
    assert result.out == f"typed a  b {workspace.path}\n"
    assert "oops\n" in result.err


def test_each_node_is_a_host_of_its_own_in_one_pid_space(cluster):
    spaces = " ".join(f"/proc/self/ns/{name}" for name in ("net", "ipc", "pid"))
    script = f"echo $(hostname) $(readlink {spaces}) $(stat -c %d /tmp /dev/shm)"
    lines = cluster.run("srun", "-N4", "sh", "-c", script).out.splitlines()
    distinct = [len(set(column)) for column in zip(*map(str.split, lines), strict=True)]
    assert distinct == [4, 4, 4, 1, 4, 4]
    assert cluster.run("srun", "ls", "-A", "/sys/fs/cgroup").out == ""


@pytest.mark.parametrize("inside", ["", "a b"])
@pytest.mark.usefixtures("pmix")
def test_nodes_see_a_directory_that_is_or_lies_in_tmp(workspace, inside):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        marker = Path(directory, inside, "marker")
        marker.parent.mkdir(exist_ok=True)
        marker.write_text("x")
        workspace.path = marker.parent if inside else Path("/tmp")
        command = ("srun", "-N2", "--mpi=pmix", "cat", marker)
        assert workspace.run("sgang", "sandbox", "--nodes", 2, "--", *command).out == "xx"


def test_two_run_at_once_and_killing_one_leaves_nothing(tmp_path):
    mounts = Path("/proc/self/mounts").read_text()
    with Cluster(tmp_path, "--nodes", 2) as first, Cluster(tmp_path, "--nodes", 3) as second:
        first.run("sbatch", "--wrap", "srun sleep 600")
        namespace = first.run("readlink", "/proc/self/ns/pid").out.strip()
        assert len(processes_in(namespace)) >= 5
        assert second.queue() == []
        first.sandbox.kill()
        wait_for(lambda: not processes_in(namespace), "its processes to end")
        assert len(second.run("srun", "-N3", "hostname").out.split()) == 3
    assert Path("/proc/self/mounts").read_text() == mounts


def test_a_node_can_be_cut_off_killed_and_brought_back(cluster):
    def reachable():
        probe = ("timeout", "1", "bash", "-c", "exec 3<>/dev/tcp/n2/6818")
        return cluster.run(*probe, status=None).status == 0

    for away, back in (("cut", "mend"), ("kill", "start")):
        cluster.node(away, "n2")
        assert not reachable()
        running = cluster.run("pgrep", "-f", "slurmd .*n2$", status=None).status == 0
        assert running == (away == "cut")
        cluster.node(back, "n2")
        wait_for(reachable, "n2")
    assert cluster.run("srun", "-w", "n2", "hostname").out == "n2\n"
    assert "n1 to n4" in cluster.run("sgang", "sandbox", "--kill-node", "n9", status=2).err


def test_a_job_whose_sandbox_was_killed_is_not_mistaken_for_a_later_one(tmp_path):
    with Cluster(tmp_path) as first:
        first.run("sgang", "submit", first.write_job(command="sleep 600"))
        first.wait_until(lambda job: job["state"] == "Running")
    with Cluster(tmp_path) as second:
        second.run("sbatch", "--wrap", "sleep 600")
        assert second.ended()["reason"] == "its sandbox ended before it did"
        second.run("sgang", "submit", "--wait", second.write_job(command="true"))


def test_it_needs_no_root():
    stranger = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory))
        for part in ("bin", "lib", "libexec"):
            shutil.copytree(BUILD / part, workspace.path / part)
        job = workspace.write_train_job(worker={"nodes": 2})
        if os.geteuid() == 0:
            subprocess.run(["chown", "-R", "54321:54321", directory], check=True)
        workspace.run(
            *(stranger if os.geteuid() == 0 else []),
            *("bin/sgang", "sandbox", "--", "sgang", "submit", "--wait", job),
            env={"PATH": "/usr/bin:/bin", "HOME": directory},
        )
        assert workspace.get()["state"] == "Succeeded"


def test_it_says_so_where_user_namespaces_are_off(workspace):
    script = "echo 0 >/proc/sys/user/max_user_namespaces && exec sgang sandbox -- true"
    refusal = workspace.run("unshare", "--map-root-user", "sh", "-c", script, status=1)
    assert "the sandbox needs user namespaces" in refusal.err
    assert "user.max_user_namespaces is 0" in refusal.err
