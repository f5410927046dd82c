"""Small generated pictures, and a tiny backbone in a local folder, for the tests of `reliamatch.photos`."""

import numpy as np
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def picture(path, colour="red", seed=0, size=(20, 16), **options):
    """One colour under coarse blotches, which make each seed another picture."""
    blotches = np.random.default_rng([seed, *COLOURS[colour]]).integers(-40, 41, (4, 4, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((COLOURS[colour] + blotches).astype(np.uint8)).resize(size).save(path, **options)
    return path


def album(root, classes, labeled=3, unlabeled=0):
    """`classes` maps folder names to colours. An unlabeled file's name begins with its colour."""
    for name, colour in classes.items():
        for number in range(labeled):
            picture(root / name / f"{number}.png", colour, number)
        for number in range(unlabeled):
            picture(root / "unlabeled" / f"{colour}-{number}.png", colour, 1000 + number)
    return root


def save_backbone(folder, name="test_vit", safe=True, **arguments):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        save_for_hf(timm.create_model(name, **arguments), folder, model_args=arguments, safe_serialization=safe)
    return folder
