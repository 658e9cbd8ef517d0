"""The sum of one backward pass over all ranks, parts and batches of a step."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sgang import _library as c
from sgang._group import Group, size
from sgang._run import agreement, leftovers
from sgang._run.agreement import Agreement
from sgang._run.buffers import Buffers
from sgang._run.gradients import Gradients
from sgang._run.handle import RunHandle
from sgang._run.order import Order, Pass
from sgang._run.state import State
from sgang._tensors import broadcast_in_step

_MOST_LAYOUTS = 4
_PIECE = 1 << 20  # of a whole number, for a float32 to hold it
_OWN_FIGURES = 4
# What backward() calls, in PyTorch from 2.3. Its checks take a small model 1% of a step.
_run_backward = getattr(torch.autograd, "_engine_run_backward", None)
_AS_BACKWARD = {"allow_unreachable": True, "accumulate_grad": True}


class Sums:
    """A pass adds its gradient times its weight. That is its share of its batch; or with a count,
    the count divided by a power of two near the usual total, which is corrected after the sum."""

    def __init__(
        self,
        ranks: Group,
        handle: RunHandle,
        state: State,
        buffers: Buffers,
        order: Order,
        overlap: bool,
    ) -> None:
        self._ranks, self._handle, self._state, self._buffers = ranks, handle, state, buffers
        self._order = order
        self._shards = int(handle.progress.shards)
        self._overlap = overlap and not self._shards
        self._agreement = Agreement(state)
        # By which parameters require a gradient. A GAN switches among a few.
        self._layouts: dict[tuple[bool, ...], Gradients] = {}
        self._trained: tuple[bool, ...] = ()
        self.in_backward = False
        self.stray = False
        """Whether a backward pass other than ours has reached a parameter."""
        self.usual_counts: dict[int, float] = {}
        """By the number of the backward pass in its step."""
        self._new_counts: dict[int, float] = {}  # in this step
        self._loss = self._count = self._unit = 0.0
        self._counted = False
        self._number = self._terms = 0
        self._compares = False
        self._guess = torch.zeros(())  # kept, since a broken generation may be using it
        self._weight: tuple[object, Any] = None, None
        self._choose_layout()

    def _choose_layout(self) -> None:
        parameters = self._state.parameters
        self._trained = tuple([each.requires_grad for each in parameters])
        if self._trained not in self._layouts:
            if len(self._layouts) == _MOST_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
            self._layouts[self._trained] = Gradients(
                self._ranks,
                [each for each in parameters if each.requires_grad],
                self._state.sparse,
                self._shards,
                _OWN_FIGURES + agreement.FIGURES,
                self._notice,
            )
        self._gradients = self._layouts[self._trained]

    def _notice(self) -> None:
        self.stray |= not self.in_backward

    def close(self) -> None:
        self._layouts.clear()
        vars(self).pop("_gradients", None)

    def own_terms(self) -> range:
        """It must be called in each generation."""
        self._compares, self._terms = size() > 1, self._shards or size()
        return self._gradients.begin()

    def begin_step(self) -> None:
        if self._compares:
            self._agreement.begin_step(self._handle.progress.step)

    def begin(self, number: int, counted: bool) -> None:
        self._choose_layout()
        self._gradients.begin()
        self._number, self._counted = number, counted

    def add(self, this: Pass, loss: Tensor, count: float | None, options: dict[str, Any]) -> None:
        """The parameters have no gradients when it is called."""
        if (count is not None) != self._counted:
            self._handle.fail("run.backward() was given a count in only some passes of a step")
        if this.batch == 0:
            self._loss = self._count = 0.0
        else:
            self._gradients.take_up()
        weight = this.weight
        if count is not None:
            self._unit = self.usual_counts.get(self._number) or self._first_count(this, count)
            weight = count / self._unit if this.weight else 0
            self._count += weight
        if weight:
            if this.ends_step and self._overlap:
                self._gradients.arm()
            self._backward(loss.float() if loss.element_size() < 4 else loss, weight, options)
            scale = self._state.scalers[0].get_scale() if self._state.scalers else 1
            self._loss += loss.item() * weight / scale
        if this.weight and this.part == 0:
            self._buffers.capture()
        if not this.ends_part:
            self._gradients.set_aside()

    def _backward(self, loss: Tensor, weight: float, options: dict[str, Any]) -> None:
        if (key := (weight, loss.dtype, loss.device, loss.shape)) != self._weight[0]:
            self._weight = key, torch.full_like(loss, weight)
        # The script's hooks on parameters, which may clip or print, are for whole gradients.
        held = [
            (hooks, hooks.copy()) for p in self._state.parameters if (hooks := p._backward_hooks)
        ]
        for hooks, _ in held:
            hooks.clear()
        self.in_backward = True
        try:
            if _run_backward and not options and type(loss) is Tensor:
                _run_backward((loss,), (self._weight[1],), False, False, (), **_AS_BACKWARD)
            else:
                torch.autograd.backward(loss, self._weight[1], **options)
        finally:
            self.in_backward = False
            for hooks, kept in held:
                hooks.update(kept)

    def _run_hooks(self) -> None:
        for parameter in self._state.parameters:
            if parameter._backward_hooks and parameter.grad is not None:
                for hook in list(parameter._backward_hooks.values()):
                    if (changed := hook(parameter.grad)) is not None:
                        parameter.grad = changed

    def _first_count(self, this: Pass, count: float) -> float:
        """A guess from the first part, the same on every rank. Without one, gradients in float16
        would be far larger or smaller than in plain PyTorch."""
        if self._number not in self._new_counts:
            self._guess = torch.tensor(count / this.weight if this.weight else 0.0)
            # After a death the sum fails too, and the next generation guesses again.
            status = broadcast_in_step(self._ranks.handle, self._guess)
            guess = float(self._guess) if status == c.OK else 1
            self._new_counts[self._number] = 2.0 ** round(math.log2(max(guess, 1)))
        return self._new_counts[self._number]

    def end_step(self, finished: bool) -> None:
        if finished:
            self.usual_counts |= self._new_counts
        self._new_counts.clear()

    def end_term(self, this: Pass, order: int, calls: int) -> None:
        """`order` and `calls` are digests of the samples and of the script's calls. Each must be
        the same on every rank."""
        message = self._buffers.message_bytes() if this.part == 0 else 0
        figures = [self._loss, self._count, *divmod(message, _PIECE)]
        if self._compares:
            calls = hash(
                (calls, self._handle.progress.step, self._number, self._counted, self._trained)
            )
            self._gradients.end_term([*figures, *self._agreement.figures(order, calls)])
        else:
            self._gradients.end_term(figures + [0] * agreement.FIGURES)

    def finish(self) -> float | None:
        """Leaves the sums in the parameters, and returns the loss. None to start the step again."""
        reduce = c.library().sgang_step_reduce
        status = reduce(self._handle.pointer, self._gradients.sum, self._buffers.shared)
        if status == c.OK:
            loss, count, high, low, *others = self._gradients.figures()
            if self._compares and (cause := self._agreement.difference(others, self._terms)):
                if cause is agreement.ORDER and self._order.reseed(self._handle.progress.offset):
                    self._gradients.hand_out(1, all_used=False)
                    return None
                cause = self._order.disagreement if cause is agreement.ORDER else cause
                self._handle.fail(f"at step {self._handle.progress.step + 1}, {cause}")
            status = self._buffers.receive(self._ranks, int(high) * _PIECE + int(low))
        if status == c.BROKEN and self._ranks.supervised:
            leftovers.clear(self._state.parameters)
            return None
        c.check(status)
        factor = 1 / count if count else 1
        # With nothing to count, the gradients are zeros, as cross_entropy() makes them.
        self._gradients.hand_out(factor, all_used=self._counted and not count)
        self._run_hooks()
        if count:
            self._new_counts[self._number] = self._unit * 2.0 ** round(math.log2(count))
        return loss * factor
