"""One look for every figure: Okabe and Ito's palette, which colour-blind readers can tell apart."""

import io
from typing import Any

import seaborn
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, YELLOW, GREY, BLACK = PALETTE = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
    "#8C8C8C",
    "#000000",
)
METHOD_COLOURS = {"reliamatch": BLUE, "supervised": GREY, "reliamatch-plus": GREEN, "fixmatch": PURPLE}
PUBLISHED = ORANGE
MARKERS = "osD^vPX*"
DPI = 110


def use_style() -> None:
    seaborn.set_theme(
        context="notebook",
        style="whitegrid",
        palette=list(PALETTE),
        font="DejaVu Sans",
        font_scale=0.85,
        rc={"axes.spines.top": False, "axes.spines.right": False, "grid.color": "#E6E6E6", "image.cmap": "cividis"},
    )


def panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (5.5, 3.6), **shared: Any
) -> tuple[Figure, Any]:
    """A styled figure and a flat array of its axes, each of `size` inches. It needs no display."""
    use_style()
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), dpi=DPI, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared).ravel()


def png(figure: Figure) -> bytes:
    """The same figure always gives the same bytes. A palette of 256 colours keeps the file small."""
    from PIL import Image

    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=DPI)
    image = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(small, "png", optimize=True)
    return small.getvalue()
