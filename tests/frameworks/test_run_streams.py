"""sgang.Run on the streams of Hugging Face's datasets and on torchdata's StatefulDataLoader."""

import os
import shutil
from pathlib import Path

from safetensors.numpy import load

from harness.paths import BUILD, ROOT

PYTHON = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin/python"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HOME": "hugging-face"}

TALLY = """
import datasets, sgang, torch
from torchdata.stateful_dataloader import StatefulDataLoader

stream = datasets.Dataset.from_dict({"id": range(240)}).to_iterable_dataset(4)
model = torch.nn.Embedding.from_pretrained(torch.zeros(240, 1), freeze=False)
optimizer = torch.optim.SGD(model.parameters(), 1)
loader = StatefulDataLoader(stream, 8, num_workers=2)
run = sgang.Run(model, optimizer, loader, loader)
for epoch in run.epochs(2):
    stream.set_epoch(epoch)
    for batch in run:
        optimizer.zero_grad()
        run.backward(-8 * model(batch["id"]).mean())
        optimizer.step()
"""


def test_drawn_streams_give_plain_pytorchs_batches(workspace):
    shutil.copytree(ROOT / "tests/pytorch/programs", workspace.path, dirs_exist_ok=True)
    env = OFFLINE | {
        "PYTHONPATH": f"{BUILD / 'share/sgang/python'}:{ROOT / 'tests'}",
        "SGANG_LIBRARY": str(BUILD / "lib/libsgang.so.1"),
        "OMP_NUM_THREADS": "1",
    }
    assert "\nOK" in workspace.run(PYTHON, "library_streams.py", env=env, seconds=600).err


def test_a_job_uses_each_sample_once_through_a_death(cluster):
    (cluster.path / "tally.py").write_text(TALLY)
    job = cluster.write_job(
        roles={"worker": {"replicas": 2}},
        command=[str(PYTHON), "tally.py"],
        checkpoint={"dir": "job.ckpt", "every": 25},
        env=OFFLINE | {"SGANG_FAULTS": "1:step.reduced:41"},
    )
    cluster.run("sgang", "submit", "--wait", job, seconds=300)
    ended = cluster.get()
    assert (ended["step"], ended["resumed_from"]) == (60, None)
    assert "interrupted after step" in cluster.logs()
    assert "replaying" not in cluster.logs()
    assert (load(cluster.export())["weight"] == 2).all()
