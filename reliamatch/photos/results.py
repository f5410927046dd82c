"""The RESULT folder. A stamp records each file that we wrote, so nothing else is ever replaced."""

import csv
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from reliamatch.engine.storage import check_format, format_stamp, set_aside, write_atomically
from reliamatch.errors import ReliaMatchError, WriteFailed
from reliamatch.photos.cache import with_cache
from reliamatch.photos.folders import RESULT_STAMP
from reliamatch.photos.pictures import Reading
from reliamatch.photos.tables import FORMULA

FORMAT = "reliamatch-result", 2  # version 1 has no `reading`
EXEMPLARS_FORMAT = "reliamatch-exemplars", 2  # version 1 has no `thresholds` and no `seen`
PREDICTIONS, REPORT, MODEL, EXEMPLARS = "predictions.csv", "report.html", "model", "exemplars.safetensors"
MODEL_FILES = [f"{MODEL}/config.json", f"{MODEL}/model.safetensors", EXEMPLARS]
STAGING = ".partial-"
SUGGESTIONS = "suggestions.csv"
FILES = [*MODEL_FILES, PREDICTIONS, SUGGESTIONS, REPORT]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_stamp(folder: Path) -> dict[str, Any]:
    path = folder / RESULT_STAMP
    try:
        stamp = json.loads(path.read_bytes())
        check_format(path, stamp["format"], *FORMAT, oldest=1)
        reading = Reading({}, 1) if stamp["format"] == format_stamp(FORMAT[0], 1) else Reading(**stamp["reading"])
        return stamp | {"reading": reading, "files": dict(stamp["files"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        if path.exists():
            raise ReliaMatchError(f"{path} is damaged. Run `reliamatch fit` again with another --out.") from error
        raise ReliaMatchError(f"{folder} is not a result of `reliamatch fit`: it has no {RESULT_STAMP}.") from error


def replaceable(folder: Path) -> dict[str, str]:
    """The digests of the files that a new result would replace. Stops if the user has edited one.

    A model file that is not as we wrote it is left out: it is damaged, and gets set aside.
    """
    if not (folder / RESULT_STAMP).exists():
        if folder.exists() and not (folder.is_dir() and all(path.name[0] == "." for path in folder.iterdir())):
            raise ReliaMatchError(f"{folder} exists and is not a result of `reliamatch fit`. Choose another --out.")
        return {}
    stamp = _read_stamp(folder)
    present = {name: _digest(folder / name) for name in FILES if (folder / name).exists()}
    for name, digest in list(present.items()):
        if digest not in (stamp["files"].get(name), stamp.get("replacing", {}).get(name)):
            if name not in MODEL_FILES:
                raise ReliaMatchError(f"{folder / name} has been edited. Move or rename it, or choose another --out.")
            del present[name]
    return present


@contextmanager
def new_result(folder: Path, facts: dict[str, Any]) -> Iterator[Path]:
    """A place to write FILES. They move to `folder` once all are whole. The stamp gets `facts` as they are then."""
    existed = os.path.lexists(folder)
    try:
        replaceable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as temporary:
            staging = Path(temporary)
            yield staging
            stamp = {"format": format_stamp(*FORMAT), **facts, "files": {n: _digest(staging / n) for n in FILES}}
            # If we are stopped between two moves, `predict` sees the mismatch, and `fit` still knows the old files.
            replacing = replaceable(folder)
            for name in MODEL_FILES:
                if name not in replacing and (folder / name).exists():
                    set_aside(folder / name)
            write_atomically(folder / RESULT_STAMP, json.dumps(stamp | {"replacing": replacing}, indent=2))
            (folder / MODEL).mkdir(exist_ok=True)
            for name in FILES:
                (staging / name).replace(folder / name)
            write_atomically(folder / RESULT_STAMP, json.dumps(stamp, indent=2))
        for leftover in folder.glob(STAGING + "[a-z0-9_]" * 8):  # of a fit that was killed: tempfile's names alone
            shutil.rmtree(leftover, ignore_errors=True)
    except OSError as error:
        raise WriteFailed(f"Could not write {folder}: {error.strerror}.") from error
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # succeeds only if we failed, and left it empty


def open_result(folder: Path) -> dict[str, Any]:
    """The stamp of a result whose model is whole."""
    stamp = _read_stamp(folder)
    for name in MODEL_FILES:
        if not (folder / name).is_file() or _digest(folder / name) != stamp["files"].get(name):
            raise ReliaMatchError(f"{folder / name} is missing or has changed. Run `reliamatch fit` again.")
    return stamp


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """A name that looks like a formula stays text: a path gets `./` in front, and a label an apostrophe."""
    marks = {"path": "./", "label": "'", "predicted": "'"}
    safe = {
        column: pd.Series([mark + text if FORMULA.match(text) else text for text in table[column]], table.index, object)
        for column, mark in marks.items()
        if column in table
    }
    # Python quotes a cell for the characters of the line ending that it writes, and ours has no carriage return.
    quoting = csv.QUOTE_ALL if any("\r" in name for name in table["path"]) else csv.QUOTE_MINIMAL
    text = table.assign(**safe).to_csv(index=False, float_format="%.4f", lineterminator="\n", quoting=quoting)
    write_atomically(path, text.encode(errors="surrogateescape"))


def check_predictions_target(path: Path, cache_folder: str | Path | None) -> None:
    """`predict` replaces only an empty file, or one that is byte for byte as it wrote it. The cache remembers those."""
    if not path.exists():
        return
    if path.is_file() and not (path.name == PREDICTIONS and (path.parent / RESULT_STAMP).exists()):
        query = "SELECT 1 FROM written WHERE digest = ?"
        with suppress(OSError):
            digest = _digest(path)
            if not path.stat().st_size or with_cache(cache_folder, lambda db: db.execute(query, [digest]).fetchone()):
                return
    raise ReliaMatchError(f"{path} has been edited, or was not written by `reliamatch predict`. Choose another --out.")


def write_predictions(path: Path, table: pd.DataFrame, cache_folder: str | Path | None) -> None:
    check_predictions_target(path, cache_folder)  # again, since the user may have saved it while we worked
    write_csv(path, table)
    digest = _digest(path)
    with_cache(cache_folder, lambda db: db.execute("INSERT OR IGNORE INTO written VALUES (?)", [digest]))
