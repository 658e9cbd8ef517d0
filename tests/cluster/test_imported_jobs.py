"""Kubeflow's manifests and Arena's lines, submitted."""

import json
import sys

import pytest

from harness.cluster import Cluster
from harness.manifests import (
    claim_of,
    job,
    limits,
    manifest,
    mounting,
    pods,
    variables,
    volume_and_claim,
    write,
)
from harness.ranks import PROGRAM, REPORT, column, take_reports
from harness.servers import files_holding
from harness.text import AWKWARD
from harness.workspace import wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = tmp_path_factory.mktemp("imported")
    (path / "report.py").write_text(PROGRAM)
    with Cluster(path, "--gpus", 2) as sandbox:
        yield sandbox


def submit(cluster, *documents, options=(), status=0):
    return cluster.run(
        "sgang", "submit", "--wait", write(cluster, *documents), *options, status=status
    )


def test_a_tfjob_ends_with_its_chief_and_its_text_arrives(cluster):
    env = variables(
        WHO={"fieldRef": {"fieldPath": "metadata.name"}}, PRICE="$$$(WHO) ${HOME} $(HOME)"
    )
    roles = {
        "PS": pods(command=["sleep", "infinity"]),
        "Chief": pods(command=REPORT, args=["$(PRICE)", *AWKWARD], env=env),
    }
    submit(cluster, job("TFJob", roles))
    (report,) = take_reports(cluster.path)
    assert report["arguments"] == ["$job-chief-0 ${HOME} $(HOME)", *AWKWARD]
    config = json.loads(report["TF_CONFIG"])
    assert (list(config["cluster"]), config["task"]["type"]) == (["chief", "ps"], "chief")


@pytest.mark.parametrize(
    ("policy", "code", "restarts"), [(None, 3, 0), ("ExitCode", 3, 0), ("ExitCode", 130, 1)]
)
def test_restart_policies_count_against_the_backoff_limit(cluster, policy, code, restarts):
    roles = {"Worker": pods(1, policy, command=["sh", "-c", f"exit {code}"])}
    submit(cluster, job("TFJob", roles, runPolicy={"backoffLimit": 1}), status=code)
    assert cluster.get()["restarts"] == restarts


def test_pytorch_workers_outlive_their_master(cluster):
    late = "until sgang get job | grep -q 'master.*Succeeded'; do sleep 0.1; done; exec \"$@\""
    roles = {
        "Worker": pods(2, command=["sh", "-c", late, "-", *REPORT, "$(RANK)/$(WORLD_SIZE)"]),
        "Master": pods(command=[*REPORT, "$(RANK)/$(WORLD_SIZE)"]),
    }
    submit(cluster, job("PyTorchJob", roles))
    reports = take_reports(cluster.path)
    assert column(reports, "arguments") == [["0/3"], ["1/3"], ["2/3"]]
    assert column(reports, "PET_NODE_RANK") == ["0", "1", "2"]

    stubborn = "trap 'touch told; exit 1' TERM; touch ready; while :; do sleep 0.1; done"
    roles["Worker"] = pods(restart="Always", command=["sh", "-c", stubborn])
    roles["Master"] = pods(command=["sh", "-c", "until test -e ready; do sleep 0.1; done"])
    submit(cluster, job("PyTorchJob", roles), options=["--set", "linger=1s"])
    assert (cluster.path / "told").exists()


def test_a_pytorch_rank_counts_pods_that_hold_several_processes(cluster):
    role = pods(command=REPORT, resources=limits(2))
    submit(cluster, job("PyTorchJob", {"Master": role, "Worker": role}, nprocPerNode="2"))
    names = ("RANK", "WORLD_SIZE", "PET_NNODES", "PET_NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES")
    assert [tuple(map(report.get, names)) for report in take_reports(cluster.path)] == [
        ("0", "4", "2", "2", "0,1"),
        ("1", "4", "2", "2", "0,1"),
    ]


@pytest.mark.usefixtures("pmix")
def test_an_mpijob_fills_its_workers_slots(cluster):
    roles = {
        "Launcher": pods(command=["mpirun", "-np", "4", "-x", "A=b"], args=REPORT),
        "Worker": pods(2, command=["/usr/sbin/sshd", "-De"]),
    }
    submit(cluster, job("MPIJob", roles, "v2beta1", slotsPerWorker=2))
    reports = take_reports(cluster.path)
    assert column(reports, "PMIX_RANK") == ["0", "1", "2", "3"]
    assert (column(reports, "SGANG_NODE_RANK"), reports[3]["A"]) == (["0", "0", "1", "1"], "b")


def test_an_arena_etjob_runs_on_its_workers(cluster):
    line = "etjob --name=et --workers=2 --gpus=2 --max-workers=4 --wait"
    command = f"""horovodrun
        -np $((${{workers}}*${{gpus}}))
        --hostfile /nowhere
        {sys.executable} report.py"""
    cluster.run("sgang", "submit", *line.split(), command)
    assert column(take_reports(cluster.path), "HOROVOD_LOCAL_RANK") == ["0", "1", "0", "1"]


def test_a_claim_a_config_map_and_a_secret_reach_their_roles(cluster):
    (cluster.path / "share").mkdir()
    token = {"secretKeyRef": {"name": "hub", "key": "token"}}
    roles = {
        "Chief": pods(
            command=["sh", "-c", "echo $TOKEN >/results/token"],
            env=variables(TOKEN=token),
            **mounting("/results", claim_of("results"), subPathExpr="first"),
        ),
        "Worker": pods(
            command=["sh", "-c", 'echo "rate $(cat /settings/rate), token [$TOKEN]"'],
            **mounting("/settings", {"configMap": {"name": "settings"}}),
        ),
    }
    output = submit(
        cluster,
        job("TFJob", roles),
        manifest("Secret", "hub", stringData={"token": "only-for-the-chief"}),
        manifest("ConfigMap", "settings", data={"rate": "0.1"}),
        *volume_and_claim("results", hostPath={"path": str(cluster.path / "share")}),
        options=["--set", "success=all"],
    ).out
    assert "[worker-0] rate 0.1, token []" in output
    assert (cluster.path / "share/first/token").read_text() == "only-for-the-chief\n"
    assert files_holding("only-for-the-chief", cluster.path / "home") == []


def test_an_arena_line_has_its_code_files_and_log_directory(cluster):
    script = "#!/bin/sh\ncp /settings/a.json $1/copy\necho password [$GIT_SYNC_PASSWORD]\n"
    cluster.write_program("digits.git/start.sh", script)
    commit = "git -c user.name=test -c user.email=test@example.org commit -qm first"
    cluster.run("sh", "-c", f"cd digits.git && git init -q && git add . && {commit}")
    (cluster.path / "a.json").write_text("{}")
    line = (
        "tf --name=synced --syncMode=git --syncSource=./digits.git --tensorboard --wait "
        "--env=GIT_SYNC_USERNAME=me --env=GIT_SYNC_PASSWORD=only-for-git "
        "--config-file=a.json:/settings/a.json"
    )
    output = cluster.run(
        "sgang", "submit", *line.split(), "code/digits/start.sh /training_logs"
    ).out
    assert "password []" in output
    assert (cluster.path / "home/checkpoints/synced/copy").read_text() == "{}"
    assert files_holding("only-for-git", cluster.path / "home") == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("line", "tf --name=line sleep infinity -e GIT_SYNC_PASSWORD"),
        ("file", "file.yaml --set secrets.TOKEN.value"),
    ],
)
def test_a_line_that_waits_shows_no_password_in_the_process_list(cluster, name, words):
    cluster.write_job("file", command="sleep infinity")
    cluster.start(f"sgang submit {words}=only-$((6 * 7)) --wait", name)
    wait_for(lambda: cluster.run("sgang", "get", name, status=None).status == 0, "its record")
    processes = cluster.run("ps", "-ww", "-eo", "args").out
    cluster.run("sgang", "cancel", name)
    assert f"{words}=xxxxxxx --wait" in processes
    assert "only-42" not in processes
