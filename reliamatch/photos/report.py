"""The findings of a fit in words, and as one HTML page that needs no other file."""

import base64
import io
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from reliamatch.photos.estimate import Interval, proportion
from reliamatch.photos.inventory import Inventory, printable
from reliamatch.photos.pictures import Reading, Unreadable, read_ahead, read_picture
from reliamatch.photos.training import Comparison, min_pool
from reliamatch.photos.verdicts import ACCEPTING

THUMBNAIL = 192
GALLERY = 16
LISTED = 200  # lines of each kind of finding


class Score(NamedTuple):
    right: int
    images: int


@dataclass(frozen=True)
class Assessment:
    """Did the unlabeled images, or fine-tuning, help?"""

    comparison: Comparison
    finetune: bool
    scores: dict[str, Score]  # of the delivered model, on the user's `val` and `test` splits

    @property
    def rival(self) -> str:
        return "fine-tuned" if self.finetune else "with unlabeled images"

    @property
    def delivered(self) -> str:
        return self.rival if self.comparison.rival_wins else "labels only"

    @property
    def accuracies(self) -> dict[str, Interval]:
        tested = {"labels only": self.comparison.labels_only, self.rival: self.comparison.rival}
        return {name: proportion(held.hits) for name, held in tested.items() if held and len(held.rows)}

    @property
    def headline(self) -> str:
        gain, subject = self.comparison.gain, "fine-tuning" if self.finetune else "the unlabeled images"
        if self.comparison.rival is None:
            return "Trained on the labels alone."
        if gain is None or gain.low <= 0 <= gain.high:
            return f"These labels cannot show whether {subject} helped."
        return f"{subject.capitalize()} {'helped' if gain.low > 0 else 'did not help'}."

    @property
    def explanation(self) -> str:
        gain, sentences = self.comparison.gain, []
        if self.comparison.rival is None:
            classes = self.comparison.labels_only.logits.shape[1]
            sentences.append(f"With {classes:,} classes, learning from unlabeled images needs {min_pool(classes):,}.")
        if scores := ", ".join(f"{score.value:.1f}% {name}" for name, score in self.accuracies.items()):
            sentences.append(f"Accuracy on {len(self.comparison.delivered.rows):,} held-out labels: {scores}.")
        else:
            sentences.append("Accuracy is unknown: testing a class takes two different labeled pictures of it.")
        if gain:
            sentences.append(f"That is {gain.value:+.1f} points (95% interval {gain.low:+.1f} to {gain.high:+.1f}).")
        sentences.append(f"Delivered model: {self.delivered}.")
        for split, (right, images) in self.scores.items():
            sentences.append(f"Accuracy on the {split} split: {right / images:.1%} ({right:,} of {images:,}).")
        return " ".join(sentences)

    @property
    def facts(self) -> dict[str, Any]:
        gain = self.comparison.gain
        accuracies = {name: score._asdict() for name, score in self.accuracies.items()}
        splits = {split: score._asdict() for split, score in self.scores.items()}
        return {"splits": splits, "delivered": self.delivered, "accuracy": accuracies, "gain": gain and gain._asdict()}


def render(
    inventory: Inventory,
    outcome: Assessment,
    judged: pd.DataFrame,
    predictions: pd.DataFrame,
    facts: dict[str, Any],
    reading: Reading,
) -> str:
    """`judged` has a row for each different picture, and `predictions` one for each file."""
    unsure = judged[judged["rejected_by"].isin(["agreement", "confidence"])].sort_values("confidence", kind="stable")
    turns = unsure.groupby("label").cumcount().to_numpy().argsort(kind="stable")  # each class's least sure first
    galleries = {
        "unsure": unsure.iloc[turns],
        "doubted": judged[(judged["status"] == "given") & (judged["runner_up"] != "")].sort_values("confidence"),
        "strange": judged[judged["rejected_by"] == "similarity"].sort_values("similarity"),
    }
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["count"] = "{:,}".format
    template = environment.from_string((resources.files(__package__) / "report.html").read_text(encoding="utf-8"))
    return template.render(
        name=inventory.root.resolve().name,
        outcome=outcome,
        facts=facts,
        statuses=predictions["status"].value_counts().to_dict(),
        classes=_classes(inventory, outcome, judged),
        galleries={name: _gallery(inventory.root, rows, reading) for name, rows in galleries.items()},
        findings=inventory.findings(),
        listed=LISTED,
        threshold=ACCEPTING.tau0,
    )


def _classes(inventory: Inventory, outcome: Assessment, judged: pd.DataFrame) -> list[dict[str, Any]]:
    held, sizes = outcome.comparison.delivered, judged.groupby(["label", "status"]).size().to_dict()
    rows, names = [], list(counts := inventory.counts)
    for number, name in enumerate(names):
        guesses = held.logits[held.labels == number].argmax(dim=1)
        mistakes = guesses[guesses != number]
        row = {
            "name": name,
            "given": counts[name],
            "recall": proportion(guesses == number) if len(guesses) else None,
            "mistaken": names[int(mistakes.mode().values)] if len(mistakes) else "",
        }
        rows.append(row | {status: sizes.get((name, status), 0) for status in ("accepted", "review")})
    return rows


def _gallery(root: Path, rows: pd.DataFrame, reading: Reading) -> dict[str, Any]:
    shown = rows.head(GALLERY).reset_index().to_dict("records")
    thumbnails = read_ahead(lambda row: row | {"thumbnail": _thumbnail(root / row["path"], reading)}, shown)
    return {"total": len(rows), "shown": list(thumbnails)}


def _thumbnail(path: Path, reading: Reading) -> str:
    try:
        picture = read_picture(path, THUMBNAIL, keep_shape=True, reading=reading)
    except Unreadable:  # moved or deleted since it was embedded
        return ""
    picture.info.clear()  # no comment, place or camera goes into a page that may be passed on
    picture.save(encoded := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
