"""What is said and done about volumes, images and code before Slurm gets a job."""

import base64
import json
import os
import random
import socket
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.idle_slurm import pretend_slurm
from harness.paths import SGANG
from harness.servers import files_holding, spy_on

PASSWORD = "p@ss/w0rd:x"
ONLY_SGANG = {"PATH": str(SGANG.parent)}


@pytest.fixture
def workspace(workspace):
    pretend_slurm(workspace)
    for who in ("AUTHOR", "COMMITTER"):
        workspace.env |= {f"GIT_{who}_NAME": "test", f"GIT_{who}_EMAIL": "test@localhost"}
    return workspace


def render(workspace, **job):
    file = workspace.write_job(**{"command": "true", **job})
    return json.loads(workspace.run("sgang", "render", "--json", file).out)["job"]


def write(workspace, files):
    for name, text in files.items():
        workspace.write_program(name, text)


def snapshot(workspace, code, env=None, **job):
    file = workspace.write_job(command="true", code=code, **job)
    workspace.run("sgang", "submit", file, env=env)
    root = max((workspace.path / "home/code/job").iterdir())
    paths = (path for path in root.rglob("*") if not path.is_dir())
    return {str(path.relative_to(root)): path.read_text() for path in paths}


def refusal(workspace, env=None, **job):
    file = workspace.write_job(**{"command": "true", **job})
    error = workspace.run("sgang", "submit", file, status=2, env=env).err
    assert list(workspace.path.glob("home/jobs/*")) == []
    assert list(workspace.path.glob("home/code/*/*")) == []
    return error


def test_validate_and_render_warn_of_what_submit_refuses(workspace):
    write(workspace, {"config/sgang/site.yaml": "volumes: {imagenet: /}"})
    causes = {
        'volume "imagent"; did you mean "imagenet"?': {"volumes": ["imagent:/a"]},
        "no /absent to mount at /a": {"volumes": ["/absent:/a"]},
        "needs rclone": {"volumes": ["s3://b:/a"]},
        "needs a container runtime": {"image": "ubuntu:24.04"},
        "no entry point": {"image": {"uri": "a", "runtime": "host"}, "command": None},
        "UNSET is not set": {"secrets": {"A": {"env": "UNSET"}}},
        "different values": {"secrets": {k: {"env": "X", "value": k} for k in "AB"}},
    }
    for cause, job in causes.items():
        assert cause in refusal(workspace, ONLY_SGANG, **job)
        for command in ("validate", "render"):
            warning = workspace.run("sgang", command, "job.yaml", env=ONLY_SGANG).err
            assert warning.startswith("job.yaml:")
            assert ": warning: " in warning
            assert cause in warning


def test_where_srun_has_pyxis_the_nodes_have_a_runtime(workspace):
    workspace.write_program("slurm/srun", "#!/bin/sh\necho '  --container-image=[USER@]IMAGE'\n")
    env = {"PATH": f"{workspace.path}/slurm:{SGANG.parent}"}
    (workspace.path / "a.sif").touch()
    assert "needs a container runtime" in refusal(workspace, env, image="a.sif")
    file = workspace.write_job(image="example.org#lab/torch:1")
    assert workspace.run("sgang", "submit", file, env=env).err == ""


@pytest.mark.parametrize("inner", ["a", "./a/", "a/b", ".", "${PART}"])
def test_a_sub_path_may_be_a_file_a_directory_or_yet_unknown(workspace, inner):
    volume = {"mount": "/x", "files": {"a/b": ""}, "sub_path": inner, "read_only": True}
    job = workspace.write_job(command="true", volumes=[volume], env={"PART": "a"})
    assert workspace.run("sgang", "validate", job).err == ""


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"volumes": ["/data"]}, "NAME:/MOUNT"),
        ({"volumes": ["a:data"]}, "an absolute path"),
        ({"volumes": ["a:/x/../y"]}, "an absolute path"),
        ({"volumes": ["a:/x", "b:/x/"]}, "two volumes"),
        ({"volumes": [{"mount": "/x", "path": "/", "scratch": True}]}, "keep one"),
        ({"volumes": [{"mount": "/x", "path": "/", "sub_path": "../a"}]}, "a relative path"),
        (
            {
                "volumes": [
                    {"mount": "/x", "files": {"a.json": ""}, "sub_path": "a.jso", "read_only": True}
                ]
            },
            'has no file "a.jso"; did you mean "a.json"',
        ),
        ({"volumes": [{"mount": "/x", "files": {"../a": ""}}]}, "cannot name a file"),
        ({"volumes": [{"mount": "/x", "bucket": "b", "secret_key": PASSWORD}]}, "{env: VAR}"),
        ({"volumes": [f"s3://id:{PASSWORD}@b:/x"]}, "BUCKET/PREFIX"),
        ({"secrets": {"A": PASSWORD}}, "{env: VAR}"),
        ({"code": {"git": "--upload-pack=x"}}, 'start with "-"'),
        ({"code": {"path": ".", "ref": "v1"}}, "ref goes with git"),
        ({"image": {"uri": "a", "runtime": "aptainer"}}, 'did you mean "apptainer"'),
        ({"args": ["x"]}, "args goes with"),
    ],
)
def test_a_bad_key_is_refused_with_its_place(workspace, job, cause):
    error = refusal(workspace, **job)
    assert error.startswith("job.yaml:")
    assert cause in error
    assert PASSWORD not in error


def test_any_volume_is_refused_or_survives_being_written_out(workspace):
    choose = random.Random(8)
    pieces = ["a", "/", "/b", ".", "..", ":", ":ro", "${X:-/y}", "s3://", "nfs://", " ", "~", "é"]
    accepted = 0
    for _ in range(150):
        text = "".join(choose.choices(pieces, k=choose.randint(1, 4))) + ":/m"
        text += "".join(choose.choices(pieces, k=choose.randint(0, 2)))
        file = workspace.write_job(command="true", volumes=[text])
        result = workspace.run("sgang", "render", "--json", file, status=None)
        assert result.status in (0, 2), text
        if result.status == 0:
            accepted += 1
            job = json.loads(result.out)["job"]
            assert render(workspace, **job) == job, text
    assert accepted > 50


def test_the_site_names_volumes_and_says_how_images_run(workspace):
    site = f"""
        image: {{fallback: host}}
        volumes:
          set: {{path: {workspace.path}, read_only: true}}
          gone: /absent
          oss: {{bucket: b/p, endpoint: e, access_key: {{env: A}}, secret_key: {{value: hush}}}}
    """
    write(workspace, {"config/sgang/site.yaml": site})
    listed = json.loads(workspace.run("sgang", "data", "list", "--json").out)
    assert [(v["name"], v["source"], v["read_only"], v["present"]) for v in listed] == [
        ("set", str(workspace.path), True, True),
        ("gone", "/absent", False, False),
        ("oss", "s3://b/p", False, None),
    ]
    table = workspace.run("sgang", "data", "list").out
    assert "/absent (not on this host)" in table
    assert "hush" not in table

    exported = {"name": "set", "nfs": "filer:/x", "mount": "/b"}
    job = render(workspace, volumes=["set:/a:rw", exported], image="ubuntu")
    assert [(v["path"], v["read_only"]) for v in job["volumes"]] == [
        (str(workspace.path), True)
    ] * 2
    assert job["image"] == {"uri": "docker://ubuntu", "fallback": "host"}


@pytest.mark.parametrize("repository", [False, True])
def test_a_folders_snapshot_leaves_out_what_git_ignores(workspace, repository):
    kept = {".gitignore": "*.log\n/data\n!keep.log\n", "keep.log": "k", "a b/é.py": "x"}
    kept |= {"inner/.gitignore": "*.o", "inner/c.py": "c"}
    left = {"x.log": "", "data/set": "the data", "inner/c.o": "", "token": "t", "out/old": ""}
    write(workspace, {f"src/{name}": text for name, text in (kept | left).items()})
    (workspace.path / "src/to-data").symlink_to("data/set")
    (workspace.path / "src/to-code").symlink_to(workspace.path / "src/keep.log")
    for name in ("logs/run", "inner/made", "inner/x.o", "data/empty"):
        (workspace.path / "src" / name).mkdir(parents=True)
    workspace.run("git", "init", "src/inner")
    if repository:
        workspace.run("git", "init", "src")
        workspace.run("git", "-C", "src", "add", "keep.log")
    job = {"secrets": {"T": {"file": "src/token"}}, "volumes": ["./src/out:/out"]}
    assert snapshot(workspace, "src", **job) == kept | {"to-data": "the data", "to-code": "k"}
    (link,) = workspace.path.glob("home/code/job/*/to-code")
    assert str(link.readlink()) == "keep.log"
    folders = {str(p.relative_to(link.parent)) for p in link.parent.rglob("*") if p.is_dir()}
    assert folders == {"a b", "inner", "inner/made", "logs", "logs/run"}


def test_a_snapshot_holds_neither_the_records_nor_a_file_with_a_secret(workspace):
    write(workspace, {"home/old": "", "a.py": ""})
    taken = snapshot(workspace, ".", secrets={"T": {"value": PASSWORD}})
    assert [name for name in taken if not name.startswith("slurm/")] == ["a.py"]


@pytest.mark.parametrize("kind", ["path", "rsync"])
def test_code_over_the_cap_is_refused(workspace, kind):
    write(workspace, {"src/a.py": "", "src/weights/big": ""})
    with (workspace.path / "src/weights/big").open("w") as big:
        big.truncate(1 << 40)
    error = refusal(workspace, code={kind: "src"})
    assert "over the limit of 100Mi" in error
    assert kind == "rsync" or '"weights"' in error


class GuardedFiles(SimpleHTTPRequestHandler):
    def do_GET(self):
        wanted = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] == wanted:
            super().do_GET()
            return
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()


def test_git_takes_a_ref_and_its_password_is_written_nowhere(workspace):
    history = (
        "git init -q src; cd src; for v in 1 2 3; do echo $v >a; git add a; git commit -qm $v;"
    )
    history += "git tag v$v; done; git update-server-info; git rev-parse --short v2"
    commit = workspace.run("bash", "-ec", history).out.strip()
    workspace.run("git", "config", "--global", "credential.helper", "store")
    assert snapshot(workspace, {"git": "src", "ref": "v1"}) == {"a": "1\n"}

    handler = partial(GuardedFiles, directory=workspace.path / "src")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"127.0.0.1:{server.server_port}/.git"
        env = spy_on(workspace, "git", "sbatch") | {"no_proxy": "127.0.0.1"}
        code = {"git": f"http://me:p%40ss%2Fw0rd:x@{place}", "ref": commit}
        assert snapshot(workspace, code, env) == {"a": "2\n"}
        assert files_holding("w0rd", workspace.path) == [workspace.path / "job.yaml"]

        file = workspace.write_job("wrong", command="true", code=f"http://me:wr0ng@{place}")
        error = workspace.run("sgang", "submit", file, status=2, env=env).err
        assert "Authentication failed" in error
        assert "wr0ng" not in error
        server.shutdown()


def test_rsync_logs_in_to_a_daemon(workspace):
    settings = f"""use chroot = no\nlog file = /dev/null\n[code]\npath = {workspace.path}/src
        auth users = me\nsecrets file = {workspace.path}/logins\nstrict modes = no\n"""
    if os.getuid() == 0:
        settings += "uid = 0\ngid = 0\n"
    write(workspace, {"rsyncd.conf": settings, "logins": f"me:{PASSWORD}\n", "src/a/b": "b"})

    def answer(listener):
        for _ in ("the trial", "the copy"):
            with listener.accept()[0] as client:
                command = ["rsync", "--daemon", f"--config={workspace.path}/rsyncd.conf"]
                subprocess.run(command, stdin=client, stdout=client, check=False)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        url = f"rsync://me@127.0.0.1:{listener.getsockname()[1]}/code"
        code = {"rsync": url, "password": {"value": PASSWORD}}
        assert snapshot(workspace, code) == {"a/b": "b"}
    assert files_holding(PASSWORD, workspace.path / "home") == []
