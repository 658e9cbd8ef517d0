"""Kubeflow Trainer's TrainJob as a job file."""

import copy
import json
import random

import pytest

from harness.manifests import (
    assert_refused,
    limits,
    manifest,
    replicated,
    runtime,
    shapes,
    train_job,
    translate,
    variables,
    write,
)

TORCHRUN = ["torchrun", "train.py"]
MPIRUN = ["mpirun", "--hostfile", "/etc/mpi/hostfile", "python", "train.py"]
NODE = replicated("node", "trainer", command=["./train"])
POD_PATCH = {
    "volumes": [{"name": "set", "hostPath": {"path": "/"}}],
    "containers": [{"name": "node", "volumeMounts": [{"name": "set", "mountPath": "/set"}]}],
    "nodeSelector": {"zone": "a"},
}
TO_NODE = {"targetJobs": [{"name": "node"}]}


def read(workspace, *documents):
    return translate(workspace, write(workspace, *documents))


def runtime_patch(pod):
    jobs = [{"name": "node", "template": {"spec": {"template": {"spec": pod}}}}]
    changes = {"template": {"spec": {"replicatedJobs": jobs}}}
    return {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": changes}]}


@pytest.mark.parametrize(
    ("trainer", "shape", "told"),
    [
        ({"numProcPerNode": 2}, (4, 2, 1, 0, None), None),
        ({}, (2, 1, 1, 0, None), None),
        ({"resourcesPerNode": limits(4, cpu=8, memory="16Gi")}, (8, 4, 2, 1, "4Gi"), None),
        (
            {"resourcesPerNode": {"requests": {"cpu": 2}, "limits": {"cpu": 4}}},
            (4, 2, 2, 0, None),
            None,
        ),
        (
            {"numProcPerNode": "cpu", "resourcesPerNode": limits(cpu="2500m")},
            (6, 3, 1, 0, None),
            None,
        ),
        ({"numProcPerNode": 2, "resourcesPerNode": limits(1)}, (2, 1, 1, 1, None), "2"),
        ({"command": ["./start.sh"], "resourcesPerNode": limits(2)}, (2, 1, 1, 2, None), "2"),
    ],
)
def test_torch_starts_a_launcher_on_each_node(workspace, trainer, shape, told):
    rendered, script, _ = read(
        workspace, train_job(**{"command": TORCHRUN, "numNodes": 2, **trainer})
    )
    assert (rendered["launch"], shapes(rendered)) == ("per-node", {"node": shape})
    assert rendered["env"].get("PET_NPROC_PER_NODE") == told
    assert "#SBATCH --nodes=2\n" in script


def test_only_a_standard_runtimes_own_image_gives_way_to_the_host(workspace):
    rendered, _, _ = read(workspace, train_job(command=TORCHRUN))
    assert rendered["image"]["uri"].startswith("docker://pytorch/pytorch:")
    assert rendered["image"]["fallback"] == "host"
    rendered, _, _ = read(workspace, train_job(command=TORCHRUN, image="own:1"))
    assert rendered["image"] == {"uri": "docker://own:1", "workdir": True, "writable": True}


@pytest.mark.parametrize(
    ("name", "trainer", "shape"),
    [
        ("deepspeed-distributed", {"numNodes": 2}, (2, 1, 1, 0, None)),
        (
            "deepspeed-distributed",
            {"numNodes": 3, "resourcesPerNode": limits(4)},
            (12, 4, 1, 1, None),
        ),
        ("mlx-distributed", {"numProcPerNode": 2}, (2, 2, 1, 0, None)),
    ],
)
def test_an_mpi_launcher_is_one_of_the_nodes(workspace, name, trainer, shape):
    rendered, _, warnings = read(workspace, train_job(name, command=MPIRUN, image="i", **trainer))
    assert (shapes(rendered), rendered["image"]["uri"]) == ({"node": shape}, "docker://i")
    assert "ignored" not in warnings


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        ({}, "full_finetune_distributed --config llama3_2/1B_full"),
        (
            {"resourcesPerNode": limits(1)},
            "run full_finetune_single_device --config llama3_2/1B_full_single_device",
        ),
        (
            {"args": ["model.lora_attn_modules=[q_proj]"]},
            "lora_finetune_distributed --config llama3_2/1B_lora",
        ),
        (
            {"args": ["model.quantize_base=True"], "numProcPerNode": 1},
            "run lora_finetune_single_device --config llama3_2/1B_qlora_single_device",
        ),
    ],
)
def test_torchtune_gets_its_recipe_and_its_initializers(workspace, trainer, words):
    fetch = {"initializer": {"dataset": {"storageUri": "hf://lab/set"}}}
    document = train_job("torchtune-llama3.2-1b", fetch, command=["tune", "run"], **trainer)
    rendered, _, _ = read(workspace, document)
    assert f"{words} output_dir=/workspace/output " in " ".join(rendered["command"])
    assert [
        (one["env"]["STORAGE_URI"], one["each"]) for one in rendered["node_setup"].values()
    ] == [
        ("hf://lab/set", "job"),
        ("hf://meta-llama/Llama-3.2-1B-Instruct", "job"),
    ]
    assert "SGANG_CHECKPOINT_DIR" in json.dumps(rendered["roles"]["node"]["volumes"])


@pytest.mark.parametrize(
    "spec",
    [
        runtime_patch(POD_PATCH),
        {"podTemplateOverrides": [{**TO_NODE, "spec": POD_PATCH}]},
        {"podSpecOverrides": [TO_NODE | POD_PATCH]},
    ],
)
def test_each_releases_patches_reach_the_pod(workspace, spec):
    rendered, _, warnings = read(workspace, train_job(spec=spec, command=TORCHRUN))
    assert "/set" in json.dumps(rendered["volumes"])
    assert "nodeSelector is ignored" in warnings


def test_a_runtime_in_the_files_gives_what_the_job_leaves_open(workspace):
    node = replicated("node", "trainer", image="i", command=["a"], env=variables(A="1", B="2"))
    node["template"]["spec"]["backoffLimit"] = 1
    own = runtime({"numNodes": 3}, node, failurePolicy={"maxRestarts": 2})
    args = ["$(B)", "$(JOB_COMPLETION_INDEX)", "--master=job-node-0-0.job"]
    spec = {"suspend": True, "activeDeadlineSeconds": 600}
    rendered, _, _ = read(workspace, train_job("own", spec, env=variables(B="3"), args=args), own)
    assert shapes(rendered) == {"node": (3, 1, 1, 0, None)}
    assert rendered["command"] == ["a", "3", "${SGANG_NODE_RANK}", "--master=${SGANG_MASTER_ADDR}"]
    assert (rendered["restart"]["max"], rendered["deadline"]) == (5, "10m")
    assert (rendered["env"]["A"], rendered["slurm"]["hold"]) == ("1", True)


@pytest.mark.parametrize(
    ("documents", "marker", "cause"),
    [
        ([train_job("torch-distribute")], "torch-distribute", '"torch-distributed"?'),
        ([train_job("torch-distributed-with-cache")], "cache", "service in Kubernetes"),
        ([train_job("flux-distributed")], "flux", "Flux cannot be honoured"),
        ([train_job()], "torch-distributed", "give trainer.command"),
        ([train_job(command=TORCHRUN, numNode=2)], "numNode", 'did you mean "numNodes"?'),
        ([train_job(command=TORCHRUN, numProcPerNode="two")], "two", "whole number"),
        (
            [train_job(spec={"initializer": {"model": {"storageUri": "hf://a/b"}}})],
            "model",
            "has no model-initializer",
        ),
        (
            [train_job(spec=runtime_patch({"containers": [{"name": "other"}]}))],
            "{",
            "has none of that name",
        ),
        ([train_job("own"), runtime({"flux": {}}, NODE)], "flux", "cannot be honoured"),
        (
            [train_job("own"), runtime({}, replicated("server", image="i"), NODE)],
            "{",
            'the job "server" cannot be honoured',
        ),
        (
            [train_job("own"), runtime({}, NODE, failurePolicy={"rules": [{"action": "x"}]})],
            "rules",
            "cannot be honoured",
        ),
    ],
)
def test_a_refusal_names_its_line_and_cause(workspace, documents, marker, cause):
    assert_refused(workspace, documents, marker, cause)


def test_no_damaged_train_job_does_worse_than_a_message(workspace):
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], list | dict):
                yield from places(value[key])

    mounts = [{"name": "space", "mountPath": "/w"}]
    first = {"initContainers": [{"name": "a", "command": ["sh", "-c", "ls"]}]}
    jobs = [
        replicated("fetch", "model-initializer", image="i", volumeMounts=mounts),
        replicated("node", pod=first, image="i", volumeMounts=mounts),
        replicated("launcher", "trainer", pod=first, image="i"),
    ]
    claims = [{"templates": [{"metadata": {"name": "space"}}]}]
    model = {"storageUri": "hf://a/b", "secretRef": {"name": "s"}}
    spec = {"initializer": {"model": model}, **runtime_patch(POD_PATCH)}
    whole = [
        train_job("own", spec, command=MPIRUN, numNodes=2, resourcesPerNode=limits(2)),
        runtime({"mpi": {"runLauncherAsNode": True}}, *jobs, volumeClaimPolicies=claims),
        manifest("Secret", "s", stringData={"A": "b"}),
    ]
    draw = random.Random(5)
    statuses = set()
    for _ in range(200):
        documents = json.loads(json.dumps(whole))
        holder, key = draw.choice(list(places(documents)))
        holder[key] = copy.deepcopy(draw.choice([None, "", "x", 0, -1, 1e30, [], {}, [{}], [None]]))
        texts = [json.dumps(document) for document in documents]
        result = workspace.run("sgang", "render", write(workspace, *texts), status=None)
        statuses.add(result.status)
        assert all(line.startswith("manifest.yaml:") for line in result.err.splitlines()), texts
    assert statuses == {0, 2}
