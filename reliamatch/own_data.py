"""A user's own images as a benchmark, with the splits, controls, records and tables that the built-in ones get."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reliamatch.data.catalog import DATASETS, Dataset, Parts, as_labeled, check_memory, resized, with_test_set
from reliamatch.data.training import UNLABELED, Labeled, fingerprint, signed_labels
from reliamatch.errors import ReliaMatchError, notify
from reliamatch.identity.syntax import digest
from reliamatch.photos.inventory import Inventory
from reliamatch.photos.pictures import as_batch, read_ahead, read_picture
from reliamatch.photos.scanning import scan

FOLDER_SIDE, LABELS_A_CLASS, MOST_VALIDATION = 32, 10, 5000


def register_dataset(
    name: str,
    train: Any,
    test: Any = None,
    *,
    classes: Sequence[str] | None = None,
    image_size: int = 0,
    flip: bool = False,
) -> str:
    """Make `name` a data set for `recipe` and the notebooks, and return it.

    `train` and `test` are each a pair (uint8 images, integer labels with -1 for none) or a torchvision data set. Or
    `train` is a folder or an .npz file, which holds its own test set if it has one. `flip` says that a mirror image
    keeps its class.
    """
    if name == "own" or (name in DATASETS and not DATASETS[name].digest):
        raise ReliaMatchError(f"The name {name!r} belongs to a built-in data set. Choose another.")
    if isinstance(train, str | Path):
        if test is not None or classes is not None:
            raise ReliaMatchError("A folder or an .npz file brings its own test set and classes.")
        path = Path(train).expanduser()
        dataset = _from_folder(path, image_size) if path.is_dir() else _from_arrays(*_read_npz(path), image_size)
    else:
        dataset = _from_arrays(train, test, classes or getattr(train, "classes", None), image_size)
    DATASETS[name] = replace(dataset, title=name, flip=flip)
    return name


def _described(labels: Tensor, classes: int, **entry: Any) -> Dataset:
    """A fifth of the labeled training images validate, and at most a half keep their labels."""
    known = int((labels >= 0).sum())
    validation = min(MOST_VALIDATION, max(classes, known // 5))
    count = max(classes, min(LABELS_A_CLASS * classes, known // 2))
    return Dataset("", labels=count, validation=validation, flip=False, equal_labels=True, **entry)


def _read_npz(path: Path) -> tuple[Any, Any, Any]:
    try:
        with np.load(path) as file:  # it refuses pickles
            arrays = dict(file)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ReliaMatchError(f"{path} is neither a folder nor a readable .npz file: {error}") from error
    for names in ["images", "labels"], ["train_images", "train_labels"], ["x_train", "y_train"]:
        tested = [name.replace("train", "test") if "train" in name else f"test_{name}" for name in names]
        if set(names) <= set(arrays):
            train, test = (tuple(arrays[name] for name in pair if name in arrays) for pair in (names, tested))
            return train, test or None, arrays["classes"].tolist() if "classes" in arrays else None
    raise ReliaMatchError(f"{path} needs arrays named images and labels, but it has {', '.join(arrays) or 'none'}.")


def _from_arrays(train: Any, test: Any, classes: Sequence[str] | None, side: int) -> Dataset:
    parts = [_checked(part, side) for part in (train, test) if part is not None]
    present = parts[0].labels[parts[0].labels >= 0].unique()
    if classes is not None and present.tolist() != list(range(len(classes))):
        raise ReliaMatchError(f"There are {len(classes)} classes, but the training labels are {present.tolist()}.")
    if test is not None and not torch.isin(parts[1].labels, present).all():
        raise ReliaMatchError("Every test image needs a label, of a class that the training images have.")
    if parts[0].images.shape[1:] != parts[-1].images.shape[1:]:
        raise ReliaMatchError("The training and test images differ in shape.")
    parts = [Labeled(x, torch.searchsorted(present, y).masked_fill(y < 0, UNLABELED)) for x, y in parts]
    train, test = with_test_set(parts[0], parts[1] if parts[1:] else None)
    names = tuple(map(str, present.tolist() if classes is None else classes))

    def read(root: Path, side: int) -> Parts:
        return (
            train._replace(images=resized(train.images, side)),
            test._replace(images=resized(test.images, side)),
            names,
        )

    content = fingerprint(*train, *test, note=repr(names))
    return _described(train.labels, len(names), read=read, side=train.images.shape[-1], digest=content)


def _checked(source: Any, side: int) -> Labeled:
    if isinstance(source, tuple | list):
        if len(source) != 2 or np.ndim(source[0]) < 3:
            raise ReliaMatchError("A data set is a pair: an array of images, and an array of integer labels.")
        source = source[0], signed_labels(np.asarray(source[1]).ravel())
    images, labels = as_labeled(source, side)
    if len(images) != len(labels):
        raise ReliaMatchError(f"Each of the {len(images):,} images needs one label: from 0, or -1 for none.")
    return Labeled(images, labels.long())


def _from_folder(path: Path, side: int) -> Dataset:
    """As `fit` reads it: unreadable files are left out, and a picture that is there twice counts once."""
    side, inventory = side or FOLDER_SIDE, Inventory.of(path)
    inventory.require_classes()
    check_memory(len(inventory.images), side, side)
    inventory.settle(found := scan(inventory.root, inventory.images, None, None))
    inventory.require_classes()
    if inventory.findings():
        notify(f"{inventory.summary().splitlines()[0]}. `reliamatch check` has findings about {path}.")
    classes, spare = tuple(inventory.counts), inventory.spare_copies
    given = inventory.labels | inventory.held_out
    pixels = {file: content for file, content in zip(found.readable, found.pixels, strict=True) if file not in spare}
    files = [file for file in pixels if given.get(file, classes[0]) in classes]
    labels = torch.tensor([classes.index(given[file]) if file in given else UNLABELED for file in files])
    scored = "test" if "test" in inventory.splits.values() else "val"  # beside a test set, val joins the training set
    held = torch.tensor([inventory.splits.get(file) == scored for file in files])

    def parts(values: Tensor) -> Parts:
        test = Labeled(values[held], labels[held]) if held.any() else None
        return *with_test_set(Labeled(values[~held], labels[~held]), test), classes

    def read(root: Path, asked: int) -> Parts:
        check_memory(len(files), asked or side, asked or side)
        picture = partial(read_picture, side=asked or side, reading=found.reading)
        return parts(as_batch(read_ahead(picture, (inventory.root / file for file in files))).contiguous())

    def embed(model: Any) -> Parts:
        embedded = scan(inventory.root, files, model, None, found.reading)
        if embedded.unreadable:
            raise ReliaMatchError(f"{next(iter(embedded.unreadable))} has changed. Run the same command again.")
        return parts(embedded.features)

    content = digest([repr(classes), repr(labels.tolist()), repr(held.tolist()), *(pixels[f].hex() for f in files)])
    return _described(parts(labels)[0].labels, len(classes), read=read, embed=embed, side=side, digest=content)
