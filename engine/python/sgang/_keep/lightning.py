"""Keeps the loop of Lightning's Trainer. The start-up hook sends its fit loop's run() here.

Lightning's own way to resume takes an epoch's data from its start, and may validate once more or
less. So its counters are set directly, and it is not told that it has been restarted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from sgang._keep import opening
from sgang._keep.adapters import data_marks, give_way, plain_settings, unknown_release
from sgang._keep.items import Attributes, Item, Stateful
from sgang._keep.keeper import COPY_EVERY, Keeper
from sgang._keep.models import is_a, structure
from sgang._keep.opening import Identity, Opening
from sgang._keep.patches import patched
from sgang._keep.saved import Saved
from sgang._keep.state import State
from sgang._keep.values import cause_of

_RELEASES = (2, 2), (3, 0)
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy")
_SETTINGS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches", "overfit_batches"),
    *("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
)
# Those that train by themselves, or that change the optimizers in ways that they alone remember.
_OTHER_LOOPS = (
    "LearningRateFinder",
    "BatchSizeFinder",
    "StochasticWeightAveraging",
    "ModelPruning",
)
_OWN_ATTRIBUTES = (
    *("forward", "_current_fx_name", "_metric_attributes", "_trainer", "_device", "_hparams"),
    *("_fabric_optimizers", "_param_requires_grad_state", "_hparams_initial"),
)


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for inner in vars(loop).values():
        if is_a(inner, "_Loop"):
            yield from _loops(inner)


def _counters(progress: Any) -> Iterator[Any]:
    yield progress
    for inner in vars(progress).values():
        if dataclasses.is_dataclass(inner):
            yield from _counters(inner)


class _Progress(Item):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # In the epoch that has begun at the script's own checkpoint, which ends in its own way.
        self.was_restarting = False
        self._counters = [
            (counter, [key for key, value in vars(counter).items() if isinstance(value, int)])
            for loop in _loops(trainer.fit_loop)
            for progress in vars(loop).values()
            if is_a(progress, "_BaseProgress")
            for counter in _counters(progress)
        ]

    def small(self) -> Any:
        trainer = self._trainer
        counts = [[vars(counter)[key] for key in keys] for counter, keys in self._counters]
        stepped = trainer.fit_loop.epoch_loop._batches_that_stepped
        metrics = trainer._logger_connector._callback_metrics
        return counts, stepped, trainer.should_stop, metrics, trainer.fit_loop.restarting

    def load_small(self, state: Any) -> None:
        trainer = self._trainer
        counts, stepped, trainer.should_stop, metrics, self.was_restarting = state
        trainer.fit_loop.epoch_loop._batches_that_stepped = stepped
        for (counter, keys), values in zip(self._counters, counts):
            vars(counter).update(zip(keys, values))
        trainer._logger_connector._callback_metrics.update(metrics)


class _Logged(Item):
    """The sums behind self.log() in training. Each comes into being with its first value."""

    _KEYS = ("value", "cumulated_batch_size", "_forward_cache")

    def __init__(self, results: Any) -> None:
        self._results = results
        self._waiting: dict[str, dict[str, Any]] = {}

    def small(self) -> Any:
        return self._waiting | {
            name: {key: getattr(result, key) for key in self._KEYS if hasattr(result, key)}
            for name, result in self._results.items()
            if result.is_tensor
        }

    after_forward = small

    def load_small(self, state: Any) -> None:
        self._waiting = dict(state)
        for name in list(self._results):
            self._apply(name)

    def _apply(self, name: str) -> None:
        for key, value in self._waiting.pop(name, {}).items():
            setattr(self._results[name], key, value)

    def update(self, update: Callable[..., Any], name: str, *arguments: Any) -> Any:
        self._apply(name)
        return update(name, *arguments)


class _Metric(Item):
    """Of torchmetrics, whose sums are in no state_dict()."""

    _LONGEST = 64

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def small(self) -> Any:
        values = {
            key: getattr(self._metric, key) for key in (*self._metric._defaults, "_update_count")
        }
        is_long = any(
            isinstance(each, list) and len(each) > self._LONGEST for each in values.values()
        )
        return {} if is_long else values

    after_forward = small

    def load_small(self, state: Any) -> None:
        for key, value in state.items():
            setattr(self._metric, key, value)


class _Callback(Stateful):
    def load_small(self, state: Any) -> None:
        # A logger gives each start a folder of its own, where the best checkpoint would be lost.
        if is_a(self._kept, "ModelCheckpoint") and state.get("dirpath"):
            self._kept.dirpath = state["dirpath"]
        super().load_small(state)


def run(original: Callable[[Any], None], loop: Any) -> None:
    try:
        obstacle = _obstacle(loop)
    except Exception as error:
        obstacle = cause_of(error)
    agent = opening.connect(asked=False, obstacle=obstacle)
    if agent is None:
        return original(loop)
    # The loader is needed first. Nothing has been read from it when Lightning looks for its state.
    with patched() as patches:
        fit = _Fit(loop, agent)
        patches.wrap(loop, "_load_combined_loader_states", fit.open)
        with contextlib.closing(fit):
            loop.setup_data()
            fit.reads_for_training(False)
            if fit.has_ended():
                return fit.end_again()
            original(loop)


def _obstacle(loop: Any) -> str | None:
    trainer = loop.trainer
    package = sys.modules[type(loop).__module__.rpartition(".loops.")[0]]
    methods = {
        type(loop): {"_load_combined_loader_states": "self", "on_run_end": "self"},
        type(loop.epoch_loop): {
            "advance": "self data_fetcher",
            "on_run_start": "self data_fetcher",
        },
    }
    if unknown := unknown_release("Lightning", package.__version__, _RELEASES, methods):
        return unknown
    if type(trainer.strategy).__name__ not in _STRATEGIES:
        return f"its strategy is {type(trainer.strategy).__name__}"
    for callback in trainer.callbacks:
        if any(is_a(callback, name) for name in _OTHER_LOOPS):
            return f"it has the callback {type(callback).__name__}"
    if trainer.reload_dataloaders_every_n_epochs or loop._combined_loader is not None:
        return "its loaders are made anew during training, or have been used before"
    if "dataloader_iter" in trainer.lightning_module.training_step.__code__.co_varnames[:2]:
        return "its training_step takes dataloader_iter"
    if (trainer.global_rank, trainer.world_size) != opening.place():
        return "its ranks are not those of torch.distributed"
    return None


class _Fit:
    def __init__(self, loop: Any, agent: Any) -> None:
        self._loop, self._trainer, self._agent = loop, loop.trainer, agent
        self._keeper: Keeper | None = None
        self._saved: Saved | None = None
        self._resuming = False
        self._passes: int | None = None

    def open(self, load_own_states: Callable[[], None]) -> None:
        if self._keeper is not None:
            return load_own_states()
        state, identity, problem = State(), Identity({}), None
        try:
            self._collect(state)
            identity = self._identity(state)
        except Exception as error:
            problem = error
        door = Opening(self._agent, identity)
        saved = self._saved = door.find(can_load=problem is None)
        keeper = self._keeper = door.keeper(saved, COPY_EVERY, state)
        if problem is not None:
            give_way(keeper, problem)
        if saved is None:
            load_own_states()
        else:
            for loop in _loops(self._loop):
                loop._restarting = False
                if hasattr(loop, "on_iteration_done"):
                    loop.on_iteration_done()
            opening.load(keeper, saved, self._trainer.accumulate_grad_batches)
            self._resuming = True
        if problem is None:
            opening.describe_for_export(keeper)
            self._wrap(keeper)

    def _collect(self, state: State) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        state.add(trainer.strategy.model, module, trainer.optimizers, schedulers)
        state.add(getattr(trainer.precision_plugin, "scaler", None))
        for loader in self._loop._combined_loader.flattened:
            state.add_loader(loader, held=int(_is_unsized(loader)))
        self._logged = _Logged(self._loop.epoch_loop._results)
        self._progress = _Progress(trainer)
        state.items += [self._progress, self._logged]
        state.add_holder(Attributes(module, _OWN_ATTRIBUTES, forward=True))
        state.items += [_Metric(each) for each in module.modules() if is_a(each, "Metric")]
        if trainer.datamodule is not None:
            state.items.append(Stateful("the data module", trainer.datamodule))
        for callback in trainer.callbacks:
            if is_a(callback, "ProgressBar") or is_a(callback, "ModelSummary"):
                continue
            state.items.append(_Callback(f"callback {len(state.counted())}", callback))
            of_library = "lightning" in type(callback).__module__.partition(".")[0]
            if not of_library or is_a(callback, "WeightAveraging"):
                state.add_holder(Attributes(callback))
            elif is_a(callback, "ModelCheckpoint"):
                state.items.append(Attributes(callback, ["_last_time_checked"], careful=False))

    def _identity(self, state: State) -> Identity:
        trainer, module = self._trainer, self._trainer.lightning_module
        settings = plain_settings("", {key: getattr(trainer, key) for key in _SETTINGS})
        settings |= plain_settings("hparams.", module.hparams) | structure(module)
        settings |= {
            "the model": type(module).__name__,
            "the seed": os.getenv("PL_GLOBAL_SEED", ""),
        }
        # The script's own checkpoint has changed the optimizers by now, but not their defaults.
        for number, optimizer in enumerate(trainer.optimizers):
            given = {"class": type(optimizer).__name__, **optimizer.defaults}
            given.pop("differentiable", None)
            settings |= plain_settings(f"optimizer {number}.", given)
        for position in state.positions:
            settings |= position.settings()
        settings["what is kept"] = repr([type(item).__name__ for item in state.counted()])
        loaders = self._loop._combined_loader.flattened
        data = {"data": data_marks([getattr(each, "dataset", None) for each in loaders], 4)}
        return Identity(settings, data, trainer.global_step if trainer.ckpt_path else None)

    def _wrap(self, keeper: Keeper) -> None:
        trainer, patches, epoch_loop = self._trainer, keeper.patches, self._loop.epoch_loop
        patches.wrap(epoch_loop, "on_run_start", self._start_epoch)
        patches.wrap(epoch_loop, "advance", self._advance)
        patches.wrap(epoch_loop, "_on_after_fetch", self._after_fetch)
        patches.wrap(self._loop, "on_run_end", self._end)
        patches.wrap(epoch_loop._results, "update_metrics", self._logged.update)
        if trainer.lightning_module.automatic_optimization:
            keeper.events.hears_backward = False
            patches.wrap(trainer.strategy, "training_step", self._training_step)
        for position in keeper.state.positions:
            position.unused = lambda: len(getattr(self._loop._data_fetcher, "batches", ()))
        size = sum(position.batch_size() for position in keeper.state.positions)
        keeper.samples = lambda: size * trainer.accumulate_grad_batches * trainer.world_size

    def _training_step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        output = step(*arguments, **options)
        loss = output.get("loss") if isinstance(output, dict) else output
        if isinstance(loss, Tensor) and self._keeper is not None:
            self._keeper.before_backward(loss, 1 / self._trainer.accumulate_grad_batches)
        return output

    def reads_for_training(self, does: bool) -> None:
        for position in self._keeper.state.positions if self._keeper else ():
            position.is_for_training = does

    def _after_fetch(self, after: Callable[[], None]) -> None:
        self.reads_for_training(False)
        after()

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        self.reads_for_training(True)
        if not self._resuming or self._keeper is None:
            return start(fetcher)
        self._resuming = False
        self._begin(self._keeper)
        self._loop._restarting = self._progress.was_restarting
        done = self._loop.epoch_loop.batch_progress.current
        if self._saved is not None and self._saved.ranks != self._agent.ranks:
            taken = max(
                position.taken - position.unused() for position in self._keeper.state.positions
            )
            vars(done).update(dict.fromkeys(vars(done), taken))
        # Otherwise it would drop the iterator that has the position, and make another.
        with patched() as patches:
            patches.replace(self._loop.epoch_loop, "_restarting", True)
            start(fetcher)
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length

    def _begin(self, keeper: Keeper) -> None:
        trainer, loop = self._trainer, self._loop
        each_epoch = -(-loop.max_batches // trainer.accumulate_grad_batches)
        totals = [trainer.max_steps, each_epoch * (trainer.max_epochs or -1)]
        keeper.total = int(min((n for n in totals if 0 < n < float("inf")), default=0))
        keeper.begin(keeper.step if self._saved else trainer.global_step)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        keeper, loop = self._keeper, self._loop
        # After its own checkpoint, Lightning's counters are in order only after a batch.
        if keeper is not None and not loop.epoch_loop.restarting:
            epoch = self._trainer.current_epoch
            if self._passes is None and self._saved is None:
                self._begin(keeper)
            keeper.commit(self._trainer.global_step, new_pass=self._passes not in (None, epoch))
            self._passes = epoch
        self.reads_for_training(True)
        return advance(fetcher)

    def _end(self, end: Callable[[], None]) -> None:
        trainer = self._trainer
        # A script that stops for the time limit means to go on in the next allocation.
        has_converged = any(
            each.stopped_epoch or each.wait_count >= each.patience
            for each in trainer.early_stopping_callbacks
        )
        if self._keeper is not None:
            is_over = has_converged or not trainer.should_stop
            self._keeper.finish(trainer.global_step, "finished" if is_over else "paused")
        self.close()
        return end()

    def has_ended(self) -> bool:
        return self._keeper is not None and self._keeper.ending is not None

    def end_again(self) -> None:
        """Lightning would skip the hooks at the start and the end of training."""
        self._loop.on_run_start()
        self._loop.on_run_end()

    def close(self) -> None:
        self._agent.line.close() if self._keeper is None else self._keeper.close()


def _is_unsized(loader: Any) -> bool:
    """Lightning then reads one batch ahead."""
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False
