"""Takes back what a pass has changed, when that pass turns out not to finish its step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sgang._run.buffers import Buffers
from sgang._run.objects import copy_state, refill, same
from sgang._run.state import State, is_scaler

Restore = Callable[[], None]

# Looking for a script that changes parameters by hand costs a copy of them. So it is done only in
# a process's first steps, and for so many bytes.
_STEPS_WATCHED = 3
_BYTES_WATCHED = 1 << 30


def _all_of(restores: Sequence[Restore]) -> Restore:
    def restore() -> None:
        for each in restores:
            each()

    return restore


def _put_items(pairs: Iterable[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for live, kept in pairs:
        live.clear()
        live.update(kept)


def _keep_holder(holder: Any) -> Restore:
    kept = copy_state(holder.state_dict())

    def restore() -> None:
        holder.load_state_dict(copy_state(kept))
        if is_scaler(holder):
            getattr(holder, "_per_optimizer_states", {}).clear()

    return restore


def _keep_moments(optimizer: Optimizer) -> Restore:
    kept = copy_state(optimizer.state)
    return lambda: _put_items([(optimizer.state, copy_state(kept))])


def _copies(parameters: Iterable[Tensor], to_host: bool) -> dict[Tensor, Tensor]:
    """A copy that is seldom made goes to the host, where there is more room."""
    return {each: each.data.to("cpu" if to_host else each.device, copy=True) for each in parameters}


def _put_back(copies: dict[Tensor, Tensor]) -> None:
    for parameter, values in copies.items():
        parameter.data.copy_(values)


def _watched(state: State) -> list[Tensor]:
    room, chosen = _BYTES_WATCHED, []
    for parameter in sorted(state.parameters, key=Tensor.numel):
        if (room := room - parameter.numel() * parameter.element_size()) < 0:
            break
        chosen.append(parameter)
    return chosen


def _groups(state: State) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    return [(group, dict(group)) for each in state.optimizers for group in each.param_groups]


def keep_all(state: State, buffers: Buffers) -> Restore:
    """For lines of the script whose work is in the state already. No optimizer may step in them."""
    parameters, values = _copies(_watched(state), to_host=True), buffers.copy()
    trained = [each.requires_grad for each in state.parameters]
    gradients = [each.grad for each in state.parameters]
    changes = [(each, each.changes()) for each in state.weights.values()]
    moments = [(each.state, dict(each.state)) for each in state.optimizers]
    dicts = [(each, copy_state(each)) for each in state.dicts]
    holders = _all_of([_keep_holder(each) for each in state.steppers])
    groups = _groups(state)

    def restore() -> None:
        _put_back(parameters)
        buffers.put(values)
        for parameter, wanted, gradient in zip(state.parameters, trained, gradients):
            parameter.requires_grad_(wanted).grad = gradient
        for weights, each in changes:
            weights.apply(each)
        _put_items(moments)
        for live, kept in dicts:
            refill(live, copy_state(kept))
        holders()
        for group, kept in groups:
            # NaN marks a changed setting that is left to the script. See Settings.
            group.update({k: v for k, v in kept.items() if not isinstance(v, float) or v == v})

    return restore


class Undo:
    """Copies no more than the script has shown to be needed, which for most is no tensor."""

    def __init__(self, state: State, buffers: Buffers) -> None:
        self._state, self._buffers = state, buffers
        self._steps = {False: 0, True: 0}  # finished, with one pass and with several
        self._repeats = False
        # What the script changes by hand in its passes, such as an average of the weights.
        self._by_hand: dict[Tensor, None] = {}
        self._holders_by_hand: list[Any] = []

        self._groups: list[Any] = []
        self._dicts: list[Any] = []
        self._parameters: dict[Tensor, Tensor] = {}
        self._holders: dict[int, Restore] = {}
        self._compared: list[tuple[Any, Any]] = []
        self._watching = False
        self.covers_updates = False

    def begin_step(self, repeats: bool, supervised: bool) -> None:
        state, self._repeats = self._state, repeats
        self._buffers.begin_step()
        self._groups = _groups(state)
        self._dicts = [(each, dict(each)) for each in state.dicts]
        self._watching = (repeats or supervised) and self._steps[repeats] < _STEPS_WATCHED
        if self._by_hand or self._holders_by_hand:
            self._parameters = _copies(self._by_hand, to_host=False)
            for holder in self._holders_by_hand:
                self.keep_holder(holder)
        if self._watching:
            self.keep_more()
            self._compared = [(each, copy_state(each.state_dict())) for each in state.steppers]

    def end_step(self, finished: bool) -> None:
        self._steps[self._repeats] += finished
        self._parameters, self._holders, self._compared = {}, {}, []
        self.covers_updates = False

    def keep_holder(self, holder: Any) -> None:
        if id(holder) not in self._holders:
            self._holders[id(holder)] = _keep_holder(holder)

    def _keep_parameters(self, parameters: Iterable[Tensor], to_host: bool) -> None:
        self._parameters |= _copies((p for p in parameters if p not in self._parameters), to_host)

    def keep_more(self) -> None:
        """Whatever the script might change by hand."""
        self._keep_parameters(_watched(self._state), to_host=True)
        for holder in self._state.steppers:
            self.keep_holder(holder)

    def keep_for_updates(self, seldom: bool) -> None:
        """Before an update that another backward pass may follow."""
        state = self._state
        averages = [each for each in state.models if hasattr(each, "update_parameters")]
        self._keep_parameters(state.optimized, seldom)
        self._keep_parameters((p for each in averages for p in each.parameters()), seldom)
        for optimizer in state.optimizers:
            self._holders[id(optimizer)] = _keep_moments(optimizer)
        for holder in state.steppers:
            self.keep_holder(holder)
        self.covers_updates = True

    def learn(self) -> None:
        if not self._watching or self.covers_updates:
            return
        for parameter, values in self._parameters.items():
            if not torch.equal(parameter.data.to(values.device), values):
                self._by_hand[parameter] = None
        for holder, before in self._compared:
            known = any(holder is each for each in self._holders_by_hand)
            if not known and not same(holder.state_dict(), before):
                self._holders_by_hand.append(holder)

    def restore(self, ends_part: bool) -> None:
        """Within a part, buffers and the script's own counts go on from one batch to the next."""
        self.learn()
        _put_back(self._parameters)
        _all_of(list(self._holders.values()))()
        _put_items(self._groups)
        if ends_part:
            _put_items(self._dicts)
            self._buffers.undo()
