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


def digit_pictures(count: int) -> list[tuple[Image.Image, int]]:
    """The first of scikit-learn's handwritten digits, each with its class."""
    digits = load_digits()
    pictures = (Image.fromarray((255 - levels * 255 / 16).astype(np.uint8)) for levels in digits.images[:count])
    return list(zip(pictures, digits.target.tolist(), strict=False))


def write_example(folder: str | Path, images: int = 600) -> Path:
    """scikit-learn's digits as PNG files. A folder that holds this example already stays as the user has sorted it."""
    folder, digits, seen = Path(folder).expanduser(), load_digits(), Counter[int]()
    if any(path.is_file() and path.name[0] != "." and not path.match("digit-*.png") for path in folder.rglob("*")):
        raise ReliaMatchError(f"{folder} holds other files. Choose an empty folder for the example.")
    present = {path.name for path in folder.rglob("*.png")}
    for number, (levels, digit) in enumerate(zip(digits.images[:images], digits.target, strict=False)):
        seen[digit] += 1
        if (name := f"digit-{number:04}.png") not in present:
            Image.fromarray((255 - levels * 255 / 16).astype(np.uint8)).save(encoded := io.BytesIO(), "PNG")
            write_atomically(folder / (str(digit) if seen[digit] <= LABELS else "unlabeled") / name, encoded.getvalue())
    return folder
