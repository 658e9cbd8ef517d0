"""The training loop."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sgang import _library as c
from sgang import _signals
from sgang._batch_norm import SyncBatchNorm
from sgang._buffers import Buffers
from sgang._codec import Reader
from sgang._feed import Feed
from sgang._gradients import Gradients
from sgang._group import open_group, rank, size
from sgang._line import Line
from sgang._optimizer import Distributed
from sgang._order import Order, Pass, Step, derive, seed_host
from sgang._rates import Rates
from sgang._state import State

STRAY = (
    "a backward pass other than run.backward() has left gradients, which no other rank has; add "
    "up the losses for one run.backward(), or use torch.autograd.grad()"
)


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

    `others` are saved with the model: schedulers, a scaler, a dict, or anything with state_dict().
    A step adds up the gradients of `accumulate` batches. `overlap` sends gradients during the
    backward pass. `checkpoint`, `every` and `shards` stand in for a job file's keys.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loader: torch.utils.data.DataLoader[Any],
        *others: Any,
        accumulate: int = 1,
        overlap: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        every: int | None = None,
        shards: int | None = None,
    ) -> None:
        model = getattr(model, "_orig_mod", model)
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError("sgang.Run takes a model, an optimizer and a DataLoader, in that order")
        if isinstance(model, nn.parallel.DistributedDataParallel) or isinstance(
            optimizer, Distributed
        ):
            raise TypeError(
                "sgang.Run sums the gradients itself; give it the plain model and optimizer"
            )
        if any(isinstance(each, (SyncBatchNorm, nn.SyncBatchNorm)) for each in model.modules()):
            raise TypeError("sgang.Run cannot have collectives in a pass; use plain batch norm")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate must be a whole number from 1, not {accumulate!r}")
        # Batch norm refuses a single sample.
        norms = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())
        self._order = Order(loader, accumulate, least=2 if norms else 1)
        self._state = State(model, [optimizer, *(each for each in others if each is not None)])
        self._rates = Rates(self._state.optimizers)
        self._scaler = next((each for each in others if hasattr(each, "get_scale")), None)
        self._device = self._state.parameters[0].device
        self._ranks = open_group(self._device.type == "cuda")
        if self._ranks.before_closing:
            self._ranks.before_closing[0]()
        if self._device.type == "cuda" and size() + self._ranks.supervised > 1:
            self._device = torch.device("cuda", self._ranks.gpu)
            torch.cuda.set_device(self._device)
            model.to(self._device)

        self.loss = math.nan
        """The last step's loss, over all ranks."""
        self.stepping = False
        """After backward(): whether this pass has finished a step."""
        self._library = c.library()
        self._buffers = Buffers(model, self._device)
        self._trained: list[bool] = []
        self._pass: Pass | None = None
        self._epoch: int | None = None  # the one that the script is in
        self._last_step = math.inf
        self._inside = self._finished = False
        self._ending = False  # finish() has been called, here or on the rank that gave the state
        self._goal = self._goal_reached = ""
        self._restore: Callable[[], None] | None = None
        self._seeded = False

        config: Any = getattr(model, "config", None)
        keys = {
            "checkpoint.dir": None if checkpoint is None else os.fspath(checkpoint),
            "checkpoint.every": every,
            "shards": shards,
            "setting.batch_size": loader.batch_size,
            "setting.accumulate": accumulate,
            "setting.samples": len(loader.dataset),
            "file.config.json": config.to_json_string()
            if hasattr(config, "to_json_string")
            else None,
        }
        self._line = Line(self._ranks, keys, self._sections, self._load)
        self._progress = self._line.progress
        self._overlap = overlap and not self._progress.shards
        stoppable = bool(checkpoint or os.environ.get("SGANG_CHECKPOINT_DIR"))
        self._undo_signals = _signals.stop_on_term() if stoppable else lambda: None
        self._feed = Feed(loader, bool(self._progress.shards), os.getpid() if stoppable else None)
        self._ranks.before_closing.append(self._close)
        self._line.between_steps(self._library.sgang_run_join)
        self._line.refresh()
        self._state.gate(self._before_update)
        self._hold_if_ahead()

    @property
    def step(self) -> int:
        """The steps finished, the one that backward() has just finished included."""
        return int(self._progress.step)

    @property
    def epoch(self) -> int:
        return int(self._progress.epoch)

    def epochs(self, count: int) -> Iterator[int]:
        """In place of range(count), from where the run has got to. It calls finish() at its end."""
        self._aim_for(f"{count} epochs")
        left = self._order.steps_from(self.epoch, self._progress.offset, count)
        self._line.report("total_steps", self.step + left)
        while self.epoch < count and not self._ending:
            self._epoch = self.epoch
            yield self._epoch
            if self.epoch == self._epoch and not self._ending:
                self._line.seek(self._epoch + 1)
        self.finish()

    def steps(self, count: int) -> Iterator[Any]:
        """In place of both loops: batches, through any number of epochs, until that step."""
        self._aim_for(f"{count} steps")
        self._last_step = count
        self._line.report("total_steps", count)
        while self.step < count and not self._ending:
            self._epoch = self.epoch
            yield from self
            if self.epoch == self._epoch and self.step < count and not self._ending:
                self._line.seek(self._epoch + 1)
        self.finish()

    def __iter__(self) -> Iterator[Any]:
        """In place of the loader: this rank's parts of the epoch's remaining batches."""
        self._require_unfinished()
        if self._epoch is None:
            raise RuntimeError("iterate over a Run inside `for epoch in run.epochs(N)`")
        self._settle()
        self._inside = True
        batches = None
        try:
            while self.epoch == self._epoch and self.step < self._last_step and not self._ending:
                # First, or a state saved or handed on here would have an epoch with no batch.
                if self._epoch_is_used_up():
                    break
                if not self._line.between_steps(self._library.sgang_step_begin):
                    batches = None
                    self._seeded = False
                    if self.epoch == self._epoch:
                        self._restore = None
                    continue
                own = self._begin_sum()
                if batches is None:
                    plan, batches = self._start_feed(own)
                yield from self._passes(next(plan), batches)
        finally:
            self._inside = False
            self._pass = None
            self._state.gates_open = True
            self._feed.end_epoch()
            self._hold_if_ahead()

    def __len__(self) -> int:
        """The loader's: the batches in a whole epoch."""
        return self._order.batches

    def backward(self, loss: Tensor) -> None:
        """In place of loss.backward(), once in each pass. The loss is the mean over its samples."""
        this, self._pass = self._pass, None
        if this is None:
            raise RuntimeError("call run.backward() once in each pass of `for batch in run`")
        gradients = self._gradients
        if gradients.unannounced and gradients.any_set():
            raise RuntimeError(STRAY)
        gradients.take_up(continuing=this.batch > 0)
        if this.batch == 0:
            self._part_loss = 0.0
        if this.weight:
            if this.ends_step and self._overlap:
                gradients.arm()
            wide = loss.float() if loss.element_size() < 4 else loss
            wide.backward(torch.full_like(wide, this.weight))
            scale = self._scaler.get_scale() if self._scaler else 1
            self._part_loss += loss.item() * this.weight / scale
            if this.part == 0:
                self._buffers.capture()
        gradients.unannounced = False
        if not this.ends_part:
            gradients.set_aside()
        else:
            gradients.end_term(self._part_loss, self._rates.pieces() if this.part == 0 else ())
            if this.ends_step and self._commit():
                return
            self._buffers.undo()
        gradients.hide(self._state.optimized())

    def report(self, **figures: float) -> None:
        """Rank 0's go to TensorBoard, and its `accuracy`, from 0 to 1, to `sgang get`."""
        for name, value in figures.items():
            self._line.report(name, float(value))

    def finish(self) -> None:
        """Writes the last checkpoint. Call it on every rank before leaving the loops early."""
        # The script has done what comes after this epoch's batches, and must not do it again.
        if not (self._finished or self._inside) and self._epoch_is_used_up():
            self._line.seek(self.epoch + 1)
        while not self._finished:
            self._settle()
            self._inside, self._ending = False, True
            self._finished = self._line.between_steps(self._library.sgang_run_finish)
        self._feed.close()
        self._state.ungate()
        self._undo_signals()

    def _require_unfinished(self) -> None:
        if self._finished:
            raise RuntimeError("this Run has finished")

    def _epoch_is_used_up(self) -> bool:
        return bool(self._progress.offset >= self._order.size(self.epoch))

    def _aim_for(self, goal: str) -> None:
        """A run that has been ended early stays so, until the script asks for something else."""
        self._require_unfinished()
        self._goal = goal
        self._ending |= goal == self._goal_reached

    def _before_update(self) -> None:
        if self._inside and self.stepping and self._gradients.unannounced:
            raise RuntimeError(STRAY)

    def _begin_sum(self) -> range:
        parameters = self._state.parameters
        if (trained := [parameter.requires_grad for parameter in parameters]) != self._trained:
            self._trained = trained
            self._gradients = Gradients(
                self._ranks, parameters, self._progress.shards, extras=self._rates.count
            )
        return self._gradients.begin()

    def _seed(self, *purpose: int) -> None:
        seed_host(seed := derive(self._order.seed, *purpose))
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _start_feed(self, own: range) -> tuple[Iterator[Step], Iterator[Any]]:
        # The script has seeded every rank alike, and they would all drop out the same units.
        if not self._seeded and (self.step or size() > 1):
            self._seed(self.step, rank())
        self._seeded = True
        parts = self._progress.shards or size()
        plan = self._order.plan(self.epoch, self._progress.offset, own, parts)
        return self._feed.start(plan, derive(self._order.seed, "epoch", self.epoch), rank())

    def _passes(self, step: Step, batches: Iterator[Any]) -> Iterator[Any]:
        self._samples = step.samples
        self._buffers.begin()
        for this in step.passes:
            batch = next(batches)
            if self._progress.shards:
                self._seed(self.step, this.part, this.batch)
            self._pass = this
            self.stepping = self._state.gates_open = self._state.stepped = False
            yield batch
            if self._pass is not None:
                raise RuntimeError(
                    "a pass has ended without run.backward(); to skip it, pass loss * 0"
                )
            if self._finished:
                return
        if self.stepping and not self._state.stepped:
            warnings.warn(
                "a step has ended without optimizer.step(), and its gradients are dropped; to add "
                "up several batches, give sgang.Run accumulate=N",
                stacklevel=3,
            )

    def _commit(self) -> bool:
        handle = self._line.handle
        status = self._library.sgang_step_reduce(handle, self._gradients.sum, self._buffers.shared)
        if status == c.BROKEN and self._ranks.supervised:
            return False
        c.check(status)
        self.loss = self._gradients.hand_out()
        self._rates.follow(self._gradients.extras())
        self._buffers.commit()
        lr = float(self._state.optimizers[0].param_groups[0].get("lr") or 0)
        c.check(self._library.sgang_step_commit(handle, self._samples, self.loss, lr))
        self._line.refresh()
        self.stepping = self._state.gates_open = True
        return True

    def _sections(self) -> dict[str, Any]:
        inside = self._inside or self._restore is not None
        place = {"seed": self._order.seed, "inside": inside, "ending": self._ending}
        goal = self._goal if self._ending else self._goal_reached if not self._goal else ""
        return {**self._state.sections(), **place, "goal": goal, "rates": self._rates.given}

    def _load(self, reader: Reader) -> None:
        restore = self._state.load(reader)
        self._order.seed = reader.read("seed")
        self._restore = restore if self._inside or reader.read("inside") else None
        # From a checkpoint the script may go on further than it did then.
        self._line.refresh()
        if not self._progress.went_back:
            self._ending |= reader.read("ending")
        self._goal_reached = reader.read("goal")
        self._rates.resume(
            reader.read("rates"), warn=bool(self._progress.went_back) and rank() == 0
        )

    def _hold_if_ahead(self) -> None:
        """A state from inside an epoch has the work of the script's lines before it, which this
        rank has yet to run. They must change nothing, and the others are not there for them."""
        if self._restore is not None:
            self._state.gates_open = False
            if not self._progress.went_back:
                self._ranks.obstacle = "this rank has joined the others in the middle of an epoch"

    def _settle(self) -> None:
        if self._restore is not None:
            self._restore()
        self._restore = self._ranks.obstacle = None

    def _close(self) -> None:
        """When the process ends, or another Run begins."""
        if self._close in self._ranks.before_closing:
            self._ranks.before_closing.remove(self._close)
        self._feed.close()
        self._state.ungate()
        if not (self._finished or self._line.told_to_leave or hasattr(sys, "last_value")):
            self._library.sgang_run_abandon(self._line.handle)
            if self.step and rank() == 0 and self._ranks.supervised:
                print(
                    f"step {self.step} is not saved: call run.finish() before leaving the loop",
                    file=sys.stderr,
                )
        self._finished = self._ending = True
        self._line.close()
