"""The findings of a fit in words, and as one HTML page that needs no other file."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from reliamatch.fewlabels.evidence import ENOUGH, Interval, proportion
from reliamatch.photos.evaluation import MAX_MATRIX, Evaluation
from reliamatch.photos.folders import some
from reliamatch.photos.inventory import Inventory, printable
from reliamatch.photos.pictures import Reading, Unreadable, as_data_url, read_ahead, read_picture
from reliamatch.photos.training import TITLES, Trained

THUMBNAIL = 192
GALLERY = 16
LISTED = 200  # lines of each kind of finding


@dataclass(frozen=True)
class Assessment:
    """How good the delivered model is, and why it was chosen."""

    trained: Trained
    finetune: bool
    splits: dict[str, Evaluation]  # on the user's `val` and `test` images
    classes: list[str]
    precision: float
    groups_given: bool

    @property
    def delivered(self) -> str:
        return TITLES[self.trained.model]

    @property
    def accuracy(self) -> Interval | None:
        """What to expect on the unlabeled images. None if the labels cannot support a figure."""
        return self.trained.accuracy

    @property
    def tested(self) -> dict[str, Interval]:
        """Each model's share of right answers on the held-out labels."""
        names = ["frozen", TITLES["finetuned"]] if self.finetune else [TITLES["labels"], TITLES["pool"]]
        tried = zip(names, self.trained.tried, strict=False)
        return {name: proportion(held.hits) for name, held in tried if self.accuracy}

    @property
    def headline(self) -> str:
        gain, subject = self.trained.gain, "fine-tuning" if self.finetune else "the unlabeled images"
        if len(self.trained.tried) == 1:
            return "Trained on the labels alone."
        if not (gain and self.accuracy) or gain.low <= 0 <= gain.high:
            return f"These labels cannot show whether {subject} helped."
        return f"{subject.capitalize()} {'helped' if gain.low > 0 else 'did not help'}."

    @property
    def estimate(self) -> str:
        if self.accuracy:
            return f"Expected accuracy on the unlabeled images: {self.accuracy}."
        thin = [name for name, few in zip(self.classes, self.trained.delivered.thin, strict=True) if few]
        needed = f"testing a class takes {ENOUGH} labeled pictures that are not copies or shots of one group"
        return f"Accuracy is unknown: {needed}. Label more of {some(thin)}."

    @property
    def choice(self) -> str:
        sentences, gain = [f"Delivered model: {self.delivered}.", self.trained.reason], self.trained.gain
        if gain and self.accuracy:
            scores = " and ".join(f"{score.value:.1f}% ({name})" for name, score in self.tested.items())
            sentences.append(f"On {len(self.trained.delivered.rows):,} held-out labels the accuracy was {scores}.")
            sentences.append(f"That is {gain.value:+.1f} points (95% interval {gain.low:+.1f} to {gain.high:+.1f}).")
        return " ".join(sentences)

    @property
    def grouping(self) -> str:
        groups = self.trained.groups[self.trained.groups >= 0]
        sizes = np.unique_counts(groups).counts
        if self.groups_given:
            return f"The {len(groups):,} labels are in {len(sizes):,} groups, and each group was held out as a whole."
        if not len(series := sizes[sizes > 1]):
            return ""
        return (
            f"{series.sum():,} labeled images look like {len(series):,} series of shots of one thing, so each series "
            "was held out as a whole. --group-column or --group-pattern names the true ones."
        )

    @property
    def acceptance(self) -> str:
        aim = f"{100 * self.precision:g}%"
        if np.isinf(self.trained.thresholds).all():
            return f"Nothing is accepted, as these labels cannot show that {aim} would be right. More labels may."
        return f"At least {aim} of the accepted labels are expected to be right, if no image is of another class."

    @property
    def findings(self) -> list[str]:
        scores = [f"Accuracy on the {name} split: {split.summary}" for name, split in self.splits.items()]
        return [
            printable(line) for line in (self.estimate, *scores, self.choice, self.grouping, self.acceptance) if line
        ]

    @property
    def facts(self) -> dict[str, Any]:
        gain = self.trained.gain if self.accuracy else None
        return {
            "delivered": self.delivered,
            "reason": self.trained.reason,
            "expected_accuracy": self.accuracy and self.accuracy._asdict(),
            "accuracy": {name: score._asdict() for name, score in self.tested.items()},
            "gain": gain and gain._asdict(),
            "splits": {name: split.facts for name, split in self.splits.items()},
        }


def render(
    inventory: Inventory,
    outcome: Assessment,
    judged: pd.DataFrame,
    predictions: pd.DataFrame,
    facts: dict[str, Any],
    reading: Reading,
    suggested: pd.DataFrame,
) -> str:
    """`judged` has a row for each different picture, `predictions` for each file, and `suggested` for some."""
    galleries = {
        "unsure": suggested,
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
        max_matrix=MAX_MATRIX,
    )


def _classes(inventory: Inventory, outcome: Assessment, judged: pd.DataFrame) -> list[dict[str, Any]]:
    held, sizes = outcome.trained.delivered, judged.groupby(["label", "status"]).size().to_dict()
    rows, names = [], list(counts := inventory.counts)
    for number, name in enumerate(names):
        guesses = held.scores[held.labels == number].argmax(axis=1)
        mistakes = guesses[guesses != number]
        row = {
            "name": name,
            "given": counts[name],
            "recall": proportion(guesses == number) if not held.thin[number] else None,
            "mistaken": names[np.bincount(mistakes).argmax()] if len(mistakes) else "",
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
    return as_data_url(picture, quality=80)
