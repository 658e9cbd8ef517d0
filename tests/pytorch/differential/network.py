"""A model of any tensors, in which rounding errors stay small and one sample makes a difference."""

import random

import torch
from loaders import FEATURES
from torch import nn

from harness.draws import WIDTHS

LARGEST = 2_000_000
ROWS = 11
# A value's gradient follows this pattern, so one that lands in another's place shows.
_noise = torch.rand(LARGEST, generator=torch.Generator().manual_seed(0)) - 0.5
_pattern = _noise + _noise.sign() * 0.7
PATTERNS = {torch.float32: _pattern, torch.float64: _pattern.double()}


class Layer(nn.Module):
    """Its weight acts through one number, whatever its size."""

    def __init__(self, tensor, draw):
        super().__init__()
        self.use, self.count = tensor.use, tensor.count
        self.precise = WIDTHS[tensor.dtype] >= 4
        self.first = draw.randrange(1000)
        self.offset = torch.tensor([draw.uniform(-1, 1) for _ in range(FEATURES)])
        values = _pattern[self.first :][: self.count] * draw.uniform(-0.3, 0.3)
        shape = () if self.count == 1 and draw.random() < 0.5 else (self.count,)
        if rows := next((rows for rows in (7, 3, 2) if self.count % rows == 0), None):
            shape = (rows, self.count // rows)
        values = values.to(getattr(torch, tensor.dtype)).view(shape)
        if rows and draw.random() < 0.25:
            values = values.t().contiguous().t()
        self.weight = nn.Parameter(values, requires_grad=tensor.use != "frozen")

    def strength(self):
        values = self.weight.reshape(-1)
        values = values if self.precise else values.float()
        total = values.dot(PATTERNS[values.dtype][self.first :][: self.count])
        # Each value then has as large a gradient as it would have alone.
        if total.requires_grad:
            total.register_hook(lambda gradient: gradient * self.count)
        return (total / self.count).float()

    def chosen(self, batch):
        """The samples that it acts on. Each of a rare layer's has a token."""
        if self.use == "sometimes":
            return (batch.ids % 6 == 1).float()[:, None]
        return torch.full((len(batch.ids), 1), float(self.use != "unused"))


class Network(nn.Module):
    def __init__(self, tensors, seed, growing_buffer=False, sparse=False):
        super().__init__()
        draw = random.Random(seed)
        self.layers = nn.ModuleList(Layer(tensor, draw) for tensor in tensors)
        for layer in [layer for layer in self.layers if layer.use == "tied"]:
            twin = Layer(tensors[list(self.layers).index(layer)], draw)
            twin.weight, twin.first = layer.weight, layer.first
            self.layers.append(twin)
        # Gradients usually come in the opposite order to the parameters', but need not.
        self.order = list(range(len(self.layers)))
        if draw.random() < 0.4:
            draw.shuffle(self.order)
        self.table = nn.Embedding(ROWS, FEATURES, sparse=True) if sparse else None
        self.register_buffer("passes", torch.zeros(0) if growing_buffer else None)

    def forward(self, h, batch):
        """Returns the output, and a loss that only the 16-bit layers have. Their coarse rounding
        then reaches no other weight."""
        if self.passes is not None:
            self.passes = torch.cat([self.passes, torch.tensor([float(len(self.passes))])])
        if self.table is not None:
            h = h + 0.3 * self.table(batch.ids % ROWS)
        apart = torch.zeros_like(h)
        for layer in (self.layers[index] for index in self.order):
            if not (chosen := layer.chosen(batch)).any():
                continue
            if layer.precise:
                h = h + 0.5 * chosen * torch.tanh(layer.strength() * (h.roll(1, 1) + layer.offset))
            else:
                apart = (
                    apart + 0.2 * chosen * (layer.strength() * batch.x.roll(1, 1) - batch.y) ** 2
                )
        return h, apart
