"""Real trainers and launchers save when they are warned."""

import os
from pathlib import Path

import pytest

from harness.paths import BUILD
from harness.workspace import wait_for

BIN = Path(os.environ["SGANG_ENVIRONMENTS"]) / "frameworks/bin"
URGENT = ("sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap=true")
COMMON = """
import os, signal, sys, time, torch
from pathlib import Path

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.02)
        return {"x": torch.ones(2)}
"""
TRAINER = """
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x):
        Path("ready").touch()
        return {"loss": super().forward(x).square().mean()}

arguments = TrainingArguments(
    "out", enable_jit_checkpoint=True, dataloader_num_workers=2, use_cpu=True, save_steps=10**6
)
Trainer(Model(2, 1), arguments, train_dataset=Slow()).train()
"""
LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import OnExceptionCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        Path("ready").touch()
        return self.layer(batch["x"]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

trainer = lightning.Trainer(
    default_root_dir="out", accelerator="cpu", callbacks=[OnExceptionCheckpoint("out")]
)
trainer.fit(Model(), torch.utils.data.DataLoader(Slow(), 4, num_workers=2))
"""
# Rank 1 leaves at once with a failure, and rank 0 needs its loader for longer than torchrun waits.
WORKER = """
warned = []
signal.signal(signal.Signals["SIG" + sys.argv[1]], lambda *_: warned.append(time.monotonic()))
rank = os.environ["RANK"]
for _ in torch.utils.data.DataLoader(Slow(), 4, num_workers=1):
    Path(f"ready-{rank}").touch()
    if warned and rank == "1":
        sys.exit(75)
    if warned and time.monotonic() > warned[0] + 35:
        break
Path("saved").touch()
"""
SUBMITTER = """
import submitit

def train():
    import sgang
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(Slow(), 4, num_workers=1)
    run = sgang.Run(model, optimizer, loader, checkpoint="out", every=10**6)
    if run.step:
        return Path("resumed").write_text(str(run.step))
    for batch in run.steps(10**6):
        optimizer.zero_grad()
        run.backward(model(batch["x"]).square().mean())
        optimizer.step()
        if run.step == 10:
            Path("ready").touch()

executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(time=30, wckey=None)
executor.submit(train)
"""


def start(cluster, program, command, **sections):
    (cluster.path / "train.py").write_text(COMMON + program)
    job = cluster.write_job(command=command, env={"PATH": f"{BIN}:${{PATH}}"}, **sections)
    cluster.run("scontrol", "update", "PartitionName=main", "GraceTime=90")
    cluster.run("sgang", "submit", job)


@pytest.mark.parametrize(
    ("program", "signal", "saved"),
    [
        (TRAINER, "TERM", "checkpoint-*/trainer_state.json"),
        (LIGHTNING, "TERM", "on_exception.ckpt"),
        (LIGHTNING, "USR1", "hpc_ckpt_1.ckpt"),
    ],
    ids=["trainer", "lightning", "lightning-requeue"],
)
def test_a_trainer_with_loader_workers_saves_when_preempted(cluster, program, signal, saved):
    start(cluster, program, "python train.py 2>&1 | grep -v debug", restart={"signal": signal})
    wait_for((cluster.path / "ready").exists, "the first step", 300)
    cluster.run(*URGENT)
    cluster.wait_until(lambda job: job["restarts"] == 1, seconds=180)
    assert list((cluster.path / "out").glob(saved)), cluster.logs()
    assert "DataLoader worker" not in cluster.logs()


@pytest.mark.parametrize("signal", ["TERM", "USR2"])
def test_torchruns_workers_have_the_whole_grace_time(cluster, signal):
    start(
        cluster,
        WORKER,
        f"python -m torch.distributed.run train.py {signal}",
        roles={"worker": {"nodes": 1, "per_node": 2}},
        launch="per-node",
        restart={"signal": signal, "grace": "80s"},
    )
    wait_for(lambda: len(list(cluster.path.glob("ready-*"))) == 2, "the workers", 300)
    cluster.run(*URGENT)
    cluster.wait_until(lambda job: job["restarts"] == 1, seconds=180)
    assert (cluster.path / "saved").exists(), cluster.logs()
    assert "restart.grace has run out" not in cluster.logs()


@pytest.mark.parametrize(
    "warning", [URGENT, ("scancel", "--signal=USR2", "1")], ids=["preemption", "its-own-signal"]
)
def test_a_run_comes_back_under_submitit(cluster, warning):
    (cluster.path / "submit.py").write_text(COMMON + SUBMITTER)
    cluster.run(BIN / "python", "submit.py", env={"PYTHONPATH": str(BUILD / "share/sgang/python")})
    wait_for((cluster.path / "ready").exists, "the tenth step", 300)
    cluster.run(*warning)
    resumed = cluster.path / "resumed"
    assert int(wait_for(lambda: resumed.exists() and resumed.read_text(), "the requeue", 300)) >= 10
