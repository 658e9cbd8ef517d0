"""A loop under sgang.keep, in the style that trial.json names: ddp, fsdp2, zero2, zero3,
accelerate, manual (its own allreduce) or local (no allreduce at all)."""

import copy
import os
import random

import numpy
import torch
import torch.distributed as dist
import trial
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler
from trial import DEVICE, OPTIONS, RANK, RANKS, STEPS, at

import sgang

style, accumulate = OPTIONS["style"], OPTIONS.get("accumulate", 1)
if style == "accelerate":
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
elif style.startswith("zero"):
    import deepspeed

    deepspeed.init_distributed("gloo")
elif "RANK" in os.environ:
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")

torch.manual_seed(1)
plain = model = trial.network(style not in ("fsdp2", "zero3"), OPTIONS.get("width", 32))
model.to(DEVICE)
average = copy.deepcopy(model) if style in ("ddp", "manual") else None
torch.manual_seed(RANK)
random.seed(RANK)
numpy.random.seed(RANK)
data = trial.Noisy()
sampler = None if style == "accelerate" else DistributedSampler(data, RANKS, RANK, seed=3)
loader = DataLoader(
    data, 4, sampler is None, sampler, num_workers=OPTIONS.get("workers", 0), drop_last=True
)
if style == "fsdp2":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE, (RANKS,))
    for part in (model[0], model[4], model):
        fully_shard(part, mesh=mesh)
elif style == "ddp" and dist.is_initialized():
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=OPTIONS.get("lr", 0.01))
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
if style == "accelerate":
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
elif style.startswith("zero"):
    zero = {"stage": int(style[-1]), "stage3_param_persistence_threshold": 100}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": accumulate}
    model, optimizer, _, scheduler = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=config | {"zero_optimization": zero, "gradient_clipping": 1.0},
    )
totals = {"batches": 0, "evaluated": 0.0}
trial.resuming()
if style == "accelerate":
    kept = sgang.keep(accelerator, totals)
else:
    kept = sgang.keep(model, optimizer, scheduler, loader, average, totals)
trial.hook_phases(plain, lambda: kept.step)


def train(x, y):
    if style == "accelerate":
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(x), y))
            at(kept.step, "reduced")
            optimizer.step()
            at(kept.step, "updated")
            scheduler.step()
            optimizer.zero_grad()
        return
    loss = cross_entropy(model(x), y)
    if style.startswith("zero"):
        model.backward(loss)
        at(kept.step, "reduced")
        model.step()
        at(kept.step, "updated")
        return
    loss.backward()
    if (kept.step + 1) % accumulate == 0:
        for weight in model.parameters() if style == "manual" else ():
            dist.all_reduce(weight.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        at(kept.step, "reduced")
        optimizer.step()
        at(kept.step, "updated")
        scheduler.step()
        optimizer.zero_grad()
        for old, new in (
            zip(average.parameters(), plain.parameters(), strict=True) if average else ()
        ):
            old.data.mul_(0.9).add_(new.data, alpha=0.1)


def step(x, y):
    at(kept.step, "loaded")
    train(x.to(DEVICE), y.to(DEVICE))
    totals["batches"] += 1
    if kept.step % 3 == 0 and dist.is_initialized():
        model.eval()
        with torch.no_grad():
            score = model(torch.randn(4, 8, device=DEVICE)).sum()
        model.train()
        at(kept.step, "evaluating")
        dist.all_reduce(score)
        totals["evaluated"] += score.item()
    at(kept.step, "end")
    trial.record("step", kept.step + 1)


def batches():
    for epoch in range(10**6):
        if sampler is not None:
            sampler.set_epoch(epoch)
        yield from loader


if OPTIONS.get("by_epochs"):
    for epoch in kept.epochs(-(-STEPS // len(loader))):
        if sampler is not None:
            sampler.set_epoch(epoch)
        for x, y in loader:
            step(x, y)
        totals["evaluated"] += random.random()
else:
    stream = batches()
    for _ in kept.steps(STEPS):
        step(*next(stream))
        if kept.step == OPTIONS.get("break"):
            break

at(STEPS, "after")
if style == "zero3":
    with deepspeed.zero.GatheredParameters(list(plain.parameters())):
        weights = {name: each.clone() for name, each in plain.state_dict().items()}
else:
    weights = plain.state_dict()
    weights = {name: getattr(each, "full_tensor", each.clone)() for name, each in weights.items()}
if RANK == 0:
    numpy.savez(trial.FOLDER / "weights.npz", **{k: v.cpu() for k, v in weights.items()})
if average:
    weights |= {f"average.{name}": each for name, each in average.state_dict().items()}
trial.report(weights, **totals, draw=torch.rand(1).item())
trial.leave()
