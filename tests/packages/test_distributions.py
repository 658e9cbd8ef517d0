"""The tarball and the wheel in bootstrapped releases of Debian, as an ordinary user there."""

import os
import shutil
from pathlib import Path

import pytest

from harness.packages import LOG_LIBRARIES, libraries_used, run_readme_job, tarball, wheel
from harness.paths import ROOT
from harness.workspace import Workspace

HOME = "/home/tester"
# Debian 11's UCX is 1.10.
UCX = {"11": "bundled", "13": "site's", "testing": "site's"}
BUNDLED = {"SGANG_UCX": "bundled", "SGANG_PMIX": "bundled"}
# A UCX that was tried and passed over must leave none of its handlers.
PROGRAM = """
import re, signal, sgang
sgang.init()
sgang.barrier()
caught = int(re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1], 16)
assert not any(caught >> (number - 1) & 1 for number in (signal.SIGHUP, signal.SIGSEGV))
print(sgang.rank(), sgang.size())
"""


class Distribution(Workspace):
    """Its commands see the workspace as their home, and nothing else of this machine."""

    def __init__(self, path, name):
        super().__init__(path)
        self.name = name
        os.chown(path, 1000, 1000)

    def execute(self, argv, env, stdin, seconds):
        folder = Path(os.environ["SGANG_ENVIRONMENTS"]) / f"debian-{self.name}"
        enter = [str(ROOT / "tools/in-folder.sh"), str(folder), f"{self.path}:{HOME}:rw", "--"]
        variables = [f"{name}={value}" for name, value in env.items()]
        return super().execute([*enter, *variables, *argv], {}, stdin, seconds)

    def unpack(self, name):
        shutil.copy(tarball(), self.path)
        self.run("mkdir", name)
        self.run("tar", "xf", tarball().name, "--strip-components=1", "--directory", name)
        return f"{HOME}/{name}"


@pytest.fixture(params=os.environ["SGANG_DISTRIBUTIONS"].split())
def debian(request, tmp_path):
    yield Distribution(tmp_path, request.param)
    shutil.rmtree(tmp_path)


def test_the_tarball_runs_the_readmes_job_on_the_sites_libraries_where_they_fit(debian):
    output = run_readme_job(debian, debian.unpack("my programs") + "/bin/sgang", LOG_LIBRARIES)
    assert libraries_used(output) == {(UCX[debian.name], "UCX"), ("site's", "PMIx")}
    assert ("is 1.10.0, and sgang needs 1.13" in output) == (debian.name == "11")


def test_the_wheel_runs_the_readmes_job_on_the_bundled_libraries(debian):
    shutil.copy(wheel(), debian.path)
    debian.run("python3", "-m", "venv", "venv")
    debian.run("venv/bin/pip", "install", "--no-index", wheel().name)
    output = run_readme_job(debian, "venv/bin/sgang", LOG_LIBRARIES | BUNDLED)
    assert libraries_used(output) == {("bundled", "UCX"), ("bundled", "PMIx")}

    # Debian testing builds Slurm without PMIx.
    launcher = (
        ("sgang", "run", "--framework=pytorch")
        if debian.name == "testing"
        else ("srun", "--mpi=pmix")
    )
    command = (*launcher, "-N2", f"{HOME}/venv/bin/python", "-c", PROGRAM)
    for env in ({}, BUNDLED):
        ranks = debian.run("venv/bin/sgang", "sandbox", "--", *command, env=env)
        assert (sorted(ranks.out.splitlines()), ranks.err) == (["0 2", "1 2"], "")


def test_the_bundled_ucx_loads_its_verbs_module_on_the_sites_drivers(debian):
    prefix = debian.unpack("sgang")
    debian.write_train_job()
    env = BUNDLED | {"LD_DEBUG": "files", "LD_BIND_NOW": "1"}
    probe = debian.run(f"{prefix}/bin/sgang", "engine", "job.yaml", env=env)
    assert "/ucx/libuct_ib.so.0\n" in "".join(
        line for line in probe.err.splitlines(keepends=True) if "calling init" in line
    )
    assert "calling init: /usr/lib/x86_64-linux-gnu/libibverbs.so.1" in probe.err.replace(
        "init: /lib/", "init: /usr/lib/"
    )


def test_an_admin_builds_the_plugin_alone(debian):
    prefix = debian.unpack("sgang")
    line = debian.run(f"{prefix}/share/sgang/spank-plugin/build.sh").out
    assert line == f"optional {prefix}/lib/sgang/spank_sgang.so\n"
    sandbox = (f"{prefix}/bin/sgang", "sandbox", "--")
    ranks = debian.run(*sandbox, "srun", "-N2", "--sgang-framework=pytorch", "printenv", "RANK")
    assert sorted(ranks.out.split()) == ["0", "1"]
    refused = debian.run(*sandbox, "sbatch", "--sgang-job=none.yaml", "--wrap=true", status=1)
    assert "none.yaml" in refused.err
