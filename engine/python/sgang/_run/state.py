"""The objects whose state a Run keeps the same on every rank, and saves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgang._codec import Reader
from sgang._parts import refill
from sgang._run import leftovers
from sgang._run.weights import Weights


def is_scaler(holder: Any) -> bool:
    return hasattr(holder, "get_scale") and hasattr(holder, "unscale_")


def _undo_casts(optimizer: Optimizer, state: Any) -> None:
    """Loading casts each tensor to its parameter's type, so this rank would round differently."""
    for group, stored in zip(optimizer.param_groups, state["param_groups"]):
        for parameter, number in zip(group["params"], stored["params"]):
            for key, value in state["state"].get(number, {}).items():
                if (
                    isinstance(value, Tensor)
                    and optimizer.state[parameter][key].dtype != value.dtype
                ):
                    optimizer.state[parameter][key] = value


class _IndexedList(list[int]):
    """PyTorch 2 searches a group's list of parameters for each value that it loads, which would
    take quadratic time."""

    def __init__(self, items: Sequence[int]) -> None:
        super().__init__(items)
        self._index = frozenset(items)

    def __contains__(self, item: object) -> bool:
        return item in self._index


def _load_optimizer(optimizer: Optimizer, state: Any) -> None:
    for stored in state["param_groups"]:
        stored["params"] = _IndexedList(stored["params"])
    # The script may hold on to a group, and loading makes new ones.
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    for number, group in enumerate(groups):
        group.update(optimizer.param_groups[number])
        optimizer.param_groups[number] = group
    _undo_casts(optimizer, state)


class Entry(NamedTuple):
    """A key in one of the dicts that the script has given."""

    holder: dict[Any, Any]
    key: Any


class State:
    def __init__(self, model: nn.Module, holders: Sequence[Any]) -> None:
        self.model, self.holders = model, holders
        self.models = [model, *(each for each in holders if isinstance(each, nn.Module))]
        self.weights = {each: Weights(each) for each in self.models}
        self.optimizers = [each for each in holders if isinstance(each, Optimizer)]
        self.dicts = [each for each in holders if isinstance(each, dict)]
        self.steppers = [
            each for each in holders if not isinstance(each, (dict, nn.Module, Optimizer))
        ]
        """Schedulers, scalers and whatever else has a state_dict()."""
        self.scalers = [each for each in holders if is_scaler(each)]
        self.has_modes = False
        """Whether the state that was last loaded says which modules are in evaluation mode."""
        self._entries: dict[object, Entry] = {}

        own = dict.fromkeys(model.parameters())
        self.optimized = self.find_optimized()
        in_models = self.find_in_models()
        # Checkpoints store lists in this order.
        self.parameters: list[Tensor] = list(own | self.optimized | in_models)
        self.numbers = {parameter: number for number, parameter in enumerate(self.parameters)}
        self._loose = [each for each in self.optimized if each not in in_models]
        self.sparse = {
            module.weight
            for module in nn.ModuleList(self.models).modules()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }
        if not self.parameters:
            raise ValueError("the model has no parameter")
        self.device = self.parameters[0].device
        self._first_trained = [each.requires_grad for each in self.parameters]

    def entry(self, holder: dict[Any, Any], key: Any) -> Entry:
        """Returns the same object for the same key, so that its id() can be used."""
        return self._entries.setdefault((id(holder), key), Entry(holder, key))

    def find_optimized(self) -> dict[Tensor, None]:
        groups = [group for each in self.optimizers for group in each.param_groups]
        return dict.fromkeys(parameter for group in groups for parameter in group["params"])

    def find_in_models(self) -> dict[Tensor, None]:
        return dict.fromkeys(each for model in self.models for each in model.parameters())

    def move(self, move: Callable[[Tensor], Tensor]) -> None:
        """Takes the models to another device, with the state that an optimizer such as Adagrad has
        made already."""
        for model in self.models:
            model._apply(move)
        for parameter in self._loose:
            parameter.data = move(parameter.data)
        for optimizer in self.optimizers:
            for own in optimizer.state.values():
                own.update({key: move(v) for key, v in own.items() if isinstance(v, Tensor)})
        self.device = self.parameters[0].device

    def sections(self, with_modes: bool) -> dict[str, Any]:
        """`with_modes` saves which modules are in evaluation mode. During an evaluation that would
        be wrong."""
        return {
            "weights": self.weights[self.model].tensors(),
            "loose": self._loose,
            "trained": [each.requires_grad for each in self.parameters],
            "first_trained": self._first_trained,
            "with_gradient": [each.grad is not None for each in self.parameters],
            "changes": [each.changes(with_modes) for each in self.weights.values()],
            "groups": [
                [[self.numbers[each] for each in group["params"]] for group in one.param_groups]
                for one in self.optimizers
            ],
            "kinds": self._kinds(),
            "state": [self._state_of(holder) for holder in self.holders],
        }

    def _state_of(self, holder: Any) -> Any:
        if isinstance(holder, nn.Module):
            return self.weights[holder].tensors()
        return holder if isinstance(holder, dict) else holder.state_dict()

    def _kinds(self) -> list[str]:
        return [type(holder).__name__ for holder in self.holders]

    def load(self, reader: Reader) -> None:
        if (kinds := reader.read("kinds")) != self._kinds():
            raise ValueError(
                f"the checkpoint holds {', '.join(kinds)}, and sgang.Run was given "
                f"{', '.join(self._kinds())}; start again with --fresh, or in another directory"
            )
        changes = reader.read("changes")
        reshaped = {model: each["reshaped"] for model, each in zip(self.weights, changes)}
        self.has_modes = changes[0]["evaluating"] is not None
        tensors = reader.read("weights", borrow=not reshaped[self.model])
        self.weights[self.model].load(tensors, reshaped[self.model], self.device)
        for parameter, values in zip(self._loose, reader.read("loose", borrow=True)):
            parameter.data.copy_(values)
        for parameter, wanted in zip(self.parameters, reader.read("trained")):
            parameter.requires_grad_(wanted)
        for weights, each in zip(self.weights.values(), changes):
            weights.apply(each)
        self._add_groups(reader.read("groups"))
        leftovers.clear(self.parameters)
        for parameter, has in zip(self.parameters, reader.read("with_gradient")):
            if has and parameter not in self.sparse:
                parameter.grad = torch.zeros_like(parameter)

        for holder, state in zip(self.holders, reader.read("state")):
            if isinstance(holder, dict):
                refill(holder, state)
            elif isinstance(holder, nn.Module):
                self.weights[holder].load(state, reshaped[holder], self.device)
            elif isinstance(holder, Optimizer):
                _load_optimizer(holder, state)
            else:
                holder.load_state_dict(state)

    def newly_frozen_or_thawed(self, reader: Reader) -> dict[Tensor, bool]:
        """The parameters that this script has frozen or thawed before its Run and the checkpoint's
        script had not, each with the requires_grad that is now wanted."""
        stored = reader.read("first_trained")
        return {
            parameter: now
            for parameter, was, now in zip(self.parameters, stored, self._first_trained)
            if was != now != parameter.requires_grad
        }

    def _add_groups(self, stored: list[list[list[int]]]) -> None:
        """Adds the parameter groups that the script added in an epoch which this rank skips."""
        for optimizer, groups in zip(self.optimizers, stored):
            for numbers in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [self.parameters[i] for i in numbers]})
            own = [[self.numbers.get(p) for p in each["params"]] for each in optimizer.param_groups]
            if own != groups:
                raise ValueError(
                    f"{type(optimizer).__name__} has other parameters in its groups than in the "
                    "checkpoint; start again with --fresh, or in another directory"
                )
        self.optimized = self.find_optimized()
