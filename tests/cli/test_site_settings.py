"""How commands meet a site's settings, and what `sgang doctor` says, on a stand-in Slurm."""

import json
import shutil

import pytest

from harness.idle_slurm import pretend_slurm
from harness.paths import SGANG
from harness.sysfs import eight_rails

SOUND = {
    "ClusterName": "tiger",
    "SLURM_VERSION": "24.11.5",
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup,task/affinity",
    "KillWait": "30 sec",
    "PreemptMode": "OFF",
    "SrunPortRange": "0-0",
    "SchedulerParameters": "(null)",
}


def stand_in(workspace, name, body=""):
    workspace.write_program(f"slurm/{name}", f'#!/bin/sh\necho {name} "$@" >>calls\n{body}\n')


def calls(workspace, name=""):
    lines = (workspace.path / "calls").read_text().splitlines()
    return [line for line in lines if line.startswith(name)]


def configure(workspace, **settings):
    text = "".join(f"{name:23} = {value}\n" for name, value in (SOUND | settings).items())
    (workspace.path / "slurm.conf").write_text(text)


@pytest.fixture
def site(workspace):
    pretend_slurm(workspace)
    configure(workspace)
    stand_in(workspace, "scontrol", 'case "$*" in *"show config") cat slurm.conf; esac')
    stand_in(workspace, "sbatch", "env | grep _CLUSTERS= >&2; echo 7")
    for name in ("srun", "squeue", "scancel", "sacct"):
        stand_in(workspace, name)
    return workspace


def stored(workspace, name):
    [path] = workspace.path.glob(f"home/jobs/{name}/*/job.json")
    return json.loads(path.read_text())["job"]


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_every_command_goes_to_the_one_cluster_that_is_named(site, variable):
    job = site.write_job(command="true")
    refusal = site.run("sgang", "submit", job, env={variable: "tiger,lion"}, status=1).err
    assert f"{variable}=tiger,lion names several clusters" in refusal
    assert "CLUSTERS" not in site.run("sgang", "submit", job, env={variable: "tiger"}).err
    site.run("sgang", "get", "job", env={variable: "tiger"})
    assert {line.split()[0] for line in calls(site)} == {"scontrol", "sbatch", "squeue", "sacct"}
    assert all(line.split()[1] == "--clusters=tiger" for line in calls(site))


@pytest.mark.parametrize("command", ["run job.yaml", "run -N2 true", "doctor -N2"])
def test_so_does_what_allocates_by_itself(site, command):
    site.write_job(command="true")
    stand_in(site, "salloc")
    sgang = ("sgang", *command.split())
    refusal = site.run(*sgang, env={"SLURM_CLUSTERS": "tiger,lion"}, status=1)
    assert "names several clusters" in refusal.out + refusal.err
    site.run(*sgang, env={"SBATCH_CLUSTERS": "lion"}, status=None)
    assert calls(site, "salloc --clusters=lion") + calls(site, "srun --clusters=lion")


def test_a_submission_whose_fate_is_unknown_says_so(site):
    for name in ("sbatch", "squeue"):
        stand_in(site, name, "echo Socket timed out on send/recv operation >&2; exit 1")
    said = site.run("sgang", "submit", site.write_job(command="true"), status=1).err
    assert "may have queued the job" in said
    assert len(calls(site, "sbatch")) == 1


def test_on_a_jobs_node_no_command_goes_to_another_cluster(site):
    inside = {"SLURM_JOB_ID": "3", "SLURMD_NODENAME": "n1", "SLURM_CLUSTER_NAME": "tiger"}
    elsewhere = dict.fromkeys(("SLURM_CLUSTERS", "SBATCH_CLUSTERS"), "lion")
    result = site.run("sgang", "submit", site.write_job(command="true"), env=inside | elsewhere)
    assert "lion" not in result.err + "".join(calls(site))


@pytest.mark.parametrize("array", [None, "0-1"])
@pytest.mark.parametrize("queued", [True, False])
def test_an_sbatch_that_times_out_is_run_again_only_if_it_has_queued_nothing(site, queued, array):
    late = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    row = f"PENDING|0|N/A|1:00|1:00|None|n/a|{'8_0' if array else 8}|8|N/A|N/A|"
    first = f"""for word; do [ -f "$word" ] && echo "{row}$word"; done >queue"""
    other = "PENDING|0|N/A|1:00|1:00|None|n/a|5|5|N/A|N/A|/another.sh"
    stand_in(site, "sbatch", f"[ -e queue ] && exec echo 9\n{first}\necho {late} >&2; exit 1")
    stand_in(site, "squeue", f"echo '{other}'; {'cat queue' if queued else ''}")
    out = site.run("sgang", "submit", site.write_job(command="true", slurm={"array": array})).out
    assert (out.split()[-1], len(calls(site, "sbatch"))) == (("8", 1) if queued else ("9", 2))


@pytest.mark.parametrize(("release", "confines"), [("20.11.9", False), ("21.08.8", True)])
def test_gpus_are_left_unbound_only_where_slurm_knows_that_option(site, release, confines):
    configure(site, ConstrainDevices="yes", SLURM_VERSION=release)
    site.run("sgang", "submit", site.write_job(command="true"))
    assert stored(site, "job")["confines_gpus"] == confines


def test_on_slingshot_a_job_whose_nccl_could_not_reach_a_joining_job_gets_none(site):
    configure(site, SwitchType="switch/hpe_slingshot")
    for name, gpus, env, joining_jobs in (
        ("nccl", 1, {}, 0),
        ("sockets", 1, {"NCCL_NET": "Socket"}, None),
        ("cpus", 0, {}, None),
    ):
        worker = {"replicas": {"min": 1, "max": 4}, "gpus": gpus}
        job = site.write_train_job(name, worker=worker, env=env)
        warned = "will not grow" in site.run("sgang", "submit", job).err
        assert stored(site, name)["policy"]["joining_jobs"] == joining_jobs
        assert warned == (joining_jobs == 0)


def doctor(workspace, *command, status=0, env=None):
    """The findings that are not ok, as "level: text"."""
    out = workspace.run(*(command or [SGANG]), "doctor", "--json", status=status, env=env).out
    findings = [one for one in json.loads(out)["findings"] if one["level"] != "ok"]
    assert all(one["fix"] for one in findings)
    return {one["check"]: f"{one['level']}: {one['text']}" for one in findings}


def test_the_doctor_needs_no_slurm_and_names_what_is_missing(workspace):
    (workspace.path / "bin").mkdir()
    alone = shutil.copy(SGANG, workspace.path / "bin")
    found = doctor(workspace, alone, env={"PATH": "/nowhere"})
    assert "note: its commands are not on PATH" in found["slurm"]
    assert "rclone, for buckets" in found["tools"]
    assert "only a job with an `image`" in found["containers"]
    assert "sgang-engine, for jobs with `train`" in found["build"]
    assert "sgang-engine" not in doctor(workspace, env={"PATH": "/nowhere"}).get("build", "")
    assert "fix: " in workspace.run(alone, "doctor", env={"PATH": "/nowhere"}).out


def test_the_doctor_reads_slurms_settings_and_asks_for_no_node(site):
    stand_in(site, "srun", "echo '  --sgang-job=FILE pmix'")
    eight_rails(site.path / "sys")
    low = ("prlimit", "--memlock=65536:", SGANG)
    by_slurm = {"slurm", "pmix", "plugin", "proctrack", "requeue", "preemption", "shrinking", "tcp"}
    sound = doctor(site, *low, env={"SGANG_SYSFS": str(site.path / "sys")})
    assert not (by_slurm | {"slingshot", "memlock", "verbs", "locks", "namespaces"}) & set(sound)
    assert all("--jobid" in line or len(line.split()) == 2 for line in calls(site, "srun"))

    stand_in(site, "srun")
    configure(
        site,
        ProctrackType="proctrack/linuxproc",
        KillWait="2 sec",
        PreemptMode="CANCEL",
        SchedulerParameters="bf_continue,disable_job_shrink",
        SrunPortRange="60001-60050",
        SwitchType="switch/hpe_slingshot",
        PropagateResourceLimits="ALL",
    )
    found = doctor(site, *low)
    assert by_slurm - set(found) == {"slurm"}
    assert "60001-60050" in found["tcp"]
    assert "64 KiB" in found["memlock"]
    assert "slingshot" in found


def test_the_doctor_fails_where_no_job_could_run(site):
    configure(site, SLURM_VERSION="20.02.7")
    assert "problem: 20.02.7" in doctor(site, status=1)["slurm"]
    stand_in(site, "scontrol", "echo Unable to contact slurm controller >&2; exit 1")
    found = doctor(site, status=1, env={"SGANG_HOME": "/dev/null/home"})
    assert found["slurm"] == "problem: Unable to contact slurm controller"
    assert found["directory"].startswith("problem: ")


def test_the_doctor_finds_a_home_without_locks_and_a_host_without_namespaces(site, no_locks):
    limit = 'for kind in mnt user; do echo 0 >/proc/sys/user/max_${kind}_namespaces; done; "$@"'
    found = doctor(site, "unshare", "-Ur", "sh", "-c", limit, "sh", SGANG, env=no_locks)
    assert "the directory has none" in found["locks"]
    assert "refused on this host" in found["namespaces"]
