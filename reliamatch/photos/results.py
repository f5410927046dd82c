"""The RESULT folder. A stamp records each file that we wrote, so nothing else is ever replaced."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from reliamatch.engine.storage import check_format, format_stamp, write_atomically
from reliamatch.errors import ReliaMatchError, WriteFailed
from reliamatch.photos.folders import RESULT_STAMP
from reliamatch.photos.verdicts import COLUMNS

FORMAT = "reliamatch-result", 1
EXEMPLARS_FORMAT = "reliamatch-exemplars", 1
PREDICTIONS, REPORT, MODEL, EXEMPLARS = "predictions.csv", "report.html", "model", "exemplars.safetensors"
MODEL_FILES = [f"{MODEL}/config.json", f"{MODEL}/model.safetensors", EXEMPLARS]
STAGING = ".partial-"
FILES = [*MODEL_FILES, PREDICTIONS, REPORT]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_stamp(folder: Path) -> dict[str, Any]:
    path = folder / RESULT_STAMP
    try:
        stamp = json.loads(path.read_bytes())
        check_format(path, stamp["format"], *FORMAT)
        return stamp | {"files": dict(stamp["files"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReliaMatchError(f"{folder} is not a result of `reliamatch fit`: no valid {RESULT_STAMP}.") from error


def replaceable(folder: Path) -> dict[str, str]:
    """The digests of the files that a new result would replace. Stops if one of them is not as we wrote it."""
    if not (folder / RESULT_STAMP).exists():
        if folder.exists() and not (folder.is_dir() and all(path.name[0] == "." for path in folder.iterdir())):
            raise ReliaMatchError(f"{folder} exists and is not a result of `reliamatch fit`. Choose another --out.")
        return {}
    stamp = _read_stamp(folder)
    present = {name: _digest(folder / name) for name in FILES if (folder / name).exists()}
    for name, digest in present.items():
        if digest not in (stamp["files"].get(name), stamp.get("replacing", {}).get(name)):
            raise ReliaMatchError(f"{folder / name} has been edited. Move or rename it, or choose another --out.")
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
            write_atomically(folder / RESULT_STAMP, json.dumps(stamp | {"replacing": replaceable(folder)}, indent=2))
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


def check_predictions_target(path: Path) -> None:
    """`predict` replaces only a file that it could have written itself."""
    if not path.exists():
        return
    if path.is_file() and not (path.name == PREDICTIONS and (path.parent / RESULT_STAMP).exists()):
        with path.open("rb") as file:
            if file.readline(200) in (b"", ",".join(COLUMNS).encode() + b"\n"):
                return
    raise ReliaMatchError(f"{path} exists and was not written by `reliamatch predict`. Choose another --out.")
