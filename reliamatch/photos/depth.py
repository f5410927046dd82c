"""Pictures of more than 8 bits: one scale for a whole folder, which keeps their contrast and their brightness."""

import math
from collections.abc import Sequence

import numpy as np

Range = tuple[float, float]

FULL_SCALES = 1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1
SAMPLED = 2000  # rows and columns, at most, that a picture's range is measured on
STRIP = 256  # rows that are converted at once


def number_type(levels: np.ndarray) -> str:
    """Integers and floats are in different units, so each has its own scale."""
    return "float" if levels.dtype.kind == "f" else "integer"


def usual_range(levels: np.ndarray) -> Range | None:
    """A picture's darkest and brightest values, apart from stray pixels and those that stand for missing data."""
    values = levels[:: 1 + len(levels) // SAMPLED, :: 1 + levels.shape[1] // SAMPLED].astype(np.float32).ravel()
    values = np.sort(values[np.isfinite(values) & (values > -9999) & (values != 0) & (values != 2**16 - 1)])
    stray = 3 + len(values) // 10_000
    if len(values) <= 2 * stray or values[stray] == values[-1 - stray]:
        return None
    return float(values[stray]), float(values[-1 - stray])


def common_scale(ranges: Sequence[Range]) -> Range:
    """The values to show as black and as white. They are round, so that a few more pictures seldom move them."""
    lows, highs = np.sort(ranges, axis=0).T.tolist()
    odd = len(ranges) // 50
    low, high = lows[odd], highs[-1 - odd]
    if highs[-1] - lows[0] <= 4 * (high - low):  # the odd pictures cost the others little
        low, high = lows[0], highs[-1]
    for white in FULL_SCALES:
        if low >= 0 and high <= white <= 2 * (high - low):
            return 0, white
    step = 2.0 ** math.floor(math.log2((high - low) / 8))
    return step * math.floor(low / step), step * math.ceil(high / step)


def own_scale(levels: np.ndarray) -> Range:
    """For a picture of a kind that the model was not trained on: the smallest usual depth that holds its values."""
    finite = levels[np.isfinite(levels)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    whites = (1, 255) if number_type(levels) == "float" else (255, 4095, 65535)
    return low, low + next((white for white in whites if high - low <= white), high - low)


def as_bytes(levels: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = np.empty(levels.shape, np.uint8)
    for top in range(0, len(levels), STRIP):
        strip = np.nan_to_num(levels[top : top + STRIP].astype(np.float32), posinf=0, neginf=0).clip(black, white)
        scaled[top : top + STRIP] = ((strip - black) * (255 / (white - black))).round()
    return scaled
