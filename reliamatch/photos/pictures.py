"""From an image file to the upright RGB picture that a viewer shows. Training and prediction both read through here."""

import base64
import importlib.util
import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from reliamatch.errors import ReliaMatchError
from reliamatch.photos import depth

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 150_000_000
MAX_READERS = 4  # each may hold one picture at full size
DRAFT_MARGIN = 3  # a JPEG is decoded at no less than this many times the size that is needed
HEIC = {".heic", ".heif"}
# Pillow's decoders for still pictures. Whatever a file is named, no other sees it: the one for EPS runs a program.
DECODERS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "GIF": ".gif",
    "JPEG2000": ".jp2 .j2k .jpf .jpx",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "PSD": ".psd",
    "QOI": ".qoi",
    "DDS": ".dds",
    "SGI": ".sgi",
    "SUN": ".ras",
    "PCX": ".pcx",
    "DIB": ".dib",
    "TGA": ".tga",
}
FORMATS = list(DECODERS)
SUFFIXES = {suffix for suffixes in DECODERS.values() for suffix in suffixes.split()} | HEIC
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


class Reading(NamedTuple):
    """How files become pixels. It is saved with a model, which must go on seeing pictures as it did in training."""

    scales: dict[str, depth.Range]  # black and white in deep pictures, by their type of number
    version: int = 2  # 1 shrinks by coarser steps, and keeps only the top 8 bits of deep colour


class Deep(NamedTuple):
    levels: np.ndarray  # (height, width), or (height, width, 3)
    opacity: np.ndarray | None


def read_picture(path: Path, side: int, keep_shape: bool = False, reading: Reading | None = None) -> Image.Image:
    """The whole picture, squeezed into a square of this side or, with `keep_shape`, fitted inside one."""
    scales, version = reading or Reading({})
    with _opened(path) as image:
        if deep := _deep(path, image, colour=version > 1):
            picture = _scaled(deep, scales)
        else:
            assert image is not None
            least = side * (DRAFT_MARGIN if version > 1 else 1)
            image.draft(None, (least, least))  # a JPEG decodes at down to an eighth of its size, several times faster
            image.load()
            picture = image
        picture = _on_white(picture)
        if version == 1:
            return _upright(_resized(picture, side, keep_shape, reducing_gap=3), image)
        return _resized(_upright(picture, image), side, keep_shape)  # what timm's own transform does


def measure_depth(path: Path) -> tuple[str, depth.Range | None] | None:
    """A deep picture's type of number and its usual range. Of any other, only the header is read."""
    with _opened(path) as image:
        deep = _deep(path, image, colour=True)
        if deep is None or deep.levels.dtype == np.uint8:
            return None
        return depth.number_type(deep.levels), depth.usual_range(deep.levels)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image | None]:
    """The file before it is decoded, or None for a TIFF that Pillow cannot open. Any failure becomes `Unreadable`."""
    try:
        with path.open("rb") as file:
            if not (start := file.read(4)):
                raise Unreadable("empty file")
            try:
                image = Image.open(file, formats=FORMATS)
                _check_size(*image.size)
            except UnidentifiedImageError:
                if path.suffix.lower() in HEIC and "HEIF" not in FORMATS:
                    raise Unreadable("HEIC needs a plugin: pip install pillow-heif") from None
                if start not in TiffImagePlugin.PREFIXES:
                    raise Unreadable("not an image, or its header is damaged") from None
                image = None
            yield image
    except Unreadable:
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception as error:  # decoders raise many kinds of error on damaged data
        raise Unreadable(getattr(error, "strerror", None) or f"damaged: {error}") from error


def _too_large() -> Unreadable:
    return Unreadable(f"more than {MAX_PIXELS // 10**6} megapixels")


def _check_size(*edges: int) -> None:
    if np.prod(edges, dtype=float) > MAX_PIXELS:
        raise _too_large()


def _deep(path: Path, image: Any, colour: bool) -> Deep | None:
    """The true values of a picture that Pillow would clip, cut to its top 8 bits, or show only one band of."""
    if image is None:
        return _read_tiff(path)
    if colour and image.format == "TIFF" and image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1:
        deep_colour = image.mode.startswith("RGB") and max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) > 8
        if deep_colour or image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 1:
            return _read_tiff(path)
    if image.mode.startswith("I") or image.mode == "F":
        levels, clear = np.asarray(image), image.info.get("transparency")
        return Deep(levels, None if clear is None else np.uint8(255) * (levels != clear))
    if colour and image.format == "PNG" and ";16" in image.tile[0].args:
        import imagecodecs

        levels = imagecodecs.png_decode(path.read_bytes())
        return _from_bands(levels, has_alpha=levels.shape[2] in (2, 4))
    return None


def _read_tiff(path: Path) -> Deep:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        _check_size(page.imagewidth, page.imagelength, page.imagedepth, max(1, page.samplesperpixel // 4))
        has_alpha = any(page.extrasamples[-1:])  # 0 is a band of no stated meaning
        bands = page.samplesperpixel - has_alpha
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise Unreadable("a TIFF whose colours are neither grey nor RGB. Save it as RGB")
        if bands not in (1, 3) and page.photometric != tifffile.PHOTOMETRIC.RGB:
            raise Unreadable(f"a TIFF with {bands} bands. Save the one or three bands that show your classes")
        planes = page.asarray(squeeze=False)[:, 0]  # bands are in the first axis or in the last
    return _from_bands(planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1), has_alpha)


def _from_bands(bands: np.ndarray, has_alpha: bool) -> Deep:
    levels = bands[..., 0] if bands.shape[2] < 3 else bands[..., :3]
    opaque = 1 if bands.dtype.kind == "f" else np.iinfo(bands.dtype).max
    return Deep(levels, depth.as_bytes(bands[..., -1], 0, opaque) if has_alpha else None)


def _scaled(deep: Deep, scales: dict[str, depth.Range]) -> Image.Image:
    levels = deep.levels
    if levels.dtype != np.uint8:
        black, white = scales.get(depth.number_type(levels)) or depth.own_scale(levels)
        if (own := depth.usual_range(levels)) and (own[1] <= black or own[0] >= white):
            raise Unreadable(f"its values, {own[0]:g} to {own[1]:g}, lie outside the scale of {black:g} to {white:g}")
        levels = depth.as_bytes(levels, black, white)
    return Image.fromarray(levels if deep.opacity is None else np.dstack([levels, deep.opacity]))


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(picture: Image.Image, source: Any) -> Image.Image:
    with suppress(Exception):  # no rotation, or malformed EXIF: the pixels are still good
        return picture.transpose(UPRIGHT[source.getexif()[ExifTags.Base.Orientation]])
    return picture


def _resized(picture: Image.Image, side: int, keep_shape: bool, reducing_gap: float | None = None) -> Image.Image:
    width, height = (max(1, side * edge // max(picture.size)) if keep_shape else side for edge in picture.size)
    return picture.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=reducing_gap)


def as_data_url(picture: Image.Image, quality: int) -> str:
    picture.info.clear()  # no comment, place or camera goes into a page that may be passed on
    picture.save(encoded := io.BytesIO(), "JPEG", quality=quality)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def as_batch(pictures: Iterable[Image.Image]) -> Tensor:
    """uint8 (N, 3, side, side)."""
    import torch

    return torch.from_numpy(np.stack([np.asarray(picture) for picture in pictures])).permute(0, 3, 1, 2)


def read_ahead[Item, Output](
    read: Callable[[Item], Output], items: Iterable[Item], ahead: int = 64
) -> Iterator[Output]:
    """`map(read, items)` on threads, which Pillow's decoders run on in parallel, never far ahead of the consumer."""
    with warnings.catch_warnings(), ThreadPoolExecutor(min(MAX_READERS, os.process_cpu_count() or 1)) as readers:
        warnings.filterwarnings("ignore", module="PIL")  # about metadata, and sizes within our own limit
        yield from readers.map(read, items, buffersize=ahead)
