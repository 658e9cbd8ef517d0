"""What is installed and packaged, used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jsonschema
import pytest
import yaml

from harness.paths import BUILD, ROOT
from harness.workspace import Workspace

PLAIN_PATH = {"PATH": "/usr/bin:/bin"}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packages")
    subprocess.run([ROOT / "tools/package.sh", BUILD, directory], check=True)
    return directory


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("installed") / "a prefix"
    subprocess.run(["cmake", "--install", BUILD, "--prefix", path], check=True)
    return path


@pytest.fixture
def outside():
    with tempfile.TemporaryDirectory() as directory:
        yield Workspace(Path(directory))


def run_main_job(workspace, module_system, prefix, steps):
    script = f"""{module_system}; set -e
        module use "$0/share/modulefiles"
        module load sgang
        [ "$(command -v sgang)" = "$0/bin/sgang" ]
        sgang new fashion-mnist
        sgang sandbox --nodes 2 -- sgang submit --wait fashion-mnist.yaml --set train.steps={steps}
        module unload sgang
        hash -r
        ! command -v sgang"""
    workspace.run("bash", "-c", script, prefix, env=PLAIN_PATH | {"LMOD_IGNORE_CACHE": "1"})
    assert workspace.get("fashion-mnist")["metrics"]["accuracy"] > 0.6


def test_the_tarball_runs_the_main_job_wherever_it_is_unpacked(packages, outside, module_system):
    [tarball] = packages.glob("*.tar.gz")
    outside.run("tar", "xf", tarball)
    run_main_job(outside, module_system, outside.path / tarball.name.removesuffix(".tar.gz"), 30)


def test_the_debs_run_the_main_job_and_the_plugin_has_its_own(packages, outside, module_system):
    [main], [plugin] = packages.glob("sgang_*.deb"), packages.glob("sgang-spank-plugin_*.deb")
    assert "libucx0" in outside.run("dpkg-deb", "--field", main, "Depends").out
    assert "sgang (= " in outside.run("dpkg-deb", "--field", plugin, "Depends").out
    outside.run("dpkg-deb", "--extract", main, "root")
    usr = outside.path / "root/usr"
    assert not list(usr.rglob("spank*.so"))
    run_main_job(outside, module_system, usr, 30)
    outside.run("dpkg-deb", "--extract", plugin, "root")
    assert (
        "\noptional /usr/lib/sgang/spank_sgang.so\n"
        in (usr / "share/sgang/plugstack.conf").read_text()
    )
    through_plugin = ("srun", "--sgang-framework=pytorch", "printenv", "RANK")
    assert outside.run(usr / "bin/sgang", "sandbox", "--", *through_plugin).out == "0\n"


def test_a_modulefile_that_is_copied_elsewhere_knows_its_prefix(prefix, outside, module_system):
    shutil.copytree(prefix / "share/modulefiles", outside.path / "a/b")
    script = f"{module_system}; module use $PWD/a/b; module load sgang; command -v sgang"
    assert outside.run("bash", "-c", script, env=PLAIN_PATH).out == f"{prefix}/bin/sgang\n"


def test_the_module_has_help(prefix, outside, module_system):
    script = f'{module_system}; module use "$0/share/modulefiles"; module help sgang 2>&1'
    assert "`sgang submit`" in outside.run("bash", "-c", script, prefix, env=PLAIN_PATH).out


def test_a_site_file_under_the_prefix_is_read(prefix, outside):
    (prefix / "etc/sgang").mkdir(parents=True)
    (prefix / "etc/sgang/site.yaml").write_text("slurm: {account: lab}\n")
    script = outside.run(prefix / "bin/sgang", "render", outside.write_job(command="true")).out
    shutil.rmtree(prefix / "etc")
    assert "#SBATCH --account=lab\n" in script


def test_the_man_page_and_the_completion_know_every_command(prefix, outside):
    commands = re.findall(
        r"^  ([a-z]+) ", outside.run("sgang", "--help").out.split("\nTry")[0], re.M
    )
    page = outside.run(
        "man",
        "--warnings",
        "sgang",
        env={"PATH": f"{prefix}/bin:/usr/bin", "MANPATH": f"{prefix}/share/man"},
    )
    assert len(commands) > 10
    assert page.err == ""
    assert [
        name for name in commands if not re.search(rf"(^ +|, ){name}[ ,]", page.out, re.M)
    ] == []

    def complete(*words):
        script = 'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _sgang "$1"; '
        script += 'echo "${COMPREPLY[@]}"'
        completion = prefix / "share/bash-completion/completions/sgang"
        return outside.run("bash", "-c", script, completion, "sgang", *words).out.split()

    (outside.path / "home/jobs/mine").mkdir(parents=True)
    assert complete("") == commands
    assert complete("submit", "--w") == ["--wait"]
    assert complete("run", "--framework", "=", "j") == ["jax"]
    assert complete("checkpoint", "v") == ["verify"]
    assert complete("new", "ten") == ["tensorflow"]
    assert complete("logs", "") == ["mine"]


def test_the_schema_takes_every_template_and_example_and_no_misspelt_key(prefix, outside):
    schema = json.loads((prefix / "share/sgang/job.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    texts = [path.read_text() for path in (prefix / "share/sgang/job-templates").glob("*.yaml")]
    for page in (ROOT / "docs").glob("*.md"):
        texts += re.findall(r"```yaml\n(name:.*?)```", page.read_text(), re.DOTALL)
    assert len(texts) >= 10
    for text in texts:
        rendered = json.loads(
            outside.run("sgang", "render", "--json", "/dev/stdin", stdin=text).out
        )
        for job in (yaml.safe_load(text), rendered["job"]):
            jsonschema.validate(job, schema)
    for wrong in ({"comand": "x"}, {"roles": {"w": {"replica": 1}}}, {"env": "x"}, {"launch": []}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"name": "a", **wrong}, schema)


def test_new_lists_the_templates_and_overwrites_nothing(outside):
    assert "horovod" in outside.run("sgang", "new").out
    assert 'did you mean "pytorch"' in outside.run("sgang", "new", "pytroch", status=2).err
    outside.run("sgang", "new", "pytorch", "d")
    (outside.path / "d/pytorch_train.py").write_text("mine")
    assert "exists already" in outside.run("sgang", "new", "sbatch-run", "d", status=2).err
    assert sorted(os.listdir(outside.path / "d")) == ["pytorch.yaml", "pytorch_train.py"]
    assert (outside.path / "d/pytorch_train.py").read_text() == "mine"


def test_a_part_whose_library_is_missing_is_left_out_with_one_line(outside):
    hidden = outside.path / "pkgconfig"
    hidden.mkdir()
    for name in ("libisal", "libsodium", "libxxhash", "yaml-cpp"):
        folder = outside.run("pkg-config", "--variable=pcfiledir", name).out.strip()
        shutil.copy(Path(folder) / f"{name}.pc", hidden)
    options = ("-DSGANG_CUDA=OFF", "-DSLURM_INCLUDE_DIR=", "-Dhttplib_INCLUDE_DIR=")
    configure = ("cmake", "-S", ROOT, "-B", "tree", "-GNinja", *options)
    said = outside.run(*configure, env={"PKG_CONFIG_LIBDIR": str(hidden)}).err
    left_out = dict(re.findall(r"^sgang: leaving out (.*), for lack of (.*)", said, re.M))
    assert left_out["the engine"] == left_out["the tests"] == "UCX 1.13, PMIx, ICU"
    assert left_out["the dashboard"] == "cpp-httplib"
    assert left_out["the SPANK plugin"] == "Slurm's headers"
    assert left_out["the Open MPI back end"] == "Open MPI's headers"
    steps = outside.run("ninja", "-C", "tree", "-t", "commands").out
    programs = set(re.findall(r"-o (?:bin|lib|libexec)/(\S+)", steps))
    assert programs == {"sgang", "libsgang_alone.so.1"}


def test_the_command_names_a_part_that_was_left_out(outside):
    (outside.path / "bin").mkdir()
    shutil.copy(BUILD / "bin/sgang", outside.path / "bin")
    job = outside.write_train_job()
    for part, *words in (("engine", "submit", job), ("engine", "engine", job), ("dashboard",) * 2):
        assert f"built without the {part}" in outside.run("bin/sgang", *words, status=2).err


def test_the_plugins_script_says_what_is_wrong(prefix, outside):
    build = prefix / "share/sgang/spank-plugin/build.sh"
    said = outside.run(build, "--slurm", "none", status=2).err
    assert f"no {outside.path}/none/include/slurm/spank.h" in said
    assert "there is no none++" in outside.run(build, env={"CXX": "none++"}, status=2).err
    assert "--output needs a value" in outside.run(build, "--output", status=2).err
