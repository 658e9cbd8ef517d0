"""One model's state: its tensors, and the settings that the script has changed in its modules."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, nn

from sgang import _library as c
from sgang._run.buffers import put_buffer

_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "get_extra_state",
    "set_extra_state",
)
_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def _plain(name: str) -> str:
    """The name without torch.compile's wrappers, so that a checkpoint loads with or without."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _shapes(tensors: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in tensors.items() if isinstance(each, Tensor)}


def _outline(value: Any) -> object:
    return value.shape if isinstance(value, Tensor) else type(value)


def _loads_by_default(module: nn.Module) -> bool:
    """Whether its state dict is just its parameters, its buffers and its children's state dicts."""
    overridden = any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
        for name in _STATE_METHODS
    )
    return not overridden and not any(getattr(module, name, None) for name in _STATE_HOOKS)


def _load_module(module: nn.Module, stored: dict[str, Any], prefix: str) -> None:
    """As load_state_dict(). That scans all the keys for each child, which takes quadratic time, so
    it is left to the modules that customise their state."""
    if _loads_by_default(module):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                with torch.no_grad():
                    tensor.copy_(stored[_plain(prefix + name)])
        for name, child in module._modules.items():
            if child is not None:
                _load_module(child, stored, f"{prefix}{name}.")
        return
    own = module.state_dict()
    ordered: Any = collections.OrderedDict((name, stored[_plain(prefix + name)]) for name in own)
    # Modules read their own versions from here.
    ordered._metadata = getattr(own, "_metadata", None)
    # PyTorch calls an override of this method only on the outermost module.
    if prefix:
        nn.Module.load_state_dict(module, ordered)
    else:
        module.load_state_dict(ordered)


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._modules = {_plain(name): each for name, each in model.named_modules()}
        self._first_shapes = self._buffer_shapes()
        self._first_attributes = self.attributes()
        self._first_caches = self._caches()
        self._first_parts = self._parts()
        self._loaded_modes: list[str] | None = None

    def _buffer_shapes(self) -> dict[str, list[int]]:
        return _shapes({_plain(name): each for name, each in self.model.named_buffers()})

    def _parts(self) -> tuple[dict[str, int], list[str]]:
        modules = {_plain(name): id(each) for name, each in self.model.named_modules()}
        return modules, [_plain(name) for name, _ in self.model.named_parameters()]

    def is_rebuilt(self) -> bool:
        """Whether layers have been swapped, or parameters renamed, as by pruning."""
        return self._parts() != self._first_parts

    def attributes(self) -> dict[tuple[str, str], float]:
        """The modules' numbers and flags, such as a dropout's rate or a temperature."""
        return {
            (name, key): value
            for name, module in self._modules.items()
            for key, value in vars(module).items()
            if isinstance(value, (int, float)) and key != "training" and not key.startswith("_")
        }

    def set_attributes(self, attributes: dict[tuple[str, str], float]) -> None:
        """An integer or a flag may describe a cache, so it is set only if the module's other
        attributes are as they were at the start."""
        caches = self._caches()
        for (name, key), value in attributes.items():
            known = name in caches and caches[name] == self._first_caches[name]
            if known or (name in caches and isinstance(value, float)):
                vars(self._modules[name])[key] = value

    def _caches(self) -> dict[str, list[object]]:
        """The shapes or types of each module's attributes that are not saved in a checkpoint."""
        return {
            name: [
                *(
                    _outline(each)
                    for each in vars(module).values()
                    if not isinstance(each, (int, float))
                ),
                *(_outline(module._buffers.get(key)) for key in module._non_persistent_buffers_set),
            ]
            for name, module in self._modules.items()
        }

    def tensors(self) -> dict[str, Any]:
        return {_plain(name): each for name, each in self.model.state_dict(keep_vars=True).items()}

    def changes(self, with_modes: bool) -> dict[str, Any]:
        shapes, caches = self._buffer_shapes(), self._caches()
        evaluating = [name for name, module in self._modules.items() if not module.training]
        return {
            "reshaped": [name for name in shapes if shapes[name] != self._first_shapes.get(name)],
            "attributes": {
                (name, key): value
                for (name, key), value in self.attributes().items()
                if value != self._first_attributes.get((name, key))
                and (isinstance(value, float) or caches[name] == self._first_caches[name])
            },
            "evaluating": evaluating if with_modes else None,
        }

    def apply(self, changes: dict[str, Any]) -> None:
        self.set_attributes(self._first_attributes | changes["attributes"])
        self._loaded_modes = changes["evaluating"]
        self.apply_modes()

    def apply_modes(self) -> None:
        if self._loaded_modes is not None:
            evaluating = set(self._loaded_modes)
            for name, module in self._modules.items():
                module.training = name not in evaluating

    def load(self, stored: dict[str, Any], reshaped: list[str], device: torch.device) -> None:
        """The buffers in `reshaped` have changed shape in training, and take the stored one."""
        stored = {_plain(name): each for name, each in stored.items()}
        for name in reshaped:
            path, _, key = name.rpartition(".")
            if name in stored and path in self._modules:
                put_buffer(self._modules[path], key, stored[name], device)
        own = self.model.state_dict()
        was, now = _shapes(stored), _shapes({_plain(name): each for name, each in own.items()})
        if differences := [
            f"\n  {name} was {was.get(name, 'absent')}, and is now {now.get(name, 'absent')}"
            for name in sorted(was.keys() | now.keys())
            if was.get(name) != now.get(name)
        ]:
            raise c.Error(
                f"the model does not fit the checkpoint:{''.join(differences)}\nPass --fresh to "
                "move the old checkpoints aside and start again, or change checkpoint.dir."
            )
        _load_module(self.model, stored, prefix="")
