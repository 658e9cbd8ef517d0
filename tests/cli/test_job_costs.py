"""Reading a job takes work in proportion to its size. The work is counted, and not timed."""

import json
import subprocess
from pathlib import Path

import pytest

from harness.manifests import job, manifest, pods, variables, volume_and_claim, write


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    library = tmp_path_factory.mktemp("counter") / "count_work.so"
    source = Path(__file__).with_name("count_work.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-fno-builtin", "-o", library, source], check=True)
    return library


def native(**keys):
    return [{"name": "job", **keys}]


def worker(**fields):
    return job("PyTorchJob", {"Worker": pods(**{"command": ["t"], **fields})})


def settings(count, size=1):
    return manifest("ConfigMap", "c", data={f"K{i:04}": "x" * size for i in range(count)})


def mounted_one_by_one(count):
    mounts = [{"name": "v", "mountPath": f"/c/{i:04}", "subPath": f"K{i:04}"} for i in range(count)]
    volume = {"name": "v", "configMap": {"name": "c"}}
    return [worker(volumeMounts=mounts, pod={"volumes": [volume]}), settings(count, 100)]


def from_config_map(count):
    sources = [{"prefix": f"P{i:02}", "configMapRef": {"name": "c"}} for i in range(count // 10)]
    return [worker(envFrom=sources), settings(100)]


def launcher_with_variables(count):
    env = variables(**{f"V{i:04}": "1" for i in range(count * 4)})
    line = "mpirun t" + " $V0001" * count
    return [
        job("MPIJob", {"Launcher": pods(command=["sh", "-c", line], env=env), "Worker": pods(2)})
    ]


SIZED = {
    "script": lambda n: native(command="train --seed 1 | tee -a log\n" * n * 2),
    "launchers": lambda n: native(
        command="case $A in\n" + "a) cd a; mpirun -np 2 t;;\n" * n + "esac"
    ),
    "env": lambda n: native(command="t", env={f"V{i:04}": "$HOME" for i in range(n * 4)}),
    "volumes": lambda n: native(command="t", volumes=[f"/tmp:/m/{i:04}" for i in range(n)]),
    "roles": lambda n: native(
        command="echo a\n" * n, roles={f"r{i:04}": {"env": {"A": "1"}} for i in range(n // 2)}
    ),
    "unclosed": lambda n: [worker(args=["$(" * n * 40])],
    "mounts": mounted_one_by_one,
    "envFrom": from_config_map,
    "launcher-env": launcher_with_variables,
    "documents": lambda n: [
        worker(),
        *(
            one
            for i in range(n // 4)
            for one in volume_and_claim(f"v{i:04}", hostPath={"path": "/"})
        ),
    ],
}


@pytest.mark.parametrize("kind", SIZED)
def test_ten_times_the_size_is_about_ten_times_the_work(workspace, counter, kind):
    def cost(size):
        file = write(workspace, *(json.dumps(document) for document in SIZED[kind](size)))
        result = workspace.run("sgang", "render", file, env={"LD_PRELOAD": str(counter)})
        return int(result.err.rsplit("work: ", 1)[1]), len(result.out)

    (work, printed), (more_work, more_printed) = cost(50), cost(500)
    assert more_work < 13 * work
    assert more_printed < 13 * printed


def test_files_that_are_mounted_over_and_over_meet_a_limit(workspace):
    mounts = [{"name": "v", "mountPath": f"/c/{i}"} for i in range(100)]
    main = worker(volumeMounts=mounts, pod={"volumes": [{"name": "v", "configMap": {"name": "c"}}]})
    file = write(workspace, main, settings(10, 10_000))
    assert "past the limit of 2 MiB" in workspace.run("sgang", "render", file, status=2).err
