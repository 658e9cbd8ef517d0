"""The objects of a drawn program, and the lines that its plain and its distributed loop share."""

import math

import torch
from loaders import change_data, make_loader
from network import Network
from torch import nn, optim
from torch.optim import lr_scheduler

from harness.draws import Tensor

# With a small one, a gradient near zero would make a whole step out of a rounding error.
EPS = 0.05
OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.1, weight_decay=0.05),
    "momentum": lambda weights: optim.SGD(weights, 0.04, momentum=0.8),
    "nesterov": lambda weights: optim.SGD(weights, 0.04, momentum=0.8, nesterov=True),
    "adam": lambda weights: optim.Adam(weights, 0.04, eps=EPS),
    "amsgrad": lambda weights: optim.Adam(weights, 0.04, (0.8, 0.9), EPS, amsgrad=True),
    "adamw": lambda weights: optim.AdamW(weights, 0.04, eps=EPS, weight_decay=0.1),
    "adagrad": lambda weights: optim.Adagrad(weights, 0.1, lr_decay=0.01, eps=EPS),
    "rmsprop": lambda weights: optim.RMSprop(weights, 0.02, 0.9, EPS, momentum=0.5),
    "centered-rmsprop": lambda weights: optim.RMSprop(weights, 0.02, 0.95, EPS, centered=True),
    "adadelta": lambda weights: optim.Adadelta(weights, 0.1, eps=EPS),
    "adamax": lambda weights: optim.Adamax(weights, 0.04, eps=EPS),
    "nadam": lambda weights: optim.NAdam(weights, 0.04, eps=EPS),
    "radam": lambda weights: optim.RAdam(weights, 0.1, eps=EPS),
}
SPARSE_OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.5),
    "adagrad": OPTIMIZERS["adagrad"],
    "adam": lambda weights: optim.SparseAdam(weights, 0.04, eps=EPS),
}
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.85),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.92),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 24),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at % 3 / 4),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], 60, pct_start=0.1, div_factor=2, cycle_momentum=False
    ),
}


class Learner:
    """A network, with what updates it."""

    def __init__(self, recipe, network):
        self.recipe, self.network = recipe, network
        weights = list(network.layers.parameters())
        # PyTorch 1.13 has few float16 operations on a CPU.
        halves = [each for each in weights if each.dtype == torch.float16]
        weights = [each for each in weights if each.dtype != torch.float16]
        unclipped = {layer.weight for layer in network.layers if layer.use == "unclipped"}
        self.clippable = [
            each for each in weights if each.element_size() >= 4 and each not in unclipped
        ]
        anchor = next(
            layer.weight for layer in network.layers if layer.precise and layer.use == "always"
        )
        self.frozen = [each for each in network.parameters() if not each.requires_grad]
        self.last = [each for each in weights if each not in {anchor, *unclipped}][-1:]
        self.added = []
        if recipe.model_change == "add-group":
            # Those that are frozen, and one that has had gradients which nothing used.
            self.added = [
                each for each in weights if not each.requires_grad or each in {*self.last}
            ]
        first = [each for each in weights if each not in set(self.added)]
        self.optimizers = [OPTIMIZERS[recipe.optimizer](first)]
        if halves:
            self.optimizers.append(OPTIMIZERS["momentum"](halves))
        if network.table is not None:
            self.optimizers.append(SPARSE_OPTIMIZERS[recipe.sparse](network.table.parameters()))
        make = SCHEDULERS.get(recipe.scheduler)
        self.schedulers = [make(self.optimizers[0])] if make else []

    def change(self):
        change = self.recipe.model_change
        if change in ("thaw", "add-group"):
            for weight in self.frozen:
                weight.requires_grad_(True)
        if change == "freeze":
            for weight in self.last:
                weight.requires_grad_(False)
        if self.added:
            self.optimizers[0].add_param_group({"params": self.added, "lr": 0.03})

    def zero_grad(self):
        for each in self.optimizers:
            each.zero_grad(set_to_none=self.recipe.zero_grad != "zeros")

    def update(self):
        optimized = {each for group in self.optimizers[0].param_groups for each in group["params"]}
        clipped = [each for each in self.clippable if each in optimized]
        if self.recipe.clip == "norm":
            nn.utils.clip_grad_norm_(clipped, 0.15 * math.sqrt(sum(map(torch.numel, clipped))))
        elif self.recipe.clip == "value":
            nn.utils.clip_grad_value_(clipped, 0.3)
        for each in self.optimizers:
            each.step()
        if not self.recipe.schedules_epochs:
            self.schedule()

    def schedule(self):
        for each in self.schedulers:
            each.step()


class Training:
    """`stages` are the updates of a step in their order: a learner, and a function that yields the
    errors of a batch for each backward pass, with whether the graph must be kept."""

    def __init__(self, recipe):
        torch.manual_seed(recipe.job.seed)
        self.recipe = recipe
        self.loader = make_loader(recipe)
        self.notes = {"steps": 0}
        tensors, critic = list(recipe.job.tensors), [Tensor(3, "float32", "always")]
        if recipe.body == "gan":
            anchor = next(t for t in tensors if t.dtype[-2:] != "16" and t.use == "always")
            tensors.remove(anchor)
            tensors, critic = [anchor, *tensors[::2]], [*tensors[1::2], *critic]
        # A clipped gradient may be the same with one sample less.
        if recipe.clip:
            tensors.append(Tensor(2, "float32", "unclipped"))
        self.model = Network(tensors, recipe.job.seed, recipe.growing_buffer, bool(recipe.sparse))
        self.learners = [Learner(recipe, self.model)]
        if recipe.body == "gan":
            self.critic = Network(critic, -recipe.job.seed)
            self.learners.append(Learner(recipe, self.critic))
            self.stages = [(self.learners[1], self._criticize), (self.learners[0], self._deceive)]
        else:
            self.stages = [(self.learners[0], self._fit)]

    def begin_epoch(self, epoch):
        change_data(self.recipe, self.loader, epoch)
        if epoch == self.recipe.change_epoch:
            for learner in self.learners:
                learner.change()

    def end_epoch(self):
        if self.recipe.schedules_epochs:
            for learner in self.learners:
                learner.schedule()

    def result(self):
        found = {"steps": torch.tensor(self.notes["steps"])}
        for number, learner in enumerate(self.learners):
            state = learner.network.state_dict()
            found.update({f"{number}.{name}": tensor for name, tensor in state.items()})
        return found

    def _fit(self, batch, _kept):
        output, apart = self.model(batch.x, batch)
        if self.recipe.body == "two-losses":
            yield 0.1 * output**2, True
        yield (output - batch.y) ** 2 + apart, False

    def _criticize(self, batch, kept):
        score, apart = self.critic(batch.y, batch)
        yield 0.3 * (score - 1) ** 2 + apart, False
        kept["fake"] = self.model(batch.x, batch)
        yield 0.3 * self.critic(kept["fake"][0].detach(), batch)[0] ** 2, False

    def _deceive(self, batch, kept):
        fake, apart = kept.get("fake") or self.model(batch.x, batch)
        yield (self.critic(fake, batch)[0] - 1) ** 2 + apart, False
