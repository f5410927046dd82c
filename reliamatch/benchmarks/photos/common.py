"""The images that the benchmarks draw on, and how their results are saved."""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import torchvision
import typer
from sklearn.datasets import load_digits
from torch import Tensor

from reliamatch import photos
from reliamatch.data.benchmarks import stratified_split
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import write_atomically
from reliamatch.experiments.provenance import commit, processor
from reliamatch.photos.example import write_example
from reliamatch.photos.network import open_pretrained
from reliamatch.photos.scanning import scan

Data = Annotated[Path, typer.Option(help="For torchvision's data sets, their image folders and features.")]
DATA, OUT = Path("data"), Path("paper_results/photos")

SOURCES = {"cifar10": torchvision.datasets.CIFAR10, "fashion-mnist": torchvision.datasets.FashionMNIST}
Part = tuple[str, range]
# The data set, the images that labels and pools are drawn from, and those that models are scored on.
SPLITS: dict[str, tuple[str, Part, Part]] = {
    "tuning": ("cifar10", ("train", range(9000)), ("train", range(9000, 12_000))),
    "cifar10": ("cifar10", ("train", range(20_000, 30_000)), ("test", range(10_000))),
    "fashion-mnist": ("fashion-mnist", ("train", range(10_000)), ("test", range(10_000))),
}
SIDE = 112


def embedded(data: Path, dataset: str, part: Part, side: int = SIDE) -> tuple[Tensor, Tensor]:
    """Write images as a folder of PNG files, and embed them as `fit` does. Returns features and true labels."""
    source = SOURCES[dataset](data, train=part[0] == "train", download=True)
    folder, names = data / "photos" / dataset / part[0], [f"{row:05}.png" for row in part[1]]
    folder.mkdir(parents=True, exist_ok=True)
    for row, name in zip(part[1], names, strict=True):
        if not (folder / name).exists():
            source[row][0].save(folder / name)
    return _features(data, folder, names, side), torch.as_tensor(source.targets)[list(part[1])]


def digits(data: Path) -> list[tuple[Tensor, Tensor]]:
    """The notebook's example, whole, as `embedded` gives it: two thirds to draw from, and a third to score on."""
    truth = torch.as_tensor(load_digits().target)
    folder = write_example(data / "photos" / "digits", len(truth))
    files = sorted(folder.rglob("*.png"), key=lambda file: file.name)
    features = _features(data, folder, [file.relative_to(folder).as_posix() for file in files], SIDE)
    return [(features[rows], truth[rows]) for rows in stratified_split(truth, 2 * len(truth) // 3, seed=0)]


def _features(data: Path, folder: Path, names: list[str], side: int) -> Tensor:
    found = scan(
        folder, names, open_pretrained(photos.BACKBONE, side, Runtime.detect("cpu")), data / "photos" / "cache"
    )
    assert not found.unreadable, found.unreadable
    return found.features


def record(path: Path, rows: list[dict[str, Any]], by: list[str], values: list[str]) -> None:
    """Save the rows with their provenance, and print their means."""
    where = {"backbone": photos.BACKBONE, "processor": processor(), "threads": torch.get_num_threads()}
    table = pd.DataFrame(rows).assign(**where, bfloat16=Runtime.detect("cpu").half_precision, commit=commit())
    write_atomically(path, table.round(3).to_csv(index=False))
    print(table.groupby(by, sort=False)[values].agg(["mean", "std"]).round(2).to_string())
