"""Any source of labels as rows of text: spreadsheets as they are saved, lists, records and DataFrames."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from reliamatch.errors import ReliaMatchError
from reliamatch.photos import exports
from reliamatch.photos.pictures import SUFFIXES

MAX_MEGABYTES, MAX_UNPACKED_MEGABYTES = 100, 500
WORKBOOKS = ".xlsx", ".xlsm"
OPEN_QUOTE = ["\n"]  # stands for a row that never ends. Real cells are stripped, so none equals it
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:\s+|$)(.*)", re.IGNORECASE)

Cells = tuple[int, list[str]]  # a row's number, and its cells
Sheets = dict[str, Iterable[Cells]]


def is_delimited(path: Path) -> bool:
    return path.suffix.lower() not in (*WORKBOOKS, *exports.READERS)


def read_sheets(path: Path) -> Sheets:
    """A workbook's sheets, the one sheet of an export, or one text split in each of the usual ways."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_MEGABYTES * 10**6:
            raise ReliaMatchError(f"{path} is larger than the limit of {MAX_MEGABYTES} MB for a label table.")
        if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".parquet"):
            raise ReliaMatchError(f"{path.suffix} tables are not read. Save {path.name} as .xlsx or as CSV UTF-8.")
        if suffix == ".zip":
            raise ReliaMatchError(f"{path} is an archive. Unpack it, and pass the table that it holds.")
        if suffix in WORKBOOKS:
            return _read_workbook(path)
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ReliaMatchError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    except OSError as error:
        raise ReliaMatchError(f"Could not read {path}: {error.strerror}.") from error
    if suffix in exports.READERS:
        records = exports.read_records(path, text)
        header = list(dict.fromkeys(key for record in records for key in record))
        return {"": _numbered(header, ([record.get(key) for key in header] for record in records))}
    return {delimiter: _split(text, delimiter) for delimiter in "\t;,|"} | {" ": _split_list(text)}


def frame_sheets(frame: Any) -> Sheets:
    """A DataFrame or a Series. An index of names counts as a column."""
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.rename_axis("file").to_frame("label")
    if not isinstance(frame, pd.DataFrame):
        raise ReliaMatchError(f"The labels must be a table's path or a DataFrame, not a {type(frame).__name__}.")
    if not pd.api.types.is_numeric_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return {"": _numbered(list(frame.columns), cells.itertuples(index=False))}


def _numbered(header: list[Any], rows: Iterable[Iterable[Any]]) -> list[Cells]:
    return [(number, [_as_text(value) for value in row]) for number, row in enumerate([header, *rows])]


def _as_text(value: Any) -> str:
    if hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and (value.is_integer() or value != value):
        return str(int(value)) if value == value else ""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, default=str)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()


def _split(text: str, delimiter: str) -> Iterator[Cells]:
    reader = csv.reader(io.StringIO(text + "\n\n", newline=""), delimiter=delimiter, skipinitialspace=True)
    missing = "NA" if text.startswith('"') and '"NA"' not in text else None  # R quotes all text, and leaves NA bare
    number = 1
    try:
        for cells in reader:
            yield number, ["" if cell == missing else cell.strip() for cell in cells]
            last, number = number, reader.line_num + 1
        if cells:  # the blank line that we added was swallowed
            yield last, OPEN_QUOTE
    except csv.Error:  # a cell of over 128 KiB
        yield number, OPEN_QUOTE


def _split_list(text: str) -> Iterator[Cells]:
    """Lines such as `my cat.jpg tabby cat`. Several numbers after a name are several columns."""
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if listed := LISTED.fullmatch(line):
            file, rest = listed.groups()
            yield number, [file, *(rest.split() if re.fullmatch(r"[-\d.\s]+", rest) else [rest])]
        elif not re.search("[,;|]", line):
            yield number, line.split()


def _read_workbook(path: Path) -> Sheets:
    import openpyxl

    def rows(sheet: Any) -> list[Cells]:
        sheet.reset_dimensions()  # some programs store wrong ones
        numbered = enumerate(([_as_shown(cell) for cell in row] for row in sheet.iter_rows()), start=1)
        return [row for row in numbered if any(row[1])]

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_MEGABYTES * 10**6:
                raise ReliaMatchError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_MEGABYTES} MB.")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return {sheet.title: rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise ReliaMatchError(f"{path} is not a readable Excel workbook ({error}).") from error


def _as_shown(cell: Any) -> str:
    text = _as_text(cell.value)
    padded = isinstance(cell.value, int | float) and set(cell.number_format) == {"0"}
    return text.zfill(len(cell.number_format)) if padded else text
