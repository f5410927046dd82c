"""The pictures that can be labeled, their features, and the file that their labels go to."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reliamatch.engine.runtime import Runtime
from reliamatch.errors import ReliaMatchError, WriteFailed
from reliamatch.photos import BACKBONE
from reliamatch.photos.folders import fold, some, tidy
from reliamatch.photos.inventory import Inventory, printable
from reliamatch.photos.labeling.store import Entries, Entry, LabelFile, is_label_file, path_cell
from reliamatch.photos.layout import Layout
from reliamatch.photos.network import open_pretrained
from reliamatch.photos.pictures import Reading
from reliamatch.photos.scanning import scan


@dataclass(frozen=True)
class Collection:
    """`pictures` has the paths of each picture's copies, and `features` a row for each picture."""

    root: Path
    pictures: list[list[str]]
    features: np.ndarray
    file: LabelFile
    reading: Reading = field(default_factory=lambda: Reading({}))
    command: str = ""  # that trains on these labels
    notes: Sequence[str] = ()


def open_collection(
    photos: str | Path,
    labels: Any = None,
    *,
    out: str | Path | None = None,
    backbone: str | Path = BACKBONE,
    image_size: int | None = None,
    device: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    unlabeled: str | None = None,
    folder_labels: bool | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> Collection:
    """Embed the images, and copy their labels into the label file, so that this file alone is enough for `fit`."""
    root = Path(photos).expanduser()
    if root.is_file():
        raise ReliaMatchError(f"{root} is a file. Labeling needs a folder of images.")
    table = Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
    if out is None:
        out = table if table and is_label_file(table) else f"{os.path.abspath(root)}-labels.csv"  # noqa: PTH100 (keeps links)
    file = LabelFile(Path(out).expanduser().absolute())
    earlier = file.read()
    if table and earlier and table.resolve() == file.path.resolve():
        labels = None

    inventory = Inventory.of(root, labels, file_column, label_column, unlabeled, folder_labels, exclude)
    source = "table" if inventory.columns else "folder"
    if source == "folder" and folder_labels is None and _folders_are_no_classes(inventory, earlier):
        inventory, folder_labels = Inventory.of(root, folder_labels=False, exclude=exclude), False
    try:
        with file.editing():  # so that a place that cannot be written shows before the slow part
            pass
    except WriteFailed as error:
        raise WriteFailed(f"Could not write the labels to {file.path}. Choose another place with --out.") from error

    runtime = Runtime.detect(device)
    runtime.tune_process()
    found = scan(root, inventory.images, open_pretrained(str(backbone), image_size, runtime), cache)
    inventory.settle(found)
    if not found.readable:
        path, reason = next(iter(found.unreadable.items()))
        raise ReliaMatchError(f"No image in {root} can be read. {path}: {reason}.")
    notes = _take_given(file, inventory, source, drop_folders=folder_labels is False)

    left_out, copies = _held_out(inventory), {paths[0]: paths for paths in inventory.duplicates}
    if left_out:
        notes.append(f"Not shown, as `fit` does not train on validation and test folders: {len(left_out):,} images.")
    left_out |= inventory.spare_copies
    rows = [row for row, path in enumerate(found.readable) if path not in left_out]
    pictures = [copies.get(found.readable[row], [found.readable[row]]) for row in rows]
    if source == "folder" and not inventory.unlabeled:
        notes.append("Every image has a label from its folder. If the folders are no classes, pass --no-folder-labels.")
    for title, lines in inventory.findings().items():
        if title not in ("Notes", "Duplicates, counted once"):
            notes.append(f"{title}: {len(lines):,}, such as {lines[0]}. `reliamatch check` lists them.")

    words = ["reliamatch", "fit", _argument(root), "--labels", _argument(file.path)]
    words += ["--no-folder-labels"] if folder_labels is False else []
    words += [f"--exclude={pattern}" for pattern in ([exclude] if isinstance(exclude, str) else exclude)]
    words += [] if backbone == BACKBONE else [f"--backbone={backbone}"]
    words += [f"--image-size={image_size}"] if image_size else []
    words += [f"--cache={cache}"] if cache else []
    command = (subprocess.list2cmdline if os.name == "nt" else shlex.join)([*words, "--out", "result"])
    notes = list(map(printable, notes))
    return Collection(root.absolute(), pictures, found.vectors[rows], file, found.reading, printable(command), notes)


def _argument(path: Path) -> str:
    """The path from the working folder if it lies there, in a form that no command takes for an option."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f".{os.sep}{text}" if text.startswith("-") else text


def _folders_are_no_classes(inventory: Inventory, earlier: Entries) -> bool:
    """One folder around all the images is no class. Nor are folders whose images were labeled here from nothing."""
    foldered = inventory.labels | inventory.held_out
    if len(foldered) == len(inventory.images) and len(set(foldered.values())) == 1:
        return True
    sources = {entry.source for path in foldered if (entry := earlier.get(path_cell(path)))}
    return bool(sources & {"chosen", "random"}) and "folder" not in sources


def _take_given(file: LabelFile, inventory: Inventory, source: str, drop_folders: bool) -> list[str]:
    """Copy the given labels, without replacing any that the user has changed in the file. Returns notes for the user.

    The source of a table's label repeats that label, which shows whether it has been changed since.
    """
    differing, cells = [], {path: path_cell(path) for path in inventory.images}
    with file.editing() as entries:
        spelling = {fold(entry.label): entry.label for entry in entries.values()}
        paths = {cell: path for path, cell in cells.items()}
        for cell, entry in list(entries.items()):  # a folder's label goes once the image has left that folder
            if _from_folder(entry, paths.get(cell, cell)) and (drop_folders or cell not in paths):
                del entries[cell]
        for path, given in (inventory.labels | inventory.held_out).items():
            entry, label = entries.get(cells[path], Entry("", "")), spelling.get(fold(given), printable(tidy(given)))
            # A label that is also the name of the image's folder may be only that, and no correction by the table.
            untouched = _from_folder(entry, path) or (entry.source == f"table:{entry.label}" and not _in(path, label))
            if not entry.label or (source == "table" and untouched and entry.label != label):
                entries[cells[path]] = Entry(label, f"table:{label}" if source == "table" else source, entry.others)
            elif source == "table" and entry.label != label:
                differing.append(path)
    notes = [f"The label in {file.path.name} is kept over that of the table: {some(differing)}."] if differing else []
    if strays := sorted(entries.keys() - paths.keys()):
        notes.append(f"Rows of {file.path.name} that name none of these images: {len(strays):,}, such as {strays[0]}.")
    return notes


def _from_folder(entry: Entry, path: str) -> bool:
    return entry.source == "folder" and _in(path, entry.label)


def _in(path: str, folder: str) -> bool:
    return fold(folder) in map(fold, path.split("/"))


def _held_out(inventory: Inventory) -> set[str]:
    """The images that `fit` would only score, if they had a label. None, if there are no others."""
    folders = {path[: end + 1] for path in inventory.images for end, letter in enumerate(path) if letter == "/"}
    layout = Layout(["", *sorted(folders)])
    held = {path for path in inventory.images if layout.place(path).split in ("val", "test")}
    held -= inventory.labels.keys() | inventory.unreadable.keys()
    return held if len(held) + len(inventory.unreadable) < len(inventory.images) else set()
