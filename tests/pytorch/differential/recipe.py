"""What a drawn program is made of, beside its job's tensors, ranks and deaths."""

import random
from dataclasses import dataclass

from harness.draws import Job, draw_job

OPTIMIZERS = (
    *("sgd", "momentum", "nesterov", "adam", "amsgrad", "adamw", "adagrad", "rmsprop"),
    *("centered-rmsprop", "adadelta", "adamax", "nadam", "radam"),
)
# The first two allow a parameter group to be added later.
SCHEDULERS = ("step", "exponential", "cosine", "lambda", "one-cycle")
SAMPLERS = (
    *("sequential", "sequential", "shuffle", "shuffle", "shuffle", "batch-list", "set-epoch"),
    *("counter", "loader-generator", "replacement", "weighted", "subset", "python", "numpy"),
)


@dataclass
class Recipe:
    job: Job
    body: str  # "one-loss", "two-losses" on one graph, or "gan"
    models_as: str  # how Run is given a GAN's: "others", "lists" or "module-list"
    optimizer: str
    scheduler: str | None
    schedules_epochs: bool
    clip: str | None
    zero_grad: str  # the optimizers' "first", that with "zeros" kept, or the models' "last"
    accumulate: int
    count: bool  # the loss is a mean over tokens
    empty_samples: bool  # some have no token
    overlap: bool
    sampler: str
    batch_size: int
    samples: int
    drop_last: bool
    workers: int
    data_change: str | None  # at the top of each epoch
    model_change: str | None  # at the top of one
    change_epoch: int
    growing_buffer: bool
    sparse: str | None  # the optimizer of an embedding with sparse gradients
    last_step: int | None  # for run.steps()
    other_ranks: int  # in the undisturbed run


def draw_recipe(seed):
    job = draw_job(seed)
    draw = random.Random(f"recipe {seed}")

    def sometimes(chance, *choices):
        chosen = draw.choice(choices)
        return chosen if draw.random() < chance else None

    accumulate = draw.choice((1, 1, 1, 2, 3))
    batches = job.steps_in_epoch * accumulate - draw.randrange(accumulate)
    batch_size = draw.choice((3, 4, 6, 8, 9))
    drop_last = draw.random() < 0.2
    spare = draw.randrange(batch_size)
    recipe = Recipe(
        job=job,
        body=sometimes(0.3, "two-losses", "gan", "gan") or "one-loss",
        models_as=draw.choice(("others", "lists", "module-list")),
        optimizer=draw.choice(OPTIMIZERS),
        scheduler=sometimes(0.6, *SCHEDULERS),
        schedules_epochs=draw.random() < 0.4,
        clip=sometimes(0.35, "norm", "norm", "value"),
        zero_grad=draw.choice(("first", "first", "last", "zeros")),
        accumulate=accumulate,
        count=draw.random() < 0.3,
        empty_samples=True,
        overlap=draw.random() < 0.85,
        sampler=draw.choice(SAMPLERS),
        batch_size=batch_size,
        samples=batches * batch_size + (spare if drop_last else -spare),
        drop_last=drop_last,
        workers=sometimes(0.04, 1) or 0,
        data_change=sometimes(0.3, "length", "batch-size", "sampler"),
        model_change=sometimes(0.4, "thaw", "freeze", "add-group", "add-group"),
        change_epoch=draw.randrange(job.epochs),
        growing_buffer=draw.random() < 0.15,
        sparse=sometimes(0.15, "sgd", "adagrad", "adam"),
        last_step=sometimes(0.25, job.steps, job.steps + 2),
        other_ranks=min(draw.choice((1, 1, 2)), job.shards),
    )
    _remove_conflicts(recipe)
    return recipe


def _remove_conflicts(recipe):
    if recipe.model_change == "add-group":
        # In plain PyTorch these fail on a group that they did not start with.
        if recipe.scheduler not in (None, *SCHEDULERS[:2]):
            recipe.scheduler = "step"
        if recipe.optimizer == "adagrad":
            recipe.optimizer = "adam"
    if recipe.sampler == "batch-list":
        recipe.data_change, recipe.drop_last = None, False
    # The plain loop makes a GAN's fakes once more, so it has more forward passes.
    recipe.growing_buffer &= recipe.body != "gan"
    # SparseAdam moves even a row whose gradient is zero, as that of a sample with no token is.
    recipe.empty_samples = recipe.sparse != "adam"
    if (
        recipe.data_change
        or recipe.model_change
        or recipe.sampler == "set-epoch"
        or (recipe.scheduler and recipe.schedules_epochs)
        or any(death.phase == "between-epochs" for death in recipe.job.deaths)
    ):
        recipe.last_step = None
