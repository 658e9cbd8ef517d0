"""A model's buffers, such as batch norm's statistics, which its forward pass changes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sgang import _library as c


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    with torch.no_grad():
        for target, source in zip(targets, sources):
            target.copy_(source)


class Buffers:
    """Each part of a batch starts from the last step's values, and the first part's are kept.

    That is what DDP does, and it undoes a step that a lost rank has broken.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        live = self._live()
        self._before = [buffer.clone() for buffer in live]
        sizes = [buffer.numel() * buffer.element_size() for buffer in live]
        rooms = [-(-size // 16) * 16 for size in sizes]
        self._flat = torch.zeros(sum(rooms), dtype=torch.uint8, device=device)
        self._after = [
            part[:size].view(buffer.dtype).view(buffer.shape)
            for buffer, size, part in zip(live, sizes, self._flat.split(rooms) if live else ())
        ]
        self.shared = c.buffer_of(self._flat) if live else None

    def _live(self) -> list[Tensor]:
        # A module may assign a new tensor where another would change the old one.
        return [buffers[name] for buffers, name in self._places]

    def begin(self) -> None:
        if self._places:
            _copy(self._before, self._live())

    def capture(self) -> None:
        if self._places:
            _copy(self._after, self._live())

    def undo(self) -> None:
        if self._places:
            _copy(self._live(), self._before)

    def commit(self) -> None:
        if self._places:
            _copy(self._live(), self._after)
