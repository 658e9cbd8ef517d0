"""The portable tarball on this machine, and the check that holds it to older ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.packages import LOG_LIBRARIES, libraries_used, tarball, wheel
from harness.paths import ROOT

ENVIRONMENTS = Path(os.environ["SGANG_ENVIRONMENTS"])
CHECK = (sys.executable, ROOT / "tools/check_portable.py")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "my programs"
    path.mkdir()
    subprocess.run(["tar", "xf", tarball(), "--strip-components=1", "-C", path], check=True)
    return path


def compile_library(workspace, name, source):
    (workspace.path / name).parent.mkdir(exist_ok=True)
    workspace.run("gcc", "-shared", "-fPIC", "-o", name, "-xc", "-", stdin=source)


def train(workspace, prefix, status=0, **env):
    command = (prefix / "bin/sgang", "engine", "--fresh", workspace.write_train_job())
    return workspace.run(*command, env=LOG_LIBRARIES | env, status=status).err


def test_its_modulefiles_need_no_edit(workspace, prefix, module_system):
    script = f'{module_system}; module use "$0/share/modulefiles"; module load sgang; '
    script += "command -v sgang; sgang --version; echo ${LD_LIBRARY_PATH-unset}"
    del workspace.env["PATH"]
    workspace.env.pop("LD_LIBRARY_PATH", None)
    lines = workspace.run("bash", "-c", script, prefix, env={"PATH": "/usr/bin"}).out.splitlines()
    assert (lines[0], lines[1][:6], lines[2]) == (f"{prefix}/bin/sgang", "sgang ", "unset")


def test_each_variable_chooses_its_library(workspace, prefix):
    assert libraries_used(train(workspace, prefix)) == {("site's", "UCX"), ("site's", "PMIx")}
    used = libraries_used(train(workspace, prefix, SGANG_UCX="bundled"))
    assert used == {("bundled", "UCX"), ("site's", "PMIx")}
    used = libraries_used(train(workspace, prefix, SGANG_PMIX="bundled"))
    assert used == {("site's", "UCX"), ("bundled", "PMIx")}
    said = train(workspace, prefix, status=2, SGANG_UCX="ours")
    assert 'SGANG_UCX must be auto, site or bundled, not "ours"' in said


def test_the_bundled_ucx_reads_the_sites_settings(workspace, prefix):
    script = 'mount -t tmpfs etc /etc; mkdir /etc/ucx; cat >/etc/ucx/ucx.conf; exec "$@"'
    engine = (prefix / "bin/sgang", "engine", workspace.write_train_job())
    workspace.run(
        *("unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", *engine),
        env={"SGANG_UCX": "bundled"},
        stdin="UCX_LOG_LEVEL=debug\nUCX_LOG_FILE=ucx.log\n",
    )
    assert "UCX  DEBUG" in (workspace.path / "ucx.log").read_text()


def test_the_bundled_pmix_is_quiet_where_slurm_offers_munge(workspace, prefix):
    sgang = prefix / "bin/sgang"
    srun = (sgang, "sandbox", "--nodes=2", "--", "srun", "-N2", "--mpi=pmix", "env")
    rank = ("PMIX_SECURITY_MODE=munge,native", sgang, "engine", workspace.write_train_job())
    done = workspace.run(*srun, *rank, env=LOG_LIBRARIES | {"SGANG_PMIX": "bundled"})
    assert ("bundled", "PMIx") in libraries_used(done.err)
    assert "munge" not in done.out + done.err


@pytest.mark.parametrize(
    ("minor", "cause"), [(12, "is 1.12.0, and sgang needs 1.13"), (30, "has no ucp_")]
)
def test_a_sites_ucx_that_does_not_fit_is_passed_over(workspace, prefix, minor, cause):
    source = f"void ucp_get_version(int* a, int* b, int* c) {{ *a = 1; *b = {minor}; *c = 0; }}"
    compile_library(workspace, "module/libucp.so.0", source)
    module = {"LD_LIBRARY_PATH": str(workspace.path / "module")}
    said = train(workspace, prefix, **module)
    assert ("bundled", "UCX") in libraries_used(said)
    assert f"module/libucp.so.0 {cause}" in said
    assert cause in train(workspace, prefix, status=2, SGANG_UCX="site", **module)


def test_a_modules_old_libraries_do_not_displace_the_bundled(workspace, prefix):
    for name in ("stdc++.so.6", "gomp.so.1", "dnnl.so.3", "yaml-cpp.so.0.8", "xxhash.so.0"):
        compile_library(workspace, f"module/lib{name}", "")
    train(workspace, prefix, LD_LIBRARY_PATH=str(workspace.path / "module"))


LOADED = """
import ctypes, os, sgang
sgang.init()
sgang.barrier()
assert not hasattr(ctypes.CDLL(None), "ucp_init_version")
for name in ("z.so.1", "xxhash.so.0", "hwloc.so.15", "stdc++.so.6"):
    try:
        ctypes.CDLL("lib" + name)
    except OSError:
        raise SystemExit("this machine has no lib" + name)
print(open("/proc/self/maps").read())
os.system("env")
"""


def test_a_users_python_keeps_its_own_libraries(workspace, prefix):
    job = workspace.write_job(
        command=["/usr/bin/python3", "-c", LOADED],
        roles={"worker": {"replicas": 2}},
        env={"SGANG_UCX": "bundled", "SGANG_PMIX": "bundled"},
    )
    workspace.env.pop("LD_LIBRARY_PATH", None)
    output = workspace.run(prefix / "bin/sgang", "sandbox", "--", "sgang", "submit", "--wait", job)
    lines = output.out.splitlines()
    ours = {Path(line).name for line in lines if "/lib/sgang/bundled/" in line}
    assert {"libucp-sgang.so.0", "libhwloc-sgang.so.15"} <= ours
    assert {name for name in ours if "-sgang." not in name} <= {"libuct_ib.so.0", "libuct_cma.so.0"}
    assert any("/usr/lib/x86_64-linux-gnu/libhwloc.so.15" in line for line in lines)
    assert "LD_LIBRARY_PATH=" not in output.out


def test_a_model_that_the_sites_compiler_builds_runs_in_the_engine(workspace, prefix):
    sgang = prefix / "bin/sgang"
    shutil.copytree(prefix / "share/sgang/model-template", workspace.path, dirs_exist_ok=True)
    workspace.run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    workspace.run("cmake", "--build", "build")
    workspace.run(sgang, "engine", workspace.write_train_job(train={"model": "build/model.so"}))


def test_the_plugin_builds_with_gcc_8(workspace, prefix):
    """Rocky 8's compiler."""
    (workspace.path / "slurm/include").mkdir(parents=True)
    (workspace.path / "slurm/include/slurm").symlink_to("/usr/include/slurm")
    shutil.copytree(prefix, workspace.path / "sgang", symlinks=True)
    env = {"CXX": str(ENVIRONMENTS / "gcc-8/bin/x86_64-conda-linux-gnu-g++")}
    workspace.run("sgang/share/sgang/spank-plugin/build.sh", "--slurm", "slurm", env=env)
    srun = ("srun", "--sgang-framework=pytorch", "printenv", "RANK")
    assert workspace.run("sgang/bin/sgang", "sandbox", "--", *srun).out == "0\n"


def test_it_has_the_licences_of_what_it_carries(prefix):
    folders = {path.name for path in (prefix / "share/doc/sgang/licenses").iterdir()}
    for name in (
        "ucx",
        "libpmix",
        "onednn",
        "icu",
        "libstdcxx",
        "libgomp",
        "libcsv",
        "fmt",
        "libhwloc",
    ):
        assert any(folder.startswith(name) for folder in folders), name


def test_the_check_passes_both_packages_and_fails_what_is_built_here(workspace):
    workspace.run(*CHECK, tarball(), wheel())
    (workspace.path / "tree").mkdir()
    source = "#include <zlib.h>\nint main() { return zlibVersion() == 0; }"
    workspace.run("gcc", "-xc", "-", "-otree/program", "-lz", "-Wl,-rpath,/opt", stdin=source)
    compile_library(workspace, "tree/libibverbs.so.1", "")
    workspace.run("tar", "czf", "native.tar.gz", "tree")
    said = workspace.run(*CHECK, "native.tar.gz", status=1).err
    assert "program needs GLIBC_2.34" in said
    assert "program needs libz.so.1, which is not bundled" in said
    assert "program looks for libraries in /opt" in said
    assert "libibverbs.so.1 must be the site's own" in said
