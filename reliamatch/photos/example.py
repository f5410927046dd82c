"""A small partly labeled folder to try the commands on."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError

LABELS = 5  # of each class
WRONG = {10: 7, 14: 3}  # two labels are wrong on purpose: a 0 is filed under 7, and a 4 under 3
TEST_EVERY = 4


def digit_pictures(count: int) -> list[tuple[Image.Image, int]]:
    """The first of scikit-learn's handwritten digits, each with its class."""
    digits = load_digits()
    pictures = (Image.fromarray((255 - levels * 255 / 16).astype(np.uint8)) for levels in digits.images[:count])
    return list(zip(pictures, digits.target.tolist(), strict=False))


def write_example(folder: str | Path, images: int = 500) -> Path:
    """scikit-learn's digits in `train`, `unlabeled` and `test`. Files that the user has moved stay where they are."""
    folder, seen = Path(folder).expanduser(), Counter[int]()
    if any(path.is_file() and path.name[0] != "." and not path.match("digit-*.png") for path in folder.rglob("*")):
        raise ReliaMatchError(f"{folder} holds other files. Choose an empty folder for the example.")
    present = {path.name for path in folder.rglob("*.png")}
    for number, (picture, digit) in enumerate(digit_pictures(images)):
        seen[digit] += 1
        if seen[digit] <= LABELS:
            place = f"train/{WRONG.get(number, digit)}"
        else:
            place = f"test/{digit}" if number % TEST_EVERY == 0 else "unlabeled"
        if (name := f"digit-{number:04}.png") not in present:
            picture.save(encoded := io.BytesIO(), "PNG")
            write_atomically(folder / place / name, encoded.getvalue())
    return folder
