"""The SQLite cache. Everything in it can be worked out again, so a damaged one is set aside."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import platformdirs

from reliamatch.engine.storage import set_aside
from reliamatch.errors import WriteFailed

CACHE_FILE = "features-v1.sqlite"  # raise the version when a table changes. A new table needs none
TABLES = """
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, content BLOB) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS pictures (network TEXT, content BLOB, pixels BLOB, features BLOB,
                                         PRIMARY KEY (network, content));
    CREATE TABLE IF NOT EXISTS depths (content BLOB PRIMARY KEY, type TEXT, low REAL, high REAL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS written (digest TEXT PRIMARY KEY) WITHOUT ROWID;
"""


def cache_folder(folder: str | Path | None) -> Path:
    folder = folder or os.environ.get("RELIAMATCH_CACHE") or platformdirs.user_cache_dir("reliamatch")
    return Path(folder).expanduser()


@contextmanager
def open_cache(folder: str | Path | None) -> Iterator[sqlite3.Connection]:
    path = cache_folder(folder) / CACHE_FILE
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.executescript(TABLES)
            yield cache
    except (sqlite3.OperationalError, OSError) as error:
        advice = "What it holds is intact. Make room for it, or pass --cache."
        raise WriteFailed(f"Could not write the cache {path} ({error}). {advice}") from error


def with_cache[Output](folder: str | Path | None, work: Callable[[sqlite3.Connection], Output]) -> Output:
    """Damage can show at any query, and `work` then starts again with an empty cache."""
    try:
        with open_cache(folder) as cache, cache:
            return work(cache)
    except sqlite3.DatabaseError:
        set_aside(cache_folder(folder) / CACHE_FILE)
    with open_cache(folder) as cache, cache:
        return work(cache)
