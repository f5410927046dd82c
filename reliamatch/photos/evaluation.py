"""How a model's predictions compare with labels that it has not seen."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from reliamatch.fewlabels.evidence import Interval, proportion
from reliamatch.photos.inventory import in_order, printable

MAX_MATRIX = 30  # classes. A wider confusion matrix is shown as a list of its mistakes


@dataclass(frozen=True, repr=False)
class Evaluation:
    """`print` it for a summary. `images` has a row for each picture, with its `truth` beside the prediction."""

    images: pd.DataFrame
    notes: list[str] = field(default_factory=list)

    @property
    def hits(self) -> pd.Series:
        return self.images["label"] == self.images["truth"]

    @property
    def accepted(self) -> pd.Series:
        """For each accepted prediction, whether it is right."""
        return self.hits[self.images["status"] == "accepted"]

    @property
    def accuracy(self) -> Interval:
        return proportion(self.hits.to_numpy())

    @property
    def recall(self) -> pd.DataFrame:
        """For each true class: its images, how many of them were found, and that in percent."""
        table = self.hits.groupby(self.images["truth"]).agg(images="size", right="sum")
        return table.assign(recall=100 * table["right"] / table["images"]).loc[in_order(table.index)]

    @property
    def confusion(self) -> pd.DataFrame:
        """Counts, with a row for each true class and a column for each predicted one."""
        truth, label = self.images["truth"], self.images["label"].rename("predicted")
        table = pd.crosstab(truth, label)
        return table.reindex(index=in_order(set(truth)), columns=in_order({*truth, *label}), fill_value=0)

    @property
    def mistakes(self) -> pd.Series:
        """The confusion matrix's cells off its diagonal that are not empty, the fullest first."""
        return self.images[~self.hits].value_counts(["truth", "label"])

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "right": int(self.hits.sum()),
            "images": len(self.hits),
            "accepted_right": int(self.accepted.sum()),
            "accepted": len(self.accepted),
        }

    @property
    def summary(self) -> str:
        accepted, score = self.accepted, self.accuracy
        counted = f"{int(self.hits.sum()):,} of {len(self.hits):,}; 95% interval {score.low:.0f} to {score.high:.0f}%"
        sure = f"{int(accepted.sum()):,} of the {len(accepted):,} accepted labels are right ({accepted.mean():.1%})."
        return f"{score.value:.1f}% ({counted}). {sure if len(accepted) else 'No label was accepted.'}"

    def __repr__(self) -> str:
        recall, confusion = (table.rename(index=printable) for table in (self.recall, self.confusion))
        if len(confusion.columns) <= MAX_MATRIX:
            mistakes = "Confusion matrix", confusion.rename(columns=printable).to_string()
        else:
            lines = [printable(f"{truth} as {label}: {count:,}") for (truth, label), count in self.mistakes.items()]
            mistakes = "Mistakes", "\n".join(lines)
        parts = [
            f"Accuracy: {self.summary}",
            f"Recall by class, {recall['recall'].mean():.1f}% on the mean\n"
            + recall.rename_axis(None).to_string(float_format="{:.1f}%".format),
            "\n".join(mistakes),
            "\n".join(map(printable, self.notes)),
        ]
        return "\n\n".join(filter(None, parts))
