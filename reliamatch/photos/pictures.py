"""From an image file to the upright RGB picture that a viewer shows. Training and prediction both read through here."""

import importlib.util
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from reliamatch.errors import ReliaMatchError

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_PIXELS = 150_000_000
MAX_READERS = 4  # each may hold one picture at full size
HEIC = {".heic", ".heif"}
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif"} | HEIC
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"]  # whatever a file is named, no other decoder sees it
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS.append("HEIF")


class Unreadable(ReliaMatchError):
    """A file that is skipped. The message is the reason."""


def read_picture(path: Path, side: int, keep_shape: bool = False) -> Image.Image:
    """The whole picture, squeezed into a square of this side or, with `keep_shape`, fitted inside one."""
    too_large = f"more than {MAX_PIXELS // 10**6} megapixels"
    try:
        if not path.stat().st_size:
            raise Unreadable("empty file")
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Unreadable(too_large)
            image.draft(None, (side, side))  # a JPEG decodes at down to an eighth of its size, several times faster
            image.load()
            longest = max(image.size)
            width, height = (max(1, side * edge // longest) if keep_shape else side for edge in image.size)
            picture = _as_rgb(image).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
            with suppress(Exception):  # no rotation, or malformed EXIF: the pixels are still good
                picture = picture.transpose(UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
            return picture
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except UnidentifiedImageError:
        if path.suffix.lower() in HEIC and "HEIF" not in FORMATS:
            raise Unreadable("HEIC needs a plugin: pip install pillow-heif") from None
        raise Unreadable("not an image, or its header is damaged") from None
    except Exception as error:  # decoders raise many kinds of error on damaged data
        raise Unreadable(getattr(error, "strerror", None) or f"damaged: {error}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _as_bytes(image)
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_bytes(image: Image.Image) -> Image.Image:
    """Scale deep greyscale to 8 bits, which `convert` would clip.

    Sensors often fill only 8 or 12 of a file's 16 bits. At full scale such a picture would be all but black.
    """
    levels = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    clear = levels == image.info.get("transparency", np.nan)
    low, high = min(0.0, float(levels.min())), float(levels.max())
    whites = (1, 255) if image.mode == "F" else (255, 4095, 65535)
    white = next((white for white in whites if high - low <= white), high - low)
    levels -= low
    levels *= 255 / white
    levels[clear] = 255
    return Image.fromarray(levels.round(out=levels).astype(np.uint8))


def as_batch(pictures: Iterable[Image.Image]) -> torch.Tensor:
    """uint8 (N, 3, side, side)."""
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).permute(0, 3, 1, 2)


def read_ahead(read: Callable[[Item], Output], items: Iterable[Item], ahead: int = 64) -> Iterator[Output]:
    """`map(read, items)` on threads, which Pillow's decoders run on in parallel, never far ahead of the consumer."""
    waiting: deque[Future[Output]] = deque()
    with warnings.catch_warnings(), ThreadPoolExecutor(min(MAX_READERS, torch.get_num_threads())) as readers:
        warnings.filterwarnings("ignore", module="PIL")  # about metadata, and sizes within our own limit
        for item in items:
            waiting.append(readers.submit(read, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
