"""Kubeflow's jobs as job files: their shapes and policies."""

import pytest

from harness.manifests import (
    job,
    limits,
    manifest,
    mounting,
    pods,
    shapes,
    translate,
    variables,
    write,
)

TRAIN = ["python", "train.py"]
ONE = (1, None, 1, 0, None)


def read(workspace, *documents):
    return translate(workspace, write(workspace, *documents))


def test_the_first_tfjob_is_one_master_and_may_leave_its_gpus_empty(workspace):
    text = """\
apiVersion: kubeflow.org/v1alpha1
kind: TFJob
metadata: {name: digits}
spec:
  replicaSpecs:
    - template:
        spec:
          restartPolicy: OnFailure
          containers:
            - name: tensorflow
              image: example.org/lab/digits:gpu
              resources:
                limits:
                  nvidia.com/gpu: 1
"""
    rendered, script, _ = read(workspace, text)
    assert shapes(rendered) == {"master": (1, None, 1, 1, None)}
    assert "#SBATCH --gpus-per-task=1\n" in script
    assert rendered["image"] == {
        "uri": "docker://example.org/lab/digits:gpu",
        "workdir": True,
        "writable": True,
    }
    assert (rendered["restart"]["policy"], rendered["success"]) == ("on-failure", "master")
    assert "command" not in rendered

    rendered, _, warnings = read(workspace, text.replace("gpu: 1", "gpu: "))
    assert shapes(rendered) == {"master": ONE}
    assert "manifest.yaml:14:19: warning: nvidia.com/gpu has no value" in warnings

    policy = "          restartPolicy: OnFailure\n"
    assert read(workspace, text + policy)[1] == script
    file = write(workspace, text + policy.replace("OnFailure", "Never"))
    assert "15:11: duplicate key" in workspace.run("sgang", "validate", file, status=2).err


def test_what_the_operators_old_examples_have_is_taken(workspace):
    share = mounting("/out", {"azureFile": {"shareName": "out", "readOnly": True}})
    master = pods(command=TRAIN, **share) | {"imagePullPolicy": "Always"}
    rendered, _, warnings = read(workspace, job("PyTorchJob", {"Master": master}))
    assert rendered["volumes"] == [{"name": "v", "mount": "/out", "read_only": True}]
    assert 'no driver "azureFile", so the site file must name the volume' in warnings
    assert "imagePullPolicy is ignored" in warnings

    roles = {"Launcher": pods(command=["mpirun", *TRAIN]), "Worker": pods(2)}
    early, late = (read(workspace, job("MPIJob", roles, version)) for version in ("v2", "v2beta1"))
    assert early == late


@pytest.mark.parametrize(
    ("version", "specs", "kind"),
    [
        ("mlkube.io/v1beta1", "replica_specs", "tf_replica_type"),
        ("tensorflow.org/v1alpha1", "replicaSpecs", "tfReplicaType"),
        ("kubeflow.org/v1alpha1", "ReplicaSpecs", "TfReplicaType"),
    ],
)
def test_early_spellings_and_a_server_with_no_template(workspace, version, specs, kind):
    spec = {
        specs: [
            {kind: "PS", "replicas": 2},
            {kind: "WORKER", "replicas": 3, "template": pods(command=TRAIN)["template"]},
        ],
        "tfImage": "tf:1",
        "terminationPolicy": {"chief": {"replicaName": "WORKER", "replicaIndex": 1}},
        "tensorboard": {"logDir": "/logs"},
    }
    rendered, _, _ = read(workspace, manifest("TfJob", "job", version, spec=spec))
    server, worker = rendered["roles"].values()
    assert (server["replicas"], worker["replicas"]) == (2, 3)
    assert server["image"] == {"uri": "docker://tf:1", "writable": True}
    assert "Server" in server["command"][2]
    assert (rendered["success"], rendered["tensorboard"]) == ("worker-1", {"logdir": "/logs"})


@pytest.mark.parametrize("version", ["v1alpha2", "v1beta1", "v1beta2", "v1"])
def test_a_tfjob_has_its_roles_with_the_chief_first(workspace, version):
    roles = {
        "PS": pods(2, command=TRAIN, resources={"requests": {"cpu": "2500m", "memory": "1G"}}),
        "Worker": pods(4, "ExitCode", command=TRAIN, resources=limits(2, memory="1.5Gi")),
        "Evaluator": pods(0, command=TRAIN),
        "Chief": pods(1, "OnFailure", command=TRAIN, args=["--chief"]),
    }
    policy = {"backoffLimit": 5, "activeDeadlineSeconds": 5400}
    spec = {"runPolicy": policy} if version == "v1" else policy
    rendered, script, warnings = read(workspace, job("TFJob", roles, version, **spec))
    assert list(shapes(rendered).items()) == [
        ("chief", ONE),
        ("ps", (2, None, 3, 0, "954Mi")),
        ("worker", (4, None, 1, 2, "1536Mi")),
    ]
    policies = [role["restart"] for role in rendered["roles"].values()]
    assert policies == ["on-failure", "never", "exit-code"]
    assert rendered["roles"]["chief"]["command"] == [*TRAIN, "--chief"]
    assert (rendered["restart"]["max"], rendered["deadline"]) == (5, "1h30m")
    assert (script.count("#SBATCH hetjob"), warnings) == (2, "")


@pytest.mark.parametrize(
    ("kind", "names", "spec", "success", "policy"),
    [
        ("TFJob", "Worker PS", {}, "worker-0", "never"),
        ("TFJob", "Worker PS", {"successPolicy": ""}, "worker-0", "never"),
        ("TFJob", "Worker PS", {"successPolicy": "AllWorkers"}, "worker", "never"),
        ("TFJob", "Worker Chief", {"successPolicy": "AllWorkers"}, "chief", "never"),
        ("PyTorchJob", "Worker Master", {}, "all", "on-failure"),
        ("PyTorchJob", "Worker", {}, "all", "on-failure"),
        ("MPIJob", "Launcher Worker", {}, "all", "never"),
        ("MPIJob", "Launcher Worker", {"version": "v2beta1"}, "all", "on-failure"),
    ],
)
def test_the_operators_default_policies(workspace, kind, names, spec, success, policy):
    roles = {name: pods(command=TRAIN) for name in names.split()}
    if kind == "MPIJob":
        roles["Worker"] = pods()
    rendered, _, _ = read(workspace, job(kind, roles, **spec))
    assert (rendered["success"], rendered["restart"]["policy"]) == (success, policy)
    assert rendered["restart"]["max"] == (6 if "version" in spec else 3)


def test_a_suspended_job_is_held(workspace):
    suspended = job("TFJob", {"Worker": pods(command=TRAIN)}, runPolicy={"suspend": True})
    assert "#SBATCH --hold\n" in read(workspace, suspended)[1]


@pytest.mark.parametrize(
    ("command", "gpus", "spec", "launch", "shape"),
    [
        (TRAIN, 4, {}, "per-rank", (3, None, 8, 4, "16Gi")),
        (["torchrun", "t.py"], 1, {}, "per-rank", (3, None, 8, 1, "16Gi")),
        (["torchrun", "t.py"], 4, {}, "per-node", (12, 4, 2, 1, "4Gi")),
        (["torchrun", "t.py"], 0, {"nprocPerNode": "cpu"}, "per-node", (24, 8, 1, 0, "2Gi")),
        (["./start.sh"], 0, {"nprocPerNode": "2"}, "per-node", (6, 2, 4, 0, "8Gi")),
        (["./start.sh"], 1, {"nprocPerNode": "2"}, "per-node", (3, 1, 8, 1, "16Gi")),
        (TRAIN, 2, {"elasticPolicy": {"nProcPerNode": 2}}, "per-node", (6, 2, 4, 1, "8Gi")),
        (["sh", "-c", "torchrun --nproc=$EACH t.py"], 0, {}, "per-node", (6, 2, 4, 0, "8Gi")),
    ],
)
def test_a_pytorch_pod_holds_its_processes(workspace, command, gpus, spec, launch, shape):
    resources = limits(gpus, cpu=8, memory="16Gi")
    worker = pods(3, command=command, resources=resources, env=variables(EACH="2"))
    rendered, _, _ = read(workspace, job("PyTorchJob", {"Worker": worker}, **spec))
    assert (rendered["launch"], shapes(rendered)) == (launch, {"worker": shape})


@pytest.mark.parametrize(
    ("line", "slots", "gpus", "shape", "warning"),
    [
        ("mpirun ./sum", 1, 0, (2, None, 4, 0, None), ""),
        ("mpirun ./sum", 1, 1, (2, 1, 4, 1, None), ""),
        ("mpirun -np 8 ./sum", 4, 4, (8, 4, 1, 1, None), ""),
        ("mpirun -np 4 --oversubscribe ./sum", 1, 2, (4, 2, 2, 1, None), ""),
        ("mpirun -npernode 2 ./sum", 4, 4, (4, 2, 2, 2, None), ""),
        ("mpirun -np 2 ./sum", 4, 4, (2, 2, 1, 1, None), "asks for 2 of the 8 slots"),
        ("horovodrun -np 2 ./sum", 1, 0, (2, None, 4, 0, None), ""),
    ],
)
def test_an_mpi_launcher_takes_no_allocation(workspace, line, slots, gpus, shape, warning):
    roles = {
        "Launcher": pods(command=line.split(), resources=limits(cpu=16), env=variables(A="1")),
        "Worker": pods(2, command=["sshd"], resources=limits(gpus, cpu=4), env=variables(B="2")),
    }
    rendered, script, warnings = read(workspace, job("MPIJob", roles, slotsPerWorker=slots))
    assert shapes(rendered) == {"worker": shape}
    assert f"#SBATCH --ntasks={shape[0]}\n" in script
    assert (rendered["command"], rendered["env"]) == (line.split(), {"A": "1", "B": "2"})
    for said in (warning, "Launcher's resources are ignored", "Worker's command is ignored"):
        assert said in warnings


def test_a_worker_keeps_its_variables_and_may_only_wait(workspace):
    launcher = pods(command=["mpirun", "-x", "A", "./sum"], env=variables(A="1", B="1"))
    waits = ["sh", "-c", "/usr/sbin/sshd && sleep infinity"]
    roles = {"Launcher": launcher, "Worker": pods(2, command=waits, env=variables(A="2", B="2"))}
    assert read(workspace, job("MPIJob", roles))[0]["env"] == {"A": "1", "B": "2"}
    roles["Worker"] = pods(2, command=["sh", "-c", "tar xf a.tar && /usr/sbin/sshd -D"])
    said = workspace.run("sgang", "validate", write(workspace, job("MPIJob", roles)), status=2).err
    assert "the Worker's command would not run" in said


def test_the_first_pods_host_name_becomes_its_address(workspace):
    words = ["t", "--url=tcp://job-master-0.lab.svc:29500", "--host", "job-master-0"]
    master = pods(command=[*words, "--log=/logs/job-master-0"])
    assert read(workspace, job("PyTorchJob", {"Master": master}))[0]["command"][1:] == [
        *("--url=tcp://${MASTER_ADDR}:29500", "--host", "${MASTER_ADDR}"),
        "--log=/logs/job-master-0",
    ]
    file = write(workspace, job("TFJob", {"Worker": pods(command=["t", "job-worker-0:2222"])}))
    assert "no host's name" in workspace.run("sgang", "validate", file, status=2).err


def test_mpirun_is_found_behind_a_shell_and_an_entry_point(workspace):
    def launched(**container):
        roles = {"Launcher": pods(image="i", **container), "Worker": pods(2, image="i")}
        spec = {"mpiImplementation": "MPICH", "runLauncherAsWorker": True}
        return read(workspace, job("MPIJob", roles, "v2beta1", **spec))[0]

    rendered = launched(args=["mpirun", "-n", "3", "-x", "A=b", "/sum", "5"])
    assert (rendered["args"], rendered["env"]) == (["/sum", "5"], {"A": "b"})
    assert (rendered["srun"], rendered["roles"]["worker"]["replicas"]) == ({"mpi": "pmi2"}, 3)
    rendered = launched(command=["/bin/sh", "-ec"], args=["cd /; mpirun ./sum"])
    assert rendered["command"] == "set -e; cd /; mpirun ./sum"


def test_the_first_mpijob_asks_for_a_total_of_gpus(workspace):
    spec = {"gpus": 16, "template": pods(command=["mpirun", "./sum"])["template"]}
    rendered, script, _ = read(
        workspace, manifest("MPIJob", "j", "kubeflow.org/v1alpha1", spec=spec)
    )
    assert shapes(rendered) == {"worker": (16, 8, 1, 1, None)}
    assert "#SBATCH --gres=gpu:8\n" in script


def test_several_jobs_in_a_list_and_overrides_of_them_all(workspace):
    jobs = [job("TFJob", {"Worker": pods(command=TRAIN)}, name=name) for name in ("a", "b")]
    file = write(workspace, {"apiVersion": "v1", "kind": "List", "items": jobs})
    script = workspace.run("sgang", "render", file, "--set", "roles.worker.replicas=5").out
    assert script.count("#SBATCH --ntasks=5\n") == 2
    for command in ("convert", "run"):
        assert "this is a second job" in workspace.run("sgang", command, file, status=2).err
