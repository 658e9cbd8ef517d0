"""Volumes, buckets and secrets, for ranks that run in no image."""

import json
import os
import re
import shutil
import ssl

import pytest

from harness.cluster import Cluster
from harness.paths import ROOT
from harness.servers import Store, files_holding, serve_moto, spy_on
from harness.workspace import wait_for, write_data

KEY, SECRET = "key-of-the-bucket", "secret/of+the=bucket"
NEVER = {"policy": "never"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("volumes"), "--nodes", 2) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def store(cluster):
    serve_moto(cluster, 9000)
    return Store(cluster, 9000, KEY, SECRET)


def bucket(store, path, mount, **more):
    keys = {"access_key": {"value": KEY}, "secret_key": {"value": SECRET}}
    return {"mount": mount, "bucket": path, "endpoint": store.endpoint, **keys, **more}


def submit(cluster, name, status=0, env=None, **job):
    file = cluster.write_job(name, **{"restart": NEVER, **job})
    result = cluster.run("sgang", "submit", "--wait", file, status=status, env=env)
    return result.out + result.err


def test_each_kind_of_volume_appears_at_its_mount_and_nowhere_else(cluster):
    here = cluster.path
    (here / "the set/part").mkdir(parents=True)
    (here / "the set/part/a").write_text("from the site\n")
    (here / "site.yaml").write_text("volumes: {set: ./the set}")
    script = """set -e
        cat /sg-data/part/a /sg-part/a /etc/sg-conf/deep/b /sg-one /sg-out/inner/a
        stat -c %a /sg-one
        for path in /sg-data/x /sg-lost /etc/sg-lost; do touch $path 2>&- && exit 1; done
        test -z "$(ls /sg-tmp)"; touch /sg-tmp/x /tmp/x
        echo "$(id -u) $PWD $WHO" >$SGANG_ROLE-$SGANG_RANK"""
    output = submit(
        cluster,
        "kinds",
        env={"SGANG_SITE": str(here / "site.yaml")},
        command=script,
        workdir="/sg-out",
        roles={
            "a": {"nodes": 1, "per_node": 2, "env": {"WHO": "a"}},
            "b": {"workdir": "/sg-b", "volumes": ["./b:/sg-b"]},
        },
        volumes=[
            "set:/sg-data:ro",
            "./out:/sg-out",
            {"name": "set", "sub_path": "part", "mount": "/sg-part"},
            {"name": "set", "sub_path": "part", "mount": "/sg-out/inner"},
            {"mount": "/etc/sg-conf", "files": {"deep/b": "$(literal)\n"}},
            {"mount": "/sg-one", "files": {"c": "one\n"}, "sub_path": "c", "mode": "0400"},
            {"mount": "/sg-tmp", "scratch": True},
        ],
    )
    assert (output.count("from the site"), output.count("$(literal)")) == (9, 3)
    assert output.count("] 400") == output.count("] one") == 3
    user = cluster.run("id", "-u").out.strip()
    assert (here / "out/a-1").read_text() == f"{user} /sg-out a\n"
    assert (here / "b/b-2").read_text() == f"{user} /sg-b \n"
    assert not os.path.exists("/sg-data")
    assert not os.path.exists("/etc/sg-conf")


def test_the_ranks_of_a_node_can_reach_each_other(cluster):
    script = "readlink /proc/self/ns/user >/sg-out/$SGANG_RANK; "
    script += "until [ -s /sg-out/0 -a -s /sg-out/1 ]; do sleep 0.05; done"
    roles = {"worker": {"nodes": 1, "per_node": 2}}
    submit(cluster, "near", command=script, roles=roles, volumes=["./near:/sg-out"])
    assert (cluster.path / "near/0").read_text() == (cluster.path / "near/1").read_text()


def test_an_export_is_found_where_the_node_has_mounted_it(cluster):
    (cluster.path / "nas").mkdir()
    job = cluster.write_job("nas", command="cat /sg-nas/a", volumes=["nfs://filer/vol/set:/sg-nas"])
    refusal = cluster.run("sgang", "submit", job, status=2).err
    assert "has not mounted filer:/vol/set" in refusal
    # A file system is known by its source alone.
    mount = "mount -t tmpfs filer:/vol nas; mkdir nas/set"
    job = cluster.write_train_job("nas", volumes=["nfs://filer/vol/set:/sg-nas"])
    line = f"{mount}; cp data/* nas/set; sgang engine {job} --set train.data=/sg-nas"
    cluster.run("unshare", "-Urm", "bash", "-ec", line)
    assert cluster.saved_steps("nas") == [20]


def test_without_namespaces_the_refusal_names_the_real_path(cluster):
    (cluster.path / "real").mkdir()
    job = cluster.write_train_job("bare", volumes=["./real:/sg-data"])
    limit = "echo 0 >/proc/sys/user/max_mnt_namespaces"
    line = f"{limit}; sgang engine {job}"
    refusal = cluster.run("unshare", "-Ur", "bash", "-ec", line, status=2).err
    assert f"/sg-data is really {cluster.path}/real" in refusal


def test_a_bucket_is_staged_in_and_only_changes_go_back(cluster, store):
    store.rclone("mkdir", "runs")
    for name in ("in/a", "in/shared", "in/best", "in/last", "in/edit", "other/c"):
        os.utime(cluster.write_program(f"seed/{name}", f"{name}\n"), (1e9, 1e9))
    cluster.run("rclone", "copy", "seed", ":s3:runs", env=store.env)
    spies = spy_on(cluster, "rclone", "sbatch", "srun")
    script = "cat /sg-s3/a /sg-ro/c; env; mkdir -p /sg-s3/new; echo hi >'/sg-s3/new/é '$SGANG_RANK;"
    # Neither a size nor a time changes, and `shared` changes only its ctime.
    script += "[ $SGANG_RANK = 1 ] || (cd /sg-s3; mv last best; echo IN/EDIT >edit;"
    script += "touch -r a edit; chmod 600 shared);"
    script += "touch waiting; until [ -e go ]; do sleep 0.05; done"
    volumes = [
        bucket(store, "runs/in", "/sg-s3", name="s3"),
        bucket(store, "runs", "/sg-ro", sub_path="other", read_only=True),
    ]
    job = cluster.write_job("s3", command=script, volumes=volumes, roles={"worker": {"nodes": 2}})
    cluster.run(
        "sgang",
        "submit",
        job,
        env=spies | {"AWS_CA_BUNDLE": ssl.get_default_verify_paths().cafile or ""},
    )
    wait_for((cluster.path / "waiting").exists, "the ranks", 120)
    store.write("runs/in/shared", "by someone else\n")
    assert files_holding(SECRET, cluster.path / "home") == []
    (cluster.path / "go").touch()
    assert cluster.ended("s3")["state"] == "Succeeded"

    assert "] in/a" in cluster.logs("s3")
    assert "] other/c" in cluster.logs("s3")
    assert store.names("runs/in") == ["a", "best", "edit", "last", "new/é 0", "new/é 1", "shared"]
    assert store.rclone("cat", "runs/in/best") == "in/last\n"
    assert store.rclone("cat", "runs/in/edit") == "IN/EDIT\n"
    assert "copied 5 files from s3://runs/in" in cluster.logs("s3")
    assert store.rclone("cat", "runs/in/shared") == "by someone else\n"
    calls = (cluster.path / "calls.txt").read_text()
    assert calls.count("rclone copy") == 3
    for value in (KEY, SECRET):
        assert value not in calls
        assert files_holding(value, cluster.path / "home") == []
    assert list((cluster.path / "home").glob("jobs/s3/*/buckets/*")) == []


def test_a_failed_stage_out_keeps_the_data_and_says_where(cluster, store):
    store.rclone("mkdir", "doomed")
    keys = {"access_key": "${ID}", "secret_key": "${KEY}"}
    env = {"ID": KEY, "KEY": SECRET, "RCLONE_RETRIES": "1", **store.env}
    output = submit(
        cluster,
        "doomed",
        status=1,
        env=env,
        command="echo result >/sg-s3/a; ln -s . /sg-s3/latest; rclone rmdir :s3:doomed",
        volumes=[bucket(store, "doomed", "/sg-s3", **keys)],
    )
    assert "NoSuchBucket" in output
    assert "copied 0 files from s3://doomed; if you expected some, check the prefix" in output
    kept = re.search(r"kept in (\S+); `sgang data push doomed`", cluster.get("doomed")["reason"])
    assert "`sgang data push doomed`" in cluster.run("sgang", "delete", "doomed", status=2).err
    assert "is kept" in cluster.run("sgang", "prune", "--older-than", "0").err
    assert (cluster.path / kept[1] / "a").read_text() == "result\n"
    job = cluster.get("doomed")
    assert job["unsent_data"] == {"directories": [kept[1]], "command": "sgang data push doomed"}
    assert job["failure"]["rank"] == "stage-out"
    assert "NoSuchBucket" in cluster.run("sgang", "logs", "doomed", "--rank", "stage-out").out
    assert f"Not copied back:  {kept[1]}" in cluster.run("sgang", "get", "doomed").out
    shutil.copytree(cluster.path / "home", cluster.path / "copy", symlinks=True)
    copy = {"SGANG_HOME": str(cluster.path / "copy")}
    cluster.run("sgang", "delete", "doomed", status=2, env=copy)
    cluster.run("sgang", "delete", "doomed", "--force", env=copy)

    store.rclone("mkdir", "doomed")
    refusal = cluster.run("sgang", "data", "push", "doomed", status=1).err
    assert "export its access key ID as ID and its secret key as KEY" in refusal
    push = f"data push {job['record']}`"
    volumes = [bucket(store, "doomed", "/sg-s3", read_only=True)]
    assert push in submit(cluster, "doomed", command="true", volumes=volumes)
    assert push in cluster.run("sgang", "data", "push", "doomed").err
    cluster.run("sgang", "data", "push", job["record"], env=env)
    assert store.rclone("cat", "doomed/latest.rclonelink") == "."
    assert store.rclone("cat", "doomed/a") == "result\n"
    assert not (cluster.path / kept[1]).exists()
    assert "data push" not in cluster.run("sgang", "get", "doomed").out
    cluster.run("sgang", "delete", "doomed")


def test_a_bucket_that_cannot_be_read_fails_the_job_before_its_ranks(cluster, store):
    volumes = [bucket(store, "absent", "/sg-s3")]
    output = submit(cluster, "absent", 1, command="touch started", volumes=volumes)
    assert "cannot copy from s3://absent" in output
    assert "directory not found" in output
    volumes = [bucket(store, "absent", "/sg-s3", endpoint="http://127.0.0.1:9")]
    output = submit(cluster, "absent", 1, command="touch started", volumes=volumes)
    assert "connection refused" in output
    assert not (cluster.path / "started").exists()


def test_the_engine_resumes_from_a_checkpoint_in_a_bucket(cluster, store):
    write_data(cluster.path / "idx")
    store.rclone("mkdir", "train")
    job = cluster.write_train_job(
        "train",
        {"replicas": 2},
        {"data": "/sg-idx"},
        {"dir": "/sg-s3/ckpt"},
        volumes=["./idx:/sg-idx:ro", bucket(store, "train", "/sg-s3")],
    )
    cluster.run("sgang", "submit", "--wait", job)
    cluster.run("sgang", "submit", "--wait", job, "--set", "train.steps=30")
    assert (cluster.get("train")["resumed_from"], cluster.get("train")["step"]) == (20, 30)
    assert not os.path.exists("/sg-s3")
    assert cluster.get("train")["checkpoint_dir"] == "s3://train/ckpt"
    assert "in a bucket" in cluster.run("sgang", "delete", "train", "--checkpoints", status=2).err
    assert "kept its checkpoints in s3://train/ckpt" in cluster.run("sgang", "delete", "train").out


def test_a_run_that_asked_to_be_run_again_finds_its_checkpoint_in_the_bucket(cluster, store):
    store.rclone("mkdir", "twice")
    script = 'cd $SGANG_CHECKPOINT_DIR; echo step >>steps; [ "$(wc -l <steps)" = 2 ] || exit 75'
    job = cluster.write_job(
        "twice",
        command=script,
        checkpoint={"dir": "/sg-s3/ckpt"},
        restart={"requeue": 1, "requeue_on_exit": [75]},
        volumes=[bucket(store, "twice", "/sg-s3")],
    )
    cluster.run("sgang", "run", job, status=75)
    cluster.run("sgang", "run", job)
    assert store.rclone("cat", "twice/ckpt/steps") == "step\nstep\n"
    cluster.run("sgang", "run", job, status=75)
    keys = {"VOLUME_ACCESS_KEY": KEY, "VOLUME_SECRET_KEY": SECRET}
    cluster.run("sgang", "data", "push", "twice", env=keys)
    assert store.rclone("cat", "twice/ckpt/steps") == "step\n" * 3


def test_a_suspended_jobs_data_is_pushed_and_comes_back_with_it(cluster, store):
    store.rclone("mkdir", "paused")
    started = cluster.path / "paused.started"
    script = f"echo step >>/sg-s3/steps; [ -e {started} ] || {{ touch {started}; sleep 600; }}"
    job = cluster.write_job("paused", command=script, volumes=[bucket(store, "paused", "/sg-s3")])
    keys = {"VOLUME_ACCESS_KEY": KEY, "VOLUME_SECRET_KEY": SECRET}
    cluster.run("sgang", "submit", job)
    wait_for(started.exists, "the first run", 120)
    assert "has not ended" in cluster.run("sgang", "data", "push", "paused", status=2).err
    cluster.run("sgang", "suspend", "paused")
    cluster.run("sgang", "data", "push", "paused", env=keys)
    assert store.rclone("cat", "paused/steps") == "step\n"
    cluster.run("sgang", "resume", "paused")
    assert cluster.ended("paused", 120)["state"] == "Succeeded"
    assert store.rclone("cat", "paused/steps") == "step\n" * 2


def test_sgang_run_gives_a_step_all_that_its_job_file_has(cluster):
    cluster.write_program("whole/main.sh", "cat /sg-in/a; stat -c %a /sg-in/key")
    volume = {"mount": "/sg-in", "files": {"a": "mounted\n", "key": {"value": "k"}}}
    job = {"code": "whole", "volumes": [volume], "teardown": "echo torn down"}
    file = cluster.write_job("whole", command="false", **job)
    output = cluster.run("sgang", "run", f"--sgang-job={file}", "sh", "main.sh").out
    assert output.splitlines() == ["mounted", "600", "torn down"]


def test_a_bucket_holds_frozen_weights_once(cluster, store):
    store.rclone("mkdir", "adapter")
    # The nodes may not see the repository.
    stored = shutil.copytree(ROOT / "tests/pytorch/stored-v2/stored.ckpt", cluster.path / "stored")
    save = f"cp -r {stored} /sg-s3/ckpt; ln -f /sg-s3/ckpt/frozen/* /sg-s3/ckpt/step-*/"
    for command in save, "sgang checkpoint verify /sg-s3/ckpt":
        volumes = [bucket(store, "adapter", "/sg-s3")]
        job = cluster.write_job("adapter", command=command, volumes=volumes, restart=NEVER)
        cluster.run("sgang", "submit", "--wait", job)
    (frozen,) = (name for name in store.names("adapter") if "frozen-" in name)
    assert frozen.startswith("ckpt/frozen/")


@pytest.mark.parametrize("way", ["submit", "run"])
def test_secrets_reach_only_the_roles_that_have_them(cluster, way):
    (cluster.path / "token").write_text("\ufeffin-a-file\r\n")
    report = 'echo "$FILE,$ALL,$OWN,$URL,$(cat /sg-key/id),$SGANG_SECRETS" >$SGANG_ROLE.seen'
    job = {
        "command": report,
        "slurm": {"export": "NONE"} if cluster.runs_jobs_without_environment() else {},
        "srun": {"export": "NONE"},
        "secrets": {"FILE": {"file": "token"}, "ALL": {"value": "for 'all' $x"}},
        "env": {"URL": "x:${ALL}"},
        "volumes": [{"mount": "/sg-key", "files": {"id": {"env": "SOURCE"}}}],
        "roles": {"a": {"secrets": {"OWN": {"value": "only-for-a"}}}, "b": {}},
    }
    file = cluster.write_job("secrets", **job)
    words = ["submit", "--wait"] if way == "submit" else ["run"]
    cluster.run("sgang", *words, file, env={"SOURCE": "from-the-shell"})
    seen = {role: (cluster.path / f"{role}.seen").read_text() for role in "ab"}
    assert seen["a"] == "in-a-file,for 'all' $x,only-for-a,x:for 'all' $x,from-the-shell,\n"
    assert seen["b"] == seen["a"].replace("only-for-a", "")
    rendered = cluster.run("sgang", "render", "--json", file).out
    assert json.loads(rendered)["job"]["secrets"]["ALL"] == {"env": "ALL"}
    for value in ("in-a-file", "for 'all'", "only-for-a", "from-the-shell"):
        assert value not in rendered
        assert files_holding(value, cluster.path / "home") == []


def test_a_job_that_comes_back_has_the_same_code_and_secrets(cluster):
    script = 'echo "first $TOKEN $PWD" >>"$OUT"; [ "$(wc -l <"$OUT")" = 2 ] || sleep 600\n'
    program = cluster.write_program("project/main.sh", script)
    out = cluster.path / "runs.txt"
    job = {"code": "project", "command": "sh main.sh", "env": {"OUT": str(out)}}
    file = cluster.write_job("again", secrets={"TOKEN": {"value": "kept"}}, **job)
    cluster.run("sgang", "submit", file)
    program.write_text("exit 1")
    wait_for(out.exists, "the first run", 120)
    cluster.run("sgang", "suspend", "again")
    cluster.run("sgang", "resume", "again")
    assert cluster.ended("again", 120)["state"] == "Succeeded"
    (snapshot,) = cluster.path.glob("home/code/again/2*")
    assert out.read_text() == f"first kept {snapshot}\n" * 2


@pytest.mark.skipif(shutil.which("enroot") is not None, reason="it needs a runtime that is absent")
def test_without_a_runtime_a_job_may_ask_for_the_host_and_its_code_is_mounted(cluster):
    cluster.write_program("repo/main.sh", "echo in $PWD from $0")
    image = {"uri": "absent:1", "runtime": "pyxis"}
    job = {"code": {"path": "repo", "mount": "code/repo"}, "command": "sh code/repo/main.sh"}
    submit(cluster, "host", 2, image=image, workdir="/sg-work", **job)
    assert "needs a container runtime" in cluster.get("host")["reason"]
    output = submit(cluster, "host", image=image | {"fallback": "host"}, workdir="/sg-work", **job)
    assert "runs on the host, not in docker://absent:1" in output
    assert "in /sg-work from code/repo/main.sh" in output
