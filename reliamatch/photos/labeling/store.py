"""The CSV file of labels. It is the only state: each change reads it, and replaces it whole, under a lock."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd

from reliamatch.engine.storage import check_format, format_stamp, locked, write_atomically
from reliamatch.errors import ReliaMatchError
from reliamatch.photos.folders import tidy
from reliamatch.photos.inventory import printable
from reliamatch.photos.tables import FORMULA, VIEW_COLUMNS, read_table

FORMAT = "reliamatch-labels", 1
MAX_NAME = 100


class Entry(NamedTuple):
    label: str  # empty for an image that was skipped
    source: str  # folder, table:LABEL, chosen, random or skipped
    others: tuple[str, ...] = ()  # the cells of columns that the user has added


Entries = dict[str, Entry]  # by `path_cell`


def path_cell(path: str) -> str:
    """A path as one line of UTF-8 that a spreadsheet leaves alone, and that `fit` matches to the same file."""
    if printable(path) != path:
        path = quote(path, errors="surrogateescape")
    return f"./{path}" if FORMULA.match(path) or path[0].isspace() else path


def label_cell(label: str) -> str:
    return f"'{printable(label)}" if FORMULA.match(label) else printable(label)


def class_name(text: str) -> str:
    """What the user typed, tidied. Stops if `fit` would read anything else from a table."""
    name = tidy(text)
    if not 0 < len(name) <= MAX_NAME or printable(name) != name:
        raise ReliaMatchError(f"A class needs a name of 1 to {MAX_NAME} printable characters.")
    (row, *more) = read_table(pd.DataFrame({"path": ["a.jpg"], "label": [label_cell(name)]}), unlabeled="").rows
    if more or row.label != name:
        raise ReliaMatchError(
            f"In a table, {name!r} means {'a list' if row.label else 'no label'}. Choose another name."
        )
    return name


def is_label_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _delimiter(file.read(200).decode("utf-8-sig", "replace")) is not None
    except OSError:
        return False


def _delimiter(text: str) -> str | None:
    """A spreadsheet may have saved the file with its own."""
    header = re.match(r'"?path"?([,;\t])"?label"?\1"?source"?\1"?format\b', text)
    return header[1] if header else None


class LabelFile:
    """Rows about images that are not in the folder, and columns that the user has added, are kept as they are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content, self._header, self._entries = b"", VIEW_COLUMNS, Entries()

    def read(self) -> Entries:
        """What the file holds now. The same object comes back until that changes, so do not modify it."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return self._entries  # if it was moved away while we ran, the next change writes everything again
        except OSError as error:
            raise ReliaMatchError(f"Could not read {self.path}: {error.strerror}.") from error
        if content and content != self._content:
            self._header, self._entries = self._parse(content)
            self._content = content
        return self._entries

    @contextmanager
    def editing(self) -> Iterator[Entries]:
        """The entries to change. They are on disk when the block ends, or not at all if it raises."""
        path = self.path.resolve()
        with locked(path.with_name(f".{path.name}.lock")):
            entries = dict(self.read())
            yield entries
            if entries != self._entries or not path.exists():
                text, stamp = io.StringIO(), format_stamp(*FORMAT)
                rows = (
                    [cell, label_cell(label), source, stamp, *rest] for cell, (label, source, rest) in entries.items()
                )
                csv.writer(text).writerows([self._header, *rows])
                write_atomically(path, content := text.getvalue().encode())
                self._content, self._entries = content, entries

    def _parse(self, content: bytes) -> tuple[list[str], Entries]:
        if not (delimiter := _delimiter(content[:200].decode("utf-8-sig", "replace"))):
            raise ReliaMatchError(
                f"{self.path} was not written by `reliamatch label`. To start from it, pass it as --labels, "
                "and choose another --out."
            )
        try:
            lines = io.StringIO(content.decode("utf-8-sig"), newline="")
            header, *rows = csv.reader(lines, delimiter=delimiter, strict=True)
        except (UnicodeDecodeError, csv.Error) as error:
            raise ReliaMatchError(f"{self.path} is no longer a UTF-8 CSV file ({error}). Save it as one.") from error
        entries, stamps = Entries(), set()
        for number, row in enumerate(rows, start=2):
            if any(row):
                cell, label, source, stamp, *others = row + [""] * (len(VIEW_COLUMNS) - len(row))
                entry = Entry(tidy(label.removeprefix("'") if FORMULA.match(label) else label), source, tuple(others))
                if entries.setdefault(cell, entry) != entry:
                    raise ReliaMatchError(f"{self.path}, row {number}, repeats {cell!r}. Keep one of its rows.")
                stamps.add(stamp)
        for stamp in stamps - {""}:
            check_format(self.path, stamp, *FORMAT)
        return header, entries
