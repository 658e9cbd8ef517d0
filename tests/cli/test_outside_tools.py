"""What sgang asks of git, rsync, enroot and srun before a job's ranks start."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.idle_slurm import pretend_slurm
from harness.paths import SGANG
from harness.servers import files_holding, spy_on

DIGEST = "sha256:" + "ab" * 32


@pytest.fixture
def workspace(workspace):
    pretend_slurm(workspace)
    settings = "[user]\nname = a\nemail = a@localhost\n[protocol]\nallow = always\n"
    workspace.write_program(".gitconfig", settings)
    workspace.env |= {"no_proxy": "127.0.0.1", "GIT_CONFIG_NOSYSTEM": "1"}
    return workspace


def newest_snapshot(workspace):
    record = Path(workspace.get()["record"])
    root = Path(json.loads((record / "job.json").read_text())["snapshot"])
    assert root.stat().st_mode & 0o077 == 0
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


def submit(workspace, status=0, env=None, **job):
    file = workspace.write_job(command="true", **job)
    return workspace.run("sgang", "submit", file, status=status, env=env).err


def test_a_pull_request_is_fetched_and_no_submodule_keeps_its_git_file(workspace):
    history = """git init -q part; (cd part; echo p >p; git add p; git commit -qm p)
        git init -q src; cd src; git submodule -q add ../part; git commit -qm main
        echo proposed >a; git add a; git commit -qm a; git update-ref refs/pull/7/head HEAD
        git rev-parse HEAD; git reset -q --hard HEAD~"""
    commit = workspace.run("bash", "-ec", history).out.strip()
    url = f"file://{workspace.path}/src"
    for ref in ("pull/7/head", commit):
        submit(workspace, code={"git": url, "ref": ref})
        taken = newest_snapshot(workspace)
        assert (sorted(taken), taken["a"]) == ([".gitmodules", "a", "part/p"], "proposed\n")
    assert "pull/8/head" in submit(workspace, 2, code={"git": url, "ref": "pull/8/head"})


def test_files_in_git_lfs_are_fetched_or_the_job_is_refused(workspace):
    history = """git init -q part; cd part; git lfs install --local; git lfs track '*.bin'
        head -c 2000000 /dev/zero | tr '\\0' w >w.bin; git add .; git commit -qm w
        git show HEAD:w.bin >../pointer; git init -q ../src; cd ../src; cp ../pointer .
        git submodule -q add ../part; git add .; git commit -qm main"""
    workspace.run("bash", "-ec", history)
    code = {"git": f"file://{workspace.path}/src"}
    submit(workspace, code=code)
    taken = newest_snapshot(workspace)
    assert taken["part/w.bin"] == "w" * 2000000
    assert taken["pointer"].startswith("version ")
    assert 'Git LFS, such as "part/w.bin"' in submit(workspace, 2, code=code | {"max_size": "1M"})

    workspace.write_program("without/git-lfs", "#!/bin/sh\nexit 127\n")
    without = workspace.path_with("without")
    assert "git-lfs is not installed" in submit(workspace, 2, without, code=code)
    submit(workspace, env=without | {"GIT_LFS_SKIP_SMUDGE": "1"}, code=code)
    assert newest_snapshot(workspace)["part/w.bin"] == taken["pointer"]


def test_a_login_in_a_variables_url_reaches_no_command_line(workspace):
    env = spy_on(workspace, "git") | {"REPO": "http://me:hunter2@127.0.0.1:9/a.git"}
    assert "hunter2" not in submit(workspace, 2, env, code={"git": "${REPO}"})
    assert "http://127.0.0.1:9/a.git" in (workspace.path / "calls.txt").read_text()
    assert files_holding("hunter2", workspace.path) == []


def test_rsync_takes_arenas_source_as_it_is_typed(workspace):
    workspace.write_program("src/proj/a.py", "a")
    places = {"src/proj": "proj/a.py", "src/proj/": "a.py", "src/proj/a.py": "a.py"}
    for source, place in places.items():
        line = ("sgang", "submit", "tfjob", "--name=job", "--sync-mode=rsync")
        workspace.run(*line, f"--sync-source={workspace.path}/{source}", "true")
        assert newest_snapshot(workspace) == {place: "a"}
    for source in ("src/proj", "src/proj/a.py"):
        submit(workspace, code={"rsync": source})
        assert newest_snapshot(workspace) == {"a.py": "a"}


def fetch_with_enroot(workspace, **image):
    """The name that enroot is asked to import, and the hosts that it has a login for."""
    script = 'echo "$4" >asked; cut -d" " -f2 "$ENROOT_CONFIG_PATH/.credentials" >>asked; :>"$3"'
    workspace.write_program("slurm/enroot", f"#!/bin/sh\n{script}\n")
    env = {"SGANG_TMPDIR": str(workspace.path / "node/tmp"), "WHO": "me", "WORD": "hunter2"}
    submit(workspace, env=env, image={"runtime": "pyxis", **image})
    record = Path(workspace.get()["record"])
    workspace.run("sgang", "stage-in", record, env=env)
    assert (record / "images").stat().st_mode & 0o077 == 0
    assert files_holding("hunter2", workspace.path) == []
    return (workspace.path / "asked").read_text().split()


def test_enroot_gets_a_digest_as_every_release_reads_it(workspace):
    names = {
        f"ubuntu@{DIGEST}": "ubuntu",
        f"docker.io/library/ubuntu:24.04@{DIGEST}": "library/ubuntu",
        f"example.org:5000/lab/a@{DIGEST}": "example.org:5000#lab/a",
        f"example.org#a:1@{DIGEST}": "example.org#a",
    }
    for uri, name in names.items():
        assert fetch_with_enroot(workspace, uri=uri) == [f"docker://{name}:{DIGEST}"]


class Registry(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Bearer realm="https://Tokens.test:8/a",service="b"')
        self.end_headers()


def test_enroot_has_the_login_for_the_host_that_gives_tokens(workspace):
    login = {"username": "${WHO}", "password": "${WORD}"}
    hub = fetch_with_enroot(workspace, uri="lab/a:1", **login)
    assert hub[1:] == ["registry-1.docker.io", "auth.docker.io"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        asked = fetch_with_enroot(workspace, uri=f"127.0.0.1:{server.server_port}/a:1", **login)
        server.shutdown()
    assert asked[1:] == ["127.0.0.1", "tokens.test"]


def test_more_roles_and_volumes_start_no_more_programs(workspace):
    pyxis = "echo '  --container-image=IMAGE'"
    for name, script in {"srun": pyxis, "sbatch": "echo 7", "rclone": ""}.items():
        workspace.write_program(f"slurm/{name}", f"#!/bin/sh\necho {name} >>calls\n{script}\n")
    (workspace.path / "a.sqsh").touch()
    env = {"PATH": f"{workspace.path}/slurm:{SGANG.parent}"}
    for count in (3, 30):
        roles = {f"r{i}": {"volumes": [f"s3://b{i}:/b", f"./v{i}:/v"]} for i in range(count)}
        assert submit(workspace, env=env, image="a.sqsh", roles=roles) == ""
        assert (workspace.path / "calls").read_text().split() == ["srun", "sbatch"]
        (workspace.path / "calls").unlink()
        shutil.rmtree(workspace.path / "home")


@pytest.mark.parametrize(
    ("job", "option"),
    [
        ({"image": "a:1"}, None),
        ({"roles": {"a": {"volumes": ["./a:/a"]}}}, None),
        ({"code": "."}, None),
        ({"teardown": "true"}, None),
        ({"tensorboard": True}, None),
        ({"deadline": "1h"}, None),
        ({"checkpoint": {"every": 10}}, None),
        ({"restart": {"max": 2}}, None),
        ({"roles": {"a": {"command": "true"}, "b": {}}}, None),
        ({"workdir": "/"}, "-D/"),
        ({"slurm": {"time": "30m"}}, "-t5"),
        ({"srun": {"label": True}}, "-l"),
        ({"roles": {"a": {"gpus": 1}}}, "--gres=gpu:1"),
        ({"roles": {"a": {"memory": "1G"}}}, "--mem=1G"),
    ],
)
def test_the_plugin_refuses_what_its_step_would_go_without(workspace, job, option):
    file = workspace.write_job(command="true", **job)
    check = ("sgang", "plugin-check", f"--job={file}", "--", "srun")
    error = workspace.run(*check, "true", status=2).err
    assert error.startswith("job.yaml:")
    assert "--sgang-job cannot give a job" in error
    if option:
        workspace.run(*check, option, "true")


def test_the_plugin_takes_defaults_and_what_a_script_asks_for(workspace):
    site = "slurm: {account: a}\nrestart: {max: 5}\nsrun: {label: true}\n"
    workspace.write_program("config/sgang/site.yaml", site)
    workspace.write_program("script", "#!/bin/sh\n#SBATCH -p debug\n")
    file = workspace.write_job(command="true", slurm={"partition": "debug", "time": 5}, workdir=".")
    check = ("sgang", "plugin-check", f"--job={file}")
    sbatch = (*check, "--allocates", "--", "sbatch", "script")
    assert "a --time that sbatch has not been given" in workspace.run(*sbatch, status=2).err
    workspace.run(*sbatch, env={"SBATCH_TIMELIMIT": "5"})
    workspace.run(*check, "--", "srun", "true", env={"SLURM_JOB_ID": "7"})
