"""Small jobs of each of the engine's models, with a rank on each node."""

from typing import Any

from harness.cluster import Cluster
from harness.paths import ROOT
from harness.workspace import write_data

# Heads as wide as BERT-base's, so that attention takes the same way through the GPU.
BERT = {"layers": 2, "heads": 2, "hidden": 128, "feed_forward": 256, "vocabulary_size": 300}


def write_model_job(
    cluster: Cluster,
    name: str,
    model: str,
    gpus: int,
    ranks: int | dict[str, int],
    settings: dict[str, Any],
    **sections: Any,
) -> str:
    """Returns its name."""
    chosen: dict[str, Any] = {"model": model}
    if model == "bert":
        (cluster.path / "text.txt").write_text((ROOT / "README.md").read_text())
        chosen |= {"data": "text.txt", "test_data": "text.txt", "bert": BERT | {"sequence": 32}}
        chosen |= {"batch": 16, "optimizer": {"lr": 0.002}}
    else:
        write_data(cluster.path / "data", side=22)
    worker = {"replicas": ranks, "per_node": 1, "cpus": 1, "gpus": gpus}
    servers = int(settings.get("strategy") == "ps")
    cluster.write_train_job(name, worker, chosen | settings, servers=servers, **sections)
    return name


def train(cluster: Cluster, name: str) -> bytes:
    """Returns the export."""
    cluster.run("sgang", "submit", f"{name}.yaml")
    job = cluster.ended(name)
    assert job["state"] == "Succeeded", cluster.logs(name)
    return cluster.export(name)
