"""What the view asks for, and the answers. The notebook and the server only carry these messages."""

import threading
from collections import Counter, defaultdict
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from reliamatch.errors import ReliaMatchError
from reliamatch.photos.folders import fold
from reliamatch.photos.inventory import MAX_CLASSES, printable
from reliamatch.photos.labeling.collection import Collection
from reliamatch.photos.labeling.guide import BATCH, MIN_RANDOM, Guide, Review
from reliamatch.photos.labeling.store import Entries, Entry, class_name, path_cell
from reliamatch.photos.pictures import Unreadable, as_data_url, read_picture

SIDE, LARGE_SIDE = 480, 2400
CHECKED = "+checked"  # after the source of a label that the user has looked at again

Reply = dict[str, Any]
Change = dict[str, tuple[Entry | None, Entry]]  # each row before and after


class AskBatch(BaseModel):
    action: Literal["batch"]
    queue: Literal["next", "doubted", "random", "labeled", "skipped"] = "next"
    passed: list[NonNegativeInt] = []  # the images that this queue has shown already


class AskPicture(BaseModel):
    action: Literal["picture"]
    id: NonNegativeInt
    large: bool = False


class AskCurrent(BaseModel):
    action: Literal["current"]
    id: NonNegativeInt


class AskReview(BaseModel):
    action: Literal["review"]


class SetLabel(BaseModel):
    action: Literal["label"]
    id: NonNegativeInt
    label: str  # empty to skip the image
    was: str = ""  # the label that the view showed, so that one from another tab is never replaced unseen
    why: str = ""


class Rename(BaseModel):
    action: Literal["rename"]
    old: str
    label: str


class Undo(BaseModel):
    action: Literal["undo"]
    change: NonNegativeInt


Request = AskBatch | AskPicture | AskCurrent | AskReview | SetLabel | Rename | Undo
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="action")])


class State:
    """The label file's entries, by picture. Copies whose labels differ have none, as in `fit`."""

    def __init__(self, entries: Entries, rows: dict[str, int], size: int) -> None:
        self.entries = entries
        given, spelling, skipped = defaultdict(set), dict[str, str](), set()
        self.sources: dict[int, str] = {}  # in the order of the file
        self.spelled: dict[str, str] = {}  # a class for each spelling in the file
        for cell, entry in entries.items():
            if entry.label and entry.label not in self.spelled:
                self.spelled[entry.label] = spelling.setdefault(fold(entry.label), entry.label)
            if (row := rows.get(cell)) is not None:
                if entry.label:
                    given[row].add(self.spelled[entry.label])
                    self.sources[row] = entry.source
                elif entry.source == "skipped":
                    skipped.add(row)
        self.names = {row: names.pop() for row, names in given.items() if len(names) == 1}
        self.skipped = sorted(skipped - self.names.keys())
        self.counts = Counter(self.names.values())
        self.classes = list(self.counts)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.full(size, -1)
        self.labels[list(self.names)] = [numbers[name] for name in self.names.values()]

    @property
    def sampled(self) -> np.ndarray:
        """The labeled rows that were drawn at random."""
        return np.array([row for row in self.names if self.sources[row].startswith("random")], int)

    def known_as(self, name: str) -> str:
        return next((known for known in self.spelled.values() if fold(known) == fold(name)), name)


class Session:
    """Any number of views may share one, and any number of sessions may share one label file."""

    def __init__(self, collection: Collection, seed: int = 0) -> None:
        self.collection, self.guide = collection, Guide(collection.features, seed)
        self.rows = {path_cell(path): row for row, paths in enumerate(collection.pictures) for path in paths}
        self.changes: list[Change] = []
        self._state = State({}, self.rows, len(collection.pictures))
        self._lock = threading.RLock()  # around the file and the state. The models only read a state
        self._reviewed: tuple[State, Review] | None = None

    @property
    def state(self) -> State:
        with self._lock:
            if (entries := self.collection.file.read()) is not self._state.entries:
                self._state = State(entries, self.rows, len(self.collection.pictures))
            return self._state

    def answer(self, message: object) -> Reply:
        """The reply to any message. What goes wrong is in its `error`."""
        try:
            request = REQUEST.validate_python(message)
            if getattr(request, "id", 0) >= len(self.collection.pictures):
                raise ReliaMatchError("There is no such image. Open the view again.")
            match request:
                case AskPicture():
                    return {"picture": self._picture(request.id, LARGE_SIDE if request.large else SIDE)}
                case AskReview():
                    return self._estimate()
                case AskCurrent():
                    reply: Reply = {"label": self.state.names.get(request.id, "")}
                case AskBatch():
                    reply = {"items": self._batch(request)}
                case SetLabel():
                    reply = self._label(request)
                case Rename():
                    reply = self._rename(request)
                case Undo():
                    reply = self._undo(request.change)
            return reply | {"progress": self.progress()}
        except ValidationError:
            return {"error": "The request was not understood. Open the view again."}
        except ReliaMatchError as error:
            return {"error": printable(str(error))}

    def progress(self) -> Reply:
        state, collection = self.state, self.collection
        return {
            "folder": printable(collection.root.resolve().name),
            "images": len(state.labels),
            "labeled": len(state.names),
            "skipped": len(state.skipped),
            "classes": list(state.counts.items()),
            "command": collection.command,
            "notes": list(collection.notes),
        }

    def _picture(self, row: int, side: int) -> str:
        path = self.collection.root / self.collection.pictures[row][0]
        try:
            picture = read_picture(path, side, keep_shape=True, reading=self.collection.reading)
        except Unreadable as reason:
            raise ReliaMatchError(f"This image can no longer be read ({reason}). Skip it.") from reason
        return as_data_url(picture, quality=90)

    def _review(self, state: State) -> Review:
        reviewed = self._reviewed
        if reviewed is None or reviewed[0] is not state:
            reviewed = self._reviewed = state, self.guide.review(state.labels, state.sampled)
        return reviewed[1]

    def _doubts(self, state: State) -> dict[int, int]:
        """A label that the user has looked at twice is left in peace."""
        doubts = self._review(state).doubts
        return {row: other for row, other in doubts.items() if not state.sources[row].endswith(CHECKED)}

    def _estimate(self) -> Reply:
        state = self.state
        accuracy, tested = self._review(state).accuracy, len(state.sampled)
        if accuracy:
            detail = f"95% interval {accuracy.low:.0f} to {accuracy.high:.0f}%, from {tested:,} random images"
            estimate = [f"About {accuracy.value:.0f}% right", detail]
        elif tested < MIN_RANDOM:
            estimate = ["No estimate yet", f"It takes {MIN_RANDOM} random images, and you have labeled {tested}"]
        else:
            estimate = ["No estimate yet", "It takes labels of two classes"]
        return {"estimate": estimate, "doubted": len(self._doubts(state))}

    def _batch(self, request: AskBatch) -> list[Reply]:
        state, passed = self.state, set(request.passed)
        model, doubts = self.guide.train(state.labels), {}
        available = state.labels < 0
        available[state.skipped] = False
        if request.queue == "next":
            reasons = self.guide.choose(state.labels, model, available, request.passed)
        elif request.queue == "random":
            reasons = dict.fromkeys(self.guide.draw(available, BATCH), "random")
        else:
            doubts = self._doubts(state) if request.queue == "doubted" else {}
            rows = {"doubted": list(doubts), "labeled": list(state.names)[::-1], "skipped": state.skipped}
            reasons = dict.fromkeys([row for row in rows[request.queue] if row not in passed][:BATCH], request.queue)

        items = []
        for row, why in reasons.items():
            guesses = [doubts[row]] if row in doubts else self.guide.guesses(model, row)
            label = state.names.get(row, "")
            items.append(
                {
                    "id": row,
                    "path": printable(self.collection.pictures[row][0]),
                    "why": why,
                    "label": label,
                    "saved": label,
                    "guesses": [] if why == "labeled" else [state.classes[guess] for guess in guesses],
                }
            )
        return items

    def _label(self, request: SetLabel) -> Reply:
        with self._lock, self.collection.file.editing() as entries:
            state, row = self.state, request.id
            label, current = request.label and self._class(request.label), state.names.get(row, "")
            if current not in ("", request.was, label):
                raise ReliaMatchError(f"This image was labeled {current!r} elsewhere. Label it again to change that.")
            if current and not label:
                raise ReliaMatchError("This image has a label, which skipping would remove.")
            if label and label not in state.counts and len(state.counts) >= MAX_CLASSES:
                raise ReliaMatchError(f"The limit is {MAX_CLASSES:,} classes.")

            if not current:
                source = "skipped" if not label else "random" if request.why == "random" else "chosen"
            else:
                source = state.sources[row].removesuffix(CHECKED) + CHECKED
            cells = map(path_cell, self.collection.pictures[row])
            new = {cell: entries.get(cell, Entry("", ""))._replace(label=label, source=source) for cell in cells}
            return self._apply(entries, new) | {"label": label}

    def _rename(self, request: Rename) -> Reply:
        """Onto the name of another class, it merges the two."""
        with self._lock, self.collection.file.editing() as entries:
            old = fold(request.old)
            label = class_name(request.label) if fold(request.label) == old else self._class(request.label)
            new = {cell: entry._replace(label=label) for cell, entry in entries.items() if fold(entry.label) == old}
            if not (old and new):
                raise ReliaMatchError(f"No image is labeled {request.old!r}.")
            return self._apply(entries, new) | {"label": label}

    def _class(self, text: str) -> str:
        return text if text in self.state.counts else self.state.known_as(class_name(text))

    def _apply(self, entries: Entries, new: Entries) -> Reply:
        self.changes.append({cell: (entries.get(cell), entry) for cell, entry in new.items()})
        entries |= new
        return {"change": len(self.changes) - 1}

    def _undo(self, number: int) -> Reply:
        with self._lock, self.collection.file.editing() as entries:
            if number >= len(self.changes):
                raise ReliaMatchError("There is no such change to undo.")
            for cell, (before, after) in self.changes[number].items():
                if entries.get(cell) != after:
                    raise ReliaMatchError("That label has since been changed elsewhere, and stays as it is.")
                if before:
                    entries[cell] = before
                else:
                    del entries[cell]
        return {}
