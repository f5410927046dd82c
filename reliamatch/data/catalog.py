"""The data sets that have a name: one entry each. `reliamatch.register_dataset` adds a user's own."""

import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.data.splits import stratified_split
from reliamatch.data.training import Labeled, as_images
from reliamatch.errors import DataUnavailable, ReliaMatchError, check_name

# The training set, in which -1 marks an image that has no label at all; the test set; and the class names.
Parts = tuple[Labeled, Labeled, tuple[str, ...]]
STALLED_DOWNLOAD_SECONDS = 30
DIGITS_TEST_SIZE = 500


@dataclass(frozen=True)
class Dataset:
    title: str
    read: Callable[[Path, int], Parts]  # from the data folder, with images of this side. 0 is their own
    labels: int  # the label count unless another is set. For the paper's data sets, that of its tables
    validation: int
    flip: bool  # whether a mirror image keeps its class
    side: int = 32  # of its images, unless another is set
    shift: float = 0.125  # the longest random shift, as a share of the side
    equal_labels: bool = False  # equally many labels of each class, where the classes differ in size
    digest: str = ""  # of the content, for a user's own, which can change under the same name
    embed: Callable[[Any], Parts] | None = None  # gives a model's features, where there is a better way than resizing


def from_torchvision(name: str, files: str, train: list[dict], test: dict | None, root: Path, side: int) -> Parts:
    """`train` and `test` hold the arguments of each part. torchvision opens only files with the official checksums."""
    from torchvision import datasets

    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALLED_DOWNLOAD_SECONDS)
    try:
        opened = [getattr(datasets, name)(root, download=True, **part) for part in (*train, *filter(None, [test]))]
    except (OSError, RuntimeError) as error:
        raise DataUnavailable(
            f"{name} could not be downloaded ({error}). Put {files} in {root}, then run the same command again."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    parts = [as_labeled(part, side) for part in opened]
    held_out = parts.pop() if test else None
    whole = parts[0] if len(parts) == 1 else Labeled(*map(torch.cat, zip(*parts, strict=True)))
    return *with_test_set(whole, held_out), tuple(getattr(opened[0], "classes", "0123456789"))


def as_labeled(source: Any, side: int) -> Labeled:
    """From a pair (images, labels), or from a torchvision data set of PIL images."""
    labels = getattr(source, "labels", getattr(source, "targets", None))
    if isinstance(source, tuple):
        images, labels = source
    elif hasattr(source, "data") and labels is not None:
        images = source.data
    else:
        first = source[0][0]
        if not hasattr(first, "resize") or isinstance(first, Tensor | np.ndarray):
            raise ReliaMatchError("A torchvision data set must give PIL images, so create it without a transform.")
        size = (side, side) if side else first.size
        check_memory(len(source), *size)
        pairs = [(np.asarray(image.convert("RGB").resize(size)), label) for image, label in source]
        images, labels = zip(*pairs, strict=True)
    return Labeled(resized(as_images(images), side), torch.as_tensor(np.asarray(labels)))


def resized(images: Tensor, side: int) -> Tensor:
    if not side or images.shape[2:] == (side, side):
        return images
    check_memory(len(images), side, side, images.shape[1])
    return F.interpolate(images, (side, side), mode="bicubic", antialias=True).contiguous()


def with_test_set(train: Labeled, test: Labeled | None, size: int = 0) -> tuple[Labeled, Labeled]:
    """Where there is none, a fifth of the labeled images becomes it. Every seed gets the same, so none tunes on it."""
    if test is not None:
        return train, test
    known = (train.labels >= 0).nonzero()[:, 0]
    rows = known[stratified_split(train.labels[known], size or len(known) // 5, seed=0)[0]]
    held = torch.zeros(len(train.labels), dtype=torch.bool).index_fill_(0, rows, True)
    return Labeled(train.images[~held], train.labels[~held]), Labeled(train.images[held], train.labels[held])


def check_memory(count: int, height: int, width: int, channels: int = 3) -> None:
    """The images are held twice: as they were read, and as a run's split."""
    import psutil

    needed, memory = 2 * count * height * width * channels / 2**30, psutil.virtual_memory().total / 2**30
    if needed > memory:
        raise ReliaMatchError(
            f"{count:,} images of {height} x {width} pixels need {needed:,.1f} GiB of memory, and this machine has "
            f"{memory:,.1f}. Set a smaller image_size."
        )


def _digits(root: Path, side: int) -> Parts:
    from sklearn.datasets import load_digits

    digits = load_digits()
    whole = as_labeled(((digits.images * 255 / 16).round().astype(np.uint8), digits.target.astype(np.int64)), side)
    return *with_test_set(whole, None, DIGITS_TEST_SIZE), tuple("0123456789")


def _official(name: str, files: str, train: Iterable[dict] = ({},), test: dict | None = None) -> Any:
    return partial(from_torchvision, name, files, list(train), test)


NOT_TRAIN, TRAIN, TEST = {"train": False}, {"split": "train"}, {"split": "test"}
DATASETS = {
    "cifar10": Dataset("CIFAR-10", _official("CIFAR10", "cifar-10-python.tar.gz", test=NOT_TRAIN), 4000, 5000, True),
    "svhn": Dataset(
        "SVHN",
        _official("SVHN", "train_32x32.mat and test_32x32.mat", [TRAIN], TEST),
        labels=1000,
        validation=5000,
        flip=False,
        shift=0.0625,
        equal_labels=True,
    ),
    "cifar100": Dataset(
        "CIFAR-100", _official("CIFAR100", "cifar-100-python.tar.gz", test=NOT_TRAIN), 10_000, 5000, True
    ),
    "digits": Dataset("Digits", _digits, labels=30, validation=200, flip=False, side=8),
    "fashion-mnist": Dataset(
        "Fashion-MNIST", _official("FashionMNIST", "FashionMNIST/raw", test=NOT_TRAIN), 1000, 5000, True, 28
    ),
    "stl10": Dataset(
        "STL-10", _official("STL10", "stl10_binary.tar.gz", [TRAIN, {"split": "unlabeled"}], TEST), 1000, 500, True, 96
    ),
    "eurosat": Dataset("EuroSAT", _official("EuroSAT", "eurosat/2750"), 100, 2000, True, 64),
}


def read_dataset(name: str, root: Path, side: int = 0) -> Parts:
    return _read(DATASETS[check_name("data set", name, DATASETS)], root, side)


@lru_cache(maxsize=2)
def _read(dataset: Dataset, root: Path, side: int) -> Parts:
    return dataset.read(root, side)
