"""Keeps the loop of Hugging Face's Trainer. The start-up hook sends Trainer.train here."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgang._keep import opening
from sgang._keep.adapters import data_marks, give_way, plain_settings, unknown_release
from sgang._keep.items import Attributes, Item
from sgang._keep.keeper import COPY_EVERY, Keeper
from sgang._keep.models import is_a, structure
from sgang._keep.opening import Identity, Opening
from sgang._keep.saved import Saved
from sgang._keep.state import State
from sgang._keep.tensors import Copy
from sgang._keep.values import cause_of

_RELEASES = range(100), 5
_METHODS = {
    "_prepare_for_training": "self max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "self model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch "
    "trial ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
    "steps_trained_in_current_epoch",
    "get_resumed_dataloader": "self",
    "get_batch_samples": "self epoch_iterator num_batches",
    "_load_rng_state": "self checkpoint",
    "_evaluate": "self trial",
    "_finalize_training": "self trial",
}
# Arguments that say where things go and who runs them, and not what is computed.
_PLACES = re.compile(
    r"^_|^(hub|push_to_hub|trackio|ddp)_|_dir$|token$|^(run_name|project|report_to|local_rank|"
    r"resume_from_checkpoint|distributed_state|deepspeed_plugin|hf_deepspeed_config|"
    r"fsdp_plugin_args|disable_tqdm|log_level|log_level_replica|log_on_each_node)$"
)
_OWN_ATTRIBUTES = (
    *("state", "control", "is_in_train", "_signature_columns"),
    *("_initial_num_input_tokens_seen", "_eval_dataloaders", "_trial", "label_names"),
    *("optimizer", "lr_scheduler", "train_dataset", "eval_dataset", "accelerator"),
)
_TOTALS = ("_initial_global_step", "_globalstep_last_logged", "_total_loss_scalar", "current_flos")
# Of TrainerState, what follows from the arguments or the number of ranks, and the log.
_GIVEN = (
    *("max_steps", "num_train_epochs", "train_batch_size", "log_history"),
    *("is_local_process_zero", "is_world_process_zero"),
)


class _Progress(Item):
    """TrainerState, TrainerControl, and where the loop is in its epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.epoch = 0
        self.skipped = 0  # the batches of this epoch that the script's own checkpoint had taken
        self._history: list[Any] = []

    def small(self) -> Any:
        state = vars(self._trainer.state)
        kept = {key: value for key, value in state.items() if key not in _GIVEN}
        logged = len(state["log_history"])
        return kept, logged, vars(self._trainer.control), self.epoch, self.skipped

    def load_small(self, state: Any) -> None:
        kept, logged, control, self.epoch, self.skipped = state
        vars(self._trainer.state).update(kept, log_history=self._history[:logged])
        vars(self._trainer.control).update(control)

    def describe(self) -> Any:
        # It only grows, and is too long for every step.
        return json.dumps(self._trainer.state.log_history, default=str)

    def prepare(self, description: Any, copy: Copy) -> None:
        self._history = json.loads(description)


def train(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    options = dict(
        zip(("resume_from_checkpoint", "trial", "ignore_keys_for_eval"), arguments), **options
    )
    identity = Identity({})
    try:
        if not (obstacle := _obstacle(trainer, options.get("trial"))):
            identity = _identity(trainer, options.get("resume_from_checkpoint"))
    except Exception as error:
        obstacle = cause_of(error)
    agent = opening.connect(asked=False, obstacle=obstacle)
    if agent is None:
        return original(trainer, **options)
    door = Opening(agent, identity)
    saved = door.find()
    keeper = door.keeper(saved, COPY_EVERY, State())
    if saved is not None:
        options["resume_from_checkpoint"] = None
    with contextlib.closing(keeper):
        _Loop(trainer, keeper, saved)
        return original(trainer, **options)


def _obstacle(trainer: Any, trial: Any) -> str | None:
    transformers = sys.modules["transformers"]
    base = sys.modules["transformers.trainer"].Trainer
    args = trainer.args
    if unknown := unknown_release(
        "transformers", transformers.__version__, _RELEASES, {base: _METHODS}
    ):
        return unknown
    for name in ("_inner_training_loop", "_run_epoch"):
        if getattr(type(trainer), name) is not getattr(base, name):
            return f"{type(trainer).__name__} has a {name} of its own"
    if trial is not None:
        return "it is a trial of a search"
    if args.auto_find_batch_size:
        return "auto_find_batch_size may start it several times"
    if "lomo" in str(args.optim).lower() or "layerwise" in str(args.optim).lower():
        return "its optimizer updates the weights during the backward pass"
    if (args.process_index, args.world_size) != opening.place():
        return "its ranks are not those of torch.distributed"
    return None


def _own_step(trainer: Any, named: Any) -> int | None:
    """0 for one that a death has left half written."""
    if named is True:
        with contextlib.suppress(OSError):
            utilities = sys.modules["transformers.trainer_utils"]
            named = utilities.get_last_checkpoint(trainer.args.output_dir)
    if not named or named is True:
        return None
    with contextlib.suppress(OSError, ValueError, KeyError):
        return int(json.loads(Path(named, "trainer_state.json").read_bytes())["global_step"])
    return 0


def _identity(trainer: Any, named: Any) -> Identity:
    args, model = trainer.args, trainer.model
    given = {key: value for key, value in vars(args).items() if not _PLACES.search(key)}
    settings = plain_settings("", given) | structure(model)
    settings |= {"the trainer": type(trainer).__name__, "the model": type(model).__name__}
    settings["the pretrained model"] = repr(getattr(model, "name_or_path", None))
    if hasattr(getattr(model, "config", None), "to_json_string"):
        settings["the model's config"] = model.config.to_json_string()
    for name, config in getattr(model, "peft_config", {}).items():
        values = {k: sorted(v) if isinstance(v, set) else v for k, v in vars(config).items()}
        settings |= plain_settings(f"adapter {name}: ", values)
    if trainer.optimizer is not None:
        settings |= plain_settings("optimizer.", getattr(trainer.optimizer, "defaults", {}))
    with contextlib.suppress(TypeError):
        settings["the size of the data"] = str(len(trainer.train_dataset))
    data = {"data": data_marks(trainer.train_dataset), "output": str(args.output_dir)}
    return Identity(settings, data, _own_step(trainer, named))


class _Loop:
    def __init__(self, trainer: Any, keeper: Keeper, saved: Saved | None) -> None:
        self._trainer, self._keeper, self._saved = trainer, keeper, saved
        self._progress = _Progress(trainer)
        # Until the epoch in which the saved state goes on.
        self._skipping = saved is not None
        self._epochs_begun = -1
        self._passes: int | None = None
        methods: dict[str, Callable[..., Any]] = {
            "_prepare_for_training": self._prepare,
            "_run_epoch": self._run_epoch,
            "get_resumed_dataloader": self._resume_loader,
            "get_batch_samples": self._get_batches,
            "_load_rng_state": self._load_rng_state,
            "_evaluate": self._evaluate,
            "_finalize_training": self._finalize,
        }
        for name, around in methods.items():
            keeper.patches.wrap(trainer, name, around)
        keeper.patches.wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)

    def _prepare(self, prepare: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        model, loader = prepare(*arguments, **options)
        keeper, trainer = self._keeper, self._trainer
        try:
            self._collect(model, loader)
        except Exception as error:
            if self._saved is not None:
                opening.give_up(keeper, error)
            give_way(keeper, error)
            return model, loader
        if (saved := self._saved) is not None:
            accumulated = trainer.args.gradient_accumulation_steps
            opening.load(keeper, saved, accumulated)
        opening.describe_for_export(keeper)
        keeper.total = arguments[0] if arguments else options["max_steps"]
        samples = trainer.get_total_train_batch_size(trainer.args)
        keeper.samples, keeper.events.weight = lambda: samples, 1
        return model, loader

    def _collect(self, model: Any, loader: Any) -> None:
        state, trainer = self._keeper.state, self._trainer
        if trainer.is_deepspeed_enabled:
            state.add(model)
        else:
            state.add(model, trainer.optimizer)
        state.add(trainer.lr_scheduler, trainer.accelerator.scaler)
        state.accelerators.append(trainer.accelerator)
        self._position = state.add_loader(loader)
        self._position.is_for_training = False
        state.items.append(self._progress)
        state.add_holder(Attributes(trainer, _OWN_ATTRIBUTES, always=_TOTALS, careful=False))
        for callback in trainer.callback_handler.callbacks:
            of_library = type(callback).__module__.startswith("transformers.")
            if not of_library or is_a(callback, "ExportableState"):
                state.add_holder(Attributes(callback))
        self._keeper.commits_at_will, self._keeper.events.hears_any_backward = True, False

    def _is_skipped(self, epoch: int) -> bool:
        return self._skipping and (self._keeper.ending is not None or epoch < self._progress.epoch)

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._epochs_begun += 1
        return control if self._is_skipped(self._epochs_begun) else begin(args, state, control)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """For eval_on_start, which has been done."""
        return {} if self._skipping else evaluate(*arguments, **options)

    def _run_epoch(self, run: Callable[..., Any], **options: Any) -> Any:
        epoch, progress = options["epoch"], self._progress
        if self._is_skipped(epoch):
            # A stream has epochs without end.
            self._trainer.control.should_training_stop = self._keeper.ending is not None
            return None
        loader = options["train_dataloader"]
        if self._skipping:
            self._skipping = False
            taken = progress.skipped + self._position.taken
            options |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": taken}
            options["resume_from_checkpoint"] = self if taken else None
            self._keeper.begin(self._keeper.step)
        else:
            progress.epoch, progress.skipped = epoch, 0
            self._position.attach(loader)
        self._position.is_for_training = True
        return run(**options)

    def _resume_loader(self, resume: Callable[..., Any], loader: Any, batches: int) -> Any:
        if self._saved is None:
            self._progress.skipped = batches
        if self._progress.skipped:
            loader = resume(loader, self._progress.skipped)
            self._position.attach(loader)
        return loader

    def _load_rng_state(self, load: Callable[..., Any], checkpoint: Any) -> Any:
        return None if checkpoint is self else load(checkpoint)

    def _get_batches(self, get: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        step = self._trainer.state.global_step
        self._position.is_for_training = False
        # After its own checkpoint, Trainer sets the random states once it has the first batches.
        if not self._progress.skipped or self._saved is not None or self._position.batches:
            self._keeper.commit(step, new_pass=self._is_new_pass())
        return get(*arguments, **options)

    def _is_new_pass(self) -> bool:
        passes, self._passes = self._passes, self._position.passes
        return passes is not None and passes != self._passes

    def _finalize(self, finalize: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer, state = self._trainer, self._trainer.state
        # A script that stops for the time limit means to go on in the next allocation.
        has_converged = any(
            is_a(each, "EarlyStoppingCallback")
            and each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in trainer.callback_handler.callbacks
        )
        is_over = state.global_step >= state.max_steps or not trainer.control.should_training_stop
        self._skipping = False
        self._keeper.finish(state.global_step, "finished" if is_over or has_converged else "paused")
        self._keeper.close()
        return finalize(*arguments, **options)
