"""Init containers, and the programs of node_setup that they become."""

import pytest

from harness.manifests import (
    assert_refused,
    claim_of,
    job,
    limits,
    manifest,
    pods,
    translate,
    variables,
    volume_and_claim,
    write,
)
from harness.text import AWKWARD

VOLUMES = [{"name": "work", "emptyDir": {}}, {"name": "set", **claim_of("set")}]
WORK = {"name": "work", "mountPath": "/work"}
SET = {"name": "set", "mountPath": "/set"}
TOKEN = {"secretKeyRef": {"name": "hub", "key": "token"}}
SECRET = manifest("Secret", "hub", stringData={"token": "hunter2-of-the-hub"})


def after(*first, replicas=1, **container):
    containers = [{"name": f"init{i}", **one} for i, one in enumerate(first)]
    pod = {"initContainers": containers, "volumes": VOLUMES}
    return pods(replicas, pod=pod, **{"command": ["./train"], **container})


def pytorch(*first, **container):
    return job("PyTorchJob", {"Master": after(*first, **container)})


def line(text, **container):
    return {"image": "busybox", "command": ["sh", "-c", text], **container}


def read(workspace, *documents):
    return translate(workspace, write(workspace, *documents))


def test_an_init_container_keeps_its_own_image_variables_and_mounts(workspace):
    first = {"image": "fetcher:1", "args": ["$(A)"], "env": variables(A="own")}
    first |= {"volumeMounts": [WORK, SET], "workingDir": "/work"}
    training = pytorch(first, line("true"), image="trainer:1", env=variables(A="main"))
    rendered, _, warnings = read(
        workspace, training, *volume_and_claim("set", hostPath={"path": "/"})
    )
    assert list(rendered["node_setup"]) == ["init0", "init1"]
    program = rendered["node_setup"]["init0"]
    assert program["image"] == {"uri": "docker://fetcher:1", "writable": True}
    assert (program["args"], program["env"], program["each"]) == (["own"], {"A": "own"}, "rank")
    assert len(program["volumes"]) == 2
    assert "env" not in rendered
    assert "nothing mounts it" not in warnings
    assert "no site file" not in warnings


def test_its_text_is_converted_to_the_same_job(workspace):
    read(workspace, pytorch({"command": ["echo", *AWKWARD, "~/a", "$HOME", "*"]}))


def test_roles_that_differ_keep_their_own(workspace):
    roles = {"Master": after(line("a")), "Worker": after(line("b"))}
    rendered, _, _ = read(workspace, job("PyTorchJob", roles))
    assert {name: one["role"] for name, one in rendered["node_setup"].items()} == {
        "master-init0": "master",
        "worker-init0": "worker",
    }


def test_its_secret_is_written_nowhere(workspace):
    file = write(workspace, pytorch(line("./fetch", env=variables(T=TOKEN))), SECRET)
    for command in (["convert"], ["render", "--json"]):
        result = workspace.run("sgang", *command, file)
        assert "HUB_TOKEN" in result.out
        assert "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    "first",
    [
        line("until nslookup job-master-0; do echo waiting for master; sleep 2; done;"),
        line("e=1; for i in $(seq 100); do if nslookup job-master-0; then e=0 && break; fi; done"),
        line(
            "while ! getent hosts $PEER >/dev/null 2>&1; do sleep 1; done",
            env=variables(PEER="job-worker-1"),
        ),
        line("until nc -z $MASTER_ADDR $MASTER_PORT; do sleep 1; done"),
        line("until ping -c1 ${JOB}-master-0; do :; done"),
        line("until curl -sf http://store:2379/health; do sleep 1; done"),
        line("until nslookup db.$(cat /run/namespace).svc.cluster.local; do sleep 2; done"),
        {"image": "busybox", "command": ["nslookup", "job-master-0"]},
    ],
)
def test_one_that_only_waits_for_a_pod_is_left_out(workspace, first):
    rendered, _, warnings = read(workspace, pytorch(first), manifest("Service", "store"))
    assert "node_setup" not in rendered
    assert "it only waits for" in warnings


@pytest.mark.parametrize(
    "text",
    [
        "until nslookup files.example.org; do sleep 2; done",
        "until test -e /set/ready; do sleep 2; done",
        "mkdir -p /set/job-master-0",
        "echo job-master-0",
        "cp -r /src store",
    ],
)
def test_any_other_runs(workspace, text):
    rendered, _, _ = read(workspace, pytorch(line(text)), manifest("Service", "store"))
    assert rendered["node_setup"]["init0"]["command"] == ["sh", "-c", text]


@pytest.mark.parametrize(
    ("first", "marker", "cause"),
    [
        (line("until nslookup job-master-0; do :; done; cp a b"), '"sh"', "have no names here"),
        (line("nslookup job-master-0 > /work/address"), '"sh"', "have no names here"),
        (line("wget http://job-master-0:80/set.tar"), '"sh"', "have no names here"),
        (line("sleep 9", restartPolicy="Always"), "restartPolicy", "is a second container"),
        (line("nvidia-smi", resources=limits(1)), "{", "more GPUs"),
        (line("./fetch --token $T", env=variables(T=TOKEN)), '"sh"', "process list"),
        ({"command": ["fetch", "$(T)"], "env": variables(T=TOKEN)}, "fetch", "process list"),
        (line("true", comand=["a"]), "comand", 'did you mean "command"?'),
    ],
)
def test_one_that_cannot_be_honoured_is_refused(workspace, first, marker, cause):
    assert_refused(workspace, [pytorch(first), SECRET], marker, cause)


def test_those_of_an_mpijob_run_as_often_as_in_its_pods(workspace):
    roles = {
        "Launcher": after(line("a", volumeMounts=[SET]), command=["mpirun", "./train"]),
        "Worker": after(line("b", volumeMounts=[WORK]), replicas=2, command=["sshd"]),
    }
    rendered, _, _ = read(workspace, job("MPIJob", roles, slotsPerWorker=2))
    assert {name: one["each"] for name, one in rendered["node_setup"].items()} == {
        "init0": "node",
        "launcher-init0": "job",
    }
    roles["Launcher"] = after(line("a", volumeMounts=[SET, WORK]), command=["mpirun", "./train"])
    assert_refused(workspace, [job("MPIJob", roles)], "{", "make it two init containers")


@pytest.mark.parametrize(
    ("programs", "cause"),
    [
        ({"echo a": "b"}, "in quotes"),
        ({"a": {"env": {"A": "1"}}}, "needs a command"),
        ({"a": {"command": "b", "cpus": 2}}, 'unknown key "cpus"'),
        ({"a": {"command": "b", "role": "chief"}}, 'no role "chief"'),
        ({"a": {"command": "b", "each": "pod"}}, "each cannot be"),
    ],
)
def test_a_job_files_own_programs_are_checked(workspace, programs, cause):
    file = workspace.write_job(command="true", node_setup=programs)
    assert cause in workspace.run("sgang", "validate", file, status=2).err
