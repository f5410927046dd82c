"""Read and embed each file once. The cache makes reruns quick, and lets an interrupted scan resume."""

import hashlib
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.cache import with_cache
from reliamatch.photos.depth import Range, common_scale
from reliamatch.photos.pictures import Reading, Unreadable, as_batch, measure_depth, read_ahead, read_picture

if TYPE_CHECKING:  # a scan without a model imports no torch
    from torch import Tensor

    from reliamatch.engine.classifier import Classifier

BATCH_PIXELS = {"cpu": 32 * 112**2, "mps": 32 * 224**2, "cuda": 128 * 224**2}
CHECKED_SIDE = 224  # at which pictures are compared when there is no model
SELECT = "SELECT pixels, features FROM pictures WHERE network = ? AND content = ?"


@dataclass(frozen=True)
class Scan:
    """`pixels` and `vectors` have a row for each of the `readable` paths."""

    readable: list[str]
    pixels: list[bytes]  # a digest, which copies of a picture share whatever their metadata
    vectors: np.ndarray
    unreadable: dict[str, str]  # path: reason
    reading: Reading

    @property
    def features(self) -> Tensor:
        import torch

        return torch.from_numpy(self.vectors)


def progress_bar(description: str, total: int, unit: str = "image") -> tqdm:
    """Appears only once a step has taken two seconds."""
    return tqdm(desc=description, total=total, unit=unit, delay=2, mininterval=0.5, leave=False)


def cache_key(identity: str, version: int = 2, scale: Range | None = None) -> str:
    """What features are filed under: the network, the version of the `Reading`, and a deep picture's scale."""
    return identity if version == 1 else f"{identity}/{version}" + (f"/{scale[0]!r}/{scale[1]!r}" if scale else "")


def scan(
    root: Path,
    paths: Sequence[str],
    model: Classifier | None,
    cache_folder: str | Path | None,
    reading: Reading | None = None,
) -> Scan:
    """Without a model the files are only decoded. Without `reading`, these files set the scale of deep pictures."""
    return with_cache(cache_folder, partial(_scan, root, paths, model, reading))


def _scan(
    root: Path, paths: Sequence[str], model: Classifier | None, reading: Reading | None, cache: sqlite3.Connection
) -> Scan:
    identity, unreadable = "none", dict[str, str]()
    if model:
        from reliamatch.photos.network import feature_identity

        identity = feature_identity(model)
    contents = file_contents(cache, root, paths, unreadable)
    types, scales = _depths(cache, root, contents, unreadable)
    reading = reading or Reading(scales)
    by_type = {kind: cache_key(identity, reading.version, reading.scales.get(kind)) for kind in {"", *types.values()}}
    keys = {path: (by_type[types.get(path, "")], contents[path]) for path in contents if path not in unreadable}
    query = "SELECT network, content FROM pictures WHERE network = ?"
    known = {row for key in set(by_type.values()) for row in cache.execute(query, [key])}
    new = [path for path, key in keys.items() if key not in known]

    side = model.shape[-1] if model else CHECKED_SIDE
    size = max(1, BATCH_PIXELS[model.device.type] // side**2) if model else 128
    read = partial(read_picture, side=side, reading=reading)
    for pictures in _batches("Embedding" if model else "Reading", read, root, new, size, unreadable):
        pixels = {path: hashlib.sha256(picture.tobytes()).digest()[:16] for path, picture in pictures.items()}
        # Features from the first version of `Reading` still hold wherever it gave the same pixels.
        earlier = {path: cache.execute(SELECT, [cache_key(identity, 1), contents[path]]).fetchone() for path in pixels}
        features = {path: row[1] for path, row in earlier.items() if row and row[0] == pixels[path]}
        features |= _embed(model, {path: picture for path, picture in pictures.items() if path not in features})
        with cache:
            rows = [(*keys[path], pixels[path], features[path]) for path in pictures]
            cache.executemany("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", rows)

    readable, digests, values, width = [path for path in keys if path not in unreadable], [], bytearray(), 0
    for path in readable:
        digest, vector = cache.execute(SELECT, keys[path]).fetchone() or (b"", None)
        if not isinstance(vector, bytes) or len(vector) != 4 * (width := width or len(vector) // 4):
            raise sqlite3.DatabaseError("a row of features is lost or cut short")
        digests.append(digest)
        values += vector
    vectors = np.frombuffer(values, "<f4").reshape(len(readable), width)
    return Scan(readable, digests, vectors, dict(sorted(unreadable.items())), reading)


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


def _depths(
    cache: sqlite3.Connection, root: Path, contents: dict[str, bytes], unreadable: dict[str, str]
) -> tuple[dict[str, str], dict[str, Range]]:
    """Each deep picture's type of number, and the scale that suits all pictures of each type."""
    known = {content for (content,) in cache.execute("SELECT content FROM depths")}
    new = [path for path, content in contents.items() if content not in known]
    for batch in _batches("Measuring depth", measure_depth, root, new, 512, unreadable):
        with cache:
            for path, found in batch.items():
                kind, usual = found or (None, None)
                row = [contents[path], kind, *(usual or (None, None))]
                cache.execute("INSERT OR IGNORE INTO depths VALUES (?, ?, ?, ?)", row)
    deep = {content: row for content, *row in cache.execute("SELECT * FROM depths WHERE type IS NOT NULL")}
    ranges = defaultdict(list)
    for kind, low, high in (deep[content] for content in deep.keys() & contents.values()):
        if low is not None:
            ranges[kind].append((low, high))
    types = {path: deep[content][0] for path, content in contents.items() if content in deep}
    return types, {kind: common_scale(found) for kind, found in sorted(ranges.items())}


def _batches(
    activity: str, read: Callable[[Path], Any], root: Path, paths: list[str], size: int, unreadable: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """What `read` gives for each file, a batch at a time. Files that it fails on go into `unreadable`."""

    def attempt(path: str) -> tuple[str, Any]:
        try:
            return path, read(root / path)
        except Unreadable as reason:
            unreadable[path] = str(reason)
            return path, None

    with progress_bar(activity, len(paths)) as bar:
        for batch in batched(read_ahead(attempt, paths, ahead=2 * size), size, strict=False):
            yield {path: output for path, output in batch if path not in unreadable}
            bar.update(len(batch))


def _embed(model: Classifier | None, pictures: dict[str, Any]) -> dict[str, bytes]:
    if model is None or not pictures:
        return dict.fromkeys(pictures, b"")
    features = model.embed(as_batch(pictures.values()))[0].cpu().numpy()
    if not np.isfinite(features).all():
        raise ReliaMatchError("The backbone gives features that are not finite. Try another --backbone.")
    return {path: row.astype("<f4").tobytes() for path, row in zip(pictures, features, strict=True)}
