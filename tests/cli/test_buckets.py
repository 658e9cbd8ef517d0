"""Copies of buckets, by the real rclone and an S3 server. Each test plays its jobs' ranks."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

from harness.idle_slurm import pretend_slurm


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def workspace(workspace):
    pretend_slurm(workspace)
    workspace.env = {name: value for name, value in workspace.env.items() if "AWS_" not in name}
    workspace.env |= {"no_proxy": "127.0.0.1", "KEY": "key-of-the-bucket", "RCLONE_RETRIES": "1"}
    return workspace


class Bucket:
    def __init__(self, endpoint):
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "us-east-1"}
        self.name = uuid.uuid4().hex
        self.client = boto3.client("s3", endpoint_url=endpoint, **keys)
        self.client.create_bucket(Bucket=self.name)
        self.volume = {"mount": "/out", "bucket": self.name, "endpoint": endpoint}
        self.volume |= {"access_key": "${KEY}", "secret_key": "${KEY}"}

    def put(self, objects, **more):
        for key, text in objects.items():
            self.client.put_object(Bucket=self.name, Key=key, Body=text, **more)

    def objects(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return {
            key: self.client.get_object(Bucket=self.name, Key=key)["Body"].read().decode()
            for key in (entry["Key"] for entry in listed)
        }


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Bucket(endpoint)


class Job:
    """One that has been submitted, and has taken its copy."""

    def __init__(self, workspace, volume, name="job", status=0, **job):
        self.workspace = workspace
        file = workspace.write_job(name, command="true", volumes=[volume], **job)
        self.warnings = workspace.run("sgang", "submit", file).err
        self.record = Path(workspace.get(name)["record"])
        self.log = workspace.run("sgang", "stage-in", self.record, status=status).err
        self.copy = next((p for p in self.record.glob("buckets/*") if p.is_dir()), None)

    def do(self, script):
        return self.workspace.run("bash", "-ec", f"cd {self.copy}; {script}").out

    def end(self, status=0, env=None):
        return self.workspace.run("sgang", "stage-out", self.record, status=status, env=env).err


def test_links_are_there_for_the_next_job(workspace, bucket):
    bucket.put({"was-file": "old", "was-folder/a": "old", "was-link.rclonelink": "nowhere"})
    outside = workspace.write_program("cache/blob", "from a cache")
    job = Job(workspace, bucket.volume)
    assert job.copy.parent.stat().st_mode & 0o077 == 0
    job.do(f"""mkdir step-2; echo trained >step-2/w; ln -s step-2 latest; ln -s step-2/w best
        ln -s /out/step-2 by-mount; ln -s $PWD/step-2 by-hook; ln -s gone 'dangling; é'
        ln -s {outside} cached; ln -sf best was-file; rm -r was-folder; ln -s step-2 was-folder
        rm was-link; mkdir was-link; echo new >was-link/b""")
    job.end()
    following = Job(workspace, bucket.volume, "next")
    links = {p.name: str(p.readlink()) for p in following.copy.iterdir() if p.is_symlink()}
    assert links == {
        **dict.fromkeys(("latest", "by-hook", "was-folder"), "step-2"),
        **{"best": "step-2/w", "by-mount": "/out/step-2", "dangling; é": "gone"},
        "was-file": "best",
    }
    assert following.do("cat latest/w was-link/b cached") == "trained\nnew\nfrom a cache"
    assert "copying" not in following.end()
    reader = Job(workspace, bucket.volume | {"sub_path": "latest", "read_only": True}, "reader")
    assert reader.do("cat latest/w") == "trained\n"


def test_nothing_is_written_through_a_link_of_the_buckets(workspace, bucket):
    (workspace.path / "elsewhere").mkdir()
    bucket.put({"a.rclonelink": str(workspace.path / "elsewhere"), "a/b": "text"})
    assert Job(workspace, bucket.volume).do("cat a/b") == "text"
    assert list((workspace.path / "elsewhere").iterdir()) == []


def test_what_is_newer_in_the_bucket_stays_and_both_sides_are_kept(workspace, bucket):
    old = {"Metadata": {"mtime": "1000000000"}}
    bucket.put(dict.fromkeys(("model", "ours", "theirs", "rewritten", "to-link"), "first"), **old)
    job = Job(workspace, bucket.volume)
    # Of the same size and time as before.
    theirs = dict.fromkeys(("model", "theirs", "rewritten", "to-link", "step-1/a"), "later")
    theirs |= {"latest.rclonelink": "step-1", "config": "equal"}
    bucket.put(theirs, **old)
    job.do("""mkdir step-{1,2}
        for f in model ours step-1/a step-1/b step-2/a; do printf mine >$f; done
        printf equal >config; printf first >rewritten; ln -s step-9 latest; ln -sf new to-link""")
    message = job.end(status=1)
    aside = f"sgang-conflicts/job-{job.record.name}"
    assert f'"model" and 3 more changed in s3://{bucket.name} after' in message
    assert f"6 files went to s3://{bucket.name}/{aside}" in message
    kept = dict.fromkeys(("model", "ours", "step-1/a", "step-1/b"), "mine")
    kept |= {"latest.rclonelink": "step-9", "to-link.rclonelink": "new"}
    assert bucket.objects() == theirs | {"ours": "first", "step-2/a": "mine"} | {
        f"{aside}/{key}": text for key, text in kept.items()
    }
    assert not job.copy.exists()


def test_a_copy_of_an_earlier_release_replaces_only_what_it_has_seen(workspace, bucket):
    bucket.put({"d/a": "first", "b": "first"}, Metadata={"mtime": "1000000000.5"})
    job = Job(workspace, bucket.volume)
    inventory = job.copy.with_name(job.copy.name + ".json")
    files = json.loads(inventory.read_text())["files"]
    inventory.write_text(json.dumps({"version": 2, "files": files}))
    bucket.put({"b": "later"})
    job.do("printf mine >d/a; printf mine >b")
    pushed = workspace.run("sgang", "data", "push", "job", status=1, env={"TZ": "Asia/Tokyo"})
    assert '"b" changed' in pushed.err
    aside = f"sgang-conflicts/job-{job.record.name}/b"
    assert bucket.objects() == {"d/a": "mine", "b": "later", aside: "mine"}


def test_a_job_that_is_run_again_starts_from_what_the_last_run_did_not_send(workspace, bucket):
    first = Job(workspace, bucket.volume)
    first.do("mkdir step-5; echo saved >step-5/w; echo half >sent; ln -s step-5 latest")
    bucket.put({"sent": "half\n"})
    assert Job(workspace, bucket.volume, "other").do("ls") == "sent\n"
    second = Job(workspace, bucket.volume)
    assert second.warnings == ""
    assert second.do("cat latest/w") == "saved\n"
    assert not first.copy.exists()
    assert not any("conflicts" in key for key in bucket.objects())

    second.do("touch \u2409")
    assert (
        "would start without the earlier run's data" in Job(workspace, bucket.volume, status=1).log
    )
    assert second.copy.exists()


def test_checkpoints_that_were_moved_aside_are_moved_in_the_bucket(workspace, bucket):
    bucket.put({"ckpt/step-9/w": "old", "ckpt/step-8/w": "older", "ckpt/step-7/w": "x", "a": "a"})
    job = Job(workspace, bucket.volume, checkpoint={"dir": "/out/ckpt"})
    job.do("mkdir b; mv a b; cd ckpt; mkdir aside; mv step-9 step-8 aside; rm -r step-7")
    bucket.put({"ckpt/step-8/w": "newer"})
    job.end()
    moved = {"ckpt/aside/step-9/w": "old", "ckpt/aside/step-8/w": "older", "b/a": "a"}
    assert bucket.objects() == moved | {"ckpt/step-8/w": "newer", "ckpt/step-7/w": "x", "a": "a"}


class OwnerOnly(BaseHTTPRequestHandler):
    """An empty bucket that has ACLs turned off."""

    def answer(self, status, body=""):
        self.server.requests.append((self.command, status, self.headers))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.answer(200, "<ListBucketResult></ListBucketResult>")

    def do_HEAD(self):
        self.answer(404)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["X-Amz-Acl"] in (None, "bucket-owner-full-control"):
            self.answer(200)
        else:
            self.answer(400, "<Error><Code>AccessControlListNotSupported</Code></Error>")

    def log_message(self, *_):
        pass


def test_amazons_variables_reach_the_server_and_no_acl_is_forced_on_it(workspace):
    workspace.env |= {"AWS_REGION": "eu-north-1", "AWS_SESSION_TOKEN": "for-an-hour"}
    workspace.env |= {"RCLONE_S3_NO_HEAD": "true"}
    with ThreadingHTTPServer(("127.0.0.1", 0), OwnerOnly) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        volume = {"mount": "/out", "bucket": "b", "access_key": "${KEY}", "secret_key": "${KEY}"}
        job = Job(workspace, volume | {"endpoint": f"http://127.0.0.1:{server.server_port}"})
        job.do("echo a >a")
        job.end(env={"RCLONE_RETRIES_SLEEP": "0"})
        server.shutdown()
    assert server.requests[-1][:2] == ("PUT", 200)
    for _, _, headers in server.requests:
        assert headers["X-Amz-Security-Token"] == "for-an-hour"
        assert "/eu-north-1/s3/" in headers["Authorization"]


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("https://COS.ap-guangzhou.myqcloud.com", "TencentCOS ap-guangzhou"),
        ("obs.cn-north-4.myhuaweicloud.com:443", "HuaweiOBS cn-north-4"),
        ("s3.dualstack.eu-west-1.amazonaws.com", "AWS eu-west-1"),
        ("s3.amazonaws.com", "AWS usual"),
        ("oss-cn-hangzhou.aliyuncs.com", "Alibaba usual"),
        ("http://myqcloud.com.example/a.myqcloud.com", "Other usual"),
    ],
)
def test_an_endpoint_tells_the_provider_and_the_region(workspace, endpoint, expected):
    report = 'echo "<$RCLONE_S3_PROVIDER $RCLONE_S3_REGION$RCLONE_S3_SESSION_TOKEN>"'
    workspace.write_program("slurm/rclone", f"#!/bin/sh\n{report}\n")
    workspace.env |= {"AWS_DEFAULT_REGION": "usual"}
    workspace.env |= {"AWS_ACCESS_KEY_ID": "another", "AWS_SESSION_TOKEN": "anothers"}
    volume = {"mount": "/in", "bucket": "b", "endpoint": endpoint, "read_only": True}
    job = Job(workspace, volume | {"access_key": "${KEY}", "secret_key": "${KEY}"})
    assert f"<{expected}>" in job.log
