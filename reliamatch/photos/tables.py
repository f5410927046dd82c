"""Label tables as spreadsheets save them, and CSV files that spreadsheets can safely open."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
import pandas as pd

from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError
from reliamatch.photos.pictures import SUFFIXES

MAX_MEGABYTES, MAX_UNPACKED_MEGABYTES = 100, 500
HEADER_ROWS = 50  # how far down the header may be
# Headers without case, spaces or punctuation. The second pattern of each counts only if the first finds nothing.
HEADERS = {
    "file": (r"(image|img|photo|picture)?(file)?(name|path)(?<!^name)s?|(file|image|img|photo|picture)s?|fname",
             r"(image|img|photo|file)?(id|url)|name"),
    "label": (r"(label|class|category)(name)?|labels|classes|categories",
              r"(label|class|category)id|choice|target|tag|species|breed|type|annotation|diagnosis"),
}  # fmt: skip
FORMULA = re.compile(r"'*(?![+-]?[\d.]+$)[=+\-@\t\r]")  # what a spreadsheet would evaluate
POOL = {"unlabeled", "unlabelled"}  # as a label or a folder
NO_LABEL = POOL | {"#n/a", "#ref!", "#value!", "#name?"}  # and what a failed lookup leaves in a cell
OPEN_QUOTE = ["\n"]  # stands for a row that never ends. Real cells are stripped, so none equals it

Cells = tuple[int, list[str]]  # a row's number, and its cells


class Row(NamedTuple):
    number: int
    file: str
    label: str  # empty if the image is unlabeled


def read_table(path: Path, file_column: str | None = None, label_column: str | None = None) -> list[Row]:
    """Every row that names a file or a label, as text."""
    wanted = {"file": file_column, "label": label_column}
    try:
        if path.stat().st_size > MAX_MEGABYTES * 10**6:
            raise ReliaMatchError(f"{path} is larger than the limit of {MAX_MEGABYTES} MB for a label table.")
        if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
            raise ReliaMatchError(f"{path.suffix} tables are not read. Save {path.name} as .xlsx or as CSV UTF-8.")
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _read_workbook(path, wanted)
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ReliaMatchError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    except OSError as error:
        raise ReliaMatchError(f"Could not read {path}: {error.strerror}.") from error
    readings = {delimiter: _split(text, delimiter) for delimiter in "\t;,|"}
    return next(iter(_tables(path, readings, wanted).values()))()


def _split(text: str, delimiter: str) -> Iterator[Cells]:
    reader = csv.reader(io.StringIO(text + "\n\n", newline=""), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            last, number = number, reader.line_num + 1
        if cells:  # the blank line that we added was swallowed
            yield last, OPEN_QUOTE
    except csv.Error:  # a cell of over 128 KiB
        yield number, OPEN_QUOTE


def _read_workbook(path: Path, wanted: dict[str, str | None]) -> list[Row]:
    def rows(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # some programs store wrong ones
        return enumerate(([_as_shown(cell) for cell in row] for row in sheet.iter_rows()), start=1)

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_MEGABYTES * 10**6:
                raise ReliaMatchError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_MEGABYTES} MB.")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = {sheet.title: rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
            tables = _tables(path, sheets, wanted)
            if len(tables) > 1:
                raise ReliaMatchError(f"{path} has labels on several sheets ({', '.join(tables)}). Save one as CSV.")
            return next(iter(tables.values()))()
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise ReliaMatchError(f"{path} is not a readable Excel workbook ({error}).") from error


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()


def _tables(
    path: Path, readings: dict[str, Iterator[Cells]], wanted: dict[str, str | None]
) -> dict[str, Callable[[], list[Row]]]:
    """Of several sheets, or of one text split in several ways, those that are label tables, each ready to be read."""
    tables: dict[str, Callable[[], list[Row]]] = {}
    likely_headers: list[list[str]] = [[]]
    for name, reading in readings.items():
        filled = (row for row in reading if any(row[1]))
        top = list(islice(filled, HEADER_ROWS))
        if found := _find_header(top, wanted):
            start, columns = found
            tables[name] = partial(_rows, path, top[start - 1][1] if start else [], columns, chain(top[start:], filled))
        likely_headers += ([cell for cell in cells if cell] for _, cells in top)
    if not tables:
        seen = ", ".join(repr(cell[:40]) for cell in max(likely_headers, key=len)[:12])
        if not seen:
            raise ReliaMatchError(f"{path} is empty.")
        raise ReliaMatchError(
            f"Found no file and label columns in {path} among {seen}. Name them with --file-column and --label-column."
        )
    return tables


def _find_header(top: list[Cells], wanted: dict[str, str | None]) -> tuple[int, dict[str, list[int]]] | None:
    """Where the data starts, and the columns that could hold the files and the labels."""
    for position, (_, cells) in enumerate(top):
        columns = {kind: _columns(cells, kind, name) for kind, name in wanted.items()}
        if not wanted["label"]:
            columns["label"] = [column for column in columns["label"] if column not in columns["file"]]
        if all(columns.values()):
            return position + 1, columns
    if top and not any(wanted.values()) and max(len(cells) for _, cells in top) == 2:  # two columns need no header
        files = [column for column, cell in enumerate(top[0][1]) if cell.lower().endswith(tuple(SUFFIXES))]
        if len(files) == 1:
            return 0, {"file": files, "label": [1 - files[0]]}
    return None


def _columns(cells: list[str], kind: str, name: str | None) -> list[int]:
    if name is not None:
        exact = [column for column, cell in enumerate(cells) if cell == name]
        return exact or [column for column, cell in enumerate(cells) if cell.casefold() == name.strip().casefold()]
    bare = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    first, second = ([i for i, cell in enumerate(bare) if re.fullmatch(pattern, cell)] for pattern in HEADERS[kind])
    return first or second


def _rows(path: Path, header: list[str], columns: dict[str, list[int]], body: Iterable[Cells]) -> list[Row]:
    for kind, found in columns.items():
        if len(found) > 1:
            names = " and ".join(repr(header[column]) for column in found)
            raise ReliaMatchError(f"In {path}, {names} could each be the {kind} column. Choose with --{kind}-column.")
    rows, is_text = [], path.suffix.lower() not in (".xlsx", ".xlsm")
    for number, cells in body:
        file, label = (cells[column] if column < len(cells) else "" for (column,) in columns.values())
        if is_text and columns["label"] == [(len(header) or 2) - 1] and any(cells[len(header) or 2 :]):
            raise ReliaMatchError(f"{path}, row {number}, has more cells than columns. Put its label in quotes.")
        if is_text and (cells == OPEN_QUOTE or "\n" in file + label or "\r" in file + label):
            raise ReliaMatchError(f"{path}, row {number}: a cell spans several lines. Is a quotation mark left open?")
        if cells != header and (file or label):
            label = label.removeprefix("'") if FORMULA.match(label) else label  # as `write_csv` marks text
            rows.append(Row(number, file, "" if label.lower() in NO_LABEL else label))
    return rows


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """A name that looks like a formula stays text: a path gets `./` in front, and a label an apostrophe."""
    marks = {"path": "./", "label": "'"}
    safe = {
        column: [mark + text if FORMULA.match(text) else text for text in table[column]]
        for column, mark in marks.items()
        if column in table
    }
    text = table.assign(**safe).to_csv(index=False, float_format="%.4f", lineterminator="\n")
    write_atomically(path, text.encode(errors="surrogateescape"))
