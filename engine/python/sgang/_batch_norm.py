"""Horovod's SyncBatchNorm."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sgang._collectives import Sum, allreduce
from sgang._process_sets import size


class SyncBatchNorm(_BatchNorm):  # type: ignore[misc]
    """Batch norm, in any number of dimensions, with the statistics of all ranks' samples."""

    def _check_input_dim(self, values: Tensor) -> None:
        if values.dim() < 2:
            raise ValueError("batch norm takes samples of channels, in at least two dimensions")

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training or self.running_mean is None) or size() == 1:
            return super().forward(values)
        self._check_input_dim(values)
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        others = [0, *range(2, wide.dim())]
        per_channel = (-1, *[1] * (wide.dim() - 2))
        own_count = wide.new_tensor([wide.numel() // wide.shape[1]])
        sums = allreduce(torch.cat([wide.sum(others), own_count]), op=Sum)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        centred = wide - mean.view(per_channel)
        variance = allreduce(centred.square().sum(others), op=Sum) / count
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        result = centred * (variance + self.eps).rsqrt().view(per_channel)
        if self.affine:
            result = result * self.weight.view(per_channel) + self.bias.view(per_channel)
        return result.to(values.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
        self.running_var.lerp_(variance.to(self.running_var.dtype), share)
