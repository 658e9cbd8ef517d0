"""The Python package: its wheel, a process alone, and job files."""

import json
import sys
import zipfile

import pytest

from harness.paths import BUILD, ROOT


def test_the_wheel_trains_alone_with_no_sgang_and_no_ucx(workspace, python):
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    build = ("wheel", "--no-build-isolation", "--no-index", "--wheel-dir=.", ROOT)
    workspace.run(*pip, *build, env={"SGANG_BUILD": str(BUILD)})
    (wheel,) = workspace.path.glob("sgang-*-py3-none-linux_*.whl")
    assert "sgang/py.typed" in zipfile.ZipFile(wheel).namelist()
    workspace.run(*pip, "install", "--no-index", "--target=site", wheel)

    command = workspace.run("site/bin/sgang", "new", env={"PYTHONPATH": "site"})
    assert "fashion-mnist" in command.out

    libraries = workspace.path / "site/sgang/lib"
    dynamic = workspace.run("readelf", "--dynamic", libraries / "libsgang.so.1").out
    assert all(f"[lib{name}.so" in dynamic for name in ("ucp", "uct", "ucs", "ucm"))
    assert all(dynamic.partition("runpath: [")[2].partition("]")[0].split(":"))
    (libraries / "libsgang.so.1").unlink()
    for line in workspace.run("ldd", libraries / "libsgang_alone.so.1").out.splitlines():
        system = ("linux-vdso", "ld-linux", "libc.", "libm.", "libgcc_s", "libstdc++")
        assert str(libraries) in line or any(name in line for name in system)
    env = {"PYTHONPATH": "site", "PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
    assert "\nOK" in workspace.run(python, "alone.py", env=env).err
    assert workspace.saved_steps("stopped") == [4]


LAZY_IMPORT = """
import sys

def loaded():
    return "torch" in sys.modules, "libsgang" in open("/proc/self/maps").read()

import sgang
assert (sgang.local_rank(), sgang.local_size(), sgang.is_initialized()) == (0, 1, False)
assert set(sgang.__all__) <= set(dir(sgang)) and not hasattr(sgang, "Ran")
assert loaded() == (False, False)

path, sys.path = sys.path, []  # as if PyTorch were not installed
sgang.init()
sgang.barrier()
assert (sgang.rank(), sgang.size(), sgang.cross_rank(), sgang.cross_size()) == (0, 1, 0, 1)
sgang.shutdown()
sys.path = path
assert loaded() == (False, True)

assert all(hasattr(sgang, name) for name in sgang.__all__)
assert loaded() == (True, True)
"""

SIGNALLED_WORKER = """
import multiprocessing, os
import {}, {}

batches = iter(torch.utils.data.DataLoader(range(80), 4, num_workers=1))
next(batches)
# From another process, as Slurm does.
os.system(f"kill -s TERM {{multiprocessing.active_children()[0].pid}}")
assert len(list(batches)) == 19
"""


def test_pytorch_and_the_library_are_loaded_only_when_needed(workspace, python, package):
    workspace.run(python, "-c", LAZY_IMPORT, env=package | {"SGANG_CHECKPOINT_DIR": "job.ckpt"})


@pytest.mark.parametrize("imports", [("sgang", "torch"), ("torch", "sgang")], ids="-".join)
def test_importing_the_package_in_a_job_shields_loaders(workspace, python, package, imports):
    env = package | {"SGANG_CHECKPOINT_DIR": "job.ckpt"}
    workspace.run(python, "-c", SIGNALLED_WORKER.format(*imports), env=env)


def render(workspace, **sections):
    job = workspace.write_job(command="python3 train.py", **sections)
    return json.loads(workspace.run("sgang", "render", "--json", job).out)["job"]


@pytest.mark.parametrize(
    "sections",
    [
        {"checkpoint": {"every": 5}},
        {"checkpoint": {"keep": 5}},
        {"reproducible": False},
        {"roles": {"worker": {"replicas": {"min": 1, "max": 2}}}},
    ],
)
def test_these_keys_make_a_command_take_steps(workspace, sections):
    assert render(workspace, **sections)["reproducible"] is False
    assert "reproducible" not in render(workspace, checkpoint={"dir": "here"})


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"roles": {"worker": {"replicas": 3}}, "shards": 2}, "3 replicas are more than shards"),
        ({"roles": {"a": {}, "b": {}}}, "has one role"),
        ({"launch": "per-node"}, "needs launch: per-rank"),
        ({"restart": {"signal": "USR1"}}, "needs no signal"),
        ({"command": None, "train": {"data": "d"}}, "did you mean train.reproducible?"),
    ],
)
def test_what_such_a_job_cannot_have_is_refused(workspace, sections, cause):
    job = workspace.write_job(**{"command": "x", "reproducible": True} | sections)
    error = workspace.run("sgang", "validate", job, status=2).err
    assert error.startswith("job.yaml:")
    assert cause in error
