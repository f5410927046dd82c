import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from photo_files import picture
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from reliamatch.photos import pictures
from reliamatch.photos.pictures import Reading, Unreadable, read_ahead, read_picture
from reliamatch.photos.scanning import scan

SIDE = 32


def read(path):
    return np.asarray(read_picture(path, SIDE)).astype(int)


@pytest.fixture
def quadrants():
    corners = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [240, 240, 240]]], np.uint8)
    return Image.fromarray(corners).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def assert_shows(path, expected):
    assert np.abs(read(path) - np.asarray(expected)).mean() < 6


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, quadrants, suffix, orientation):
    exif = quadrants.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(quadrants)
    quadrants.save(tmp_path / f"a.{suffix}", exif=exif)
    assert_shows(tmp_path / f"a.{suffix}", upright)


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"]
)
@pytest.mark.filterwarnings("error")
def test_malformed_exif_keeps_the_pixels_and_is_silent(tmp_path, quadrants, exif):
    quadrants.save(tmp_path / "a.jpg", exif=exif)
    assert len(list(read_ahead(lambda path: assert_shows(path, quadrants), [tmp_path / "a.jpg"]))) == 1


@pytest.mark.parametrize(
    ("mode", "suffix"), [("CMYK", "jpg"), ("CMYK", "tif"), ("L", "jpg"), ("P", "png"), ("1", "bmp")]
)
def test_colour_modes(tmp_path, quadrants, mode, suffix):
    quadrants.convert(mode).save(tmp_path / f"a.{suffix}")
    assert_shows(tmp_path / f"a.{suffix}", quadrants.convert(mode).convert("RGB"))


def test_mpo_shows_its_first_frame(tmp_path, quadrants):
    quadrants.save(tmp_path / "a.JPG", "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert_shows(tmp_path / "a.JPG", quadrants)


@pytest.mark.parametrize(
    ("suffix", "kind", "white"),
    [("png", "<u2", 65535), ("tif", "<u2", 65535), ("tif", ">u2", 65535), ("png", "<u2", 4095), ("tif", "<f4", 1)],
)
@pytest.mark.parametrize("brightest", [255, 60])
def test_deep_greyscale_is_scaled(tmp_path, suffix, kind, white, brightest):
    levels = np.linspace(0, brightest, SIDE * SIDE).round().reshape(SIDE, SIDE)
    Image.fromarray((levels * white / 255).astype(kind)).save(tmp_path / f"a.{suffix}")
    assert np.abs(read(tmp_path / f"a.{suffix}") - levels[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("mode", "chunk"), [("RGBA", None), ("LA", None), ("P", 0), ("L", 0), ("RGB", (0, 0, 0)), ("I;16", 0)]
)
def test_transparency_is_white(tmp_path, mode, chunk):
    Image.new(mode, (8, 8)).save(tmp_path / "a.png", **{} if chunk is None else {"transparency": chunk})
    assert (read(tmp_path / "a.png") == 255).all()


def test_heic_is_read_with_the_plugin(tmp_path, quadrants):
    pytest.importorskip("pillow_heif")
    quadrants.save(tmp_path / "a.HEIC")
    assert_shows(tmp_path / "a.HEIC", quadrants)


def test_heic_without_the_plugin_names_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "FORMATS", ["JPEG"])
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(Unreadable, match="pip install pillow-heif"):
        read(tmp_path / "a.heic")


@given(share=st.floats(0, 0.9), suffix=st.sampled_from(["jpg", "png", "webp", "bmp", "tif", "avif"]))
def test_a_truncated_file_is_unreadable(tmp_path_factory, share, suffix):
    path = picture(tmp_path_factory.mktemp("cut") / f"a.{suffix}", size=(200, 160))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(Unreadable):
        list(read_ahead(read, [path]))


def test_a_50_megapixel_jpeg_is_never_decoded_at_full_size(tmp_path, monkeypatch):
    Image.new("L", (8192, 6144), 90).save(tmp_path / "a.jpg")
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda image: sizes.add(image.size) or load(image))
    assert (read(tmp_path / "a.jpg") == 90).all()
    assert sizes == {(1024, 768)}


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    png = bytearray(picture(tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(Unreadable, match="more than 150 megapixels"):
        list(read_ahead(read, [tmp_path / "a.png"]))


@given(width=st.integers(1, 600), height=st.integers(1, 600))
def test_any_shape(tmp_path_factory, width, height):
    path = picture(tmp_path_factory.mktemp("shape") / "a.jpg", size=(width, height))
    assert read(path).shape == (SIDE, SIDE, 3)
    assert max(read_picture(path, SIDE, keep_shape=True).size) == SIDE


def test_reading_stays_a_bounded_distance_ahead():
    taken = []
    stream = read_ahead(abs, (taken.append(number) or number for number in range(1000)), ahead=8)
    assert (next(stream), len(taken)) == (0, 9)
    assert list(stream) == list(range(1, 1000))


@pytest.mark.parametrize("suffix", ["jp2", "ppm", "qoi", "dds", "sgi", "pcx", "dib", "tga"])
def test_other_still_formats(tmp_path, quadrants, suffix):
    quadrants.save(tmp_path / f"a.{suffix}")
    assert f".{suffix}" in pictures.SUFFIXES
    assert_shows(tmp_path / f"a.{suffix}", quadrants)


RAMP = np.linspace(0, 1, SIDE * SIDE).reshape(SIDE, SIDE)


def as_scanned(folder, frames, suffix="png", **options):
    """Write deep frames, and read them by the scale that the folder gets."""
    names = [f"{number}.{suffix}" for number in range(len(frames))]
    for name, frame in zip(names, frames, strict=True):
        if suffix == "png":
            (folder / name).write_bytes(imagecodecs.png_encode(frame))
        else:
            tifffile.imwrite(folder / name, frame, **options)
    found = scan(folder, names, None, folder / "cache")
    assert not found.unreadable
    return [np.asarray(read_picture(folder / name, SIDE, reading=found.reading)).astype(int) for name in names]


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_depth_gives_the_8_bit_picture(tmp_path, bits, colour, suffix):
    scene = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if colour else RAMP
    frames = [(share * scene * (2**bits - 1)).round().astype(np.uint16) for share in (1, 0.05)]
    for seen, share in zip(as_scanned(tmp_path, frames, suffix, compression="lzw"), (1, 0.05), strict=True):
        assert np.abs(seen - 255 * share * np.atleast_3d(scene)).max() < 1


@given(low=st.integers(1, 60_000), width=st.integers(300, 5000), kind=st.sampled_from(["uint16", "int32", "float64"]))
def test_a_narrow_band_keeps_its_contrast_whatever_a_hot_pixel_does(tmp_path_factory, low, width, kind):
    frame = (low + width * RAMP).astype(kind)
    hot, blank = frame.copy(), np.zeros_like(frame)
    hot[0, 0] = 65_500
    plain, spotted, _ = as_scanned(tmp_path_factory.mktemp("deep"), [frame, hot, blank], "tif")
    assert np.ptp(plain) > 120 and (plain[1:] == spotted[1:]).all()


def test_a_picture_outside_the_models_scale_is_not_judged_blank(tmp_path):
    as_scanned(tmp_path, [(100 + 100 * RAMP).astype(np.uint16)])
    with pytest.raises(Unreadable, match="outside the scale of 5000 to 6000"):
        read_picture(tmp_path / "0.png", SIDE, reading=Reading({"integer": (5000, 6000)}))


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("kind", ["uint8", "uint16"])
def test_three_bands_are_colours_and_more_are_named(tmp_path, planar, kind):
    def bands(count):
        stack = (255 * np.dstack([RAMP, RAMP.T, 1 - RAMP, RAMP, RAMP][:count])).astype(kind)
        return stack if planar == "contig" else stack.transpose(2, 0, 1)

    (seen,) = as_scanned(tmp_path, [bands(3)], "tif", photometric="minisblack", planarconfig=planar)
    assert np.abs(seen - 255 * np.dstack([RAMP, RAMP.T, 1 - RAMP])).max() <= 1
    tifffile.imwrite(tmp_path / "five.tif", bands(5), photometric="minisblack", planarconfig=planar)
    with pytest.raises(Unreadable, match="5 bands"):
        read(tmp_path / "five.tif")


def test_deep_colour_is_upright_and_on_white(tmp_path):
    frame = (4095 * np.dstack([RAMP] * 3 + [RAMP * 0])).astype(np.uint16)
    frame[: SIDE // 2, :, 3] = 65535
    upside_down = [(ExifTags.Base.Orientation, "H", 1, 3)]
    (seen,) = as_scanned(tmp_path, [frame], "tif", extrasamples=["unassalpha"], extratags=upside_down)
    assert (seen[: SIDE // 2] == 255).all() and np.abs(seen[-1, ::-1, 0] - 255 * RAMP[0]).max() < 1
