"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from sgang import _library as c
from sgang._collectives import Average, Compression, Op, Sum, choose_op
from sgang._gradients import Gradients
from sgang._group import group, size


class Distributed:
    """Comes before an optimizer's own class."""

    param_groups: list[dict[str, Any]]

    def _distribute(self, wire: int, scale: float, passes: int) -> None:
        self.backward_passes_per_step = passes
        self._wire, self._scale = wire, scale
        self._synchronized = self._skipping = False
        self._trained: list[bool] = []
        self._begin()

    def _begin(self) -> None:
        parameters = [each for entry in self.param_groups for each in entry["params"]]
        if (trained := [each.requires_grad for each in parameters]) != self._trained:
            self._trained = trained
            self._gradients = Gradients(group(), parameters, 0, self._wire, self._scale)
        self._gradients.begin()
        self._gradients.arm(self.backward_passes_per_step)

    def synchronize(self) -> None:
        """Returns once the gradients are those of all ranks, as clipping needs them."""
        parameters = [each for entry in self.param_groups for each in entry["params"]]
        self._gradients.end_term()
        c.check(c.library().sgang_sum_finish(self._gradients.sum))
        self._gradients.hand_out()
        covered = self._trained
        self._begin()
        # Those that were added or thawed since the last step have not been summed yet.
        covered = covered + [False] * (len(parameters) - len(covered))
        late = [each for each, was in zip(parameters, covered) if each.requires_grad and not was]
        if late:
            once = Gradients(group(), late, 0, self._wire, self._scale)
            once.begin()
            once.end_term()
            c.check(c.library().sgang_sum_finish(once.sum))
            once.hand_out()
        self._synchronized = True

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes
        self._gradients.arm(passes)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        own_step = super().step  # type: ignore[misc]
        if closure is not None:

            def reduced() -> Any:
                loss = closure()
                self.synchronize()
                return loss

            result = own_step(reduced, **kwargs)
        else:
            if not self._skipping and (self._gradients.touched or not self._synchronized):
                self.synchronize()
            result = own_step(**kwargs)
        self._synchronized = False
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        # Another model's loss may have passed through these parameters.
        if self._gradients.touched:
            self.synchronize()
        self._synchronized = False
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Compression = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
) -> Any:
    """An optimizer of the same class, whose step() takes the gradients of all ranks.

    The last four arguments tune Horovod without changing its result, and are ignored.
    """
    if choose_op(None, op) not in (Average, Sum):
        raise ValueError("gradients take op=Average or op=Sum")
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    kind: Any = type(type(optimizer).__name__, (Distributed, type(optimizer)), {})
    distributed = kind.__new__(kind)
    # A scheduler leaves a `step` there that is bound to the old object.
    vars(distributed).update({key: each for key, each in vars(optimizer).items() if key != "step"})
    wire = c.TYPES[compression.value] if compression.value else -1
    distributed._distribute(wire, 1 / size() if op is Average else 1, backward_passes_per_step)
    return distributed
