"""What the folders of a collection stand for: classes, splits or the pool."""

import re
from collections import defaultdict
from typing import NamedTuple

from reliamatch.photos.folders import fold, some
from reliamatch.photos.tables import bare

# Patterns for folder names as `bare` gives them.
FILLER = r"(set|split|data|dataset|images?|imgs?|photos?|pictures?|pics|files|samples|pool|seg)?"
WRAPPER = rf"{FILLER}labell?ed{FILLER}|images"
POOL = (
    rf".*unlabell?ed.*|pool|{FILLER}((un|non|not?|without|to|tobe|needs?)"
    rf"(label(l?ed|l?ing|s)?|annotated?|classified|classify|sort(ed)?|categori[sz]ed|tagged)){FILLER}\d*"
)
SPLITS = {"train": "train|training", "val": "val|valid|validation|dev|eval|evaluation", "test": "test|testing|holdout"}
ALSO_A_CLASS = r"train|valid|dev|.*\d"


class Place(NamedTuple):
    label: str  # empty in the pool
    split: str  # train, val, test, or empty


class Layout:
    """`place` says what an image's folders make of it. `notes` tell the user each reading that is not the plain one."""

    def __init__(self, folders: list[str]) -> None:
        """Each folder is a relative path that ends in a slash."""
        self.children = defaultdict[str, list[str]](list)
        for folder in filter(None, folders):
            parent, slash, name = folder[:-1].rpartition("/")
            self.children[parent + slash].append(name)
        self.splits: dict[str, str] = {}
        self.pools: list[str] = []
        self.places: dict[str, Place] = {}
        self._visit("", Place("", ""), alone=True)

        self.notes = []
        if self.pools and [fold(pool) for pool in self.pools] != ["unlabeled/"]:
            self.notes.append(f"Read as unlabeled images: {some(sorted(self.pools))}.")
        if self.splits:
            self.notes.append(f"Read as splits, not as classes: {some(sorted(self.splits))}.")
        self._drop_bystanders()

    def place(self, path: str) -> Place:
        return self.places[path[: path.rfind("/") + 1]]

    def _visit(
        self, folder: str, place: Place, alone: bool = False, settled: bool = False, pooled: bool = False
    ) -> None:
        """The first ordinary folder on a path is its class, and a split starts that search again.

        `alone`: no folder so far had another beside it. `settled`: the class is found. `pooled`: inside the pool.
        """
        self.places[folder] = place
        names = self.children[folder]
        kinds = {} if place.split else {name: kind for name in names if (kind := _split_kind(name))}
        rivals = {name for name in names if not re.fullmatch(POOL, bare(name))}
        for name in names:
            path, only = f"{folder}{name}/", alone and len(rivals) == 1
            if pooled or name not in rivals:
                if not pooled:
                    self.pools.append(path)
                self._visit(path, Place("", place.split), pooled=True)
            elif name in kinds and (len(set(kinds.values())) > 1 or (alone and self._is_split(path, name, names))):
                self.splits[path] = kinds[name]
                self._visit(path, Place(place.label, kinds[name]))  # `cat/train/` keeps its class
            elif re.fullmatch(WRAPPER, bare(name)) or (
                folder in self.splits and name == folder.split("/")[-2]
            ):  # `train/train/`
                self._visit(path, place, alone, settled)
            else:
                self._visit(path, place if settled else Place(name, place.split), only, settled=True)

    def _is_split(self, path: str, name: str, siblings: list[str]) -> bool:
        """For a name with no other split beside it. A train is a vehicle too, and `valid` the opposite of `invalid`."""
        holds_classes = len(self.children[path]) > 1 and "invalid" not in map(bare, siblings)
        return holds_classes or not re.fullmatch(ALSO_A_CLASS, bare(name))

    def _drop_bystanders(self) -> None:
        """Where `train` has the classes, a folder beside it is a class only if it is one of them."""
        trained = {fold(place.label) for place in self.places.values() if place.label and place.split == "train"}
        if len(trained) < 2:
            return
        others = set()
        for folder, place in self.places.items():
            if place.label and not place.split:
                label = next((name for name in folder.split("/") if fold(name) in trained), "")
                self.places[folder] = Place(label, "")
                if not label and not any(split.startswith(folder) for split in self.splits):
                    others.add(folder.partition("/")[0] + "/")
        if others:
            self.notes.append(
                f"Beside the splits, and unlabeled but for folders of their classes: {some(sorted(others))}."
            )


def _split_kind(name: str) -> str:
    return next(
        (kind for kind, words in SPLITS.items() if re.fullmatch(rf"{FILLER}({words}){FILLER}\d*", bare(name))), ""
    )
