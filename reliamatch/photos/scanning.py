"""Read and embed each file once. A SQLite cache makes reruns quick, and lets an interrupted scan resume."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import platformdirs
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from reliamatch.engine.classifier import Classifier
from reliamatch.errors import ReliaMatchError, WriteFailed
from reliamatch.photos.network import MAX_DEFAULT_SIDE, feature_identity
from reliamatch.photos.pictures import Unreadable, as_batch, read_ahead, read_picture

CACHE_FILE = "features-v1.sqlite"  # raise the version when the tables change, or `read_picture` gives other pixels
BATCH_PIXELS = {"cpu": 32 * 112**2, "mps": 32 * 224**2, "cuda": 128 * 224**2}
TABLES = """
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, content BLOB) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS pictures (network TEXT, content BLOB, pixels BLOB, features BLOB,
                                         PRIMARY KEY (network, content));
"""


@dataclass(frozen=True)
class Scan:
    """`pixels` and `features` have a row for each of the `readable` paths."""

    readable: list[str]
    pixels: list[bytes]  # a digest, which copies of a picture share whatever their metadata
    features: Tensor
    unreadable: dict[str, str]  # path: reason


def progress_bar(description: str, total: int, unit: str = "image") -> tqdm:
    """Appears only once a step has taken two seconds."""
    return tqdm(desc=description, total=total, unit=unit, delay=2, mininterval=0.5, leave=False)


@contextmanager
def open_cache(folder: str | Path | None) -> Iterator[sqlite3.Connection]:
    folder = folder or os.environ.get("RELIAMATCH_CACHE") or platformdirs.user_cache_dir("reliamatch")
    path = Path(folder).expanduser() / CACHE_FILE
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.executescript(TABLES)
            yield cache
    except (sqlite3.OperationalError, OSError) as error:
        advice = "What it holds is intact. Make room for it, or pass --cache."
        raise WriteFailed(f"Could not write the cache {path} ({error}). {advice}") from error
    except sqlite3.Error as error:
        raise ReliaMatchError(f"The cache {path} cannot be used ({error}). Delete it, or pass --cache.") from error


def scan(root: Path, paths: Sequence[str], network: Classifier | None, cache_folder: str | Path | None) -> Scan:
    """Without a network the files are only decoded, and the features have no columns."""
    identity, unreadable = feature_identity(network) if network else "none", dict[str, str]()
    with open_cache(cache_folder) as cache:
        contents = file_contents(cache, root, paths, unreadable)
        known = {content for (content,) in cache.execute("SELECT content FROM pictures WHERE network = ?", [identity])}
        new = {path: content for path, content in contents.items() if content not in known}
        for batch in _embed(root, list(new), network, unreadable):
            with cache:
                rows = [(identity, new[path], pixels, features) for path, pixels, features in batch]
                cache.executemany("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", rows)

        readable, digests, values = [path for path in contents if path not in unreadable], [], bytearray()
        for path in readable:
            query = "SELECT pixels, features FROM pictures WHERE network = ? AND content = ?"
            pixels, features = cache.execute(query, [identity, contents[path]]).fetchone()
            digests.append(pixels)
            values += features
    matrix = np.frombuffer(values, "<f4").reshape(len(readable), len(values) // 4 // max(1, len(readable)))
    return Scan(readable, digests, torch.from_numpy(matrix), dict(sorted(unreadable.items())))


def file_contents(
    cache: sqlite3.Connection, root: Path, paths: Sequence[str], unreadable: dict[str, str]
) -> dict[str, bytes]:
    """A digest of each file's bytes, so that a file moved to another class keeps its features.

    A file is read for this only if its size, times or inode differ from when it was last seen at this path.
    """
    new: list[tuple[bytes, str, bytes]] = []
    contents, prefix = {}, f"{root.resolve()}{os.sep}"

    def remember() -> None:
        with cache:
            cache.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", new)
        new.clear()

    with progress_bar("Looking for changes", len(paths)) as bar:
        for path in paths:
            bar.update()
            location = os.fsencode(prefix + path)
            try:
                status = os.stat(location)  # noqa: PTH116 (building a Path would double this loop's time)
                stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
                found = cache.execute("SELECT content FROM files WHERE path = ? AND stamp = ?", [location, stamp])
                if not (row := found.fetchone()):
                    with (root / path).open("rb") as file:
                        row = (hashlib.file_digest(file, "sha256").digest()[:16],)
                    new.append((location, stamp, row[0]))
                contents[path] = row[0]
            except OSError as error:
                unreadable[path] = error.strerror or str(error)
            if len(new) >= 2000:
                remember()
    remember()
    return contents


def _embed(
    root: Path, paths: list[str], network: Classifier | None, unreadable: dict[str, str]
) -> Iterator[list[tuple[str, bytes, bytes]]]:
    """Batches of (path, digest of its pixels, features)."""
    side = network.shape[-1] if network else MAX_DEFAULT_SIDE
    batch_size = max(1, BATCH_PIXELS[network.device.type] // side**2) if network else 128

    def read(path: str) -> tuple[str, Image.Image | None]:
        try:
            return path, read_picture(root / path, side)
        except Unreadable as reason:
            unreadable[path] = str(reason)
            return path, None

    with progress_bar("Embedding" if network else "Reading", len(paths)) as bar:
        stream = read_ahead(read, paths, ahead=2 * batch_size)
        while batch := list(islice(stream, batch_size)):
            if pictures := {path: picture for path, picture in batch if picture is not None}:
                features = (
                    network.embed(as_batch(pictures.values()))[0].cpu() if network else torch.empty(len(pictures), 0)
                )
                if not features.isfinite().all():
                    raise ReliaMatchError("The backbone gives features that are not finite. Try another --backbone.")
                yield [
                    (path, hashlib.sha256(picture.tobytes()).digest()[:16], row.astype("<f4").tobytes())
                    for (path, picture), row in zip(pictures.items(), features.numpy(), strict=True)
                ]
            bar.update(len(batch))
