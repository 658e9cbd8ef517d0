"""The fabric's settings in a real job, and `sgang doctor`."""

import json
import os

import pytest

from harness.cluster import Cluster
from harness.ranks import REPORT, column
from harness.sysfs import Machine, eight_rails


def test_ranks_get_the_port_of_their_gpu_unless_the_user_has_chosen(tmp_path, reports):
    eight_rails(tmp_path / "sys")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_HCA = mine\n")
    sysfs = {"SGANG_SYSFS": str(tmp_path / "sys"), "HOME": str(tmp_path)}
    with Cluster(tmp_path, "--gpus", 8) as cluster:
        job = cluster.write_job(
            roles={"worker": {"per_node": 3, "gpus": 1}},
            command=REPORT,
            env={"OMPI_MCA_btl_openib_if_include": None},
        )
        for style in ("gres", "gpus-per-task"):
            cluster.run(
                "sgang",
                "run",
                job,
                "--set",
                f"gpu_request={style}",
                env=sysfs | {"GLOO_SOCKET_IFNAME": "mine"},
            )
            ranks = reports()
            assert column(ranks, "UCX_NET_DEVICES") == [f"mlx5_{n}:1,eth0" for n in (4, 5, 6)]
            assert column(ranks, "GLOO_SOCKET_IFNAME") == ["mine"] * 3
            assert column(ranks, "NCCL_IB_HCA") == [None] * 3
            assert column(ranks, "OMPI_MCA_btl_openib_if_include") == [None] * 3


def test_ranks_are_bound_to_the_cpus_near_their_ports(cluster):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("it needs two CPUs")
    machine = Machine(cluster.path / "sys")
    for switch, cpu in zip((0, 4), reversed(cpus), strict=True):
        machine.card(f"mlx5_{switch}", switch)
        machine.write(f"class/infiniband/mlx5_{switch}/device/local_cpulist", str(cpu))
    show = "echo $SGANG_RANK $(taskset -cp $$ | cut -d: -f2)"
    job = cluster.write_job(roles={"worker": {"per_node": 2}}, command=show)
    for command in (
        ["sgang", "run", job],
        ["srun", "-N1", "-n2", "--sgang-framework=jax", "sh", "-c", show],
    ):
        out = cluster.run(*command, env={"SGANG_SYSFS": str(machine.root)}).out
        assert sorted(out.splitlines()) == [f"0 {cpus[1]}", f"1 {cpus[0]}"]


def test_with_fabric_infiniband_a_fall_back_to_tcp_is_an_error(cluster):
    job = cluster.write_train_job(worker={"nodes": 2}, fabric="infiniband")
    assert "has no such port" in cluster.run("sgang", "run", job, status=2).err
    eight_rails(cluster.path / "sys")
    lying = {"SGANG_SYSFS": str(cluster.path / "sys"), "UCX_TLS": "all", "UCX_NET_DEVICES": "all"}
    assert "fallen back to TCP" in cluster.run("sgang", "run", job, env=lying, status=2).err


def doctor(cluster, *options, status=0, env=None):
    report = json.loads(
        cluster.run("sgang", "doctor", "--json", *options, status=status, env=env).out
    )
    assert all(finding["fix"] for finding in report["findings"] if finding["level"] != "ok")
    return report, [(f["check"], f["text"]) for f in report["findings"] if f["level"] == "problem"]


@pytest.mark.usefixtures("pmix")
def test_the_doctor_measures_the_links_and_names_a_slow_node(cluster):
    cluster.node("slow", "n3")
    report, problems = doctor(cluster, "-N", "4", status=1)
    assert ("links", "n3 is slow") in [(check, text.split(":")[0]) for check, text in problems]
    assert {link["transport"] for node in report["nodes"] for link in node["links"]} == {"tcp"}
    assert [(node["node"], node["plugin"], len(node["links"])) for node in report["nodes"]] == [
        (f"n{number}", True, 3) for number in range(1, 5)
    ]
    assert "one direction" in dict(doctor(cluster, "-wn2,n3", status=1)[1])["links"]
    for mistake in (["--directory", "typo"], ["-N2", "-n4"], ["3"]):
        cluster.run("sgang", "doctor", *mistake, status=2)


@pytest.mark.usefixtures("pmix")
def test_the_doctor_checks_the_allocation_that_it_is_in(cluster):
    # On a busy machine the links may be uneven, which the doctor would rightly report.
    out = cluster.batch("#SBATCH -N2 -n4\nsgang doctor || true")
    assert "2 nodes" in out
    assert "Gb/s" in out


@pytest.mark.usefixtures("pmix")
def test_the_doctor_finds_what_is_wrong_with_a_node(cluster):
    # A task's prolog gives each node a /sys of its own.
    eight_rails(cluster.path / "n1").write("module/nvidia/version", "550.1")
    eight_rails(cluster.path / "n2", down=3).card("mlx5_0", 0, 100, slot=5)
    cluster.run("mkdir", "/dev/shm/mine")
    prolog = cluster.write_program(
        "prolog", '#!/bin/sh\necho "export SGANG_SYSFS=$PWD/$SLURMD_NODENAME"\n'
    )
    options = ("-wn1,n2", f"--task-prolog={prolog}", "--directory", "/dev/shm/mine")
    report, problems = doctor(cluster, *options, status=1)
    found = dict(problems)
    assert "n2 has 7 ports at 200 Gb/s" in found["ports"]
    assert "down: mlx5_7:1; unused: mlx5_0:1 (ACTIVE, 100 Gb/s)" in found["ports"]
    assert found["driver"] == "GPUs and no driver on n2"
    assert "/dev/shm/mine on n1,n2" in found["directory"]
    assert any("takes TCP" in text for _, text in problems)
    limit = report["nodes"][0]["memlock_kib"]
    assert ("memlock" in found) == (limit is not None and limit < 1 << 20)


def test_more_nodes_than_there_are_is_refused_at_once(cluster):
    assert (
        "cannot give the doctor those nodes" in cluster.run("sgang", "doctor", "-N9", status=1).err
    )
