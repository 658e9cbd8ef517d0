"""Jobs under the settings of production sites, where only a real Slurm shows what happens."""

import json
import re
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.ranks import PROGRAM as REPORTER
from harness.ranks import REPORT, column, take_reports
from harness.workspace import wait_for

# Apart from those that the kernel hands out.
PORTS = range(20001, 20401)
ENDLESS = {"steps": 10**9, "hidden": 8, "evaluate_every": 10**9}
TIMED_OUT = "echo error: Socket timed out on send/recv operation >&2; exit 1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    path = tmp_path_factory.mktemp("production")
    (path / "report.py").write_text(REPORTER)
    prolog = path / "prolog"
    prolog.write_text(f"#!/bin/sh\nwhile [ -e {path}/$SLURMD_NODENAME.busy ]; do sleep 0.1; done\n")
    prolog.chmod(0o755)
    settings = (
        f"SrunPortRange={PORTS[0]}-{PORTS[-1]}",
        f"Prolog={prolog}",
        "SelectTypeParameters=CR_Core_Memory",
        "DefMemPerCPU=200",
    )
    with Cluster(path, "--gpus", 4, *(f"--conf={line}" for line in settings)) as cluster:
        yield cluster


def wrap(cluster, directory, name, lines):
    """Puts these lines before one of Slurm's commands, and gives the PATH for that."""
    cluster.write_program(f"{directory}/{name}", f'#!/bin/sh\n{lines}\nexec /usr/bin/{name} "$@"\n')
    return cluster.path_with(directory)


def test_the_supervisor_the_engine_and_joining_jobs_listen_in_sruns_range(site):
    worker = {"replicas": {"min": 1, "max": 2}, "cpus": 8}
    quiet = {"OMP_WAIT_POLICY": "passive"}
    site.run("sgang", "submit", site.write_train_job("ports", worker, ENDLESS, env=quiet))
    # Each generation has a UCX worker of its own, and so new ports.
    killed = site.training(2, name="ports")["ranks"][0]["pid"]
    site.kill(killed)
    site.wait_until(lambda job: job["ranks"][0]["pid"] not in (None, killed), "ports")
    ranks = site.training(2, name="ports")["ranks"]
    first, second = (site.listeners(rank["pid"]) for rank in ranks)
    site.run("sgang", "cancel", "ports")
    assert {name for name, _ in first} == {"sgang", "sgang-engine"}
    assert {name for name, _ in second} == {"sgang-engine"}
    assert all(port in PORTS for _, port in first + second), first + second


def test_programs_are_given_ports_of_that_range_or_of_the_site_files(site):
    two = {"worker": {"nodes": 2}}
    job = site.write_job(
        "master", roles=two, framework="pytorch", command=REPORT, srun={"export": "NONE"}
    )
    (site.path / "own.yaml").write_text("ports: 21001-21100")
    (site.path / "any.yaml").write_text("ports: any")
    for command in (
        ["sgang", "run", job],
        ["sgang", "run", "-N2", "--framework=pytorch", *REPORT],
        ["srun", "-N2", "--sgang-framework=pytorch", *REPORT],
    ):
        for file, wanted in (
            ("", PORTS),
            ("own", range(21001, 21101)),
            ("any", range(32768, 65536)),
        ):
            site.run(*command, env={"SGANG_SITE": f"{file}.yaml"} if file else {})
            rank = take_reports(site.path)[0]
            assert int(rank["MASTER_PORT"]) in wanted, (command, file)
            told = None if file == "any" else f"{wanted[0]}-{wanted[-1]}"
            assert rank.get("UCX_TCP_PORT_RANGE") == told


def test_a_launcher_for_the_job_reaches_the_other_nodes_in_that_range(site):
    job = site.write_job("once", roles={"worker": {"nodes": 2}}, launch="once", command="sleep 600")
    site.run("sgang", "submit", job)
    pid = site.wait_until(lambda job: job["state"] == "Running", "once")["ranks"][1]["pid"]
    [(_, port)] = wait_for(lambda: site.listeners(pid), "the second node to listen")
    site.run("sgang", "cancel", "once")
    assert port in PORTS


def test_a_job_waits_for_a_node_whose_prolog_is_slow(site):
    (site.path / "n2.busy").touch()
    job = site.write_train_job(
        "prolog", {"nodes": 2}, slurm={"nodelist": "n1,n2"}, restart={"silence": "1s"}
    )
    site.run("sgang", "submit", job)
    site.wait_until(lambda job: "still waiting for 1 rank" in json.dumps(job["events"]), "prolog")
    (site.path / "n2.busy").unlink()
    job = site.ended("prolog")
    assert (job["state"], job["restarts"]) == ("Succeeded", 0)


def test_roles_of_different_shapes_can_each_have_memory(site):
    roles = {"a": {"replicas": 2, "memory": "100Mi"}, "b": {"nodes": 1, "cpus": 2, "memory": "1Gi"}}
    show = 'scontrol show job $SLURM_JOB_ID >$SGANG_ROLE.job; echo "$SLURM_OOM_KILL_STEP" >oom'
    site.run("sgang", "submit", "--wait", site.write_job("memory", roles=roles, command=show))
    described = (site.path / "a.job").read_text()
    assert re.findall(r" (?:Alloc)?TRES=cpu=2,mem=(\w+)", described) == ["200M", "1G"]
    assert (site.path / "oom").read_text() == "0\n"


def test_ranks_get_a_gpu_each_where_slurm_is_not_to_bind_them(site):
    confined = r"s|^TaskPlugin .*|TaskPlugin = task/cgroup\nConstrainDevices = yes|"
    env = wrap(site, "confined", "scontrol", f'/usr/bin/scontrol "$@" | sed "{confined}"; exit')
    roles = {"worker": {"replicas": 7, "gpus": 1}}
    job = site.write_job("gpus", roles=roles, framework="pytorch", command=REPORT)
    site.run("sgang", "submit", "--wait", job, env=env)
    ranks = take_reports(site.path)
    assert all(rank["SLURMD_TRES_BIND"].endswith("none") for rank in ranks)
    assert column(ranks, "CUDA_VISIBLE_DEVICES") == list("0123012")
    assert column(ranks, "LOCAL_RANK") == ["0"] * 7


def test_a_range_of_nodes_can_have_its_gpus_by_task(site):
    roles = {"worker": {"replicas": {"min": 2, "max": 4}, "per_node": 2, "gpus": 1}}
    job = site.write_job(
        "range", roles=roles, gpu_request="gpus-per-task", framework="pytorch", command=REPORT
    )
    site.run("sgang", "submit", "--wait", job)
    assert column(take_reports(site.path), "CUDA_VISIBLE_DEVICES") == list("0101")


def test_node_setup_runs_once_a_node_where_files_have_no_locks(site, no_locks):
    roles = {"worker": {"nodes": 1, "per_node": 4}}
    slow = "echo x >>setups; sleep 0.3"
    job = site.write_job("unlocked", roles=roles, node_setup=slow, command="true")
    site.run("sgang", "submit", "--wait", job, env=no_locks)
    assert (site.path / "setups").read_text() == "x\n"


@pytest.mark.usefixtures("pmix")
def test_the_doctor_reads_the_real_slurm_without_a_job(site):
    jobs = ("squeue", "--noheader", "--states=all", "--sort=i", "--format=%i")
    before = site.run(*jobs).out
    report = json.loads(site.run("sgang", "doctor", "--json").out)
    found = {one["check"]: one["text"] for one in report["findings"] if one["level"] == "ok"}
    assert found["slurm"].endswith("on the cluster sandbox")
    assert "20001-20400" in found["tcp"]
    assert {"pmix", "plugin"} <= set(found)
    assert site.run(*jobs).out == before


def test_a_move_gets_past_a_submit_limit_and_a_lost_answer_with_one_new_job(cluster):
    limit = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    sbatch = f"""
        [ "$(squeue -h -t PD,R)" ] && echo "{limit}" >&2 && exit 1
        [ -e {cluster.path}/first ] && /usr/bin/sbatch "$@" && {{ {TIMED_OUT}; }}
        touch {cluster.path}/first"""
    cluster.node("kill", "n2")
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command="true")
    cluster.run("sgang", "submit", job, env=wrap(cluster, "limited", "sbatch", sbatch))
    job = cluster.ended()
    assert (job["state"], job["slurm_jobs"]) == ("Succeeded", [1, 2]), cluster.logs()
    assert cluster.run("squeue", "-h", "--states=all", "--sort=i", "-o%i").out.split() == ["1", "2"]


@pytest.mark.usefixtures("pmix")
def test_a_job_goes_on_without_a_pmix_that_is_listed_and_cannot_be_loaded(tmp_path):
    [installed] = Path("/usr/lib").glob("*/slurm-wlm")
    (tmp_path / "plugins").mkdir()
    for plugin in installed.iterdir():
        copy = tmp_path / "plugins" / plugin.name
        if "mpi_pmix" in plugin.name:
            # It opens that library as it starts.
            copy.write_bytes(plugin.read_bytes().replace(b"libpmix.so", b"libgone.so"))
        else:
            copy.symlink_to(plugin)
    with Cluster(tmp_path, "--nodes", 2, "--conf", f"PluginDir={tmp_path}/plugins") as cluster:
        listed = cluster.run("srun", "--mpi=list")
        assert "pmix" in listed.out + listed.err
        cluster.run("sgang", "submit", "--wait", cluster.write_train_job(worker={"nodes": 2}))
        assert cluster.get()["restarts"] == 0
        assert "srun lists it and cannot load it" in cluster.run("sgang", "doctor").out


def test_slurm_has_the_last_word_on_limits_where_a_filter_may_change_the_job(tmp_path):
    small = "PartitionName=small Nodes=n[1-2] Default=YES MaxTime=10"
    with Cluster(tmp_path, "--conf", small, "--conf", "JobSubmitPlugins=all_partitions") as cluster:
        job = cluster.write_job(roles={"worker": {"nodes": 3}}, command="true")
        assert cluster.run("sgang", "submit", "--wait", job).err == ""
        named = ("sgang", "submit", job, "--fresh", "--set", "slurm.partition=small")
        assert "could never start" in cluster.run(*named, status=2).err
        too_long = ("--set", "roles.worker.nodes=1", "--set", "slurm.time=11m")
        assert "only if its QOS or the site's filter" in cluster.run(*named, *too_long).err
