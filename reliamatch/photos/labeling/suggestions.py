"""What to label next, as a table for those who label in a spreadsheet or in another tool."""

import numpy as np
import pandas as pd

from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.fewlabels.heads import Linear
from reliamatch.photos.inventory import Inventory
from reliamatch.photos.labeling.guide import Guide, Model
from reliamatch.photos.labeling.store import label_cell, path_cell

SUGGESTED = 48


def suggest(fitted: FewLabelClassifier, features: np.ndarray, labels: np.ndarray, seed: int) -> list[int]:
    """The unlabeled rows that the labeling view would choose, the best first."""
    model = Model(fitted.classes_, Linear(fitted.coef_, fitted.intercept_))
    return list(Guide(features, seed, fitted.space_).choose(labels, model, labels < 0, count=SUGGESTED, mixed=False))


def as_csv(guesses: pd.Series, inventory: Inventory) -> str:
    """`guesses` has a class for each suggested path. The given labels follow, so that this table is all `fit` needs."""
    rows = [(path, "", guess) for path, guess in guesses.items()]
    rows += [(path, label, "") for path, label in sorted((inventory.labels | inventory.held_out).items())]
    table = pd.DataFrame(
        [(path_cell(path), label_cell(label), label_cell(guess)) for path, label, guess in rows],
        columns=["path", "label", "suggested"],
    )
    if inventory.groups:
        table["group"] = [label_cell(inventory.groups.get(path, "")) for path, _, _ in rows]
    return table.to_csv(index=False, lineterminator="\n")
