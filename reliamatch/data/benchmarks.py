"""The paper's data sets through torchvision, scikit-learn's digits, and their seeded, stratified splits."""

import socket
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reliamatch.config import derive_seed
from reliamatch.data.training import UNLABELED, Labeled, TrainingData, as_images, fingerprint
from reliamatch.errors import DataUnavailable, ReliaMatchError, check_name


@dataclass(frozen=True)
class Dataset:
    title: str
    labels: int  # the label count of the paper's tables
    validation: int
    flip: bool  # whether a mirror image keeps its class
    shift: float = 0.125  # the longest random shift, as a share of the side
    equal_labels: bool = False  # equally many labels of each class, where the classes differ in size


DATASETS = {
    "cifar10": Dataset("CIFAR-10", labels=4000, validation=5000, flip=True),
    "svhn": Dataset("SVHN", labels=1000, validation=5000, flip=False, shift=0.0625, equal_labels=True),
    "cifar100": Dataset("CIFAR-100", labels=10_000, validation=5000, flip=True),
    "digits": Dataset("Digits", labels=30, validation=200, flip=False),
}
DIGITS_TEST_SIZE = 500
STALLED_DOWNLOAD_SECONDS = 30


@dataclass(frozen=True)
class Benchmark:
    """A split data set. A method is handed `data` and nothing else."""

    name: str
    data: TrainingData
    true_labels: Tensor  # of every training image, for measuring pseudo-labels afterwards
    test: Labeled
    split: dict[str, Tensor]  # the "labeled", "pool" and "validation" rows of the official training set

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.true_labels, *self.test, note=self.data.fingerprint)


def load_benchmark(
    name: str, labels: int | None = None, seed: int = 0, root: str | Path = "data", pool_imbalance: float = 1
) -> Benchmark:
    """Load a data set, downloading it to `root` if need be, and keep `labels` of its labels.

    A `pool_imbalance` of 20 gives the pool a long tail: each class keeps less of it, down to a twentieth for the last.
    """
    dataset = DATASETS[check_name("data set", name, DATASETS)]
    train, test, classes = read_dataset(name, Path(root).resolve())
    labels = dataset.labels if labels is None else labels
    most = len(train.labels) - dataset.validation
    if not len(classes) <= labels <= most:
        raise ReliaMatchError(f"{dataset.title} takes from {len(classes)} to {most} labels, not {labels}.")

    validation, rest = stratified_split(train.labels, dataset.validation, derive_seed(seed, "validation"))
    labeled, pool = stratified_split(train.labels[rest], labels, derive_seed(seed, "labeled"), dataset.equal_labels)
    labeled, pool = rest[labeled], rest[pool]
    shares = pool_imbalance ** -np.linspace(0, 1, len(classes))
    pool = pool[_places(train.labels[pool].numpy(), np.arange(len(pool))) < shares[train.labels[pool].numpy()]]

    rows = torch.cat([labeled, pool]).sort().values
    true_labels = train.labels[rows]
    given = true_labels.masked_fill(torch.isin(rows, pool), UNLABELED)
    data = TrainingData(train.images[rows], given, classes, Labeled(train.images[validation], train.labels[validation]))
    split = {"labeled": labeled, "pool": pool, "validation": validation}
    return Benchmark(name, data, true_labels, test, split)


def stratified_split(labels: Tensor, count: int, seed: int, equal: bool = False) -> tuple[Tensor, Tensor]:
    """`count` rows with every class present, in the classes' proportions or `equal` ones, and the other rows.

    Both ascend. With one seed, a smaller count gives a subset of a larger one.
    """
    classes = labels.numpy()
    # NumPy promises that RandomState's stream never changes, so a seed names the same split for good.
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(classes))
    places = _places(classes, shuffled)
    if equal:
        places = (places * np.bincount(classes)[classes]).round()
    order = shuffled[places[shuffled].argsort(kind="stable")]
    return torch.from_numpy(np.sort(order[:count])), torch.from_numpy(np.sort(order[count:]))


def _places(classes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each row, the share of its class that comes before it in `order`."""
    places = np.empty(len(classes))
    for label in np.unique(classes):
        members = order[classes[order] == label]
        places[members] = np.arange(len(members)) / len(members)
    return places


@lru_cache(maxsize=2)
def read_dataset(name: str, root: Path) -> tuple[Labeled, Labeled, tuple[str, ...]]:
    """The official training set, test set and class names."""
    if name == "digits":
        return _read_digits()
    from torchvision import datasets

    parts: list[dict[str, Any]]
    if name == "svhn":
        source, parts = datasets.SVHN, [{"split": "train"}, {"split": "test"}]
        files = [source.split_list[part["split"]][0] for part in parts]
    else:
        source, parts = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}[name], [{}, {"train": False}]
        files = [source.url]
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALLED_DOWNLOAD_SECONDS)
    try:  # torchvision opens these files only if they have the official checksums
        train, test = (source(root, download=True, **part) for part in parts)
    except (OSError, RuntimeError) as error:
        raise DataUnavailable(
            f"{DATASETS[name].title} could not be downloaded ({error}). Put {' and '.join(files)} in {root}, "
            "then run the same command again."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)

    def tensors(part: Any) -> Labeled:
        return Labeled(as_images(part.data), torch.as_tensor(part.labels if name == "svhn" else part.targets))

    return tensors(train), tensors(test), tuple(getattr(train, "classes", "0123456789"))


def _read_digits() -> tuple[Labeled, Labeled, tuple[str, ...]]:
    """Digits has no official test set, so one fixed split serves every seed."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = as_images((digits.images * 255 / 16).round().astype(np.uint8)), torch.tensor(digits.target).long()
    test, train = stratified_split(labels, DIGITS_TEST_SIZE, seed=0)
    return Labeled(images[train], labels[train]), Labeled(images[test], labels[test]), tuple("0123456789")
