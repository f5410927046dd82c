"""A 3x3 convolution that takes a quarter of the multiplications, for CPUs that compute in float32.

This is F(4x4, 3x3) from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". After a change of basis,
a 6x6 tile of the input gives 4x4 outputs with 36 products for each pair of channels, where the definition has 144.
Every step is a matrix product, so autograd supplies the backward pass. It rounds too coarsely for bfloat16.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

# Polynomials are evaluated at 0, 1, -1, 2, -2 and infinity, multiplied there, and interpolated.
INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32) / 24
OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
FEWEST_CHANNELS = 64  # with fewer, the changes of basis cost more than they save
FEWEST_PIXELS = 256  # in a batch, to pay for changing the basis of the filters


class WideConv2d(nn.Conv2d):
    """`nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)`: the same weights, and the same function."""

    def forward(self, x: Tensor) -> Tensor:
        plain = not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        if plain or torch.compiler.is_compiling():
            return super().forward(x)
        sides, channels = x.shape[2:], min(self.in_channels, self.out_channels)
        pays = min(sides) > 2 and max(sides) <= channels / 4 and len(x) * sides.numel() >= FEWEST_PIXELS
        return convolve(x, self.weight) if pays else super().forward(x)


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    count, inputs, height, width = x.shape
    if x.requires_grad:  # BatchNorm's backward pass is five times as slow on a gradient in the layout used below
        x = x.view_as(x)
        x.register_hook(_channels_last)
    (rows_in, rows_out), (columns_in, columns_out) = _bases(height), _bases(width)
    tiles = _change_basis(x.permute(2, 3, 0, 1), rows_in, columns_in)
    filters = _change_basis(weight.permute(2, 3, 0, 1), FILTER, FILTER)
    products = tiles.view(6, len(rows_in) // 6, 6, -1, inputs) @ filters.view(6, 1, 6, -1, inputs).mT
    y = _change_basis(products.view(*tiles.shape[:2], -1), rows_out, columns_out)
    return _channels_last(y.view(height, width, count, -1).permute(2, 3, 0, 1))


@cache
def _bases(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, the matrices to and from (6, tiles). They also pad, cut into tiles, and join them again."""
    tiles = -(-side // 4)
    into, back = np.zeros((6, tiles, 4 * tiles + 2), np.float32), np.zeros((tiles, 4, 6, tiles), np.float32)
    for tile in range(tiles):
        into[:, tile, 4 * tile : 4 * tile + 6], back[tile, :, :, tile] = INPUT, OUTPUT
    return into.reshape(6 * tiles, -1)[:, 1 : side + 1].copy(), back.reshape(4 * tiles, -1)[:side]


def _change_basis(x: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Multiply the first two axes by these matrices, and flatten the others."""
    down, across, (height, width) = torch.from_numpy(rows), torch.from_numpy(columns), x.shape[:2]
    if height * width <= 36:  # one pass over memory is then cheaper than two with less arithmetic
        return (torch.kron(down, across) @ x.reshape(height * width, -1)).view(len(down), len(across), -1)
    return torch.bmm(across.expand(len(down), -1, -1), (down @ x.reshape(height, -1)).view(len(down), width, -1))


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
