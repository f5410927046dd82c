"""Weak and strong views of a whole block of uint8 images (N, C, H, W), on the device that holds them.

Nothing here reads a value back from that device. The operations and their ranges are those of torchvision's
RandAugment, with one strength in [-1, 1] for each image.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

from reliamatch.config import Settings, View

Operation = Callable[[Tensor, Tensor], Tensor]  # images, and strengths of shape (N, 1, 1, 1)

GREY = 128
MAX_SHEAR, MAX_TRANSLATION, MAX_DEGREES, MAX_ENHANCEMENT, MAX_LOST_BITS = 0.3, 150 / 331, 30.0, 0.9, 4


def view(images: Tensor, kind: View, settings: Settings) -> Tensor:
    """A random view of each image. Feature vectors have no views, and pass unchanged."""
    if kind == "plain" or images.ndim != 4:
        return images
    images = shift_and_flip(images, settings.shift, settings.flip)
    if kind == "weak":
        return images
    for _ in range(settings.operations):
        images = random_operation(images, policy(settings), settings.magnitude)
    return cutout(images, settings.cutout)


def policy(settings: Settings) -> list[Operation]:
    """The operations to draw from, with enough blanks among them to give `operation_chance`."""

    def shortened(translate: Operation) -> Operation:
        return lambda images, strength: translate(images, settings.translation * strength)

    known = GEOMETRY + COLOUR if settings.colour else GEOMETRY
    operations = [shortened(one) if one in (translate_x, translate_y) else one for one in known]
    return operations + [identity] * round(len(known) * (1 / settings.operation_chance - 1))


def shift_and_flip(images: Tensor, shift: float, flip: bool) -> Tensor:
    """A random crop of the reflected-out image, mirrored half of the time."""

    def shifted(side: int, positions: Tensor) -> Tensor:
        reach = min(round(shift * side), side - 1)
        positions = (positions + torch.randint(-reach, reach + 1, (len(images), 1, 1, 1), device=images.device)).abs()
        return torch.minimum(positions, 2 * (side - 1) - positions)

    rows, columns = _coordinates(images)
    rows, columns = shifted(images.shape[2], rows), shifted(images.shape[3], columns)
    if flip:
        columns = torch.where(_uniform(images) < 0.5, columns.flip(-1), columns)
    return _pick(images, rows, columns)


def random_operation(images: Tensor, operations: list[Operation], magnitude: float) -> Tensor:
    """Deal the images at random into one pile for each operation, so that each image is computed once."""
    strengths = (2 * _uniform(images) - 1) * magnitude
    piles = torch.rand(len(images), device=images.device).argsort().tensor_split(len(operations))
    result = torch.empty_like(images)
    # Piles differ in size by one, and may be empty in a small block, so the operations take turns at the front.
    for pile, choice in zip(piles, torch.randperm(len(operations)).tolist(), strict=True):
        if len(pile):
            result[pile] = operations[choice](images[pile], strengths[pile])
    return result


def cutout(images: Tensor, size: float) -> Tensor:
    """Grey out a rectangle whose centre is anywhere in the image."""
    if not size:
        return images
    rows, columns = (
        (positions - _uniform(images) * (side - 1)).abs() < size * side / 2
        for positions, side in zip(_coordinates(images), images.shape[2:], strict=True)
    )
    return images.masked_fill(rows & columns, GREY)


def identity(images: Tensor, strength: Tensor) -> Tensor:
    return images


def shear_x(images: Tensor, strength: Tensor) -> Tensor:
    rows, columns = _coordinates(images)
    return _warp(images, rows, columns + MAX_SHEAR * strength * (rows + 0.5))


def shear_y(images: Tensor, strength: Tensor) -> Tensor:
    rows, columns = _coordinates(images)
    return _warp(images, rows + MAX_SHEAR * strength * (columns + 0.5), columns)


def translate_x(images: Tensor, strength: Tensor) -> Tensor:
    rows, columns = _coordinates(images)
    return _warp(images, rows, columns - (MAX_TRANSLATION * images.shape[3] * strength).trunc())


def translate_y(images: Tensor, strength: Tensor) -> Tensor:
    rows, columns = _coordinates(images)
    return _warp(images, rows - (MAX_TRANSLATION * images.shape[2] * strength).trunc(), columns)


def rotate(images: Tensor, strength: Tensor) -> Tensor:
    angle = math.radians(MAX_DEGREES) * strength
    cos, sin = angle.cos(), angle.sin()
    rows, columns = _coordinates(images)
    middle_row, middle_column = (images.shape[2] - 1) / 2, (images.shape[3] - 1) / 2
    y, x = rows - middle_row, columns - middle_column
    return _warp(images, middle_row + sin * x + cos * y, middle_column + cos * x - sin * y)


def brightness(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, 0.0, strength)


def saturation(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, tv.rgb_to_grayscale(images), strength)


def contrast(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, tv.rgb_to_grayscale(images).float().mean(dim=(1, 2, 3), keepdim=True), strength)


def sharpness(images: Tensor, strength: Tensor) -> Tensor:
    # torchvision's 3x3 blur weighs the centre 5 and each neighbour 1, and leaves the border alone.
    blurred = images.float()
    across = blurred[..., :-2] + blurred[..., 1:-1] + blurred[..., 2:]
    box = across[:, :, :-2] + across[:, :, 1:-1] + across[:, :, 2:]
    blurred[:, :, 1:-1, 1:-1] = ((box + 4 * blurred[:, :, 1:-1, 1:-1]) / 13).round()
    return _enhance(images, blurred, strength)


def posterize(images: Tensor, strength: Tensor) -> Tensor:
    lost = (MAX_LOST_BITS * strength.abs()).round().byte()
    return images >> lost << lost


def solarize(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images >= 255 * (1 - strength.abs()), 255 - images, images)


def autocontrast(images: Tensor, strength: Tensor) -> Tensor:
    low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    return torch.where(low == high, images, ((images - low) * 255.0 / (high - low).clamp(min=1)).byte())


def equalize(images: Tensor, strength: Tensor) -> Tensor:
    return tv.equalize(images)


GEOMETRY: list[Operation] = [identity, shear_x, shear_y, translate_x, translate_y, rotate]
COLOUR: list[Operation] = [brightness, saturation, contrast, sharpness, posterize, solarize, autocontrast, equalize]


def _uniform(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device)


def _coordinates(images: Tensor) -> tuple[Tensor, Tensor]:
    height, width = images.shape[2:]
    return torch.arange(height, device=images.device)[:, None], torch.arange(width, device=images.device)


def _pick(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each output pixel is the input pixel at (rows, columns)."""
    positions = (rows * images.shape[3] + columns).expand_as(images[:, :1]).flatten(2)
    return images.flatten(2).gather(2, positions.expand(-1, images.shape[1], -1)).view(images.shape)


def _warp(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Nearest-neighbour sampling, grey outside the image."""
    rows, columns = rows.float().round().long(), columns.float().round().long()
    inside_rows, inside_columns = rows.clamp(0, images.shape[2] - 1), columns.clamp(0, images.shape[3] - 1)
    outside = (rows != inside_rows) | (columns != inside_columns)
    return _pick(images, inside_rows, inside_columns).masked_fill_(outside, GREY)


def _enhance(images: Tensor, neutral: Tensor | float, strength: Tensor) -> Tensor:
    """Move away from a neutral picture, or towards it when the strength is negative."""
    pixels = images.float()
    return pixels.addcmul_(pixels - neutral, MAX_ENHANCEMENT * strength).clamp_(0, 255).byte()
