"""Keeps the loop of Hugging Face's Trainer. The start-up hook sends Trainer.train here.

Trainer has no way to begin in mid-epoch but to read a checkpoint of its own, so the variables in
which its loop would have put that position are set directly.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from sgang._keep import opening
from sgang._keep.adapters import data_marks, give_way, plain_settings, unknown_release
from sgang._keep.items import Attributes, Item
from sgang._keep.keeper import COPY_EVERY, Keeper
from sgang._keep.models import is_a, structure
from sgang._keep.opening import Identity, Opening
from sgang._keep.patches import Patches
from sgang._keep.saved import Saved
from sgang._keep.state import State
from sgang._keep.tensors import Copy
from sgang._keep.values import cause_of

_RELEASES = (4, 47), (6, 0)
_METHODS = {
    "get_batch_samples": "self epoch_iterator num_batches",
    "_load_rng_state": "self checkpoint",
    "_evaluate": "self trial",
    "_maybe_log_save_evaluate": "self tr_loss",
}
# The variables of _inner_training_loop that say where it begins.
_BEGINNING = ("epochs_trained", "steps_trained_in_current_epoch", "resume_from_checkpoint")
# Arguments that say where things go and who runs them, and not what is computed.
_PLACES = re.compile(
    r"^_|^(hub|push_to_hub|trackio|ddp)_|_dir$|token$|^(run_name|project|report_to|local_rank|"
    r"resume_from_checkpoint|distributed_state|deepspeed_plugin|hf_deepspeed_config|"
    r"fsdp_plugin_args|disable_tqdm|log_level|log_level_replica|log_on_each_node)$"
)
_OWN_ATTRIBUTES = (
    *("state", "control", "is_in_train", "_signature_columns"),
    *("_initial_num_input_tokens_seen", "_eval_dataloaders", "_trial", "label_names"),
    *("_tr_loss", "optimizer", "lr_scheduler", "train_dataset", "eval_dataset", "accelerator"),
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
        self.loss: Any = None  # the loop's sum since it last logged one
        self._history: list[Any] = []

    def small(self) -> Any:
        state = vars(self._trainer.state)
        kept = {key: value for key, value in state.items() if key not in _GIVEN}
        logged = len(state["log_history"])
        return kept, logged, vars(self._trainer.control), self.epoch, self.skipped, self.loss.item()

    def load_small(self, state: Any) -> None:
        kept, logged, control, self.epoch, self.skipped, loss = state
        self.loss.fill_(loss)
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
        if getattr(type(trainer), name, None) is not getattr(base, name, None):
            return f"{type(trainer).__name__} has a {name} of its own"
    code = inspect.unwrap(base._inner_training_loop).__code__
    if code.co_name != "_inner_training_loop" or not {*_BEGINNING} <= {*code.co_varnames}:
        return "Trainer's loop is not one that sgang knows"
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
        self._resuming = saved is not None
        self._passes: int | None = None
        # The step of the batches that were last taken. While it lasts, gradients are added up.
        self._fed_step: int | None = None
        self._updates_to_pass = self._batches_to_pass = 0
        self._ends_epoch = False
        self._until_batches = Patches()
        keeper.patches.on_undo(self._until_batches.undo)
        keeper.patches.wrap(trainer.callback_handler, "on_train_begin", self._begin_training)

    def _begin_training(self, begin: Callable[..., Any], *arguments: Any) -> Any:
        keeper, trainer, saved = self._keeper, self._trainer, self._saved
        try:
            loop = _loop_frame()
            self._collect(loop.f_locals)
        except Exception as error:
            if saved is not None:
                opening.give_up(keeper, error)
            give_way(keeper, error)
            return begin(*arguments)
        if saved is not None:
            opening.load(keeper, saved, trainer.args.gradient_accumulation_steps)
            self._set_beginning(loop)
        self._epoch = loop.f_locals["epochs_trained"] - 1
        opening.describe_for_export(keeper)
        samples = loop.f_locals["total_train_batch_size"]
        keeper.total = trainer.state.max_steps
        keeper.samples, keeper.events.weight = lambda: samples, 1
        self._wrap()
        control = begin(*arguments)
        if keeper.ending is not None:
            keeper.begin(keeper.step)
        return control

    def _collect(self, variables: dict[str, Any]) -> None:
        state, trainer = self._keeper.state, self._trainer
        if trainer.is_deepspeed_enabled:
            state.add(variables["model"])
        else:
            state.add(variables["model"], trainer.optimizer)
        state.add(trainer.lr_scheduler, trainer.accelerator.scaler)
        state.accelerators.append(trainer.accelerator)
        self._loader = variables["train_dataloader"]
        self._position = state.add_loader(self._loader)
        self._position.is_for_training = False
        self._progress.loss = variables.get("tr_loss", getattr(trainer, "_tr_loss", None))
        state.items.append(self._progress)
        state.add_holder(Attributes(trainer, _OWN_ATTRIBUTES, always=_TOTALS, careful=False))
        for callback in trainer.callback_handler.callbacks:
            of_library = type(callback).__module__.startswith("transformers.")
            if not of_library or is_a(callback, "ExportableState"):
                state.add_holder(Attributes(callback))
        self._keeper.commits_at_will, self._keeper.events.hears_any_backward = True, False

    def _set_beginning(self, loop: FrameType) -> None:
        trainer, progress, taken = self._trainer, self._progress, self._position.taken
        epoch = progress.epoch if self._keeper.ending is None else trainer.state.num_train_epochs
        # Before 5.3, an epoch that is resumed does not end as a whole one does. So it is begun as
        # it first was, and given no batches for the updates that have been made.
        if not hasattr(trainer, "_run_epoch"):
            self._updates_to_pass = taken // trainer.args.gradient_accumulation_steps
            self._batches_to_pass, taken = taken, 0
        batches = progress.skipped + taken
        _assign(loop, dict(zip(_BEGINNING, (epoch, batches, self if batches else None))))

    def _wrap(self) -> None:
        trainer, wrap = self._trainer, self._keeper.patches.wrap
        wrap(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        wrap(trainer.callback_handler, "on_epoch_end", self._end_epoch)
        wrap(trainer, "get_batch_samples", self._get_batches)
        wrap(trainer, "_load_rng_state", self._load_rng_state)
        wrap(trainer, "_evaluate", self._evaluate)
        wrap(trainer, "_maybe_log_save_evaluate", self._report)
        if hasattr(trainer, "get_resumed_dataloader"):
            wrap(trainer, "get_resumed_dataloader", self._resume_loader)
        else:
            wrap(sys.modules["transformers.trainer"], "skip_first_batches", self._resume_loader)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """For eval_on_start, which has been done."""
        return {} if self._resuming else evaluate(*arguments, **options)

    def _begin_epoch(self, begin: Callable[..., Any], *arguments: Any) -> Any:
        control = begin(*arguments)
        self._epoch += 1
        if self._resuming:
            self._resuming = False
            self._keeper.begin(self._keeper.step)
            self._until_batches.replace(self._trainer.args, "ignore_data_skip", False)
        else:
            self._progress.epoch, self._progress.skipped = self._epoch, 0
            self._position.attach(self._loader)
        self._position.is_for_training = True
        return control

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
        self._position.is_for_training = False
        self._until_batches.undo()
        if self._updates_to_pass:
            self._updates_to_pass -= 1
            return [], None
        if self._batches_to_pass:
            loop = _loop_frame()
            _assign(loop, {"step": loop.f_locals["step"] + self._batches_to_pass})
            self._batches_to_pass = 0
        step = self._trainer.state.global_step
        # After its own checkpoint, Trainer sets the random states once it has the first batches.
        awaits_states = self._progress.skipped and not (self._saved or self._position.batches)
        if not awaits_states and step != self._fed_step:
            self._keeper.commit(step, new_pass=self._is_new_pass())
        batches, items = get(*arguments, **options)
        self._fed_step = step if batches else self._fed_step
        return batches, items

    def _is_new_pass(self) -> bool:
        passes, self._passes = self._passes, self._position.passes
        return passes is not None and passes != self._passes

    def _end_epoch(self, end: Callable[..., Any], *arguments: Any) -> Any:
        self._ends_epoch = True
        return end(*arguments)

    def _report(self, report: Callable[..., Any], loss: Any, *more: Any, **options: Any) -> None:
        """It follows each step and each epoch."""
        self._progress.loss = loss
        report(loss, *more, **options)
        trainer, ends_epoch, self._ends_epoch = self._trainer, self._ends_epoch, False
        is_last = self._epoch + 1 >= trainer.state.num_train_epochs
        if ends_epoch and (is_last or trainer.control.should_training_stop):
            self._finish()

    def _finish(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        # A script that stops for the time limit means to go on in the next allocation.
        has_converged = any(
            is_a(each, "EarlyStoppingCallback")
            and each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in trainer.callback_handler.callbacks
        )
        is_over = state.global_step >= state.max_steps or not trainer.control.should_training_stop
        self._keeper.finish(state.global_step, "finished" if is_over or has_converged else "paused")
        self._keeper.close()


def _loop_frame() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_code.co_name == "_inner_training_loop")


def _assign(frame: FrameType, values: dict[str, Any]) -> None:
    """To variables of a function that is running, as a debugger does."""
    frame.f_locals.update(values)
    if sys.hexversion < 0x030D0000:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
