"""Arena's lines, which `convert` and `render` take as `submit` does."""

import json

import pytest

from harness.manifests import shapes, translate, volume_and_claim, write
from harness.text import AWKWARD


def read(workspace, line, command="python train.py"):
    return translate(workspace, *line.split(), "--name=job", command)


def test_old_and_new_spellings_give_one_job_and_the_password_stays_out(workspace):
    old = (
        "tf --gpus=1 --image=lab/tf:1 --syncMode=git --syncSource=https://example.org/a/digits.git "
        "--workingDir=/work --workerCpu=2 --dataDir=/srv --env=GIT_SYNC_BRANCH=v2 "
        "--env=GIT_SYNC_USERNAME=me --env=GIT_SYNC_PASSWORD=pa55word"
    )
    new = (
        "tfjob --gpus 1 --image lab/tf:1 --sync-mode git --working-dir /work --worker-cpu 2 "
        "--sync-source https://me:pa55word@example.org/a/digits.git --data-dir /srv:/srv "
        "-e GIT_SYNC_BRANCH=v2"
    )
    rendered, script, warnings = read(workspace, old)
    assert read(workspace, new)[:2] == (rendered, script)
    assert shapes(rendered) == {"worker": (1, None, 2, 1, None)}
    assert rendered["code"] == {
        "git": "https://example.org/a/digits.git",
        "ref": "v2",
        "mount": "code/digits",
        "max_size": "100Mi",
        "username": {"env": "GIT_SYNC_USERNAME"},
        "password": {"env": "GIT_SYNC_PASSWORD"},
    }
    assert (rendered["workdir"], rendered["env"]) == ("/work", {"workers": "1", "gpus": "1"})
    assert rendered["volumes"] == [{"mount": "/srv", "path": "/srv", "read_only": False}]
    assert "pa55word" not in script + warnings + (workspace.path / "native.yaml").read_text()

    # As a page that has lost its line breaks gives it.
    pasted = [f" {word}" for word in [*old.split()[1:], "--name=job", "python train.py"]]
    assert translate(workspace, "tf", *pasted)[0] == rendered
    assert workspace.run("sgang", "--loglevel", "info", "render", "tf", *pasted).out == script


@pytest.mark.parametrize(
    ("line", "command", "framework", "wanted"),
    [
        (
            "tf --workers=2 --gpus=1 --ps=1 --psMemory=2Gi --ps-cpu-limit=4 --chief --evaluator",
            "python a.py",
            "tensorflow",
            {
                "chief": (1, None, 1, 1, None),
                "worker": (2, None, 1, 1, None),
                "ps": (1, None, 4, 0, "2Gi"),
                "evaluator": (1, None, 1, 1, None),
            },
        ),
        ("pytorch", "python a.py", "pytorch", {"master": (1, None, 1, 0, None)}),
        (
            "pytorchjob --workers=3 --gpus=2 --cpu=8 --nproc-per-node=2",
            "torchrun a.py",
            "pytorch",
            {"master": (2, 2, 4, 1, None), "worker": (4, 2, 4, 1, None)},
        ),
        ("mpi --workers=2 --gpus=4", "mpirun a", "mpi", {"worker": (8, 4, 1, 1, None)}),
        (
            "hj --workers=2 --memory=1G",
            "horovodrun python a.py",
            "horovod",
            {"worker": (2, None, 1, 0, "954Mi")},
        ),
        (
            "dp --workers=3 --gpus=1",
            "deepspeed a.py",
            "deepspeed",
            {"worker": (3, None, 1, 1, None)},
        ),
        (
            "etjob --workers=3 --gpus=1 --min-workers=2 --max-workers=9",
            "horovodrun\n -np $((workers * gpus))\n --verbose\n python a.py\n",
            "horovod",
            {"worker": (3, 1, 1, 1, None)},
        ),
        ("sj --device=amd.com/gpu=2", "python a.py", None, {"worker": (1, None, 1, 2, None)}),
    ],
)
def test_each_kind_has_its_allocation(workspace, line, command, framework, wanted):
    rendered, _, _ = read(workspace, line, command)
    assert (rendered.get("framework"), shapes(rendered)) == (framework, wanted)
    assert rendered["restart"]["policy"] == "never"


def test_volumes_tensorboard_and_policies(workspace):
    write(workspace, *volume_and_claim("set", hostPath={"path": "/srv/set"}))
    (workspace.path / "a.json").write_text("{}\n")
    rendered, _, warnings = read(
        workspace,
        "deepspeedjob -d set:/data -f manifest.yaml --config-file a.json:/etc/a.json --tensorboard "
        "--logdir=/data/events --job-restart-policy=OnFailure --running-timeout=2h22m --rdma "
        "--selector=a=b --hostNetwork true --set slurm.partition=gpu",
        "deepspeed a.py",
    )
    data, config = rendered["volumes"]
    assert (data["path"], data["mount"]) == ("/srv/set", "/data")
    assert (config["files"][config["sub_path"]], config["mount"]) == ("{}\n", "/etc/a.json")
    assert (rendered["tensorboard"], rendered["deadline"]) == ({"logdir": "/data/events"}, "2h22m")
    assert (rendered["restart"]["policy"], rendered["restart"]["max"]) == ("on-failure", 6)
    assert (rendered["command"], rendered["slurm"]) == ("deepspeed a.py", {"partition": "gpu"})
    for flag in ("--rdma", "--selector", "--hostNetwork"):
        assert f"{flag}: warning: it is ignored" in warnings


def test_text_stays_text(workspace):
    values = {f"V{index}": text for index, text in enumerate([*AWKWARD, "a=b,c", "\t\x1b", "null"])}
    flags = [f"--env={name}={text}" for name, text in values.items()]
    command = "cd 'a b'\necho \"${HOME}\" $(date)"
    rendered, _, _ = translate(workspace, "tf", "--name=job", *flags, "--", command)
    got = {name: rendered["env"][name].removeprefix("${}") for name in values}
    assert (got, rendered["command"]) == (values, command)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tf true", "tfjob: it needs --name"),
        ("tf --name=a", "it needs a command"),
        ("tfjbo --name=a true", 'did you mean "tfjob"?'),
        ("spark --name=a true", "cannot run Arena's kind"),
        ("tf --name=a --worker=2 true", "did you mean --workers?"),
        ("tf --name=a python a.py --lr=1", "put the whole command in quotes"),
        ("tf --name=a --gpus=two true", "--gpus: it must be a whole number"),
        ("tf --name=a/b true", "--name: "),
        ("mpi --name=a --ps=1 true", "--ps: mpijob has no such flag"),
        ("tf --name=a --sync-mode=git true", "it needs --sync-source"),
        ("tf --name=a --data=./x:/x true", "use --data-dir=./x:/x"),
        ("tf --name=a --data=set true", "--data: it must be NAME:/MOUNT"),
        ("tf --name=a --env=A true", "--env: it must be NAME=VALUE"),
        ("tf --name=a true --workers", "--workers needs a value"),
    ],
)
def test_a_bad_line_names_its_flag(workspace, line, message):
    assert message in workspace.run("sgang", "submit", *line.split(), status=2).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sparkjob --name=s --jar=local:///a.jar --main-class=A", "Spark cluster"),
        ("--jar=a.jar spark --name=s", "Spark cluster"),
        ("spark --help", "Spark cluster"),
        ("rayjob --name=r --head-cpu=1 true", "Ray cluster"),
        ("rj --name=r --enable-autoscaler true", "Ray cluster"),
        ("volcanojob --name=v --min-available=2", "Volcano's scheduler"),
        ("vj --task-replicas 2", "Volcano's scheduler"),
        ("xgboostjob --name=x --rounds=2 true", "tfjob"),
    ],
)
def test_a_kind_that_we_do_not_run_is_refused_before_its_flags(workspace, line, cause):
    error = workspace.run("sgang", "validate", *line.split(), status=2).err
    assert "cannot run Arena's kind" in error
    assert cause in error


def test_a_job_file_may_be_named_like_a_kind(workspace):
    (workspace.path / "mpi").write_text("{name: a, command: date}")
    assert workspace.run("sgang", "validate", "mpi").out == "mpi: valid\n"
    assert workspace.run("sgang", "validate", "-f", "mpi").out == "mpi: valid\n"
    assert "--sync-mode" in workspace.run("sgang", "submit", "tfjob", "--help").out


def test_what_the_launchers_pod_would_run_once_is_not_run_in_every_rank(workspace):
    def launch(line):
        words = ("mpi", "--name=a", "--workers=2", line)
        return json.loads(workspace.run("sgang", "render", "--json", *words).out)["job"]["launch"]

    assert launch("tar xf a.tar && mpirun ./sum") == launch("./start.sh") == "once"
    assert launch("set -e; cd /; export A=b; mpirun ./sum") == "per-rank"


def test_git_sync_4s_variables_are_read_as_the_older_ones_are(workspace):
    line = "tf --sync-mode=git --sync-source=https://example.org/a.git -e GITSYNC_PERIOD=1s"
    rendered, script, warnings = read(
        workspace,
        f"{line} -e GITSYNC_REF=v2 -e GITSYNC_LINK=b -e GITSYNC_USERNAME=me "
        "-e GITSYNC_PASSWORD=pa55word",
    )
    code = rendered["code"]
    assert (code["ref"], code["mount"]) == ("v2", "code/b")
    assert code["password"] == {"env": "GITSYNC_PASSWORD"}
    assert list(rendered["env"]) == ["workers", "gpus"]
    assert "pa55word" not in script + warnings
    assert "GITSYNC_PERIOD is ignored" in warnings
    words = (*line.split(), "--name=a", "-e", "GITSYNC_SPARSE_CHECKOUT_FILE=f", "true")
    assert "cannot be honoured" in workspace.run("sgang", "validate", *words, status=2).err
