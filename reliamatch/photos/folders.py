"""Which files in a folder are images, which class its subfolders give them, and which file a table's row means."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.pictures import SUFFIXES
from reliamatch.photos.tables import POOL, Row

MAX_IMAGES = 1_000_000
RESULT_STAMP = "reliamatch.json"  # marks a folder that `fit` wrote
CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}
WRAPPERS = {"labeled", "labelled"}
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass
class Listing:
    """Paths are relative, with forward slashes."""

    images: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # files that are not images, by suffix
    closed: dict[str, str] = field(default_factory=dict)  # folders that could not be opened, and why


def list_folder(root: Path) -> Listing:
    if not root.is_dir():
        raise ReliaMatchError(f"{root} is not a folder.")
    listing = Listing()

    def visit(prefix: str, ancestors: set[Path]) -> None:
        folder = (root / prefix).resolve()
        if folder in ancestors or (prefix and (folder / RESULT_STAMP).exists()):  # a link that loops, or our own output
            return
        listing.folders.append(prefix)
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(".") or entry.name.lower() in CLUTTER:
                continue
            suffix = "." + entry.name.rpartition(".")[2].lower() if "." in entry.name else "no suffix"
            try:
                if entry.is_dir():
                    visit(f"{prefix}{entry.name}/", ancestors | {folder})
                elif suffix in SUFFIXES and (entry.is_file() or not Path(entry).exists()):  # broken links get listed
                    listing.images.append(prefix + entry.name)
                else:
                    listing.others[suffix] += 1
            except OSError as error:
                listing.closed[prefix + entry.name] = error.strerror or str(error)
            if len(listing.images) > MAX_IMAGES:
                raise ReliaMatchError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")

    try:
        visit("", set())
    except OSError as error:
        raise ReliaMatchError(f"Could not read {root}: {error.strerror}.") from error
    if not listing.images:
        raise ReliaMatchError(f"{root} holds no images. These are read: {' '.join(sorted(SUFFIXES))}.")
    listing.images.sort()
    return listing


def folder_class(path: str) -> str:
    """The first folder of a path, other than `labeled`. Empty for a loose file and in `unlabeled`."""
    folders = path.split("/")[:-1]
    names = [fold(folder).strip("_") for folder in folders]
    if POOL.intersection(names):
        return ""
    return next((folder for folder, name in zip(folders, names, strict=True) if name not in WRAPPERS), "")


def folder_labels(root: Path, images: list[str]) -> list[tuple[str, str]]:
    """(path, label) for each image in a class folder."""
    labels = [(path, label) for path in images if (label := folder_class(path))]
    names = {label for _, label in labels}
    if names and all(fold(name) in SPLITS for name in names):
        raise ReliaMatchError(
            f"The folders of {root} ({', '.join(sorted(names))}) are splits, not classes. "
            "Pass the folder that holds the class folders, or a table with --labels."
        )
    return labels


def tidy(text: str) -> str:
    """Accents composed, and white space as single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def fold(text: str) -> str:
    """The same for all spellings that differ only in case, white space or the encoding of accents."""
    return tidy(text).lower()


def table_labels(rows: list[Row], images: list[str]) -> tuple[list[tuple[str, str]], list[tuple[Row, str]]]:
    """(path, label) for each row that means exactly one image, and the other rows with the reason."""
    matcher = Matcher(images)
    found = [(row, matcher.find(row.file)) for row in rows]
    # Rows for a/1.jpg and b/1.jpg are about two images, even if only one 1.jpg is here.
    origins: dict[str, set[str]] = defaultdict(set)
    for row, paths in found:
        if len(paths) == 1:
            parts = fold(_slashed(row.file)).split("/")
            origins[paths[0]].add("/".join(parts[: -1 - paths[0].count("/")]))  # what it has above our folder

    labels, unmatched = [], []
    for row, paths in found:
        if len(paths) != 1:
            unmatched.append((row, f"fits {len(paths)} files, such as {paths[0]}" if paths else "no such image"))
        elif len(origins[paths[0]]) > 1 and _slashed(row.file) != paths[0]:
            unmatched.append((row, f"rows from several folders fit {paths[0]}"))
        elif row.label:
            labels.append((paths[0], row.label))
    return labels, unmatched


def _slashed(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


class Matcher:
    """Finds the images that a name could mean. A looser reading is tried only if the stricter ones find nothing."""

    def __init__(self, images: list[str]) -> None:
        self.exact = set(images)
        self.whole: dict[str, list[str]] = defaultdict(list)
        self.endings: dict[str, list[str]] = defaultdict(list)
        for path in images:
            for spelling in (key := self._key(path)), key.rpartition(".")[0]:  # with its suffix, and without
                whole, *endings = self._endings(spelling)
                self.whole[whole].append(path)
                for ending in endings:
                    self.endings[ending].append(path)

    @staticmethod
    def _key(name: str) -> str:
        return fold(_slashed(name)).replace(" ", "_")  # as uploads rename files

    @staticmethod
    def _endings(key: str) -> list[str]:
        parts = key.split("/")
        return ["/".join(parts[start:]) for start in range(len(parts))]

    def find(self, name: str) -> list[str]:
        if _slashed(name) in self.exact:
            return [_slashed(name)]
        url = unquote(name).rpartition("?d=")[2]  # Label Studio's links to local files
        upload = re.fullmatch(r"(?:.*/)?[0-9a-f]{8}-([^/]+)", url)  # and its uploads
        for key in map(self._key, [name, url, *(upload.groups() if upload else ())]):
            if paths := self.whole.get(key) or self.endings.get(key):
                return paths
            for ending in self._endings(key)[1:]:  # the table's paths begin above our folder
                if paths := self.whole.get(ending):
                    return paths
        return []
