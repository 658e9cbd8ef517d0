"""Jobs of one name in several projects and clusters, which share a home."""

import json
import shutil
import stat
import time
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.projects import Project
from harness.records import write_record
from harness.workspace import wait_for

LATER = ("--set", "slurm.begin=now+1hour")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("projects"), "--nodes", 1) as cluster:
        yield cluster


def states(project, name):
    jobs = json.loads(project.sgang("list", "--json").out)
    return {Path(job["project"]).name: job["state"] for job in jobs if job["name"] == name}


def test_two_projects_keep_their_checkpoints_and_records_apart(shared):
    outer, inner = Project(shared, "outer"), Project(shared, "outer/inner")
    assert outer.train() == ["outer"]
    assert inner.train() == ["inner"]
    assert outer.train() == ["outer", "outer"]
    kept = Path(outer.get()["checkpoint_dir"])
    assert kept == shared.path / "home/checkpoints/train"
    assert states(outer, "train") == {"outer": "Succeeded", "inner": "Succeeded"}
    assert "PROJECT" in outer.sgang("list").out
    seen = shared.run("sgang", "get", "train")
    assert f"this is the train of {outer.path} on sandbox" in seen.err
    assert inner.get()["full_name"] in seen.err

    theirs = Path(inner.get()["checkpoint_dir"])
    inner.sgang("delete", "train", "--checkpoints")
    assert not theirs.exists()
    for place in (inner.path, shared.path):
        error = shared.run("env", "-C", place, "sgang", "delete", "train", status=2).err
        assert outer.get()["full_name"] in error
    assert "left alone: 2 records" in inner.sgang("prune", "--older-than", "0").out
    assert (kept / "model").read_text().split() == ["outer", "outer"]
    shared.run("sgang", "delete", outer.get()["full_name"], "--checkpoints")
    assert not kept.exists()
    assert states(outer, "train") == {}


def test_cancel_reaches_another_projects_job_only_where_it_is_the_only_one_meant(shared):
    a, b, c = (Project(shared, f"waiting/{folder}", name="waits") for folder in "abc")
    shared.run("sgang", "submit", a.path / "job.yaml", b.path / "job.yaml", *LATER)
    assert "has not ended" in a.refusal()
    assert "several jobs" in c.sgang("cancel", "waits", status=2).err
    assert "several jobs" in shared.run("sgang", "delete", "waits", status=2).err
    assert "full name" in c.sgang("suspend", "waits", status=2).err
    a.sgang("cancel", "waits")
    assert "already ended" in a.sgang("cancel", "waits").out
    assert states(a, "waits") == {"a": "Cancelled", "b": "Pending"}
    c.sgang("cancel", "waits")
    assert states(a, "waits") == {"a": "Cancelled", "b": "Cancelled"}


def test_a_directory_that_two_projects_name_stays_the_firsts(shared):
    common = {"name": "common", "checkpoint": {"dir": str(shared.path / "common")}}
    a, b = Project(shared, "common-a", **common), Project(shared, "common-b", **common)
    a.train()
    assert f"that job was of {a.path}" in b.refusal()
    assert "of its own" in b.refusal("--fresh")
    a.sgang("submit", "job.yaml", *LATER)
    assert f"common of {a.path} on sandbox is using" in b.refusal("--resume")
    a.sgang("cancel", "common")
    assert b.train("--resume") == ["common-a", "common-b"]


def test_a_project_that_has_moved_takes_its_jobs_along(shared):
    old = Project(shared, "before", name="moves")
    old.train()
    old.path.rename(shared.path / "after")
    new = Project(shared, "after", name="moves")
    assert f"sgang adopt {old.path}" in new.refusal()
    assert "sgang adopt" in new.sgang("delete", "moves", status=2).err
    old.path.mkdir()
    new.sgang("adopt", "../before/")
    assert states(new, "moves") == {"after": "Succeeded"}
    assert new.train() == ["before", "after"]
    assert "no job belongs" in new.sgang("adopt", "../before", status=2).err
    kept = Path(new.get("moves")["checkpoint_dir"])
    new.sgang("delete", "moves")
    shared.run("sgang", "delete", "moves", "--checkpoints", status=2)
    assert kept.exists()
    new.sgang("delete", "moves", "--checkpoints")
    assert not kept.exists()


def test_two_clusters_leave_each_others_jobs_alone(tmp_path):
    # Without this variable a sandbox is taken for an ordinary cluster.
    plain = {"SGANG_SANDBOX": ""}
    with (
        Cluster(tmp_path, "--nodes", 1, "--conf", "ClusterName=north") as north,
        Cluster(tmp_path, "--nodes", 1, "--conf", "ClusterName=south") as south,
    ):
        on_north, on_south = Project(north, "p"), Project(south, "p")
        assert on_north.train(env=plain) == ["p"]
        on_north.sgang("submit", "job.yaml", *LATER, env=plain)
        waiting = json.loads(on_south.sgang("get", "train", "--json", env=plain).out)
        assert (waiting["state"], waiting["cluster"]) == ("Pending", "north")
        for command in ("cancel", "suspend", "delete"):
            error = on_south.sgang(command, waiting["full_name"], status=2, env=plain).err
            assert "on the cluster north" in error
        assert on_south.train(env=plain) == ["p"]
        on_south.sgang("prune", "--older-than", "0", env=plain)
        on_south.sgang("delete", "train", "--checkpoints", env=plain)
        assert [model.parent.name for model in tmp_path.glob("home/checkpoints/*/model")] == [
            "train"
        ]
        assert len(list((tmp_path / "home/jobs/train").iterdir())) == 2
        on_south.sgang("prune", "--older-than", "0", "--all", env=plain)
        assert Path(waiting["record"]).exists()
        assert north.queue() == ["PENDING"]


def test_resume_names_the_variables_that_differ_and_keeps_no_value(shared):
    stops = "echo $RATE >> rates; [ -e half ] || { touch half; exit 75; }"
    project = Project(
        shared,
        "resumed",
        command=stops,
        slurm={"requeue": False},
        restart={"requeue": 1, "requeue_on_exit": [75]},
    )
    own = {"RATE": "0.5", "MY_TOKEN": "correct-horse", "SSH_TTY": "/dev/pts/1"}
    project.sgang("run", "job.yaml", status=75, env=own)
    error = project.sgang("resume", "train", status=2, env={"MY_TOKEN": "x", "SEED": "1"}).err
    assert [line.strip() for line in error.splitlines()[1:-1]] == [
        "MY_TOKEN has another value",
        "RATE was set, and is not now",
        "SEED is set, and was not before",
    ]
    project.sgang("resume", "train", env=own | {"SSH_TTY": "/dev/pts/2", "TMUX": "1"})
    wait_for(lambda: project.get()["state"] == "Succeeded", "its end")
    assert (project.path / "rates").read_text().split() == ["0.5", "0.5"]
    shared.run("grep", "-r", "correct-horse", "home", status=1)


def test_a_home_of_the_first_release_opens_whole_and_stays_its_projects(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored-v1", tmp_path, dirs_exist_ok=True)
    home = tmp_path / "home"
    for file in home.glob("jobs/*/*/*.json"):
        file.write_text(file.read_text().replace("/tmp/stored", str(tmp_path)))
    for folder in (home, *home.iterdir()):
        folder.chmod(0o755)
    with Cluster(tmp_path, "--nodes", 1) as cluster:
        first, second = Project(cluster, "first"), Project(cluster, "second")
        assert [job["name"] for job in json.loads(first.sgang("list", "--json").out)] == [
            *("model", "train", "sweep_0", "sweep_1", "paused")
        ]
        assert "[worker-0] first" in second.sgang("logs", "train").out
        assert [task["state"] for task in first.get("sweep")["tasks"]] == ["Succeeded"] * 2
        second.sgang("delete", "train", "--checkpoints", status=2)
        cluster.run("sgang", "delete", "train", status=2)
        # The second's namesake came later, but failed before it wrote anything.
        later = write_record(home, "train", time.time() - 60, project=second.path, state="Failed")
        stored = json.loads((later / "job.json").read_text())
        stored["job"]["checkpoint"]["dir"] = str(home / "checkpoints/train")
        (later / "job.json").write_text(json.dumps(stored))
        assert second.train() == ["second"]
        assert "command was" in first.refusal("--set", "command=[bash, train.sh, x]")
        assert first.train() == ["first", "first"]

        assert "does not say what environment" in first.sgang("resume", "paused").err
        first.sgang("submit", "--wait", "sweep.yaml")
        assert (home / "checkpoints/sweep/1/model").read_text().split() == ["first", "first"]
        first.sgang("run", "model.yaml", "--set", "train.steps=7")
        assert [first.get("model")[key] for key in ("resumed_from", "saved_step")] == [5, 7]
        wait_for(lambda: first.get("paused")["state"] == "Succeeded", "its end")
        assert (home / "checkpoints/paused/model").read_text().split() == ["ran", "ran"]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in home.glob("*/")} == {0o700}
