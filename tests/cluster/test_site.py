"""The site file, partitions' limits, and how often Slurm is asked."""

import itertools
import json

from harness.cluster import Cluster
from harness.ranks import REPORT
from harness.workspace import wait_for


def write_site(cluster, name="site.yaml", **keys):
    (cluster.path / name).parent.mkdir(parents=True, exist_ok=True)
    (cluster.path / name).write_text(json.dumps(keys, indent=1))
    return {"SGANG_SITE": str(cluster.path / name)}


def test_the_user_overrides_the_site_and_the_job_and_flags_override_both(cluster, reports):
    site = write_site(
        cluster,
        slurm={"partition": "urgent"},
        env=dict.fromkeys("ABCD", "site"),
        home="${BASE}/records",
    )
    write_site(cluster, "config/sgang/site.yaml", env=dict.fromkeys("BCD", "user"))
    job = cluster.write_job(command=REPORT, env=dict.fromkeys("CD", "job"))
    env = site | {"SGANG_HOME": "", "BASE": str(cluster.path)}
    cluster.run("sgang", "submit", "--wait", job, "--set", "env.D=flag", env=env)
    [report] = reports()
    assert [report[name] for name in "ABCD"] == ["site", "user", "job", "flag"]
    assert report["SLURM_JOB_PARTITION"] == "urgent"
    assert (cluster.path / "records/jobs/job").is_dir()


def test_nothing_loosens_the_policy(cluster):
    site = write_site(cluster, policy={"requeues": 0, "joining_jobs": 1, "sandbox": False})
    write_site(cluster, "config/sgang/site.yaml", policy={"requeues": 9, "sandbox": True})
    assert "policy" in cluster.run("sgang", "sandbox", "--", "true", env=site, status=2).err
    job = cluster.write_train_job(worker={"replicas": {"min": 1, "max": 4}}, train={"steps": 10**9})
    more = ("--set", "restart.requeue=1")
    assert "allows 0 requeues" in cluster.run("sgang", "submit", job, *more, env=site, status=2).err

    cluster.run("sgang", "submit", job, env=site)
    cluster.training(2)
    assert cluster.queue() == ["RUNNING"] * 2
    assert "Requeue=0" in cluster.run("scontrol", "show", "job", "1").out


def test_a_job_that_could_never_start_is_refused(tmp_path):
    limits = (
        "PartitionName=small Nodes=n[1-3] MaxTime=10 MaxNodes=2",
        "PartitionName=wide Nodes=ALL MinNodes=3",
    )
    with Cluster(tmp_path, "--conf", limits[0], "--conf", limits[1]) as cluster:
        job = cluster.write_job(command="true", slurm={"partition": "small", "time": "10m"})
        for (change, cause), start in itertools.product(
            (
                ("slurm.time=11m", "the partition small allows 10m"),
                (
                    "roles.worker.nodes=3",
                    "it needs 3 nodes, and the partition small has MaxNodes=2",
                ),
                (
                    "slurm.partition=wide",
                    "it can use 1 node, and the partition wide has MinNodes=3",
                ),
            ),
            ("submit", "run"),
        ):
            assert cause in cluster.run("sgang", start, job, "--set", change, status=2).err
        assert cluster.run("squeue", "--noheader", "--states=all").out == ""
        cluster.run("sgang", "submit", "--wait", job)
        cluster.run(
            "sgang", "submit", "--wait", job, "--set", "slurm={partition: [small, main], time: 1h}"
        )


def test_a_waiting_submit_and_a_running_job_ask_slurm_at_most_twice_a_minute(cluster):
    for name in ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        cluster.write_program(
            f"bin/{name}", f'#!/bin/sh\ndate +%s >>"$CALLS"\nexec /usr/bin/{name} "$@"\n'
        )
    jobs = {
        "waiting": cluster.write_job("waiting", command="true", slurm={"hold": True}),
        "running": cluster.write_job("running", command="sleep 600", slurm={"time": "1h"}),
        # There is no room for its second replica, which it goes on seeking.
        "elastic": cluster.write_train_job(
            "elastic",
            worker={"replicas": {"min": 1, "max": 2}, "per_node": 1},
            train={"steps": 10**9},
            slurm={"exclude": "n[2-4]"},
        ),
    }
    for name, job in jobs.items():
        variables = f"CALLS=$PWD/{name}.calls PATH=$PWD/bin:$PATH"
        cluster.start(f"{variables} sgang submit --wait {job}", name)

    def calls(name):
        path = cluster.path / f"{name}.calls"
        return [int(line) for line in path.read_text().split()] if path.exists() else []

    wait_for(lambda: all(calls(name) for name in jobs) and len(cluster.queue()) >= 3, "the jobs")
    cluster.wait_until(lambda job: job["state"] == "Running", "running")
    cluster.training(1, name="elastic")
    wait_for(lambda: "asking Slurm" in cluster.logs("elastic"), "the joining job")
    cluster.run("renice", "19", cluster.get("elastic")["ranks"][0]["pid"])
    start = int(cluster.run("date", "+%s").out) + 2
    wait_for(lambda: int(cluster.run("date", "+%s").out) > start + 60, "a minute", 90, interval=1)
    counts = {name: sum(start <= time <= start + 60 for time in calls(name)) for name in jobs}
    assert counts["waiting"] >= 1
    assert max(counts.values()) <= 2, counts
