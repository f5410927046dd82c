"""Which files in a folder are images, and which of those look like by-products of the others."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.pictures import SUFFIXES

MAX_IMAGES = 1_000_000
RESULT_STAMP = "reliamatch.json"  # marks a folder that `fit` wrote
CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "system volume information"}
ARCHIVES = ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"
BY_PRODUCT = r"masks?|seg|segmentations?|gt|ground_?truth|labels?|annotations?|depth|overlays?|thumb(nail)?s?|previews?"


@dataclass
class Contents:
    """Paths are relative, with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    others: Counter[str] = field(default_factory=Counter)  # files in formats that are not read, by suffix
    closed: dict[str, str] = field(default_factory=dict)  # folders that could not be opened, and why
    excluded: Counter[str] = field(default_factory=Counter)  # how many files and folders each pattern left out


def list_folder(root: Path, exclude: str | Sequence[str] = ()) -> Contents:
    """A pattern in `exclude` leaves out each file or folder whose name or path it matches, whatever the case."""
    if root.is_file() and root.suffix.lower() in ARCHIVES:
        raise ReliaMatchError(f"{root} is an archive. Unpack it, and pass the folder.")
    if root.is_file() and root.suffix.lower() in SUFFIXES:
        return Contents(root.parent, [root.name], [""])
    if not root.is_dir():
        raise ReliaMatchError(
            f"{root} is not a folder{' or an image in a format that is read' if root.exists() else ''}."
        )
    patterns = {
        text: fold(text).replace("\\", "/").removeprefix("./").rstrip("/")
        for text in ([exclude] if isinstance(exclude, str) else exclude)
    }
    listing = Contents(root, excluded=Counter(dict.fromkeys(patterns, 0)))

    def excluded(*names: str) -> bool:
        hits = [text for text, pattern in patterns.items() if any(fnmatchcase(fold(name), pattern) for name in names)]
        listing.excluded.update(hits)
        return bool(hits)

    def visit(prefix: str, ancestors: set[Path]) -> None:
        folder = (root / prefix).resolve()
        if folder in ancestors or (prefix and (folder / RESULT_STAMP).exists()):  # a link that loops, or our own output
            return
        listing.folders.append(prefix)
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(".") or entry.name.lower() in CLUTTER or excluded(entry.name, prefix + entry.name):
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
        if listing.excluded.total():
            raise ReliaMatchError(f"--exclude leaves no image in {root}.")
        found = f", only {by_suffix(listing.others)}" if listing.others else ""
        advice = (
            "Unpack the archives."
            if listing.others.keys() & ARCHIVES
            else f"These are read: {' '.join(sorted(SUFFIXES))}."
        )
        raise ReliaMatchError(f"{root} holds no images that can be read{found}. {advice}")
    listing.images.sort()
    return listing


def by_products(images: list[str]) -> dict[str, list[str]]:
    """Patterns for `exclude`, each with the images that it fits and that are named after another image."""
    stems = defaultdict(list)
    for path in images:
        stems[path.rpartition("/")[2].rpartition(".")[0]].append(path)
    found = defaultdict[str, list[str]](list)
    marked, folder = re.compile(rf"(?i)(.+)([-_. ](?:{BY_PRODUCT}))"), re.compile(rf"(?i)(?:^|/)({BY_PRODUCT})/")
    for stem, paths in stems.items():
        if (mark := marked.fullmatch(stem)) and mark[1] in stems:
            found[f"*{mark[2]}.*"] += paths
        elif len(paths) > 1:
            jpegs = {path.rpartition(".")[0] for path in paths if path.lower().endswith((".jpg", ".jpeg"))}
            apart = {path: inside[1] for path in paths if (inside := folder.search(path))}
            for path in paths:
                if path in apart and len(apart) < len(paths):
                    found[apart[path]].append(path)
                elif path.rpartition(".")[0] in jpegs and not path.lower().endswith((".jpg", ".jpeg")):
                    found[f"*.{path.rpartition('.')[2]}"].append(path)
    return found


def by_suffix(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(8))


def some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")


def tidy(text: str) -> str:
    """Accents composed, and white space as single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def fold(text: str) -> str:
    """The same for all spellings that differ only in case, white space or the encoding of accents."""
    return tidy(text).lower()
