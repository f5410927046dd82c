"""What a folder and its labels hold, and everything about them that the user should know before training."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.folders import fold, folder_class, folder_labels, list_folder, table_labels, tidy
from reliamatch.photos.scanning import Scan
from reliamatch.photos.tables import read_table

MAX_CLASSES = 1000


@dataclass(repr=False)
class Inventory:
    """`print` it for a summary. Paths are relative to `root`."""

    root: Path
    images: list[str]
    labels: dict[str, str] = field(default_factory=dict)  # path: class. After `settle`, only what training can use
    unreadable: dict[str, str] = field(default_factory=dict)  # path: reason
    unmatched: list[str] = field(default_factory=list)  # rows of the table
    duplicates: list[list[str]] = field(default_factory=list)  # each list is one picture
    conflicts: dict[str, list[str]] = field(default_factory=dict)  # path: the classes that its picture was given
    notes: list[str] = field(default_factory=list)
    named: set[str] = field(default_factory=set)  # every class that a folder or a row names

    @classmethod
    def of(
        cls, photos: str | Path, table: str | Path | None, file_column: str | None, label_column: str | None
    ) -> Self:
        """From names alone, so that a mistake in the arguments shows before any image is read."""
        if table is None and (file_column or label_column):
            raise ReliaMatchError("--file-column and --label-column need a table: pass it with --labels.")
        root = Path(photos).expanduser()
        rows = None if table is None else read_table(Path(table).expanduser(), file_column, label_column)
        listing = list_folder(root)
        self = cls(root, listing.images, unreadable=listing.closed)
        if rows is None:
            pairs = folder_labels(root, listing.images)
            names = [name for folder in listing.folders if (name := folder_class(folder))]
        else:
            pairs, unmatched = table_labels(rows, listing.images)
            self.unmatched = [f"row {row.number}: {row.file or '(no file)'}: {reason}" for row, reason in unmatched]
            names = [row.label for row in rows if row.label]
        spelling = self._one_spelling([label for _, label in pairs] + names)
        self.named = set(spelling.values())
        given = defaultdict(set)
        for path, label in pairs:
            given[path].add(spelling[label])
        for path, classes in given.items():
            self._give([path], classes)
        if listing.others:
            kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in listing.others.most_common(8))
            self.notes.append(f"Ignored, as they are not images: {kinds}.")
        return self

    def _one_spelling(self, labels: list[str]) -> dict[str, str]:
        """Spellings of one class all become the most frequent of them."""
        groups = defaultdict(list)
        for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
            groups[fold(label)].append(label)
        for group in groups.values():
            if len(group) > 1:
                self.notes.append(f"{', '.join(map(repr, group))} are read as one class, {tidy(group[0])!r}.")
        return {label: tidy(group[0]) for group in groups.values() for label in group}

    def _give(self, paths: list[str], classes: set[str]) -> None:
        for path in paths:
            if len(classes) > 1:
                self.labels.pop(path, None)
                self.conflicts[path] = sorted(classes)
            elif classes:
                (self.labels[path],) = classes

    def settle(self, scan: Scan) -> None:
        """Take in what reading the images showed. Copies of a picture share their label, or lose it if they differ."""
        self.unreadable |= scan.unreadable
        self.labels = {path: label for path, label in self.labels.items() if path not in self.unreadable}
        copies = defaultdict(list)
        for path, pixels in zip(scan.readable, scan.pixels, strict=True):
            copies[pixels].append(path)
        self.duplicates = [paths for paths in copies.values() if len(paths) > 1]
        for paths in self.duplicates:
            classes = {self.labels[path] for path in paths if path in self.labels}
            self._give(paths, classes.union(*(self.conflicts.get(path, ()) for path in paths)))
        counts = self.counts
        if empty := self.named - set(counts):
            self.notes.append(f"Left out, as they have no usable labeled image: {_some(in_order(empty))}.")
        if lone := [name for name, count in counts.items() if count == 1]:
            self.notes.append(f"Trained, but not tested, as they have only one labeled image: {_some(lone)}.")

    @property
    def spare_copies(self) -> set[str]:
        """All but the first file of each picture. They count once in training, and are never held out apart."""
        return {path for paths in self.duplicates for path in paths[1:]}

    @property
    def counts(self) -> dict[str, int]:
        """Different labeled pictures in each class. The order of the names is the model's."""
        spare = self.spare_copies
        counts = Counter(label for path, label in self.labels.items() if path not in spare)
        return {name: counts[name] for name in in_order(counts)}

    @property
    def unlabeled(self) -> int:
        """Different readable pictures without a label."""
        return len(set(self.images).difference(self.labels, self.unreadable, self.spare_copies))

    def require_classes(self) -> None:
        """Stop unless these labels can train a model."""
        classes = in_order(set(self.labels.values()))
        if len(classes) > MAX_CLASSES:
            raise ReliaMatchError(f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
        if len(classes) < 2:
            advice = "Put them in a subfolder for each class, or pass a table with --labels."
            for title, lines in self.findings().items():
                if title != "Notes":
                    advice = f"{title}: {len(lines):,}, such as {lines[0]}."
                    break
            found = f"only {classes[0]!r} has" if classes else "none has"
            raise ReliaMatchError(f"Training needs labeled images of two classes, and {found} any. {advice}")

    def findings(self) -> dict[str, list[str]]:
        found = {
            "Table rows that match no single image": self.unmatched,
            "Unreadable files, skipped": [f"{path}: {reason}" for path, reason in self.unreadable.items()],
            "Conflicting labels, set aside": [
                f"{path}: {' or '.join(names)}" for path, names in self.conflicts.items()
            ],
            "Duplicates, counted once": [" = ".join(paths) for paths in self.duplicates],
            "Notes": self.notes,
        }
        return {title: lines for title, lines in found.items() if lines}

    def summary(self, most: int | None = 20) -> str:
        """Class counts and findings, with at most `most` lines of each kind."""
        counts = self.counts
        labeled = f"{sum(counts.values()):,} labeled in {len(counts):,} classes"
        lines = [f"{len(self.images):,} images: {labeled}, {self.unlabeled:,} unlabeled"]
        sections = {"Labels by class": [f"{name}: {count:,}" for name, count in counts.items()]} if counts else {}
        for title, entries in (sections | self.findings()).items():
            lines += ["", f"{title} ({len(entries):,})", *(f"  {entry}" for entry in entries[:most])]
            if most is not None and len(entries) > most:
                lines.append(f"  and {len(entries) - most:,} more: `reliamatch check --all` lists them")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return self.summary()


def printable(text: str) -> str:
    """File names can hold control characters and bytes that are not text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def in_order(names: Iterable[str]) -> list[str]:
    """Alphabetical, with 2 before 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.lower()), name))


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
