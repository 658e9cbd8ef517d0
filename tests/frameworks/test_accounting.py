"""get and list with a real slurmdbd, on MariaDB, after slurmctld has forgotten the jobs."""

import json

from harness.workspace import wait_for

SLURMDBD = """AuthInfo=socket=/run/sgang/munge.sock
DbdHost=login
SlurmUser={user}
PidFile=/run/sgang/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def succeeds(cluster, *command):
    return lambda: cluster.run(*command, status=None).status == 0


def restart_controller(cluster):
    """It comes back knowing no job."""
    pid = cluster.run("cat", "/run/sgang/slurmctld.pid").out.strip()
    cluster.kill(pid)
    wait_for(lambda: not succeeds(cluster, "test", "-e", f"/proc/{pid}/exe")(), "slurmctld to end")
    cluster.start("/usr/sbin/slurmctld -D -c", "controller")
    wait_for(succeeds(cluster, "squeue"), "slurmctld")


def start_accounting(cluster):
    database = f"--no-defaults --datadir={cluster.path}/database --skip-grant-tables"
    (cluster.path / "database").mkdir()
    cluster.start(f"/usr/sbin/mariadbd {database} --socket=/run/sgang/db.sock", "mariadb")
    wait_for(succeeds(cluster, "test", "-S", "/run/sgang/db.sock"), "MariaDB")
    settings = SLURMDBD.format(user=cluster.run("id", "-un").out.strip())
    cluster.run("install", "--mode=600", "/dev/stdin", "/run/sgang/slurmdbd.conf", stdin=settings)
    lines = (
        "AccountingStorageType=accounting_storage/slurmdbd\n"
        "AccountingStorageHost=login\n"
        "AccountingStoragePass=/run/sgang/munge.sock\n"
    )
    cluster.run("tee", "--append", "/run/sgang/slurm.conf", stdin=lines)
    cluster.start("/usr/sbin/slurmdbd -D", "slurmdbd")
    wait_for(succeeds(cluster, "sacctmgr", "list", "cluster"), "slurmdbd")
    restart_controller(cluster)


def test_sacct_says_what_became_of_jobs_that_left_no_word(cluster):
    start_accounting(cluster)
    cluster.run("sgang", "submit", cluster.write_job("gone", command="true", slurm={"hold": True}))
    cluster.run("sgang", "submit", cluster.write_job("shot", command="sleep 600"))
    cluster.wait_until(lambda job: job["state"] == "Running", "shot")
    cluster.kill(cluster.freeze_supervisor("shot"))
    cluster.run("scancel", "--name=gone")
    states = ("sacct", "--noheader", "--allocations", "--jobs=1,2", "--format=State")
    ended = ("CANCELLED", "FAILED")
    wait_for(lambda: all(state in cluster.run(*states).out for state in ended), "their ends")
    restart_controller(cluster)
    assert cluster.run("squeue", "--noheader", "--states=all").out == ""

    wanted = {
        "gone": ("Cancelled", "cancelled"),
        "shot": ("Failed", "Slurm ended the job as FAILED: its batch script failed or was killed"),
    }
    for name in ("sacct", "squeue"):
        script = f'#!/bin/sh\necho {name} >>calls\nexec /usr/bin/{name} "$@"'
        cluster.write_program(f"bin/{name}", script)
    for _ in range(2):
        jobs = json.loads(cluster.run("sgang", "list", "--json", env=cluster.path_with("bin")).out)
        assert {job["name"]: (job["state"], job["reason"]) for job in jobs} == wanted
    assert cluster.get("shot")["reason"] == wanted["shot"][1]
    assert (cluster.path / "calls").read_text().split() == ["squeue", "sacct"]


def test_a_job_moves_where_its_user_may_have_only_one_submitted(cluster):
    cluster.run(
        "tee", "--append", "/run/sgang/slurm.conf", stdin="AccountingStorageEnforce=limits\n"
    )
    start_accounting(cluster)
    user = cluster.run("id", "-un").out.strip()
    cluster.run("sacctmgr", "--immediate", "add", "user", user, "account=root", "MaxSubmitJobs=1")
    wait_for(succeeds(cluster, "sbatch", "--test-only", "--wrap=true"), "the association")
    wait_for(lambda: cluster.run("sinfo", "-h", "-pmain", "-o%t").out == "idle\n", "the nodes")
    cluster.node("kill", "n2")
    job = cluster.write_job(roles={"worker": {"nodes": 2}}, command="true")
    named = {"SLURM_CLUSTERS": "sandbox"}
    cluster.run("sgang", "submit", job, env=named)
    assert "job submit limit" in cluster.run("sbatch", "--wrap=true", status=1).err
    job = cluster.ended()
    assert (job["state"], len(job["slurm_jobs"])) == ("Succeeded", 2), cluster.logs()
    assert "Succeeded" in cluster.run("sgang", "get", "job", env=named).out
