"""Copies of images, in a folder for each class that was predicted."""

import re
import shutil
import tempfile
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

import pandas as pd

from reliamatch.engine.storage import writing
from reliamatch.errors import ReliaMatchError
from reliamatch.photos.folders import fold
from reliamatch.photos.inventory import printable
from reliamatch.photos.scanning import progress_bar

NAME_BYTES = 120
DEVICES = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?"  # names that Windows gives to no folder


def folder_names(classes: Iterable[str]) -> dict[str, str]:
    """For each class a plain, visible folder name that any system accepts, and that no other class has."""
    names: dict[str, str] = {}
    plain = {}
    for label in classes:
        name = re.sub(r'[<>:"/\\|?*\ufffd]', "_", printable(label)).encode()[:NAME_BYTES].decode(errors="ignore")
        name = re.sub(r"^[. ]|[. ]$|^$", "_", name)
        plain[label] = f"_{name}" if re.fullmatch(DEVICES, name) else name
    taken = set()
    for label in sorted(plain, key=lambda label: plain[label] != label):  # a name that needs no change keeps it
        options = chain([plain[label]], (f"{plain[label]} ({number})" for number in count(2)))
        names[label] = next(name for name in options if fold(name) not in taken)
        taken.add(fold(names[label]))
    return names


def check_copy_target(target: Path, photos: Path) -> None:
    """Stop unless `target` is a new or empty folder outside `photos`."""
    if target.resolve().is_relative_to(photos.resolve()):
        raise ReliaMatchError(f"{target} is inside {photos}, which is only read. Choose another --copy-to.")
    with writing(target):
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise ReliaMatchError(f"{target} exists and is not an empty folder. Choose another --copy-to.")


def copy_into_classes(root: Path, predictions: pd.DataFrame, classes: Iterable[str], target: Path) -> None:
    """Copy `root/PATH` to `target/CLASS/PATH`. The class folders appear only once every copy is whole."""
    readable, names = predictions[predictions["status"] != "unreadable"], folder_names(classes)
    with writing(target):
        target.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as staging,
            progress_bar("Copying", len(readable)) as bar,
        ):
            for path, label in zip(readable["path"], readable["label"], strict=True):
                copy = Path(staging, names[label], path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(root / path, copy)
                bar.update()
            for folder in list(Path(staging).iterdir()):
                folder.rename(target / folder.name)
