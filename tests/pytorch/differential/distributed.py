"""A drawn program under sgang.Run, as each rank runs it."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from loaders import change_data
from torch import nn
from training import Training

import sgang


class Deaths:
    def __init__(self, deaths):
        member = int(os.environ["SGANG_MEMBER"])
        self.own = next((death for death in deaths if death.member == member), None)
        self.awaited = [death for death in deaths if death.others_late and death.member != member]
        self.step = -1  # the one that this pass is part of

    def come_to(self, phase):
        if self.own and self.own.phase == phase and self.step >= self.own.step:
            Path(f"dead-{self.own.member}").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def be_late(self):
        """Until the supervisor's news of a death has had time to come."""
        for death in [death for death in self.awaited if death.step == self.step]:
            self.awaited.remove(death)
            # It may itself be waiting for this rank, after another death.
            deadline = time.monotonic() + 1
            while not Path(f"dead-{death.member}").exists() and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(0.05)

    def watch(self, weights):
        """Dies in the backward pass, when some of the gradients are there."""
        trained, self.nodes = [weight for weight in weights if weight.requires_grad], []
        if self.own and self.own.phase == "in-backward":
            for weight in trained[: self.own.step % len(trained) + 1]:
                # Run calls a hook on the parameter itself only after the sum.
                node = weight.expand_as(weight).grad_fn.next_functions[0][0]
                node.register_hook(lambda *_: self.come_to("in-backward"))
                self.nodes.append(node)


def make_run(training):
    recipe, loader = training.recipe, training.loader
    models = [learner.network for learner in training.learners]
    optimizers = [each for learner in training.learners for each in learner.optimizers]
    others = [each for learner in training.learners for each in learner.schedulers]
    if len(models) == 1 or recipe.models_as == "others":
        given = [models[0], optimizers[0], loader, *models[1:], *optimizers[1:]]
    elif recipe.models_as == "lists":
        given = [models, optimizers, loader]
    else:
        given = [nn.ModuleList(models), optimizers[0], loader, *optimizers[1:]]
    options = {"accumulate": recipe.accumulate, "overlap": recipe.overlap}
    return sgang.Run(*given, *others, training.notes, **options)


def take_pass(training, run, batch, deaths):
    recipe = training.recipe
    deaths.step = run.step
    deaths.come_to("before-forward")
    kept = {}
    for learner, errors_of in training.stages:
        if recipe.zero_grad != "last":
            learner.zero_grad()
        for errors, retain_graph in errors_of(batch, kept):
            deaths.come_to("before-backward")
            deaths.be_late()
            options = {"retain_graph": True} if retain_graph else {}
            if recipe.count:
                tokens = batch.tokens.sum()
                count = int(tokens) if recipe.job.seed % 2 else tokens
                run.backward((errors * batch.tokens).sum() / tokens, count=count, **options)
            else:
                run.backward(errors.mean() / recipe.accumulate, **options)
            # A rank with no sample of this batch has had no gradient to die at.
            deaths.come_to("in-backward")
            deaths.come_to("after-backward")
        if run.stepping:
            deaths.come_to("before-update")
        learner.update()
    if recipe.zero_grad == "last":
        for learner in training.learners:
            learner.network.zero_grad(set_to_none=True)
    if run.stepping:
        training.notes["steps"] += 1
        deaths.come_to("after-update")


def train(recipe, deaths):
    training = Training(recipe)
    deaths = Deaths(deaths)
    deaths.watch(training.model.parameters())
    run = make_run(training)
    if recipe.last_step:
        for batch in run.steps(recipe.last_step):
            take_pass(training, run, batch, deaths)
    else:
        for epoch in run.epochs(recipe.job.epochs):
            training.begin_epoch(epoch)
            for batch in run:
                take_pass(training, run, batch, deaths)
            deaths.step = run.step - 1
            deaths.come_to("between-epochs")
            training.end_epoch()
    torch.save(training.result(), f"result-{os.environ['SGANG_MEMBER']}.pt")


def record_order(recipe):
    """Writes the batches that one rank is given. With shuffle=True they are sgang's own."""
    loader = Training(recipe).loader
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = sgang.Run(model, optimizer, loader)
    epochs = []
    for epoch in run.epochs(recipe.job.epochs + bool(recipe.last_step)):
        change_data(recipe, loader, epoch)
        epochs.append([])
        for batch in run:
            epochs[-1].append(batch.ids.tolist())
            optimizer.zero_grad()
            run.backward(model.bias.sum())
            optimizer.step()
    Path("order.json").write_text(json.dumps(epochs))
