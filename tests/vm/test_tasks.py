"""What a rank gets from a Slurm with cgroups, and from the plugin as it is shipped."""

import re

import pytest

from harness.vm_cluster import PATIENCE
from harness.workspace import wait_for


def test_ranks_are_bound_to_their_own_cpus(site, ada):
    ada.submit(
        "bound",
        roles={"worker": {"nodes": 2, "per_node": 2, "cpus": 2}},
        command="python3 -c 'import os; print(os.uname()[1], *sorted(os.sched_getaffinity(0)))'",
    )
    assert ada.ended("bound")["state"] == "Succeeded"
    ranks = re.findall(r"\[worker-\d\] (n\d) (.*)", ada.logs("bound"))
    assert [len(cpus.split()) for _, cpus in ranks] == [2] * 4
    assert len({(node, cpu) for node, cpus in ranks for cpu in cpus.split()}) == 8


def test_a_signal_reaches_the_program_once(site, ada):
    # Behind a shell and a pipe, which the signals must not end.
    ada.submit(
        "signalled",
        roles={"worker": {"nodes": 2, "per_node": 1}},
        command="python3 -u signalled.py | cat; echo after",
    )

    def said(word):
        return sorted(re.findall(rf"\[worker-(\d)\] {word}\n", ada.logs("signalled")))

    def wait_for_both(word):
        wait_for(lambda: len(said(word)) >= 2, word, PATIENCE, 2)

    wait_for_both("ready")
    (number,) = ada.get("signalled")["slurm_jobs"]
    names = ("USR1", "USR2", "HUP", "INT", "TERM")
    for name in names:
        ada.run("scancel", f"--signal={name}", number)
        wait_for_both(name)
    ada.wait_until("signalled", lambda job: job["state"] == "Suspended")
    assert {name: said(name) for name in names} == {name: ["0", "1"] for name in names}


@pytest.mark.parametrize("command", ["sbatch --wrap=true", "srun"])
def test_the_plugin_refuses_a_bad_job(site, ada, command):
    ada.write("bad.yaml", "name: bad\ncomand: [hostname]\n")
    program = "true" if command == "srun" else ""
    said = ada.shell(f"{command} --sgang-job=bad.yaml {program} && echo taken", None)
    assert "bad.yaml:2:1" in said
    assert "taken" not in said


def test_the_plugin_sets_up_tasks(site, ada):
    said = ada.shell("srun -N2 --sgang-framework=pytorch sh -c 'echo $RANK $WORLD_SIZE'")
    assert sorted(said.splitlines()) == ["0 2", "1 2"]


def test_the_engine_trains_on_open_mpi(site, ada, engine_job):
    train = {"train": engine_job["train"] | {"steps": 10}}
    ada.submit("on-mpi", **engine_job | train, collectives="mpi")
    job = ada.ended("on-mpi")
    assert (job["state"], job["saved_step"]) == ("Succeeded", 10)
    assert {rank["transport"] for rank in job["ranks"]} == {"mpi"}
