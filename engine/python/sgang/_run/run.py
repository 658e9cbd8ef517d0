"""The training loop."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgang import _library as c
from sgang._codec import Reader
from sgang._export import export_keys
from sgang._group import open_group, rank, size
from sgang._run import left_out, refusals, settings, signals
from sgang._run.dispatch import Dispatch, StandIn
from sgang._run.feed import Feed
from sgang._run.format_1 import Format1Reader
from sgang._run.gates import Gates
from sgang._run.handle import RunHandle
from sgang._run.order import Order, Plan, SamplerOrder
from sgang._run.pause import Pauses
from sgang._run.seeds import Seeds
from sgang._run.state import State
from sgang._run.step import Step
from sgang._run.stream_order import StreamFeed, StreamOrder
from sgang._run.undo import Restore, keep_all
from sgang._run.updates import UpdateChecks

_OTHER_ORDER = (
    "the samples that epoch {} has used cannot be told from the rest, since {} is not as it "
    "was when the epoch began"
)


def _job_has_keys() -> bool:
    """Whether the job file has keys for a Run, such as checkpoint.every."""
    return "SGANG_ENGINE_CONFIG" in os.environ


class Run:
    """Trains a model on however many ranks there are, from one moment to the next.

        run = sgang.Run(model, optimizer, loader, scheduler)
        for epoch in run.epochs(10):
            for x, y in run:
                optimizer.zero_grad()
                run.backward(loss_of(model(x), y))
                optimizer.step()
                scheduler.step()

    The loader's batch is that of all ranks together. The body of the loop is a *pass* over a part
    of one. A step may take several, and the optimizer and `others` act only on its last.

    `model` and `optimizer` may be lists. `others` are saved with them: more models and optimizers,
    schedulers, a scaler, a dict, or anything with state_dict(). A step adds up the gradients of
    `accumulate` batches. `overlap` sends gradients during the backward pass. `checkpoint`, `every`
    and `shards` stand in for a job file's keys.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        loader: torch.utils.data.DataLoader[Any],
        *others: Any,
        accumulate: int = 1,
        overlap: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        every: int | None = None,
        shards: int | None = None,
    ) -> None:
        whole, holders = refusals.one_model(model), refusals.all_holders(optimizer, others)
        refusals.check_models([whole, *holders])
        refusals.check_loader(loader)
        if is_stream := isinstance(loader.dataset, torch.utils.data.IterableDataset):
            # Their own state is ahead of the training, and the order saves the right one.
            holders = [
                each for each in holders if each is not loader and each is not loader.dataset
            ]
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate must be a whole number from 1, not {accumulate!r}")
        state = self._state = State(whole, holders)
        not_given = left_out.search(state)
        self._ranks = open_group(torch.cuda.device_count() if state.device.type == "cuda" else 0)
        if self._ranks.before_closing:
            self._ranks.before_closing[0]()
        self._ranks.begin_run()
        if state.device.type == "cuda" and size() + self._ranks.supervised > 1:
            torch.cuda.set_device(self._ranks.gpu)
            state.move(lambda tensor: tensor.cuda(self._ranks.gpu) if tensor.is_cuda else tensor)

        seed = int((loader.generator or torch.default_generator).initial_seed())
        self._seeds = Seeds(seed, on_gpu=state.device.type == "cuda")
        # Batch norm refuses a single sample.
        modules = nn.ModuleList(state.models).modules()
        norms = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in modules)
        least, waits = 2 if norms else 1, self._ranks.supervised
        self._order: Order
        self._feed: Feed | StreamFeed
        if is_stream:
            self._order = StreamOrder(loader, self._seeds, accumulate, least, waits, self._logs)
            self._feed = StreamFeed(loader, self._seeds)
        else:
            self._order = SamplerOrder(loader, self._seeds, accumulate, least)
            self._feed = Feed(loader, self._seeds, waits)
        self._loader = loader
        self._samples = None if is_stream else len(loader.dataset)
        self._settings = [settings.Settings(each, state) for each in state.optimizers]

        self._library = c.library()
        self._epoch: int | None = None  # the one that the script is in
        self._last_step = math.inf
        self._inside = self._finished = False
        self._ending = False  # finish() has been called, here or on the rank that gave the state
        self._goal = self._goal_reached = ""
        self._ahead = False  # the state has the work of lines that the script has yet to run
        self._restore: Restore | None = None
        self._unfinished: dict[str, Any] | None = None  # the note of a state from inside a pass
        self._completes = False
        self._has_new_settings = False
        self._used_up: int | None = None  # the last epoch whose loop has run to its end
        self._reads_loss = False
        self._saved_in: int | None = None  # the incarnation that the loaded state is from

        keys = {
            "checkpoint.dir": None if checkpoint is None else os.fspath(checkpoint),
            "checkpoint.every": every,
            "shards": shards,
            "program_checks_shapes": 1,
            "setting.batch_size": loader.batch_size,
            "setting.accumulate": accumulate,
            "setting.samples": self._samples,
        }
        keys |= export_keys(whole)
        handle = RunHandle(
            self._ranks, keys, self._sections, lambda: state.optimized.keys(), self._load
        )
        self._handle, self._progress = handle, handle.progress
        self._checks = UpdateChecks(handle, state, self._settings)
        self._step = Step(
            self._ranks, handle, state, self._seeds, self._order, self._checks, overlap
        )
        self._pauses = Pauses(handle, state, self._step)
        self._dispatch = Dispatch(handle, self._step, self._pauses)
        self._gates = Gates()
        self._left_out = left_out.LeftOut(state, not_given, self._gates, self._dispatch, handle)
        self._undo_signals: Callable[[], None] = lambda: None
        if handle.get("checkpoint.dir"):
            self._undo_signals = signals.save_when_warned(self._ranks.supervised)
        self._ranks.before_closing.append(self._close)
        self._join()

    def _logs(self) -> bool:
        """Whether it is for this rank to say how it resumes. After a checkpoint, all do alike."""
        return rank() == 0 or not self._progress.went_back

    def _join(self) -> None:
        self._handle.call(self._library.sgang_run_join)
        self._handle.refresh()
        self._seeds.reproducible = bool(self._progress.shards)
        self._seeds.active = bool(
            self._progress.shards or self._progress.step or self._ranks.supervised or size() > 1
        )
        for holder in self._state.holders:
            self._gates.add(holder, self._dispatch.call)
        self._first_step = int(self._progress.step)
        self._hold_if_ahead()
        if not self._progress.went_back:
            self._left_out.skip_second_search()

    @property
    def step(self) -> int:
        """The number of steps finished, including one that backward() has just finished."""
        self._checks.looked = True
        if (stand_in := self._dispatch.stand_in) is not None:
            pending = -1 if stand_in.shows_step and not stand_in.past_backward else 0
        elif self._step.now.this is None:
            pending = int(self._step.uncommitted)
        else:
            pending = int(self._step.now.stepping)
        return int(self._progress.step) + pending

    @property
    def stepping(self) -> bool:
        """Whether this pass finishes a step. Before backward(), whether it will if no rank is
        lost. Outside the loop, whether the last pass did."""
        self._checks.looked = True
        if (stand_in := self._dispatch.stand_in) is not None:
            return stand_in.shows_step
        now = self._step.now
        if now.this is None:
            return now.stepping and self.step > 0
        return now.stepping if now.backwards else self._step.predict_stepping()

    @property
    def loss(self) -> float:
        """The loss over all ranks of the last backward() that finished a sum. NaN until then."""
        self._checks.looked = self._reads_loss = True
        return self._step.loss

    @property
    def epoch(self) -> int:
        """The one that the script is in. A rank that has caught up may have a later one's state."""
        return int(self._progress.epoch) if self._epoch is None or self._finished else self._epoch

    def epochs(self, count: int) -> Iterator[int]:
        """In place of range(count), from where the run has got to. It calls finish() at its end."""
        self._aim_for(f"{count} epochs", (self._progress.epoch, self._progress.offset) > (count, 0))
        left = self._order.steps_from(self._progress.epoch, self._progress.offset, count)
        if left is not None:
            self._handle.report("total_steps", self.step + max(left, 0))
        while self._progress.epoch < count and not self._ending:
            self._epoch = self._progress.epoch
            self._seeds.set_all("epoch", self._epoch)
            yield self._epoch
            self._end_step()
            if self._progress.epoch == self._epoch and not self._ending:
                self._next_epoch()
        self.finish()

    def steps(self, count: int) -> Iterator[Any]:
        """In place of both loops: batches, through any number of epochs, until that step."""
        self._aim_for(f"{count} steps", self._progress.step > count)
        self._last_step = count
        self._handle.report("total_steps", count)
        while (self.step < count or self._unfinished) and not self._ending:
            self._epoch = self._progress.epoch
            yield from self._batches(chained=True)
            if self._progress.epoch == self._epoch and self.step < count and not self._ending:
                if not self._progress.offset:
                    self._handle.fail(f"the loader has no batch in epoch {self._epoch}")
                self._next_epoch()
        self.finish()

    def __iter__(self) -> Iterator[Any]:
        """In place of the loader: this rank's parts of the epoch's remaining batches."""
        return self._batches(chained=False)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, as len(loader) gives."""
        return len(self._loader)

    def backward(self, loss: Tensor, count: float | Tensor | None = None, **options: Any) -> None:
        """In place of loss.backward(), whose options it takes. The loss is a mean over the samples
        of its batch; or over `count` things, and the step's is then the mean over all of them."""
        if options and (gradient := options.pop("gradient", None)) is not None:
            loss = (loss * gradient.detach()).sum()
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            self._handle.fail("run.backward() takes the loss as a tensor of one value, its mean")
        if count is not None:
            several = math.prod(getattr(count, "shape", ())) != 1
            if several or not 0 <= (count := float(count)) < math.inf:
                self._handle.fail("count must be one number from 0, such as mask.sum()")
        self._dispatch.backward(loss, count, options)

    def report(self, **figures: float) -> None:
        """Rank 0's figures go to TensorBoard, and its `accuracy`, from 0 to 1, to `sgang get`."""
        for name, value in figures.items():
            self._handle.report(name, float(value))

    def finish(self) -> None:
        """Writes the last checkpoint. Call it on every rank before leaving the loops early."""
        if self._finished:
            return
        self._end_step()
        self._step.abandon()
        # The script has done what comes after this epoch's batches, and must not do it again.
        if not self._inside and self._epoch_is_used_up():
            self._next_epoch()
        self._checks.require_sound_weights()
        if self._has_new_settings and _job_has_keys() and self.step == self._first_step:
            self._handle.fail(
                "no step was taken with the script's new settings, so the weights are those of the "
                "old ones; let it train for longer, or start again with --fresh"
            )
        while not self._finished:
            self._settle()
            self._inside, self._ending = False, True
            self._finished = self._handle.call(self._library.sgang_run_finish)
        self._release()
        signals.raise_deferred()

    def _require_unfinished(self) -> None:
        if self._finished:
            raise RuntimeError("this Run has finished")

    def _next_epoch(self) -> None:
        self._order.leave(self._progress.epoch, self._progress.offset)
        self._handle.seek(self._progress.epoch + 1)

    def _epoch_is_used_up(self) -> bool:
        return self._order.epoch == self._progress.epoch and self._order.is_used_up(
            self._progress.offset
        )

    def _aim_for(self, goal: str, passed: bool) -> None:
        """A run that has been ended early stays so, until the script asks for something else."""
        self._require_unfinished()
        # Without those keys, a script may take several Runs through one directory, each further.
        if passed and not self._goal and self._progress.went_back and _job_has_keys():
            self._handle.fail(
                f"the script asks for {goal}, and its checkpoint is past that, at step "
                f"{self._progress.step}; ask for more, or pass --fresh to start again"
            )
        self._end_step()
        self._goal, self._used_up = goal, None
        self._ending |= goal == self._goal_reached

    def _batches(self, chained: bool) -> Iterator[Any]:
        """Yields one epoch's batches. With `chained`, the script runs no line between epochs."""
        self._require_unfinished()
        if self._epoch is None:
            self._handle.fail("iterate over a Run inside `for epoch in run.epochs(N)`")
        self._end_step()
        if self._progress.epoch != self._epoch or self._ending:
            return
        if self._used_up == self._epoch:
            self._handle.fail(
                "the script loops over its Run twice in an epoch; make that two epochs"
            )
        restore = self._settle()
        self._inside = True
        try:
            self._open_epoch(chained)
            if restore and (self._unfinished or (self._epoch_is_used_up() and not chained)):
                yield from self._stand_in(restore)
            del restore
            yield from self._steps()
            self._order.close()
            self._used_up = self._epoch
            if not (chained or self._ahead or self._ending):
                self._handle.call(self._library.sgang_run_pause, 0, 0)
        finally:
            self._inside = False
            self._feed.end_epoch()
            self._seeds.set_all("after", self.step)
            self._hold_if_ahead()

    def _open_epoch(self, chained: bool) -> None:
        self._state.optimized = self._state.find_optimized()
        self._left_out.require_known(self._state.find_in_models() | self._state.optimized)
        if self._order.lacks_resizing():
            self._handle.fail(
                "the script has resized its data set in earlier epochs, which a new worker skips; "
                "at the top of each epoch, give it its size by the epoch's number alone"
            )
        offset = self._progress.offset
        if self._order.open(self._progress.epoch, offset, announce=chained):
            return
        cause = _OTHER_ORDER.format(self._progress.epoch, self._order.source)
        if not self._progress.went_back:
            self._handle.fail(f"{cause}; set them up in each epoch by its number alone")
        if self._handle.get("accept_changes") != "1":
            self._handle.fail(f"{cause}; pass --resume to go on with the next epoch")
        if rank() == 0:
            print(f"{cause}; going on with the next epoch", file=sys.stderr)
        self._order.cut_short(offset)

    def _start_feed(self, plans: Iterator[Plan]) -> tuple[Iterator[Plan], Iterator[Any]]:
        # The script has seeded every rank alike, and they would all draw the same numbers.
        self._seeds.set_all("rank", self.step, rank())
        return self._feed.start(plans, self._progress.epoch, self.step, rank())

    def _stand_in(self, restore: Restore) -> Iterator[Any]:
        plan = self._order.stand_in(self._progress.shards or size())
        if not plan.passes[0].indices:
            if self._unfinished:
                self._handle.fail(f"the loader has no batch in epoch {self._epoch}")
            return
        plans, batches = self._start_feed(iter([plan]))
        next(plans)
        batch = next(batches)
        unfinished, self._unfinished = self._unfinished, None
        self._completes = unfinished is not None
        # A script that totals its steps may divide by their number, and so needs one. The sign is
        # that it reads their loss, or that it has not got past this point after an earlier resume.
        again = int(self._handle.get("incarnation")) > (self._saved_in or 0) + 1
        shows_step = self._completes or self._reads_loss or again
        self._dispatch.stand_in = StandIn(restore, unfinished, shows_step)
        try:
            yield batch
        finally:
            self._dispatch.end_stand_in()
        self._end_step()

    def _steps(self) -> Iterator[Any]:
        batches = None
        step, pauses, progress = self._step, self._pauses, self._progress
        while (
            self._progress.epoch == self._epoch
            and progress.step < self._last_step
            and not self._ending
        ):
            self._order.advance(progress.offset)
            # Before step_begin, or a rank that joins there would get an epoch with no batch left.
            if self._epoch_is_used_up():
                break
            if not self._handle.call(self._library.sgang_step_begin):
                batches = None
                step.begin_generation()
                self._ahead &= self._progress.epoch != self._epoch
                continue
            self._left_out.check()
            if batches is None:
                parts = progress.shards or size()
                plans = self._order.plan(progress.offset, self._step.own_parts(), parts)
                plans, batches = self._start_feed(plans)
            passes = step.passes(next(plans), batches)
            try:
                for batch in passes:
                    pauses.begin_pass()
                    yield batch
            except GeneratorExit:
                pauses.leave_loop()
                raise
            finally:
                pauses.end_step()
                passes.close()
            if not step.uncommitted:
                batches = None
            self._end_step()
            if changed := self._order.changed_in_epoch():
                self._handle.fail(
                    f"the script has changed {changed} in the middle of an epoch, which "
                    "sgang.Run reads ahead; change it between epochs"
                )

    def _end_step(self) -> None:
        """Commits, once the script has run its lines for the step. After a `break` this waits for
        the script's next call, so that a copy from Pauses stays in force during an evaluation."""
        self._pauses.on_leaving = False
        if self._step.uncommitted and not self._handle.failed:
            self._step.commit()
        if self._completes:
            self._dispatch.end_stand_in()
            self._completes = False
            self._handle.call(self._library.sgang_run_complete)
            self._handle.refresh()
            self._ahead = False

    def _sections(self) -> dict[str, Any]:
        offset = self._progress.offset + (self._step.plan.samples if self._step.uncommitted else 0)
        with_modes = (
            self._state.has_modes if self._ahead else self._inside and not self._pauses.pausing
        )
        # Until the script has a goal, the state is on its way from a checkpoint to the other ranks.
        if not self._goal:
            goal, saved_in = self._goal_reached, self._saved_in
        else:
            goal, saved_in = (
                self._goal if self._ending else "",
                int(self._handle.get("incarnation")),
            )
        return self._state.sections(with_modes) | {
            "seed": self._seeds.seed,
            "inside": self._inside or self._ahead,
            "ending": self._ending,
            "goal": goal,
            "settings": [each.save() for each in self._settings],
            "order": self._order.save(self._progress.epoch, offset),
            "step": self._step.save(),
            "unfinished": self._pauses.note or self._unfinished,
            "reads_loss": self._reads_loss,
            "saved_in": saved_in,
        }

    def _load(self, reader: Reader) -> None:
        if reader.version == 1:
            samples = int(self._handle.get("stored.samples") or self._samples or 0)
            reader = Format1Reader(reader, self._state, self._settings, self._sections(), samples)
        self._state.load(reader)
        self._seeds.seed = reader.read("seed")
        self._ahead = self._inside or reader.read("inside")
        self._goal_reached = reader.read("goal")
        if self._handle.get("source") == "checkpoint":
            # `ending` is not read, since the script may now train for longer.
            self._has_new_settings = settings.resume(
                self._state, self._settings, reader, self._handle.get("accept_changes") == "1"
            )
        else:
            self._ending |= reader.read("ending")
            for each, stored in zip(self._settings, reader.read("settings")):
                each.follow(stored)
        self._order.load(reader.read("order"))
        self._step.load(reader.read("step"))
        self._unfinished, self._saved_in = reader.read("unfinished"), reader.read("saved_in")
        self._reads_loss |= reader.read("reads_loss")

    def _hold_if_ahead(self) -> None:
        """A state from inside an epoch has the work of the script's lines before it, which this
        rank has yet to run. They must change nothing, and the others are not there for them."""
        if self._ahead:
            self._restore = keep_all(self._state, self._step.buffers)
            self._dispatch.held = True
            if not self._progress.went_back:
                self._ranks.obstacle = "this rank has joined the others in the middle of an epoch"

    def _settle(self) -> Restore | None:
        """Undoes the lines that _hold_if_ahead() held. Returns a function that does so again."""
        restore, self._restore = self._restore, None
        if restore is not None:
            restore()
        self._ahead = self._dispatch.held = False
        self._ranks.obstacle = None
        return restore

    def _release(self) -> None:
        self._feed.close()
        self._order.release()
        self._gates.remove()
        self._left_out.close()
        self._pauses.end_step()
        self._step.close()
        self._undo_signals()
        self._undo_signals = lambda: None

    def _close(self) -> None:
        """When the process ends, or another Run begins."""
        if self._close in self._ranks.before_closing:
            self._ranks.before_closing.remove(self._close)
        # The script left the loop by an exception, so the copy may be of a half-done pass.
        if self._pauses.on_leaving and hasattr(sys, "last_value"):
            self._library.sgang_run_unpause(self._handle.pointer)
        # A bad loss may have made the script raise, as in clip_grad_norm_(error_if_nonfinite=True).
        if hasattr(sys, "last_value") and (cause := self._checks.not_finite()):
            self._handle.report_failure(cause)
        left = self._handle.told_to_leave or self._handle.failed or hasattr(sys, "last_value")
        if not (self._finished or left):
            self._library.sgang_run_abandon(self._handle.pointer)
        self._finished = self._ending = True
        self._handle.close()
        self._release()
