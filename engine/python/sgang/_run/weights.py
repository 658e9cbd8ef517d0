"""One model's state: its tensors, and the settings that the script has changed in its modules."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, nn

from sgang import _library as c
from sgang._run.buffers import put_buffer


def _plain(name: str) -> str:
    """As without torch.compile, so that a checkpoint loads with it or without."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _shapes(tensors: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in tensors.items() if isinstance(each, Tensor)}


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._modules = {_plain(name): each for name, each in model.named_modules()}
        self._first_shapes = self._buffer_shapes()
        self._first_rates = self._rates()

    def _buffer_shapes(self) -> dict[str, list[int]]:
        return _shapes({_plain(name): each for name, each in self.model.named_buffers()})

    def _rates(self) -> dict[tuple[str, str], float]:
        """Such as a dropout's or a temperature. A module's whole numbers describe its caches."""
        return {
            (name, key): value
            for name, module in self._modules.items()
            for key, value in vars(module).items()
            if isinstance(value, float)
        }

    def tensors(self) -> dict[str, Any]:
        return {_plain(name): each for name, each in self.model.state_dict(keep_vars=True).items()}

    def changes(self) -> dict[str, Any]:
        shapes, first = self._buffer_shapes(), self._first_rates
        return {
            "reshaped": [name for name in shapes if shapes[name] != self._first_shapes.get(name)],
            "rates": {key: each for key, each in self._rates().items() if each != first.get(key)},
            # Layers that are held in evaluation mode while the rest train.
            "held": [
                name
                for name, module in self._modules.items()
                if self.model.training and not module.training
            ],
        }

    def apply(self, changes: dict[str, Any]) -> None:
        for (name, key), value in (self._first_rates | changes["rates"]).items():
            if name in self._modules:
                setattr(self._modules[name], key, value)
        for name in changes["held"]:
            if name in self._modules:
                self._modules[name].training = False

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
        ordered: Any = collections.OrderedDict((name, stored[_plain(name)]) for name in own)
        # Modules read their own versions from here.
        ordered._metadata = getattr(own, "_metadata", None)
        self.model.load_state_dict(ordered)
