"""Shows a notebook's tables and figures, and saves them."""

import io
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from reliamatch.engine.storage import write_atomically
from reliamatch.experiments import REDRAW
from reliamatch.experiments.table import NOT_RUN, Table, caption

DPI = 110


@dataclass
class Shown:
    """What a cell displays. The command line finds the saved files in its metadata."""

    data: dict[str, Any] = field(repr=False)
    saved: list[Path]

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.data, {"saved": list(map(str, self.saved))} if self.saved else {}


def show(result: Table | Figure, name: str = "", folder: Path | None = None) -> Shown:
    """Display a table or a figure, and save it in `folder` under `name`.

    A name with no folder is that of a shipped result, which only `make tables` saves.
    """
    files: dict[str, Any]
    if isinstance(result, Table):
        files, data = result.files(name), {"text/markdown": result._repr_markdown_(), "text/plain": repr(result)}
    else:
        files = {f"{name}.png": png(result)}
        data = {"image/png": files[f"{name}.png"], "text/plain": "<Figure>"}
    return Shown(data, save(files, folder) if name else [])


def save(files: dict[str, Any], folder: Path | None = None) -> list[Path]:
    place = folder or os.environ.get(REDRAW)
    paths = {Path(place, name): content for name, content in files.items()} if place else {}
    for path, content in paths.items():
        write_atomically(path, content)
    return list(paths)


def panels(
    runs: pd.DataFrame, height: float = 3.6, columns: int = 1, by: tuple[str, ...] = ("dataset", "budget")
) -> tuple[Figure, list[tuple[Any, pd.DataFrame]]]:
    """A captioned figure. Each data set and budget that has runs gets a line of axes, paired with those runs."""
    names = runs.row.map(lambda name: textwrap.fill(name, 50).replace("$", r"\$"))  # or it would be mathematics
    parts = [part for _, part in runs.assign(row=names).dropna(subset="record").groupby(list(by), sort=False)]
    figure = Figure((7.5 if columns == 1 else 5 * columns, 0.5 + height * max(0.3, len(parts))), layout="constrained")
    figure.supxlabel(textwrap.fill(caption(runs).replace("$", r"\$"), int(15 * figure.get_figwidth())), fontsize=8)
    if not parts:
        figure.suptitle(NOT_RUN)
        return figure, []
    axes = figure.subplots(len(parts), columns, squeeze=False)
    for line, part in zip(axes, parts, strict=True):
        data = part.data.iloc[0] if part.data.nunique() == 1 else part.data.iloc[0].rpartition(", ")[0]
        line[0].set_title(f"{data}, at {' and '.join(part.budget.unique())}", loc="left")
    return figure, [(line if columns > 1 else line[0], part) for line, part in zip(axes, parts, strict=True)]


def png(figure: Figure) -> bytes:
    """The same figure always gives the same bytes. A palette of 256 colours keeps the file small."""
    drawn, small = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=DPI)
    image = Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(small, "png", optimize=True)
    return small.getvalue()
