import shlex
import subprocess

import pytest

from harness.cluster import Cluster
from harness.paths import ROOT
from harness.ranks import PROGRAM, take_reports
from harness.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def has_pmix(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("pmix"))
    listed = workspace.run("sgang", "sandbox", "--nodes", 1, "--", "srun", "--mpi=list")
    return "pmix" in listed.out + listed.err


@pytest.fixture(scope="session")
def pmix(has_pmix):
    """For tests that run `srun --mpi=pmix`, or `framework: mpi`, for which Open MPI 5 needs it."""
    if not has_pmix:
        pytest.skip("this Slurm was built without PMIx")


@pytest.fixture(scope="session")
def working_torchrun(tmp_path_factory):
    """For tests in which Debian's torchrun itself runs, and does not only become a worker."""
    store = "import torch.distributed as d; d.TCPStore('localhost', 0, 1, True)"
    workspace = Workspace(tmp_path_factory.mktemp("torchrun"))
    if "without libuv" in workspace.run("/usr/bin/python3", "-c", store, status=None).err:
        pytest.skip("this PyTorch was built without libuv, which its torchrun's store needs")


@pytest.fixture
def reports(tmp_path):
    """Writes report.py. Calling it gives what the ranks that ran it have reported."""
    (tmp_path / "report.py").write_text(PROGRAM)
    return lambda: take_reports(tmp_path)


@pytest.fixture
def no_locks(tmp_path):
    """The variables under which files have no locks."""
    library, source = tmp_path / "no_locks.so", ROOT / "tests/harness/no_locks.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture(params=["lmod", "environment-modules"])
def module_system(request):
    """A line of bash that defines `module`, and forgets any other."""
    forget = "unset -f module ml; unset BASH_ENV; export LMOD_IGNORE_CACHE=1"
    if request.param == "lmod":
        return f"{forget}; source /usr/share/lmod/lmod/init/bash"
    script = ROOT / "build/environment-modules/usr/lib/modulecmd.tcl"
    return f'{forget}; module() {{ eval "$(tclsh {shlex.quote(str(script))} bash "$@")"; }}'
