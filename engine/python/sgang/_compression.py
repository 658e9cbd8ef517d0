"""The types that tensors may travel as."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Compressor:
    """Leaves a tensor as it is. Any class with these two methods can take its place."""

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, Any]:
        """What travels, and whatever decompress() needs to know."""
        return tensor, None

    @classmethod
    def decompress(cls, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor


class FP16Compressor(Compressor):
    dtype = torch.float16

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, Any]:
        return tensor.to(cls.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: Tensor, ctx: Any) -> Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    dtype = torch.bfloat16


class Compression:
    none = Compressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
