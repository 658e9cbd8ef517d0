"""Horovod's DistributedOptimizer."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from sgang._averaging import Bucket, Settings, into_buckets
from sgang._compression import Compression
from sgang._group import UsageError
from sgang._library import Error
from sgang._operations import Op, choose_op
from sgang._process_sets import ProcessSet, global_process_set

# How many optimizers have used each name among each set of ranks. Two models' names often coincide,
# and one backward pass may reach both.
_uses: collections.Counter[tuple[str, ProcessSet]] = collections.Counter()


def _unused_name(name: str, process_set: ProcessSet) -> str:
    _uses[name, process_set] += 1
    return name if (count := _uses[name, process_set]) == 1 else f"{name} #{count}"


def note_made_up_state(optimizer: torch.optim.Optimizer, is_made_up: bool) -> None:
    """Whether its state began with the step on zeros of broadcast_optimizer_state()."""
    optimizer._made_up_state = optimizer.state if is_made_up else None


def has_made_up_state(optimizer: torch.optim.Optimizer) -> bool:
    # load_state_dict() makes another object.
    return getattr(optimizer, "_made_up_state", None) is optimizer.state


def _name_parameters(
    groups: list[dict[str, Any]], named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[Tensor, str]:
    if named_parameters is None:
        return {}
    named = list(named_parameters)
    if not all(isinstance(each, tuple) and len(each) == 2 for each in named):
        raise UsageError("named_parameters takes pairs of a name and a parameter, as a model gives")
    counts = collections.Counter(name for name, _ in named)
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise UsageError(f"named_parameters has these names more than once: {', '.join(repeated)}")
    names = {parameter: name for name, parameter in sorted(named, key=lambda each: each[0])}
    if unnamed := sum(each not in names for group in groups for each in group["params"]):
        raise UsageError(f"named_parameters leaves out {unnamed} of the optimizer's parameters")
    return names


def _require_valid_groups(groups: object) -> None:
    if isinstance(groups, list):
        grouped = [each for group in groups for each in group]
        if not all(isinstance(each, Tensor) for each in grouped):
            raise UsageError("groups holds something that is no tensor")
        if len(set(map(id, grouped))) < len(grouped):
            raise UsageError("a parameter is in groups more than once")
    elif groups is not None and not (isinstance(groups, int) and groups > 0):
        raise UsageError(f"groups is a number above 0 or lists of parameters, not {groups!r}")


class Distributed:
    """Comes before an optimizer's own class."""

    param_groups: list[dict[str, Any]]

    def _distribute(self, names: dict[Tensor, str], settings: Settings, passes: int) -> None:
        self.backward_passes_per_step = passes
        self.op, self.process_set = settings.op, settings.process_set
        self.sparse_as_dense = settings.sparse_as_dense
        self.gradient_predivide_factor = settings.factors[1]
        self._parameter_names, self._settings = names, settings
        self._buckets: list[Bucket] = []
        self._adopted: set[int] = set()  # the ids of the parameters in them
        self._synchronized, self._should_synchronize = False, True
        self._reduces = self.process_set.included() and len(self.process_set.ranks) > 1
        self._adopt(lambda parameter: parameter.requires_grad)

    def _adopt(self, is_trained: Callable[[Tensor], bool]) -> None:
        """From now on these parameters are reduced in every step, frozen or not."""
        named = []
        for number, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) in self._adopted:
                    continue
                name = self._parameter_names.setdefault(parameter, f"parameter.{number}.{index}")
                if self._reduces and is_trained(parameter):
                    self._adopted.add(id(parameter))
                    named.append((_unused_name(name, self.process_set), parameter))
        for each in into_buckets(named):
            self._buckets.append(Bucket(each, self._settings, self.backward_passes_per_step))

    def _has_unreduced(self) -> bool:
        return any(bucket.touched for bucket in self._buckets)

    def _finish_all(self) -> None:
        """An error leaves none of the other gradients under way."""
        errors = []
        for finish in [each for bucket in self._buckets for each in bucket.take_finishers()]:
            try:
                finish()
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def synchronize(self) -> None:
        """Returns once the gradients are those of all ranks, as clipping needs them."""
        # Parameters that were added or thawed since.
        if self._reduces:
            self._adopt(lambda parameter: parameter.requires_grad or parameter.grad is not None)
        for bucket in self._buckets:
            bucket.watch()
            bucket.start()
        self._finish_all()
        self._synchronized = True

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes
        for bucket in self._buckets:
            bucket.count_anew(passes)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """For a step() that follows synchronize()."""
        self._should_synchronize = False
        try:
            yield
        finally:
            self._should_synchronize = True

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        own_step = super().step  # type: ignore[misc]

        def reduced() -> Any:
            self._synchronized = False
            loss = closure and closure()
            if self._should_synchronize and (self._has_unreduced() or not self._synchronized):
                self.synchronize()
            return loss

        if closure is None and self._should_synchronize:
            if self._synchronized:
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(), so the gradients are reduced a second time",
                    stacklevel=2,
                )
            self.synchronize()
        try:
            return own_step(**kwargs) if closure is None else own_step(reduced, **kwargs)
        finally:
            self._synchronized = False

    # PyTorch would otherwise wrap it, and run the step's hooks twice.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._has_unreduced():
            raise AssertionError(
                "zero_grad() was called after backward() and before step() or synchronize(), while "
                "gradients are being reduced; call synchronize() first"
            )
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._finish_all()
        self._synchronized, self._should_synchronize = False, True
        super().load_state_dict(*args, **kwargs)  # type: ignore[misc]


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Op.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same class, whose step() takes the gradients of all ranks.

    `num_groups` and `groups` are only checked: gradients that are ready travel together anyway.
    """
    op = choose_op(op)
    if isinstance(optimizer, Distributed):
        raise UsageError("the optimizer is a DistributedOptimizer already")
    if gradient_predivide_factor != 1 and op is not Op.Average:
        raise UsageError("gradient_predivide_factor needs op=Average")
    if backward_passes_per_step < 1:
        raise UsageError("backward_passes_per_step must be at least 1")
    if num_groups:
        warnings.warn("num_groups has been replaced by groups", DeprecationWarning, stacklevel=2)
    _require_valid_groups(num_groups or None if groups is None else groups)
    names = _name_parameters(optimizer.param_groups, named_parameters)
    # Horovod's starts with no state, so a step on zeros that came before must not count.
    if has_made_up_state(optimizer):
        optimizer.state.clear()
    kind: Any = type(type(optimizer).__name__, (Distributed, type(optimizer)), {})
    distributed = kind.__new__(kind)
    # A scheduler leaves a `step` there that is bound to the old object.
    vars(distributed).update({key: each for key, each in vars(optimizer).items() if key != "step"})
    factors = 1 / gradient_predivide_factor, gradient_predivide_factor
    settings = Settings(compression, op, factors, sparse_as_dense, process_set)
    distributed._distribute(names, settings, backward_passes_per_step)
    return distributed
