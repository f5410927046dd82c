"""What a folder and its labels hold, and everything about them that the user should know before training."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.folders import by_products, by_suffix, fold, list_folder, some, tidy
from reliamatch.photos.layout import Layout
from reliamatch.photos.matching import match_rows
from reliamatch.photos.scanning import Scan, scan
from reliamatch.photos.tables import read_table

EXPORTED = "_classes.csv", "metadata.jsonl", "metadata.csv"  # Roboflow's and Hugging Face's tables, beside the images
MAX_CLASSES = 1000


@dataclass(repr=False)
class Inventory:
    """`print` it for a summary. Paths are relative to `root`."""

    root: Path
    images: list[str]
    labels: dict[str, str] = field(default_factory=dict)  # path: class. After `settle`, only what training can use
    held_out: dict[str, str] = field(
        default_factory=dict
    )  # path: class, for images that are scored and never trained on
    splits: dict[str, str] = field(default_factory=dict)  # path: `val` or `test`, for each of those
    groups: dict[str, str] = field(default_factory=dict)  # path: the part, site or burst that it shows
    unreadable: dict[str, str] = field(default_factory=dict)  # path: reason
    unmatched: list[str] = field(default_factory=list)  # rows of the table
    duplicates: list[list[str]] = field(default_factory=list)  # each list is one picture
    conflicts: dict[str, list[str]] = field(default_factory=dict)  # path: the classes that its picture was given
    notes: list[str] = field(default_factory=list)
    columns: str = ""  # which of a table's were used
    named: set[str] = field(default_factory=set)  # every class that a folder or a row names

    @classmethod
    def of(
        cls,
        photos: str | Path,
        table: Any = None,
        file_column: str | None = None,
        label_column: str | None = None,
        unlabeled: str | None = None,
        folder_labels: bool | None = None,
        exclude: str | Sequence[str] = (),
        group_column: str | None = None,
        group_pattern: str | None = None,
    ) -> Self:
        """From names alone, so that a mistake in the arguments shows before any image is read."""
        listing = list_folder(Path(photos).expanduser(), exclude)
        self, layout = cls(listing.root, listing.images, unreadable=listing.closed), Layout(listing.folders)
        foldered = {path: label for path in self.images if (label := layout.place(path).label)}
        sources = [] if table is None else [table]
        if table is None and len(set(foldered.values())) < 2:
            beside = (self.root / folder / name for folder in ["", *layout.splits] for name in EXPORTED)
            sources = [path for path in beside if path.is_file()]
        if not sources and (file_column or label_column or unlabeled):
            raise ReliaMatchError("--file-column, --label-column and --unlabeled need a table: pass it with --labels.")
        if group_column and (group_pattern or not sources):
            raise ReliaMatchError("--group-column needs a table, passed with --labels, and no --group-pattern.")

        listed, names, guesses = list[tuple[str, str]](), list[str](), set[str]()
        for source in sources:
            read = read_table(source, file_column, label_column, unlabeled, group_column)
            matched, unmatched = match_rows(read, self.images, self.root)
            listed += matched
            if group_column:
                by_group = read._replace(rows=[row._replace(label=row.group) for row in read.rows])
                self.groups |= {path: name for path, name in match_rows(by_group, self.images, self.root)[0] if name}
            names += [row.label for row in read.rows if row.label]
            guesses |= {row.guess for row in read.rows}
            self.unmatched += [f"row {row.number}: {row.file or '(no file)'}: {reason}" for row, reason in unmatched]
            self.notes += read.notes
            self.columns = read.notes[0]
        self.notes += layout.notes
        pairs = [(path, label) for path, label in listed if label]
        if sources or folder_labels is False:
            pairs += self._beside_table(foldered, listed, [*names, *guesses], folder_labels)
        else:
            pairs, names = list(foldered.items()), [place.label for place in layout.places.values() if place.label]

        spelling = self._one_spelling([label for _, label in pairs] + names)
        self.named = set(spelling.values())
        given = defaultdict(set)
        for path, label in pairs:
            given[path].add(spelling[label])
        for path, classes in given.items():
            self._give([path], classes)
        self._hold_out(layout)
        if group_pattern:
            self.groups = _groups_by_pattern(self.images, group_pattern)
        if group_column or group_pattern:
            self._check_groups()

        for pattern, paths in by_products(self.images).items():
            self.notes.append(
                f"Named after other images, and perhaps their masks or previews: {len(paths):,}, such as {paths[0]}. "
                f'To leave them out, pass --exclude "{pattern}".'
            )
        self.notes += [f"Left out by {pattern!r}: {count:,}." for pattern, count in listing.excluded.items()]
        if listing.others:
            self.notes.append(f"Ignored, as they are in no image format that is read: {by_suffix(listing.others)}.")
        return self

    def _beside_table(
        self, foldered: dict[str, str], listed: list[tuple[str, str]], names: list[str], wanted: bool | None
    ) -> list[tuple[str, str]]:
        """The labels that folders add to a table's. Folders may be classes, or may be dates, sites or cameras."""
        classes, in_table = set(map(fold, names)), {path: label for path, label in listed if label}
        folders = set(foldered.values())
        if wanted is None:
            known = {name for name in folders if fold(name) in classes}
            entered = {foldered[path] for path in in_table if path in foldered} - known
            partly_listed = {foldered[path] for path in foldered.keys() - {path for path, _ in listed}}
            if entered & partly_listed if known else not entered and len(folders) > 1 and in_table:
                raise ReliaMatchError(
                    f"Are the folders {some(in_order(folders))} classes, beside those of the table? Pass "
                    "--folder-labels if all are, or --no-folder-labels if none is. No folder inside `unlabeled` is."
                )
            counted = folders - entered if known else set()
        else:
            counted = folders if wanted else set()
        added = [(path, name) for path, name in foldered.items() if name in counted and path not in in_table]
        if added:
            self.notes.append(f"Class folders label {len(added):,} more images. --no-folder-labels leaves them out.")
        overruled = [path for path in in_table if foldered.get(path) in counted]
        if changed := [path for path in overruled if fold(foldered[path]) != fold(in_table[path])]:
            self.notes.append(f"The table's label replaces that of the folder: {some(changed)}.")
        unused = {name for path, name in foldered.items() if name not in counted and path not in in_table}
        if unused and wanted is None:
            self.notes.append(f"Not read as classes without --folder-labels: the folders {some(in_order(unused))}.")
        return added

    def _hold_out(self, layout: Layout) -> None:
        splits = {path: split for path in self.labels if (split := layout.place(path).split) in ("val", "test")}
        if splits and len(splits) == len(self.labels):
            self.notes.append("Only validation or test images have labels, so those are trained on.")
        else:
            self.splits, self.held_out = splits, {path: self.labels.pop(path) for path in splits}

    def _check_groups(self) -> None:
        loose = [path for path in self.labels if path not in self.groups]
        if loose and len(loose) == len(self.labels):
            raise ReliaMatchError(f"No labeled image has a group. The first of them is {printable(loose[0])}.")
        if loose:
            self.notes.append(f"In no group, so each is a group of its own: {some(loose)}.")
        trained = {self.groups[path] for path in self.labels if path in self.groups}
        if shared := trained.intersection(self.groups.get(path) for path in self.held_out):
            self.notes.append(f"Both trained on and held out, which flatters the score: groups {some(sorted(shared))}.")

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

    def settle(self, found: Scan) -> None:
        """Take in what reading the images showed. Copies of a picture share their label, or lose it if they differ."""
        self.unreadable |= found.unreadable
        trained = self.labels.keys() - self.unreadable.keys()
        self.labels = {
            path: label for path, label in (self.labels | self.held_out).items() if path not in self.unreadable
        }
        copies = defaultdict(list)
        for path, pixels in zip(found.readable, found.pixels, strict=True):
            copies[pixels].append(path)
        self.duplicates = [paths for paths in copies.values() if len(paths) > 1]
        leaked = []
        for paths in self.duplicates:
            classes = {self.labels[path] for path in paths if path in self.labels}
            self._give(paths, classes.union(*(self.conflicts.get(path, ()) for path in paths)))
            if held := [path for path in paths if path in self.splits]:  # a picture is on one side, with all its copies
                if trained.isdisjoint(paths):
                    self.splits |= dict.fromkeys(paths, self.splits[held[0]])
                else:
                    leaked += held
        scored = (self.splits.keys() & self.labels.keys()).difference(leaked)
        self.splits = {path: split for path, split in self.splits.items() if path in scored}
        self.held_out = {path: self.labels.pop(path) for path in self.splits}
        if leaked:
            self.notes.append(f"Not scored, as they are copies of training images: {some(leaked)}.")
        for kind, (black, white) in found.reading.scales.items():
            self.notes.append(f"In deep pictures of {kind} values, {black:g} is read as black and {white:g} as white.")

        counts = self.counts
        if unknown := set(self.held_out.values()) - set(counts):
            self.notes.append(f"Held out but never trained on, so always scored as wrong: {some(in_order(unknown))}.")
        if empty := self.named - set(counts) - unknown:
            self.notes.append(f"Left out, as they have no usable labeled image: {some(in_order(empty))}.")
        if lone := [name for name, count in counts.items() if count == 1]:
            self.notes.append(f"Trained, but not tested, as they have only one labeled image: {some(lone)}.")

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
        return len(set(self.images).difference(self.labels, self.held_out, self.unreadable, self.spare_copies))

    def require_classes(self) -> None:
        """Stop unless these labels can train a model."""
        classes = in_order(set(self.labels.values()))
        if len(classes) > MAX_CLASSES:
            raise ReliaMatchError(f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
        if len(classes) < 2:
            advice = self.columns or "Put them in a subfolder for each class, or pass a table with --labels."
            advice += " `reliamatch label` helps you to label some."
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
        if self.held_out:
            lines[0] += f", {len(self.held_out.keys() - self.spare_copies):,} held out for scoring"
        sections = {"Labels by class": [f"{name}: {count:,}" for name, count in counts.items()]} if counts else {}
        for title, entries in (sections | self.findings()).items():
            lines += ["", f"{title} ({len(entries):,})", *(f"  {entry}" for entry in entries[:most])]
            if most is not None and len(entries) > most:
                lines.append(f"  and {len(entries) - most:,} more: `reliamatch check --all` lists them")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return self.summary()


def check(
    photos: str | Path,
    labels: Any = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    unlabeled: str | None = None,
    folder_labels: bool | None = None,
    exclude: str | Sequence[str] = (),
    cache: str | Path | None = None,
) -> Inventory:
    """Decode every image, and find class counts, unreadable files, unmatched rows and duplicates. Needs no backbone.

    `labels` is a table's path or a DataFrame, in which the text `unlabeled` stands for no label. `folder_labels` says
    whether subfolders are classes beside it. `exclude` has patterns for files and folders to leave out.
    """
    inventory = Inventory.of(photos, labels, file_column, label_column, unlabeled, folder_labels, exclude)
    inventory.settle(scan(inventory.root, inventory.images, None, cache))
    return inventory


def _groups_by_pattern(paths: list[str], pattern: str) -> dict[str, str]:
    """A path's group is what the pattern's brackets capture, or else all that it matches."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise ReliaMatchError(f"--group-pattern {pattern!r} is not a regular expression: {error}.") from error
    return {path: "/".join(found.groups("")) or found[0] for path in paths if (found := search(path))}


def printable(text: str) -> str:
    """File names can hold control characters and bytes that are not text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def in_order(names: Iterable[str]) -> list[str]:
    """Alphabetical, with 2 before 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.lower()), name))
