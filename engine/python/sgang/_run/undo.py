"""Takes back what a pass has changed, when that pass turns out not to finish its step."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgang._parts import copy_state, same, sample_of
from sgang._run.buffers import Buffers
from sgang._run.state import Entry, State, is_scaler
from sgang._run.weights import Weights

Restore = Callable[[], None]

# Looking for what a script changes by hand costs a copy of it. So it is done only in a process's
# first steps, and for so many bytes of parameters.
_STEPS_WATCHED = 3
_BYTES_WATCHED = 1 << 30


class _Kept(NamedTuple):
    thing: Any
    restore: Restore
    changed: Callable[[], bool]


def _put_items(pairs: Iterable[tuple[Any, Any]]) -> None:
    for live, kept in pairs:
        live.clear()
        (live.extend if isinstance(live, list) else live.update)(kept)


def _keep_parameter(parameter: Tensor, to_host: bool) -> _Kept:
    kept = parameter.data.to("cpu" if to_host else parameter.device, copy=True)
    return _Kept(
        parameter, lambda: parameter.data.copy_(kept), lambda: not same(kept, parameter.data)
    )


def _keep_value(value: Any) -> _Kept:
    """It is restored in the same containers and tensors, which the script may hold on to."""
    containers, tensors, pending = [], [], [value]
    while pending:
        each = pending.pop()
        if isinstance(each, Tensor):
            tensors.append((each, each.detach().clone()))
        elif isinstance(each, (dict, list, set)):
            containers.append((each, copy.copy(each)))
        if isinstance(each, (dict, list, tuple)):
            pending += each.values() if isinstance(each, dict) else each

    def restore() -> None:
        _put_items(containers)
        for tensor, kept in tensors:
            tensor.data = tensor.data.copy_(kept) if tensor.shape == kept.shape else kept.clone()

    return _Kept(value, restore, lambda: not all(same(*pair) for pair in (*containers, *tensors)))


def _keep_holder(holder: Any) -> _Kept:
    kept = copy_state(holder.state_dict())

    def restore() -> None:
        holder.load_state_dict(copy_state(kept))
        if is_scaler(holder):
            getattr(holder, "_per_optimizer_states", {}).clear()

    return _Kept(holder, restore, lambda: not same(holder.state_dict(), kept))


def _keep(thing: Any, to_host: bool) -> _Kept:
    if isinstance(thing, Tensor):
        return _keep_parameter(thing, to_host)
    if isinstance(thing, Weights):
        kept = thing.attributes()
        return _Kept(thing, lambda: thing.set_attributes(kept), lambda: thing.attributes() != kept)
    if isinstance(thing, Optimizer):
        moments = copy_state(thing.state)
        return _Kept(thing, lambda: _put_items([(thing.state, copy_state(moments))]), lambda: False)
    if isinstance(thing, Entry):
        return _keep_value(thing.holder.get(thing.key))._replace(thing=thing)
    return _keep_holder(thing)


def _changeable(state: State) -> list[Any]:
    """What a script might change by hand."""
    things: list[Any] = [*state.weights.values(), *state.steppers]
    things += [state.entry(own, key) for own in state.dicts for key in own]
    room = _BYTES_WATCHED
    for parameter in sorted(state.parameters, key=Tensor.numel):
        if (room := room - parameter.numel() * parameter.element_size()) < 0:
            break
        things.append(parameter)
    return things


def plain_values(state: State) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    """The optimizers' groups and then the script's dicts, each with a shallow copy."""
    groups = [group for each in state.optimizers for group in each.param_groups]
    return [(each, dict(each)) for each in groups + state.dicts]


def samples_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A few values of each, to notice a change without a copy."""
    by_kind: dict[object, list[Tensor]] = {}
    for each in parameters:
        by_kind.setdefault((each.dtype, each.device), []).append(sample_of(each))
    return [torch.cat(samples) for samples in by_kind.values()]


def keep_all(state: State, buffers: Buffers) -> Restore:
    """For lines of the script whose work is in the state already. No optimizer may step in them."""
    things = [_keep(each, to_host=True) for each in _changeable(state)]
    values, plain = buffers.copy(), plain_values(state)
    trained = [each.requires_grad for each in state.parameters]
    gradients = [each.grad for each in state.parameters]
    moments = [(each.state, dict(each.state)) for each in state.optimizers]

    def restore() -> None:
        for each in things:
            each.restore()
        buffers.put(values)
        for weights in state.weights.values():
            weights.apply_modes()
        for parameter, wanted, gradient in zip(state.parameters, trained, gradients):
            parameter.requires_grad_(wanted).grad = gradient
        groups = len(plain) - len(state.dicts)
        _put_items([*moments, *plain[groups:]])
        for group, kept in plain[:groups]:
            # NaN marks a changed setting that is left to the script. See Settings.
            group.update({k: v for k, v in kept.items() if not isinstance(v, float) or v == v})

    return restore


class Undo:
    """Buffers and plain values are copied at the start of every step. The rest is copied

    - at its start, if the script has been seen to change it by hand, or has several backward passes
      in a step, or the step is one of the first, which are watched;
    - before an update that another backward pass may follow, as far as an update changes it;
    - when a rank has been lost, for the lines that are left of that pass.

    So most scripts pay for no copy of a parameter.
    """

    def __init__(self, state: State, buffers: Buffers) -> None:
        self._state, self._buffers = state, buffers
        self._steps = {False: 0, True: 0}  # finished, with one pass and with several
        self._by_hand: dict[int, Any] = {}

        self._repeats = self._watching = False
        self._plain: list[Any] = []
        self._kept: dict[int, _Kept] = {}
        self._samples: list[Tensor] | None = None
        self._passes = 0
        self.covers_hand = self.covers_updates = False

    def begin_step(self, repeats: bool, supervised: bool, several: bool) -> None:
        self._buffers.begin_step()
        self._plain = plain_values(self._state)
        self._repeats, self._passes = repeats, 0
        self._watching = (repeats or supervised) and self._steps[repeats] < _STEPS_WATCHED
        self.covers_hand = self._watching or ((repeats or supervised) and several)
        if self.covers_hand:
            self.keep(_changeable(self._state), seldom=not several)
        elif self._by_hand:
            self.keep(self._by_hand.values())

    def end_step(self, finished: bool) -> None:
        self._steps[self._repeats] += finished
        self._kept, self._samples, self.covers_updates = {}, None, False

    def keep(self, things: Iterable[Any], seldom: bool = False) -> None:
        """A copy that is seldom made goes to the host, where there is more room."""
        for thing in things:
            if id(thing) not in self._kept:
                self._kept[id(thing)] = _keep(thing, to_host=seldom)

    def keep_for_lost_rank(self) -> None:
        self.keep(_changeable(self._state), seldom=True)

    def keep_for_updates(self, seldom: bool) -> None:
        state = self._state
        self.keep([*state.optimized, *state.optimizers, *state.steppers], seldom)
        self.covers_updates = True

    def _learn(self) -> None:
        if self._watching and not self.covers_updates:
            changed = (each.thing for each in self._kept.values() if each.changed())
            self._by_hand |= {id(thing): thing for thing in changed}

    def before_first_backward(self) -> bool:
        """False if the step's last pass has changed a parameter of which there is no copy."""
        self._learn()
        self._passes += 1
        if not self._repeats or self._passes > 2:
            return True
        samples = samples_of(each for each in self._state.parameters if id(each) not in self._kept)
        first, self._samples = self._samples, samples
        return first is None or self.covers_updates or same(first, samples)

    def restore(self, ends_part: bool) -> None:
        """Within a part, buffers and the script's own counts go on from one batch to the next."""
        self._learn()
        for each in self._kept.values():
            if ends_part or not isinstance(each.thing, (Entry, Weights)):
                each.restore()
        _put_items(self._plain if ends_part else self._plain[: -len(self._state.dicts) or None])
        if ends_part:
            self._buffers.undo()

    @contextlib.contextmanager
    def as_at_start(self) -> Iterator[None]:
        """For saving the state that the step began with, before its first backward pass."""
        plain, buffers = plain_values(self._state), self._buffers.copy()
        present = [_keep(each.thing, to_host=True) for each in self._kept.values()]
        self.restore(ends_part=True)
        try:
            yield
        finally:
            for each in present:
                each.restore()
            _put_items(plain)
            self._buffers.put(buffers)
