"""The C API, as a C program meets it after `cmake --install`."""

import re
from pathlib import Path

from harness.paths import BUILD


def test_a_c_program_builds_runs_anywhere_and_survives_a_death(cluster):
    prefix = cluster.path / "prefix"
    cluster.run("cmake", "--install", BUILD, "--prefix", prefix, "--component", "main")
    source = cluster.path / "source"
    source.mkdir()
    for path in (Path(__file__).parent / "c").iterdir():
        (source / path.name).write_bytes(path.read_bytes())
    cluster.run("cmake", "-S", source, "-B", "out", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    cluster.run("cmake", "--build", "out")

    headers = "".join(
        (prefix / "include/sgang" / name).read_text() for name in ("sgang.h", "named.h")
    )
    declared = set(re.findall(r"\b(sgang_\w+)\([^*]", headers))
    symbols = cluster.run("nm", "--dynamic", "--defined-only", prefix / "lib/libsgang.so").out
    assert set(re.findall(r" [TWVBD] (\S+)", symbols)) == {f"{name}@@SGANG_1" for name in declared}

    assert cluster.run("out/count", 3).out == "rank 0 of 1: 435\n"
    assert "rank 2 of 3: 435" in cluster.run("srun", "-n3", "--mpi=pmix", "out/count", 3).out
    lost = cluster.run("srun", "-n2", "--mpi=none", "out/count", 3, status=1)
    assert "cannot find the others" in lost.err

    job = cluster.write_job(
        roles={"worker": {"replicas": 3}},
        command=["out/count", "100"],
        checkpoint={"dir": "job.ckpt", "every": 30},
        env={"SGANG_FAULTS": "2:step.reduced:40"},
    )
    assert cluster.run("sgang", "submit", "--wait", job).out.count(" of 3: 499500") == 3
    assert "injected fault" in cluster.logs()
    assert cluster.get()["resumed_from"] is None
    assert cluster.saved_steps() == [60, 90, 100]


def test_a_command_that_never_takes_a_step_is_an_ordinary_one(cluster):
    sections = {"roles": {"worker": {"replicas": 2}}, "checkpoint": {"every": 1}}
    cluster.run("sgang", "submit", "--wait", cluster.write_job(command="true", **sections))
    failing = cluster.write_job(command="exit 3", restart={"max": 0}, **sections)
    cluster.run("sgang", "submit", "--wait", failing, status=3)
