"""The batched operations against torchvision's, one image at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as tv

from reliamatch import Settings, augment, recipe


def affine(image, translate=(0, 0), shear=(0.0, 0.0)):
    degrees = [math.degrees(math.atan(0.3 * slope)) for slope in shear]
    return tv.affine(image, 0.0, list(translate), 1.0, degrees, fill=128, center=[0, 0])


REFERENCE = {
    augment.identity: lambda image, s: image,
    augment.shear_x: lambda image, s: affine(image, shear=(s, 0)),
    augment.shear_y: lambda image, s: affine(image, shear=(0, s)),
    augment.translate_x: lambda image, s: affine(image, (int(s * 150 / 331 * image.shape[2]), 0)),
    augment.translate_y: lambda image, s: affine(image, (0, int(s * 150 / 331 * image.shape[1]))),
    augment.rotate: lambda image, s: tv.rotate(image, 30 * s, fill=128),
    augment.brightness: lambda image, s: tv.adjust_brightness(image, 1 + 0.9 * s),
    augment.saturation: lambda image, s: tv.adjust_saturation(image, 1 + 0.9 * s),
    augment.contrast: lambda image, s: tv.adjust_contrast(image, 1 + 0.9 * s),
    augment.sharpness: lambda image, s: tv.adjust_sharpness(image, 1 + 0.9 * s),
    augment.posterize: lambda image, s: tv.posterize(image, 8 - round(4 * abs(s))),
    augment.solarize: lambda image, s: tv.solarize(image, 255 * (1 - abs(s))),
    augment.autocontrast: lambda image, s: tv.autocontrast(image),
    augment.equalize: lambda image, s: tv.equalize(image),
}


def noise(*shape):
    torch.manual_seed(0)
    return torch.randint(20, 120, shape, dtype=torch.uint8) * 2 + 1  # never grey


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 20, 28)])
@pytest.mark.parametrize("operation", augment.GEOMETRY + augment.COLOUR)
def test_each_operation_matches_torchvision(operation, shape):
    images, strengths = noise(12, *shape), 2 * torch.rand(12) - 1
    expected = torch.stack([REFERENCE[operation](*pair) for pair in zip(images, strengths.tolist(), strict=True)])
    difference = operation(images, strengths.view(-1, 1, 1, 1)).int() - expected.int()
    assert (difference.abs() > 1).float().mean() < 1e-3  # one grey level of rounding, and ties between two pixels


@pytest.mark.parametrize("flip", [False, True])
def test_a_weak_view_is_any_crop_of_the_reflected_image(flip):
    image = noise(1, 3, 8, 8)
    padded = F.pad(image, (1, 1, 1, 1), mode="reflect")[0]
    crops = [tv.crop(padded, top, left, 8, 8) for top in range(3) for left in range(3)]
    crops += [crop.flip(-1) for crop in crops] if flip else []
    views = augment.view(image.repeat(400, 1, 1, 1), "weak", Settings(flip=flip))
    assert views.unique(dim=0).equal(torch.stack(crops).unique(dim=0))


def test_cutout_is_one_square_of_the_stated_size():
    holes = augment.cutout(noise(200, 3, 32, 32), 0.5) == augment.GREY
    heights, widths = holes[:, 0].any(dim=2).sum(dim=1), holes[:, 0].any(dim=1).sum(dim=1)
    assert holes.sum(dim=(1, 2, 3)).equal(3 * heights * widths)
    assert (heights.min(), heights.max(), widths.min(), widths.max()) == (9, 16, 9, 16)


def test_operations_are_equally_likely_even_for_one_image():
    operations = [lambda images, strength, value=value: torch.full_like(images, value) for value in range(3)]
    image = noise(1, 1, 1, 1)
    chosen = torch.cat([augment.random_operation(image, operations, 1).flatten() for _ in range(300)])
    assert chosen.bincount().min() > 75


def test_the_paper_budget_skips_half_of_the_operations_and_translates_up_to_nine_pixels():
    policy = augment.policy(recipe("reliamatch", "paper"))
    assert policy.count(augment.identity) == 15 and len(policy) == 28
    translate = policy[augment.GEOMETRY.index(augment.translate_x)]
    moved = translate(noise(1, 3, 32, 32), torch.full((1, 1, 1, 1), 0.999))
    assert (moved == augment.GREY).all(dim=2)[0, 0].sum() == 9


@given(st.integers(1, 40), st.sampled_from([1, 3]), st.integers(1, 12), st.integers(1, 12), st.floats(0, 0.5))
def test_a_strong_view_keeps_the_shape_and_leaves_its_input_alone(count, channels, height, width, shift):
    images = noise(count, channels, height, width)
    before = images.clone()
    views = augment.view(images, "strong", Settings(shift=shift))
    assert (views.shape, views.dtype) == (images.shape, torch.uint8)
    assert images.equal(before)
