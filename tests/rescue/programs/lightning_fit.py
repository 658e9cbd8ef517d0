"""A script for Lightning that knows nothing of sgang."""

import lightning
import torch
import torchmetrics
import trial
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from trial import FOLDER, OPTIONS, STEPS, at


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = trial.network()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.batches = 0
        self.epochs = []

    def training_step(self, batch):
        at(self.global_step, "loaded")
        x, y = batch
        scores = self.network(x)
        self.batches += 1
        loss = torch.nn.functional.cross_entropy(scores, y) * (1 + self.batches % 3 / 10)
        self.accuracy(scores, y)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def on_before_optimizer_step(self, optimizer):
        at(self.global_step, "reduced")

    def optimizer_step(self, *arguments):
        before = self.global_step
        super().optimizer_step(*arguments)
        at(before, "updated")

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            at(self.global_step - 1, "end")
            trial.record("step", self.global_step)

    def validation_step(self, batch):
        at(self.global_step - 1, "evaluating")
        x, y = batch
        self.log("val", torch.nn.functional.cross_entropy(self.network(x), y), sync_dist=True)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.epochs.append([float(metrics[key]) for key in ("loss_epoch", "accuracy")])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=OPTIONS.get("lr", 0.01))
        each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
        return [optimizer], [
            {"scheduler": each_step, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (trial.Noisy()[index] for index in range(trial.RANK, 48, trial.RANKS))


def fit(steps, named):
    lightning.seed_everything(1)
    model = Classifier()
    trial.hook_phases(model, lambda: model.global_step)
    saver = ModelCheckpoint(FOLDER / "out", monitor="val", save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp" if trial.RANKS > 1 else "auto",
        num_nodes=trial.RANKS,
        devices=1,
        max_steps=steps,
        accumulate_grad_batches=OPTIONS.get("accumulate", 2),
        gradient_clip_val=1.0,
        val_check_interval=OPTIONS.get("validate_every", 1.0),
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workers = OPTIONS.get("workers", 0)
    if OPTIONS.get("stream"):
        loader = DataLoader(Endless(), 4)
    else:
        loader = DataLoader(
            trial.Noisy(), 4, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )
    trial.resuming()
    trainer.fit(model, loader, DataLoader(trial.Noisy(8), 4), ckpt_path=named)
    return trainer, model, saver


last = FOLDER / "out/last.ckpt"
named = last if OPTIONS.get("resumes") and last.exists() else None
if "goes_on_from" in OPTIONS:
    named = FOLDER / "first.ckpt"
    is_new = not named.exists()
    first, *_ = fit(OPTIONS["goes_on_from"], None)
    if is_new:
        first.save_checkpoint(named)
_, model, saver = fit(STEPS, named)
at(STEPS, "after")
best = [float(saver.best_model_score), float(saver.current_score), saver._last_global_step_saved]
trial.report(
    model.state_dict(),
    release=lightning.__version__,
    batches=model.batches,
    epochs=model.epochs[-3:],
    best=best,
)
trial.leave()
