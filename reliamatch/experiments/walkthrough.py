"""The walkthrough's pictures. They use the pool's true labels to show what went wrong. The method never does."""

import inspect
import io
import textwrap
from dataclasses import dataclass, field
from typing import Any, get_args

import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from reliamatch import augment, filters
from reliamatch.config import Settings, View
from reliamatch.data.benchmarks import Benchmark
from reliamatch.engine.history import History
from reliamatch.experiments.output import DPI, Shown, show
from reliamatch.experiments.run import stages
from reliamatch.filters import Evidence, Selection

GALLERY_WIDTH = 12
MAPPED_IMAGES = 1200
BLUE, SKY, VERMILION, BLACK = "#0072B2", "#56B4E9", "#D55E00", "#000000"  # colour-blind readers can tell them apart


class Listing:
    """Shows functions as the package has them, so that the walkthrough cannot drift from the code."""

    def __init__(self, *functions: Any) -> None:
        self.text = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.text}```"

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Gallery:
    """Shown as a JPEG, because a chart's small palette would posterize photographs."""

    figure: Figure = field(repr=False)

    def _repr_jpeg_(self) -> bytes:
        drawn = io.BytesIO()
        self.figure.savefig(drawn, format="jpeg", dpi=DPI, pil_kwargs={"quality": 88})
        return drawn.getvalue()


@dataclass(frozen=True)
class Illustrator:
    benchmark: Benchmark
    settings: Settings

    def split(self) -> pd.DataFrame:
        sizes = {part: len(rows) for part, rows in self.benchmark.split.items()} | {"test": len(self.benchmark.test[1])}
        return pd.DataFrame(sizes, index=["images"])

    def views(self) -> Gallery:
        data = self.benchmark.data
        images = data.images[data.labeled_ids[:GALLERY_WIDTH]]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return _gallery({kind: (augment.view(images, kind, self.settings), []) for kind in get_args(View)})

    def curve(self, history: History) -> Shown:
        figure, axes = _axes(2, size=(4.6, 2.9))
        for _, points in pd.DataFrame(history.curve).groupby("round"):
            for axis, column in zip(axes, ("loss", "validation_error"), strict=True):
                axis.plot(points["images"] / 1000, points[column], marker="o", markersize=3, color=BLUE)
        for axis, label in zip(axes, ("Training loss", "Validation error (%)"), strict=True):
            axis.set(
                xlabel="Images trained (thousands), one line a round",
                ylabel=label,
                xlim=0,
                ylim=(0, 1.05 * axis.get_ylim()[1]),
            )
        return show(figure)

    def anchors(self, evidence: Evidence, anchors: Tensor) -> Shown:
        """A t-SNE map of feature directions. It keeps neighbours together, and distorts long distances."""
        ids, features = evidence.ids[:MAPPED_IMAGES], evidence.features[:MAPPED_IMAGES]
        places = TSNE(random_state=0, max_iter=400).fit_transform(F.normalize(torch.cat([features, anchors])).numpy())
        pool, centres = places[: len(ids)], places[len(ids) :]
        wrong = (filters.nearest_anchor(features, anchors)[1] != self.benchmark.true_labels[ids]).numpy()
        figure, (axis,) = _axes(size=(7.5, 5.2))
        axis.scatter(*pool[~wrong].T, s=9, color=SKY, linewidths=0, label="nearest anchor is right")
        axis.scatter(*pool[wrong].T, s=14, marker="x", color=VERMILION, linewidths=0.8, label="it is wrong")
        axis.scatter(*centres.T, s=170, marker="*", color=BLACK, edgecolors="white", label="anchor")
        for name, place in zip(self.benchmark.data.classes, centres, strict=True):
            box = {"facecolor": "white", "alpha": 0.8, "pad": 1}
            axis.annotate(name, place, xytext=(7, 6), textcoords="offset points", weight="bold", bbox=box)
        axis.set(xlabel="t-SNE 1", ylabel="t-SNE 2", xticks=[], yticks=[])
        figure.legend(loc="outside upper center", ncols=3)
        return show(figure)

    def histogram(self, selection: Selection, stage: str, values: Tensor, label: str) -> Shown:
        """The images that reached the filter `stage`, with its threshold."""
        reached, right = _reached(selection, stage), selection.labels == self.benchmark.true_labels[selection.ids]
        figure, (axis,) = _axes(size=(7.5, 3.1))
        axis.hist(
            [values[reached & right].numpy(), values[reached & ~right].numpy()],
            bins=50,
            stacked=True,
            color=[SKY, VERMILION],
            label=["pseudo-label is right", "it is wrong"],
        )
        threshold = selection.thresholds[stage]
        axis.axvline(threshold, color=BLACK, linestyle="--", label=f"threshold {threshold:.3f}")
        axis.set(xlabel=label, ylabel="Pool images")
        figure.legend(loc="outside upper center", ncols=3)
        return show(figure)

    def gallery(self, selection: Selection, stage: str) -> Gallery:
        """The first images that a filter kept and rejected. A wrong pseudo-label has the true class below it."""
        names, reached, kept = self.benchmark.data.classes, _reached(selection, stage), selection.kept[stage]
        rows = {}
        for verdict, mask in ("kept", kept), ("rejected", reached & ~kept):
            ids, labels = selection.ids[mask][:GALLERY_WIDTH], selection.labels[mask][:GALLERY_WIDTH]
            pairs = zip(labels.tolist(), self.benchmark.true_labels[ids].tolist(), strict=True)
            captions = [names[given] + ("" if given == true else f"\nis {names[true]}") for given, true in pairs]
            rows[f"{verdict}\n{int(mask.sum()):,}"] = self.benchmark.data.images[ids], captions
        return _gallery(rows)

    def funnel(self, selection: Selection) -> pd.DataFrame:
        """Images left after each filter, by pseudo-label."""
        rows = {
            stage.name: [sum(stage.kept), stage.precision, *stage.kept] for stage in stages(selection, self.benchmark)
        }
        columns = ["all", "right (%)", *self.benchmark.data.classes]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).round(1)

    def rounds(self, history: History) -> pd.DataFrame:
        rows = []
        for past in history.rounds:
            row = {"round": past.number, "trained on": past.labeled, "validation error (%)": past.validation_error}
            if past.selection:
                admitted = stages(past.selection, self.benchmark)[-1]
                row |= {"then admitted": sum(admitted.kept), "of which right (%)": admitted.precision}
            rows.append(row)
        return pd.DataFrame(rows).set_index("round").round(1).convert_dtypes().astype(object).fillna("none: last round")


def _axes(columns: int = 1, rows: int = 1, *, size: tuple[float, float]) -> tuple[Figure, Any]:
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).ravel()


def _reached(selection: Selection, stage: str) -> Tensor:
    names = list(selection.kept)
    return selection.kept[names[names.index(stage) - 1]]


def _gallery(rows: dict[str, tuple[Tensor, list[str]]]) -> Gallery:
    captioned = any(captions for _, captions in rows.values())
    figure, axes = _axes(GALLERY_WIDTH, len(rows), size=(0.8, 1.1 if captioned else 0.78))
    for axis in axes:
        axis.set(xticks=[], yticks=[], frame_on=False, xlim=(0, 1), ylim=(0, 1), aspect=1)
    for line, (title, (images, captions)) in zip(axes.reshape(len(rows), -1), rows.items(), strict=True):
        line[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for axis, image in zip(line, images, strict=False):
            axis.imshow(image.permute(1, 2, 0).expand(-1, -1, 3), extent=(0, 1, 0, 1), interpolation="nearest")
        for axis, caption in zip(line, captions, strict=False):
            axis.set_xlabel(caption, fontsize=7.5, color=VERMILION if "\n" in caption else BLACK)
    return Gallery(figure)
