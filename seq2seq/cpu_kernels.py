"""CPU-optimized implementations of two operations. Other devices use torch's built-in kernels.

Each saves more than a tenth of a CPU training step with configs/small.toml.
"""

from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.devices import disable_autocast, get_autocast_dtype

_BLOCK_SIZE = 2**19
"""The number of values that are converted to float32 at a time, so that the copy stays in the cache."""


class HalfInputLinear(nn.Linear):
    """A linear layer that accepts float16 input [rows, features] that needs no gradient."""

    def forward(self, rows: Tensor) -> Tensor:
        dtype = get_autocast_dtype(rows.device)
        if rows.is_cpu and dtype == torch.float32 != rows.dtype:
            return _BlockwiseLinear.apply(rows, self.weight, self.bias)
        return super().forward(rows.to(dtype))


class _BlockwiseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.row_count = max(_BLOCK_SIZE // rows.shape[1], 1)
        return torch.cat([F.linear(block.float(), weight, bias) for block in rows.split(ctx.row_count)])

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[None, Tensor, Tensor]:
        blocks = zip(d_output.split(ctx.row_count), ctx.saved_tensors[0].split(ctx.row_count), strict=True)
        d_weight = reduce(Tensor.add_, (d_block.T @ block.float() for d_block, block in blocks))
        return None, d_weight, d_output.sum(0)


class SingleChannelDeconvolution(nn.ConvTranspose2d):
    """A transposed convolution to one channel that doubles the resolution, with float32 output.

    Torch's CPU kernel computes 8 or 16 output channels at once, so it wastes most of its work here.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__(channel_count, 1, kernel_size=4, stride=2, padding=1)

    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        if maps.is_cpu:
            return _SingleChannelDeconvolution.apply(maps.float(), self.weight) + self.bias
        return super().forward(maps).float()


class _SingleChannelDeconvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        map_count, channels, side, _ = maps.shape
        # A tap's kernel row is 2 * block offset + row within a 2 x 2 output block, and likewise its column.
        kernel = weight.view(channels, 2, 2, 2, 2).permute(1, 3, 2, 4, 0).reshape(16, channels)
        with disable_autocast(maps):
            taps = (kernel @ maps.permute(0, 2, 3, 1).flatten(0, 2).T).view(2, 2, 2, 2, map_count, side, side)
        blocks = maps.new_zeros(2, 2, map_count, side + 1, side + 1)
        output = maps.new_empty(map_count, side + 1, 2, side + 1, 2)
        for top, left in product(range(2), repeat=2):
            blocks[..., top : top + side, left : left + side].add_(taps[top, left])
        for row, column in product(range(2), repeat=2):
            output[:, :, row, :, column] = blocks[row, column]
        return output.view(map_count, 1, 2 * side + 2, -1)[..., 1:-1, 1:-1]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.aten.convolution_backward(
            d_output, *ctx.saved_tensors, None, [2, 2], [1, 1], [1, 1], True, [0, 0], 1, [True, True, False]
        )[:2]
