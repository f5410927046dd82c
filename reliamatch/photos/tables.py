"""Which columns of a table hold the files and the labels, and which label each row gives."""

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.pictures import SUFFIXES
from reliamatch.photos.sheets import OPEN_QUOTE, WORKBOOKS, Cells, frame_sheets, is_delimited, read_sheets

VIEW_COLUMNS = ["path", "label", "source", "format"]  # of the labeling view's file, where every label is a class
HEADER_ROWS = 50  # how far down the header may be
# Headers as `bare` gives them. A later pattern counts only if those before it find nothing.
FILE = (
    r"(image|img|photo|picture)?(file)?(name|path)(?<!^name)s?|(file|image|img|photo|picture)s?|fname",
    r"(image|img|photo|file)?(id|url)|name|relativepath",
)
LABEL = (
    r"(label|class|category)(name)?|labels|classes|categories",
    r"(label|class|category)id|choices?|target|tags?|species|breed|type|annotation|diagnosis",
)
FOLDER = r"relativepath", r"(sub)?(folder|dir|directory)(name|path)?"
FINER = r"species|breed|diagnosis|sub(class|category)"  # beside these, `class` may be a coarser rank
CORRECTIONS = r".*(label|class|correct|true|truth|actual).*"  # a column that a user adds to predictions.csv
PROBABILITY = "probability: "  # before a class, in the header of a column of ours
VOUCHED = {"given", "confirmed", "corrected"}  # the statuses in predictions.csv that make a label the user's
TICKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
FORMULA = re.compile(r"'*(?![+-]?[\d.]+$)[=+\-@\t\r]")  # what a spreadsheet would evaluate
NO_LABEL = {"unlabeled", "unlabelled", "#n/a", "#ref!", "#value!", "#name?"}  # with what a failed lookup leaves
MAYBE_MISSING = {"na", "n/a", "<na>", "nan", "none", "null", "-1", "?", "-"}


class LabelRow(NamedTuple):
    number: int
    file: str
    label: str  # empty if the image is unlabeled
    folder: str = ""
    guess: str = ""  # in predictions.csv, a class that is no label
    group: str = ""


class LabelTable(NamedTuple):
    rows: list[LabelRow]  # a row with several labels is here once for each
    notes: list[str]  # the first names the columns that were used
    path: Path | None


@dataclass
class Columns:
    """Positions in `header`. More than one for the file or the label is a question for the user."""

    header: list[str]
    file: list[int]
    label: list[int]
    one_hot: list[int] = field(default_factory=list)
    group: int | None = None

    def named(self, name: str) -> int | None:
        return next(iter(_find(self.header, [name])), None)

    @property
    def folder(self) -> int | None:
        found = _find(self.header, FOLDER)
        return found[0] if len(found) == 1 and found not in (self.file, self.label) else None

    @property
    def of_predictions(self) -> bool:
        present = set(map(bare, self.header))
        return "label" in present and ("rejectedby" in present or {"path", "confidence", "status"} <= present)

    def __str__(self) -> str:
        if not self.header:
            return f"Files are from column {self.file[0] + 1} and labels from column {self.label[0] + 1}"
        files = " and ".join(repr(self.header[column]) for column in [self.folder, *self.file] if column is not None)
        labels = ", ".join(repr(self.header[column]) for column in (self.one_hot or self.label)[:20])
        return f"Files are from {files} and labels from {'the 0 or 1 in ' if self.one_hot else ''}{labels}"


def bare(text: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def read_table(
    source: Any,
    file_column: str | None = None,
    label_column: str | None = None,
    unlabeled: str | None = None,
    group_column: str | None = None,
) -> LabelTable:
    """Every row of a file or a DataFrame that names an image or a label, as text."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    where, found, likely_headers = str(path or "the DataFrame"), {}, list[list[str]]([[]])
    for name, sheet in (read_sheets(path) if path else frame_sheets(source)).items():
        filled = (row for row in sheet if any(row[1]))
        top = list(islice(filled, HEADER_ROWS))
        if header := _find_header(top, file_column, label_column):
            found[name] = header[1], chain(top[header[0] :], filled)
        likely_headers += ([cell for cell in cells if cell] for _, cells in top)
    if not found:
        seen = ", ".join(repr(cell[:40]) for cell in max(likely_headers, key=len)[:12])
        advice = "Name them with --file-column and --label-column."
        raise ReliaMatchError(
            f"Found no file and label columns in {where} among {seen}. {advice}" if seen else f"{where} is empty."
        )
    if len(found) > 1 and path and path.suffix.lower() in WORKBOOKS:
        raise ReliaMatchError(f"{where} has labels on several sheets ({', '.join(found)}). Save one as CSV.")

    columns, body = next(iter(found.values()))
    for kind, rivals in ("file", columns.file), ("label", columns.label):
        if len(rivals) > 1:
            names = " and ".join(repr(columns.header[column]) for column in rivals)
            raise ReliaMatchError(f"In {where}, {names} could each be the {kind} column. Choose with --{kind}-column.")
    if group_column:
        columns.group = next(iter(_chosen(columns.header, group_column)), None)
        if columns.group is None:
            seen = ", ".join(repr(cell[:40]) for cell in columns.header[:12]) or "no header"
            raise ReliaMatchError(f"{where} has no group column {group_column!r}. It has {seen}.")
    rows = _rows(where, columns, body, delimited=path is not None and is_delimited(path))
    if unlabeled is None and columns.header[:4] != VIEW_COLUMNS:
        _ask_about_missing(where, rows)
    rows = [row._replace(label="") if row.label == unlabeled else row for row in rows]
    notes = [f"{columns}, in {path.name if path else where}."]
    if columns.of_predictions:
        counted = "given or corrected" if columns.named("predicted") is not None else "given"
        notes.append(
            f"These are predictions, so only the {sum(bool(row.label) for row in rows):,} {counted} labels count. "
            "To make any other row count, set its status to 'given'."
        )
    return LabelTable(rows, notes, path)


def _find(header: list[str], patterns: Iterable[str]) -> list[int]:
    names = [bare(cell) for cell in header]
    hits = ([column for column, name in enumerate(names) if re.fullmatch(pattern, name)] for pattern in patterns)
    return next(filter(None, hits), [])


def _chosen(header: list[str], name: str) -> list[int]:
    exact = [column for column, cell in enumerate(header) if cell == name]
    return exact or [column for column, cell in enumerate(header) if cell.casefold() == name.strip().casefold()]


def _find_header(top: list[Cells], file_column: str | None, label_column: str | None) -> tuple[int, Columns] | None:
    """Where the data starts, and the columns that could hold the files and the labels."""
    for start, (_, header) in enumerate(top, start=1):
        if files := _chosen(header, file_column) if file_column else _find(header, FILE):
            columns = Columns(header, files, _chosen(header, label_column) if label_column else [])
            if not label_column:
                _guess_labels(columns, [cells for _, cells in top[start:]])
            if columns.label or columns.one_hot:
                return start, columns
    if top and not (file_column or label_column) and max(len(cells) for _, cells in top) == 2:  # these need no header
        files = [column for column, cell in enumerate(top[0][1]) if cell.lower().endswith(tuple(SUFFIXES))]
        if len(files) == 1:
            return 0, Columns([], files, [1 - files[0]])
    return None


def _guess_labels(columns: Columns, below: list[list[str]]) -> None:
    header = ["" if column in columns.file else cell for column, cell in enumerate(columns.header)]
    if columns.of_predictions:
        columns.label = _find(["" if cell.startswith(PROBABILITY) else cell for cell in header], [CORRECTIONS])
        return
    questions = [column for column, cell in enumerate(header) if cell.startswith("label: ")]  # Label Studio's
    columns.label = questions or _find(header, LABEL)
    if _find(header, ["class(name|es)?|category(name)?|categories"]):
        columns.label = sorted({*columns.label, *_find(header, [FINER])})

    values = {column: {_cell(cells, column).lower() for cells in below} for column, name in enumerate(header) if name}
    ticked = [column for column, seen in values.items() if seen <= TICKS.keys() and seen - {""}]
    if len(ticked) > 1 and set(columns.label) <= set(ticked) and not _find(header, LABEL[:1]):
        ticks = [sum(TICKS[_cell(cells, column).lower()] for column in ticked) for cells in below]
        if not columns.label or set(ticks) == {1}:  # a class may be called `tag`, but `target` may be the label
            columns.label, columns.one_hot = [], ticked


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _rows(where: str, columns: Columns, body: Iterable[Cells], delimited: bool) -> list[LabelRow]:
    rows, width, folder = [], len(columns.header) or 2, columns.folder
    ours = [columns.named(name) for name in ("label", "predicted", "status")] if columns.of_predictions else None
    for number, cells in body:
        file, text = _cell(cells, columns.file[0]), _cell(cells, next(iter(columns.label), None))
        if delimited and columns.label == [width - 1] and any(cells[width:]):
            raise ReliaMatchError(f"{where}, row {number}, has more cells than columns. Put its label in quotes.")
        if delimited and (cells == OPEN_QUOTE or (not ours and re.search("[\r\n]", file + text))):
            raise ReliaMatchError(f"{where}, row {number}: a cell spans several lines. Is a quotation mark left open?")
        if cells == columns.header:
            continue
        guess = ""
        if ours and not (text and columns.label != ours[:1]):  # unless a column of the user's own corrects this row
            label, predicted, status = (_cell(cells, column) for column in ours)
            changed = label != predicted if ours[1] is not None else not status
            text, guess = (label, "") if changed or status.lower() in VOUCHED else ("", _unmarked(label))
        if columns.one_hot:
            if odd := [cell for column in columns.one_hot if (cell := _cell(cells, column)).lower() not in TICKS]:
                raise ReliaMatchError(f"{where}, row {number}, has {odd[0]!r} in a column of 0 and 1.")
            labels = [columns.header[column] for column in columns.one_hot if TICKS[_cell(cells, column).lower()]]
        else:
            labels = _listed(_unmarked(text))
        labels = [label for label in labels if label and label.lower() not in NO_LABEL]
        if file or labels:
            group = _cell(cells, columns.group)
            rows += [LabelRow(number, file, label, _cell(cells, folder), guess, group) for label in labels or [""]]
    return rows


def _unmarked(text: str) -> str:
    """Without the apostrophe that keeps a name from being a formula in the files that we write."""
    return text.removeprefix("'") if FORMULA.match(text) else text


def _listed(text: str) -> list[str]:
    """The labels in a cell such as `cat`, `["cat"]`, `[]` or `{"choices": ["cat", "dog"]}`."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(text) if '"' in text[:3] else ast.literal_eval(text)
            value = value.get("choices") if isinstance(value, dict) else value
            if isinstance(value, list) and all(isinstance(label, str | int) for label in value):
                return list(dict.fromkeys(str(label).strip() for label in value))
    return [text]


def _ask_about_missing(where: str, rows: list[LabelRow]) -> None:
    """`NA` is a class like any other, unless most rows have it."""
    for label, count in Counter(row.label for row in rows).most_common(1):
        if label.lower() in MAYBE_MISSING and 2 * count > len(rows) > 2:
            raise ReliaMatchError(
                f"In {where}, {count:,} of {len(rows):,} rows have the label {label!r}. "
                f'If that means no label, pass --unlabeled="{label}". If it is a class, pass --unlabeled="".'
            )
