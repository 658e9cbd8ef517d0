"""A job that cannot run says why."""

import re
from contextlib import contextmanager

from harness.vm_cluster import ROCE

ROUTE = r"between port rxe0:1 of n\d and port rxe0:1 of n\d"
# UCX would wait 30 s each time.
SOON = {"restart": {"max": 0}, "env": {"UCX_UD_TIMEOUT": "8s"}}


def test_a_port_that_passes_nothing_from_the_start(site, ada, engine_job):
    with site.dropping("n2", ROCE):
        ada.submit("dead-port", **engine_job, **SOON, slurm={"nodelist": "n1,n2"})
        job = ada.ended("dead-port")
        doctor = ada.run("sgang", "doctor", "-N2", "-w", "n1,n2", status=1).out
    assert job["state"] == "Failed"
    for text in (job["reason"], doctor):
        assert "port rxe0:1 of n2" in re.search(ROUTE, text)[0], text
    assert not re.search("Assertion|SIGABRT", ada.logs("dead-port") + doctor)


def test_a_port_that_stops_passing_anything_leaves_the_steps_saved(site, ada, engine_job):
    ring = {"roles": {"worker": {"nodes": 3, "per_node": 1}}}
    train = {"train": engine_job["train"] | {"reproducible": False, "shards": None}}
    ada.submit("dying-port", **ring, **train, **SOON)
    step = ada.training("dying-port")["step"]
    with site.dropping("n3", ROCE):
        job = ada.ended("dying-port")
    assert job["state"] == "Failed"
    assert "port rxe0:1 of n3" in re.search(ROUTE, job["reason"])[0], job["reason"]
    assert job["saved_step"] >= step
    assert not re.search("Assertion|SIGABRT", ada.logs("dying-port"))


@contextmanager
def slurmd_with_low_memlock(node):
    node.shell("prlimit --pid $(cat /run/slurmd.pid) --memlock=65536:65536")
    try:
        yield
    finally:
        node.shell("prlimit --pid $(cat /run/slurmd.pid) --memlock=unlimited:unlimited")


def test_a_low_memlock_limit(site, ada, engine_job):
    advice = "the memlock limit (ulimit -l) is 64 KiB"
    with slurmd_with_low_memlock(site["n2"]):
        ada.submit("memlock", **engine_job, slurm={"nodelist": "n1,n2"})
        job = ada.ended("memlock")
        assert (job["state"], job["restarts"]) == ("Failed", 0)
        assert f"port rxe0:1 of n2: {advice}" in job["reason"]

        # So it is for a program of the user's own.
        command = "ucx_info -u t -w 2>&1 | grep -m1 ibv_reg_mr; exit 1"
        ada.submit("own", command=command, slurm={"nodelist": "n2"}, restart={"max": 0})
        assert advice in ada.ended("own")["reason"]

        ada.submit("tcp", **engine_job, slurm={"nodelist": "n1,n2"}, fabric="tcp")
        assert {rank["transport"] for rank in ada.training("tcp")["ranks"]} == {"tcp"}


def test_a_low_limit_on_the_login_node_is_raised(site, ada):
    ada.write("raised.yaml", "name: raised\ncommand: ulimit -l")
    assert "unlimited" in ada.shell("ulimit -l 64; sgang submit --wait raised.yaml")


def test_running_out_of_memory(site, ada):
    ada.submit(
        "hungry",
        roles={"worker": {"nodes": 2, "per_node": 1, "memory": "100M"}},
        command='[ "$SGANG_RANK" = 0 ] && exec sleep 1000; exec tail /dev/zero',
        restart={"max": 1},
    )
    job = ada.ended("hungry")
    assert (job["state"], job["restarts"]) == ("Failed", 1)
    assert re.match(r"worker-1 on n\d ran out of memory", job["reason"]), job["reason"]
