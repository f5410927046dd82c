"""A 3x3 convolution that keeps a GPU's matrix units full when it has few filters.

cuDNN works on tiles of 64 filters, so with 32 it wastes half of each. Two neighbouring output pixels of 32 channels
lie in channels-last memory exactly as one pixel of 64 does, and both come from one 3x4 window. So the same numbers
come out of a 64-filter, 3x4 convolution with a horizontal stride of 2, which has no waste and reads a third less.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

STRIDE, PADDING = (1, 2), (1, 1)


class NarrowConv2d(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)`: the same weights, and the same function."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and torch.compiler.is_compiling() and x.shape[3] % 2 == 0:  # eagerly, the extra launches cost more
            dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
            return PairedConvolution.apply(x.to(dtype), self.weight.to(dtype))
        return super().forward(x)


class PairedConvolution(torch.autograd.Function):
    """Its own backward pass, because the gradient of a strided convolution is slow, and this one need not be."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _convolve_pairs(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = context.saved_tensors
        filters, inputs = weight.shape[:2]
        pairs = _regroup(gradient, 2 * filters)
        left, right = conv2d_weight(x, (2 * filters, inputs, 3, 4), pairs, STRIDE, PADDING).chunk(2)
        to_input = _convolve_pairs(gradient, weight.flip(2, 3).transpose(0, 1)) if context.needs_input_grad[0] else None
        return to_input, left[..., :3] + right[..., 1:]


def _convolve_pairs(x: Tensor, weight: Tensor) -> Tensor:
    both = torch.cat([F.pad(weight, (0, 1)), F.pad(weight, (1, 0))])
    return _regroup(F.conv2d(x, both, stride=STRIDE, padding=PADDING), len(weight))


def _regroup(x: Tensor, channels: int) -> Tensor:
    """Read each row of channels-last memory as pixels with another number of channels. This copies nothing."""
    return x.permute(0, 2, 3, 1).reshape(len(x), x.shape[2], -1, channels).permute(0, 3, 1, 2)
