"""Kubernetes' objects, written out for sgang to read."""

import json
from typing import Any

from harness.workspace import Workspace

Map = dict[str, Any]
TRAINER = "trainer.kubeflow.org/v1alpha1"
REPLICA_KEYS = {
    "TFJob": "tfReplicaSpecs",
    "PyTorchJob": "pytorchReplicaSpecs",
    "MPIJob": "mpiReplicaSpecs",
}


def manifest(kind: str, name: str, version: str = "v1", **fields: Any) -> Map:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def pods(
    replicas: int = 1, restart: str | None = None, pod: Map | None = None, **container: Any
) -> Map:
    spec = {"containers": [{"name": "main", **container}], **(pod or {})}
    return {"replicas": replicas, "restartPolicy": restart, "template": {"spec": spec}}


def job(kind: str, roles: Map, version: str = "v1", name: str = "job", **spec: Any) -> Map:
    spec = {**spec, REPLICA_KEYS[kind]: roles}
    return manifest(kind, name, f"kubeflow.org/{version}", spec=spec)


def train_job(runtime: str = "torch-distributed", spec: Map | None = None, **trainer: Any) -> Map:
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer, **(spec or {})}
    return manifest("TrainJob", "job", TRAINER, spec=spec)


def replicated(name: str, step: str = "", pod: Map | None = None, **container: Any) -> Map:
    """One of a runtime's replicatedJobs."""
    own = {"name": step if step.endswith("initializer") else "node", **container}
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": step}
    template = {"spec": {"containers": [own], **(pod or {})}}
    return {
        "name": name,
        "template": {"metadata": {"labels": labels}, "spec": {"template": template}},
    }


def runtime(policy: Map, *jobs: Map, **job_set: Any) -> Map:
    """Named `own`."""
    spec = {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": list(jobs), **job_set}}}
    return manifest("ClusterTrainingRuntime", "own", TRAINER, spec=spec)


def limits(gpus: int = 0, **amounts: Any) -> Map:
    return {"limits": {**amounts, "nvidia.com/gpu": gpus}}


def variables(**values: Any) -> list[Map]:
    """A map is a valueFrom."""
    return [
        {"name": name, "valueFrom" if isinstance(value, dict) else "value": value}
        for name, value in values.items()
    ]


def mounting(path: str, source: Map, **mount: Any) -> Map:
    """Arguments for pods()."""
    return {
        "pod": {"volumes": [{"name": "v", **source}]},
        "volumeMounts": [{"name": "v", "mountPath": path, **mount}],
    }


def claim_of(name: str) -> Map:
    return {"persistentVolumeClaim": {"claimName": name}}


def volume_and_claim(name: str, **source: Any) -> list[Map]:
    """Bound by their class and a label."""
    common = {"storageClassName": "shared", "accessModes": ["ReadWriteMany"]}
    spec = {**common, "capacity": {"storage": "20Gi"}, **source}
    volume = manifest("PersistentVolume", f"{name}-volume", spec=spec)
    volume["metadata"]["labels"] = {"holds": name}
    wanted = {
        **common,
        "resources": {"requests": {"storage": "1Gi"}},
        "selector": {"matchLabels": {"holds": name}},
    }
    return [volume, manifest("PersistentVolumeClaim", name, spec=wanted)]


def write(workspace: Workspace, *documents: Map | str, name: str = "manifest.yaml") -> str:
    texts = [
        one if isinstance(one, str) else json.dumps(one, indent=1, ensure_ascii=False)
        for one in documents
    ]
    (workspace.path / name).write_text("\n---\n".join(texts) + "\n")
    return name


def translate(workspace: Workspace, *arguments: str) -> tuple[Map, str, str]:
    """The job, its script and the warnings, once its converted file has rendered the same."""
    converted = workspace.run("sgang", "convert", *arguments)
    (workspace.path / "native.yaml").write_text(converted.out)
    rendered = json.loads(workspace.run("sgang", "render", "--json", *arguments).out)
    assert rendered == json.loads(workspace.run("sgang", "render", "--json", "native.yaml").out)
    return rendered["job"], rendered["script"], converted.err


def assert_refused(workspace: Workspace, documents: list[Map], marker: str, cause: str) -> None:
    """At a line that has the marker."""
    error = workspace.run("sgang", "validate", write(workspace, *documents), status=2).err
    last = error.splitlines()[-1]
    lines = (workspace.path / "manifest.yaml").read_text().splitlines()
    assert cause in last, error
    assert marker in lines[int(last.split(":")[1]) - 1], error


def shapes(rendered: Map) -> dict[str, tuple[Any, ...]]:
    keys = ("replicas", "per_node", "cpus", "gpus", "memory")
    return {name: tuple(map(role.get, keys)) for name, role in rendered["roles"].items()}
