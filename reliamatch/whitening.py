"""First layers that whiten small patches, so that fine detail is learned as fast as brightness and colour."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FLOOR = 5e-4  # of a direction's variance
MOST_PIXELS = 2**20  # that the variances are measured on


class WhitenedPatches(nn.Module):
    """Each 2x2 patch along its principal axes, at unit variance, and the negatives of those. Nothing is learned."""

    filters: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.out_channels = 8 * inputs
        self._keep(torch.eye(4 * inputs))

    def _keep(self, rows: Tensor) -> None:
        self.register_buffer("filters", torch.cat([rows, -rows]).float().view(self.out_channels, -1, 2, 2))

    def measure(self, x: Tensor) -> None:
        axes, deviations = principal_axes(x, 2)
        self._keep((axes / deviations).T.flip(0))

    def forward(self, x: Tensor) -> Tensor:
        # Unpadded, 32 pixels pool to 15, 7 and 3, which saves a fifth of the work. Tiny images would pool to nothing.
        return F.conv2d(x if min(x.shape[2:]) > 8 else F.pad(x, (0, 1, 0, 1), mode="replicate"), self.filters)


class WhitenedConv(nn.Module):
    """A 3x3 convolution whose filters are learned on whitened patches. The whitening is multiplied into them."""

    basis: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.out_channels = outputs
        self.weight = nn.Parameter(torch.randn(outputs, 9 * inputs, 1, 1) / (9 * inputs) ** 0.5)
        self.register_buffer("basis", torch.eye(9 * inputs))

    def measure(self, x: Tensor) -> None:
        axes, deviations = principal_axes(x, 3)
        self.basis.copy_(axes / deviations @ axes.T)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, (self.weight.flatten(1) @ self.basis).view(self.out_channels, -1, 3, 3), padding=1)


def principal_axes(x: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Those of the images' patches, as columns, and the standard deviation along each."""
    patches = F.unfold(x, side).transpose(0, 1).flatten(1)
    variances, axes = torch.linalg.eigh((patches @ patches.T).double() / patches.shape[1])
    return axes, (variances.clamp(min=0) + FLOOR).sqrt()
