"""The models' buffers, such as batch norm's statistics, which a forward pass changes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor, nn

from sgang import _library as c
from sgang._group import Group, rank
from sgang._parts import bytes_of
from sgang._tensors import broadcast_in_step, buffer_of

# By the number of the module, and the name.
Values = dict[tuple[int, str], Optional[Tensor]]


def put_buffer(module: nn.Module, name: str, values: Tensor | None, device: torch.device) -> None:
    """In place where it can be, and unseen by autograd, which may have saved the tensor."""
    live = module._buffers.get(name)
    if live is None or values is None:
        module._buffers[name] = None if values is None else values.to(device, copy=True)
    elif live.shape == values.shape and live.dtype == values.dtype:
        live.data.copy_(values)
    else:
        live.data = values.to(live.device, copy=True)


def _layout_of(values: Values) -> list[Any]:
    return [(key, None if v is None else (v.shape, v.dtype)) for key, v in values.items()]


def _views(layout: list[Any], flat: Tensor | None, device: torch.device) -> tuple[Tensor, Values]:
    """Bytes, new unless they are given, and a view of them for each buffer."""
    sizes = [
        0 if kind is None else kind[0].numel() * torch.empty(0, dtype=kind[1]).element_size()
        for _, kind in layout
    ]
    rooms = [-(-size // 16) * 16 for size in sizes]
    flat = torch.zeros(sum(rooms), dtype=torch.uint8, device=device) if flat is None else flat
    views: Values = {}
    at = 0
    for (key, kind), size, room in zip(layout, sizes, rooms):
        if kind is None or not size:
            views[key] = kind and torch.empty(kind[0], dtype=kind[1], device=device)
        else:
            views[key] = flat[at : at + size].view(kind[1]).view(kind[0])
        at += room
    return flat, views


def _copy(targets: Values, sources: Values) -> None:
    for target, source in zip(targets.values(), sources.values()):
        if target is not None and source is not None:
            target.copy_(source.data)


class Buffers:
    """Each part of a batch starts from the last step's values, and the first part's are kept.

    That is what DDP does, and it undoes a step that a lost rank has broken. The values travel
    beside the gradients. If their shapes have changed, they follow in a message of their own.
    """

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._modules = list(nn.ModuleList(models).modules())
        self._tables = [each._buffers for each in self._modules]
        self._device = device
        self._before: Values = {}
        self._before_layout: list[Any] = []
        self._layout: list[Any] = []
        self._flat, self._captured = _views([], None, device)
        self.shared: c.Buffer | None = None
        self._message: Tensor | None = None

    def _live(self) -> Values:
        # A module may assign a new tensor where another would change the old one.
        return {
            (number, name): buffer
            for number, module in enumerate(self._modules)
            if module._buffers
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        }

    def copy(self) -> Values:
        return {key: None if v is None else v.detach().clone() for key, v in self._live().items()}

    def put(self, values: Values) -> None:
        for number, name in self._live().keys() - values.keys():
            del self._modules[number]._buffers[name]
        for (number, name), each in values.items():
            put_buffer(self._modules[number], name, each, self._device)

    def _are_none(self) -> bool:
        return not (self._layout or self._before_layout or any(self._tables))

    def begin_step(self) -> None:
        if self._are_none():
            return
        live = self._live()
        if (layout := _layout_of(live)) != self._before_layout:
            self._before, self._before_layout = self.copy(), layout
        else:
            _copy(self._before, live)
        self._expect(layout)

    def undo(self) -> None:
        self.put(self._before)

    def _expect(self, layout: list[Any]) -> None:
        if layout != self._layout:
            self._layout = layout
            self._flat, self._captured = _views(layout, None, self._device)
            self.shared = buffer_of(self._flat) if self._flat.numel() else None

    def capture(self) -> None:
        """After a backward pass of the first part."""
        self._message = None
        if self._are_none():
            return
        live = self._live()
        if (layout := _layout_of(live)) == self._layout:
            return _copy(self._captured, live)
        flat, views = _views(layout, None, torch.device("cpu"))
        _copy(views, live)
        listed = [(key, kind and (kind[0], str(kind[1]).split(".")[1])) for key, kind in layout]
        message = bytes_of(flat) + b"\n" + json.dumps(listed).encode()
        self._message = torch.frombuffer(bytearray(message), dtype=torch.uint8)

    def message_bytes(self) -> int:
        """The message's size, on the rank with the first part. 0 if `shared` has the values."""
        return 0 if self._message is None else len(self._message)

    def receive(self, ranks: Group, message_bytes: int) -> int:
        """A collective, after the sum. Takes the first part's values, and returns a status."""
        if not message_bytes:
            if not self._are_none():
                self.put(self._captured)
            return c.OK
        if rank() != 0 or self._message is None:
            self._message = torch.empty(message_bytes, dtype=torch.uint8)
        if (status := broadcast_in_step(ranks.handle, self._message)) != c.OK:
            return status
        values, _, text = bytes_of(self._message).rpartition(b"\n")
        layout = [
            (tuple(key), kind and (torch.Size(kind[0]), getattr(torch, kind[1])))
            for key, kind in json.loads(text)
        ]
        self.put(_views(layout, self._message[: len(values)].clone(), self._device)[1])
        self._expect(_layout_of(self._live()))
        return c.OK
