"""Which image a table's row means."""

import base64
import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from reliamatch.photos.folders import fold
from reliamatch.photos.tables import LabelRow, LabelTable


class Match(NamedTuple):
    paths: list[str]
    above: str = ""  # the folders that the name has before those of the path


def match_rows(
    table: LabelTable, images: list[str], root: Path
) -> tuple[list[tuple[str, str]], list[tuple[LabelRow, str]]]:
    """(path, label) for each row that means exactly one image, and the other rows with the reason."""
    matcher, root = Matcher(images), root.resolve()
    home = table.path.parent.resolve() if table.path else root
    rows = matcher.placed(table.rows, lambda row: row.folder)
    if root in home.parents:  # a table in `train/` names its images from there
        rows = matcher.placed(rows, lambda _: home.relative_to(root).as_posix())
    found = [(row, matcher.find(row.file)) for row in rows]

    def origin(match: Match) -> str:
        return "" if match.above.rpartition("/")[2] == _key(root.name) else match.above

    # One unknown folder before every name is an earlier name of ours. Among several, none can be told to be ours.
    origins = {origin(match) for _, match in found if len(match.paths) == 1}
    pairs, unmatched = [], []
    for row, match in found:
        paths = match.paths
        if len(paths) != 1:
            unmatched.append((row, f"fits {len(paths)} files, such as {paths[0]}" if paths else "no such image"))
        elif origin(match) and (len(origins) > 1 or _is_another(row.file, root / paths[0], [home, root.parent])):
            unmatched.append((row, f"no such image: {paths[0]} is in another folder"))
        else:
            pairs.append((paths[0], row.label))
    return pairs, unmatched


def _is_another(name: str, ours: Path, bases: list[Path]) -> bool:
    """Whether the name is that of a real file, which is not a copy of ours."""
    for base in bases:
        with suppress(OSError, ValueError):
            return not filecmp.cmp(base / name.replace("\\", os.sep), ours, shallow=False)
    return False


def _slashed(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _key(name: str) -> str:
    return fold(_slashed(name)).replace(" ", "_")


def _as_uploaded(name: str) -> str:
    """Label Studio drops every other character from the name of an upload."""
    return re.sub(r"[^-\w.]", "", _key(name.rpartition("/")[2]))


def _unwrapped(link: str) -> str:
    """The path in a URL, and in Label Studio's links to local files, uploads and cloud storage."""
    if stored := re.search(r"[?&]fileuri=([^&]+)", link):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(unquote(stored[1])).decode()
    local = re.search(r"\?(?:d|filepath)=([^&]+)", link)
    return unquote(local[1] if local else link.partition("?")[0] if "://" in link else link, errors="surrogateescape")


def _before_upload(path: str) -> Iterator[str]:
    """The names that a file may have had before Label Studio or Roboflow renamed it."""
    name = path.rpartition("/")[2]
    if re.search(r"(^|/)upload/", path):
        yield name
    if prefixed := re.fullmatch(r"[0-9a-f]{8}(?:(?:-?[0-9a-f]{4}){6})?-(.+)", name):
        yield (name := prefixed[1])
    if re.search(r"(^|/)upload/", path):  # a second upload of one name gets seven random characters
        yield re.sub(r"_[A-Za-z0-9]{7}(\.\w+)$", r"\1", name)
    if exported := re.fullmatch(r"(.+)_(\w+)\.rf\.[0-9a-zA-Z]+\.\w+", name):
        yield f"{exported[1]}.{exported[2]}"


class Matcher:
    """Finds the images that a name could mean. A looser reading is tried only if the stricter ones find nothing."""

    def __init__(self, images: list[str]) -> None:
        self.exact = set(images)
        self.whole: dict[str, list[str]] = defaultdict(list)
        self.endings: dict[str, list[str]] = defaultdict(list)
        self.uploads: dict[str, list[str]] = defaultdict(list)
        for path in images:
            self.uploads[_as_uploaded(path)].append(path)
            for spelling in (key := _key(path)), key.rpartition(".")[0]:  # with its suffix, and without
                self.whole[spelling].append(path)
                for _, ending in self._cuts(spelling):
                    self.endings[ending].append(path)

    @staticmethod
    def _cuts(key: str) -> list[tuple[str, str]]:
        return [(key[: slash.start()], key[slash.end() :]) for slash in re.finditer("/", key)]

    def placed(self, rows: list[LabelRow], folder: Callable[[LabelRow], str]) -> list[LabelRow]:
        """The rows with a folder before each name, if that is where their images are."""
        moved = [row._replace(file=_slashed(f"{folder(row)}/{row.file}")) if folder(row) else row for row in rows]
        matches = (self.find(new.file) for new, old in zip(moved, rows, strict=True) if new is not old)
        agrees = any("/" in path for match in matches for path in match.paths)
        return moved if agrees else rows

    def find(self, name: str) -> Match:
        if _slashed(name) in self.exact:
            return Match([_slashed(name)])
        path = _unwrapped(name)
        for key in map(_key, [name, path]):
            if paths := self.whole.get(key) or self.endings.get(key):
                return Match(paths)
        for original in _before_upload(_slashed(path)):
            if paths := self.uploads.get(_as_uploaded(original)):
                return Match(paths)
        for above, ending in self._cuts(_key(path)) + self._cuts(_key(name)):  # the name begins above our folder
            if paths := self.whole.get(ending):
                return Match(paths, above)
        return Match([])
