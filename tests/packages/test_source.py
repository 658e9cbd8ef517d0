"""Installing from a git URL and from a clone. Each builds what is committed, from the start."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness.packages import run_readme_job
from harness.paths import ROOT

PLAIN_PATH = {"PATH": "/usr/bin:/bin"}
# For pip's settings.
BUILDING = {"SGANG_BUILD": "", "HOME": os.environ["HOME"]}


def pip_install(workspace, env):
    workspace.run(sys.executable, "-m", "venv", "venv")
    install = ("venv/bin/pip", "install", "--verbose", "--no-cache-dir", f"git+file://{ROOT}")
    done = workspace.run(*install, env=BUILDING | env, seconds=3600)
    return done.out + done.err


def test_pip_builds_the_command_from_a_git_url(workspace):
    pip_install(workspace, {})
    run_readme_job(workspace, "venv/bin/sgang", PLAIN_PATH)
    program = "import sgang; sgang.init(); sgang.barrier(); print(sgang.size())"
    srun = ("srun", "--mpi=pmix", "-N2", workspace.path / "venv/bin/python", "-c", program)
    assert workspace.run("venv/bin/sgang", "sandbox", "--", *srun, env=PLAIN_PATH).out == "2\n2\n"


def test_pip_builds_the_package_alone_on_a_laptop(workspace):
    for name in ("libisal", "libsodium", "libxxhash"):
        found = workspace.run("pkg-config", "--variable=pcfiledir", name).out.strip()
        shutil.copy(Path(found) / f"{name}.pc", workspace.path)
    said = pip_install(workspace, {"PKG_CONFIG_LIBDIR": str(workspace.path)})
    assert "leaving out the sgang command, for lack of yaml-cpp\n" in said
    program = "import sgang; sgang.init(); sgang.barrier(); print(sgang.size())"
    assert workspace.run("venv/bin/python", "-c", program, env=PLAIN_PATH).out == "1\n"
    assert "built without the command" in workspace.run("venv/bin/sgang", status=1).err


@pytest.mark.parametrize("module_system", ["lmod"], indirect=True)
def test_a_clone_installs_as_the_manual_says(workspace, module_system):
    workspace.run("git", "clone", "--quiet", f"file://{ROOT}", "clone")
    scripts = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
    [steps] = [script for script in scripts if "cmake --install" in script]
    workspace.run("bash", "-ec", f"cd clone\n{steps}", seconds=3600)
    shutil.rmtree(workspace.path / "clone")
    script = f"{module_system}; module use ~/sgang/share/modulefiles; module load sgang; "
    sgang = workspace.run("bash", "-c", script + "command -v sgang", env=PLAIN_PATH).out.strip()
    assert sgang == f"{workspace.path}/sgang/bin/sgang"
    run_readme_job(workspace, sgang, PLAIN_PATH)
