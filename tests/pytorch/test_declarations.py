"""How a command recovers follows from what it does, and not from its job file's keys."""

import sys
from pathlib import Path

import pytest

from harness.paths import BUILD, ROOT

TWO = {"worker": {"replicas": 2}}


@pytest.fixture
def count(cluster):
    """A C program with a run."""
    headers = cluster.path / "include/sgang"
    headers.mkdir(parents=True)
    (headers / "sgang.h").write_text((ROOT / "engine/capi/sgang.h").read_text())
    (cluster.path / "count.c").write_text((Path(__file__).parent / "c/count.c").read_text())
    library = (f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lsgang")
    cluster.run("cc", "-Iinclude", "count.c", "-o", "count", *library)
    return "./count"


def test_checkpoint_keys_take_no_variable_from_a_ddp_script(cluster):
    script = "import os; print('is', *map(os.getenv, ['RANK', 'WORLD_SIZE', 'MASTER_PORT']))"
    (cluster.path / "world.py").write_text(script)
    job = cluster.write_job(
        roles={"worker": {"nodes": 2, "per_node": 1}},
        command="torchrun --nnodes 2 --nproc_per_node 1 world.py",
        checkpoint={"keep": 2},
    )
    lines = cluster.run("sgang", "submit", "--wait", job).out.splitlines()
    seen = sorted(line.split()[-3:] for line in lines if " is " in f" {line}")
    port = seen[0][2]
    assert port.isdigit()
    assert seen == [["0", "2", port], ["1", "2", port]]


def test_a_run_behind_a_wrapper_recovers_in_place_and_a_second_stage_follows(cluster, count):
    # subprocess closes every descriptor but the first three.
    wrapper = f"import subprocess, sys; sys.exit(subprocess.call(['{count}', '100']) != 0)"
    job = cluster.write_job(
        roles=TWO,
        command=f'{sys.executable} -c "{wrapper}" && {count} 110',
        env={"SGANG_FAULTS": "2:step.reduced:40"},
    )
    temporary = {"TMPDIR": str(cluster.path / ("long" * 30))}
    output = cluster.run("sgang", "submit", "--wait", job, env=temporary).out
    assert (output.count(" of 2: 499500"), output.count(" of 2: 604450")) == (2, 2)
    assert "injected fault" in cluster.logs()
    assert "restarting every rank" not in str(cluster.get()["events"])


def test_a_run_under_a_launchers_line_works_whoever_starts_it(cluster, count):
    replaced = f"torchrun --nproc_per_node 2 --no_python {count} 100"
    job = cluster.write_job(command=replaced, env={"SGANG_FAULTS": "2:step.reduced:40"})
    assert cluster.run("sgang", "submit", "--wait", job).out.count(" of 2: 499500") == 2
    assert "injected fault" in cluster.logs()
    assert "restarting every rank" not in str(cluster.get()["events"])

    job = cluster.write_job("once", command=f"echo start; mpirun -H a,b {count} 3")
    assert cluster.run("sgang", "submit", "--wait", job).out.count(" of 2: 435") == 2


def test_the_processes_of_another_launcher_do_not_speak_for_their_rank(cluster, count):
    cluster.write_program("inner", f"#!/bin/sh\nsrun --overlap -O -n2 --mpi=pmix {count} 3\n")
    output = cluster.run("sgang", "submit", "--wait", cluster.write_job(command="./inner")).out
    assert output.count(" of 2: 435") == 2


@pytest.mark.parametrize("before", ["init", "collective", "torch.distributed"])
def test_a_run_restarts_only_where_a_replacement_could_not_join(cluster, python, before):
    job = cluster.write_job(
        roles=TWO,
        framework="pytorch",
        command=[python, "declaring.py", before],
        checkpoint={"dir": "job.ckpt"} | ({"every": 2} if before == "collective" else {}),
        env={"SGANG_FAULTS": "2:step.reduced:9"},
    )
    cluster.run("sgang", "submit", "--wait", job, seconds=300)
    assert "injected fault" in cluster.logs()
    assert ("resumed from step" in cluster.logs()) == (before != "init")
    assert cluster.saved_steps()[-1] == 20
    # Only a job with the keys is told why.
    assert ("a death will restart every rank" in cluster.logs()) == (before == "collective")


@pytest.mark.parametrize("directories", ["shared", "own"])
def test_a_script_with_two_runs_outlives_a_death_in_the_second(cluster, python, directories):
    (cluster.path / "stages.py").write_text(
        (Path(__file__).parent / "programs/stages.py").read_text()
    )
    job = cluster.write_job(roles=TWO, command=[python, "stages.py", directories])
    output = cluster.run("sgang", "submit", "--wait", job, seconds=300).out
    assert output.count("both stages are done") == 2
    assert cluster.get()["restarts"] == 1


def test_every_rank_restarts_where_a_replacement_needs_the_others_first(cluster, count):
    # The first stage passes only when both ranks are in it.
    stage = (
        "touch at.$SGANG_RANK; timeout 3 sh -c 'until [ -e at.0 -a -e at.1 ]; do sleep 0.1; done'"
    )
    job = cluster.write_job(
        roles=TWO,
        command=f"{stage} && sleep 0.5 && rm at.$SGANG_RANK && {count} 100",
        env={"SGANG_FAULTS": "2:step.reduced:40"},
    )
    output = cluster.run("sgang", "submit", "--wait", job).out
    assert output.count(" of 2: 499500") == 2
    assert "a replacement could not rejoin" in output
    assert cluster.get()["resumed_from"] >= 39


def test_a_bug_in_rank_zeros_logging_fails_the_job_though_the_steps_go_on(cluster, python):
    job = cluster.write_job(roles=TWO, command=[python, "declaring.py", "typo"], restart={"max": 1})
    output = cluster.run("sgang", "submit", "--wait", job, status=1, seconds=300).out
    assert "giving up after 2 errors of worker-0" in output
    assert "AttributeError" in cluster.get()["reason"]
