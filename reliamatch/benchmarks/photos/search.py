"""Chooses the learner's settings. The trials are fixed in advance, so that any set can be left out of the choice."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import qmc

from reliamatch.benchmarks.photos import draws
from reliamatch.benchmarks.photos.common import DATA, OUT, Data, record
from reliamatch.benchmarks.photos.sets import SEVEN, PhotoSet, load
from reliamatch.fewlabels.heads import PoolLearner, labels_only
from reliamatch.fewlabels.space import Space

RANGES = {  # each on a log scale
    "unstretched": (0.02, 1),
    "stretching_rows": (100, 1000),
    "neighbourhood": (0.2, 5),
    "first_penalty": (0.1, 3),
    "first_vote": (0.03, 1),
    "penalty": (0.01, 0.2),
    "sharpness": (1, 10),
    "labels_weight": (0.1, 2),
    "label_noise": (0.02, 1),
    "pool_noise": (0.2, 5),
    "last_balance": (0.2, 1),
    "caution": (0.02, 1),
    "labels_caution": (0.3, 5),
}
TRIALS, BEST = 64, 6
SEEDS = range(100, 103)  # none of those that are scored. A set with many classes has the first alone
HARM = 3  # how many times a loss against the labels alone counts


def trials() -> pd.DataFrame:
    low, high = np.log(list(RANGES.values())).T
    points = qmc.Sobol(len(RANGES), seed=0).random(TRIALS)
    return pd.DataFrame(np.exp(qmc.scale(points, low, high)), columns=list(RANGES))


def _changes(photos: PhotoSet) -> Iterator[np.ndarray]:
    """For each situation, every trial's change in error from the labels alone, as (trials, plain or balanced)."""
    whole, tried = Space(photos.features), trials().to_dict("records")
    situations = [*product([draws.plain, draws.long_tail, draws.small_pool], (3, 10)), (draws.two_classes, 10)]
    for kind, labels in situations:
        changes = []
        for seed in SEEDS[:1] if photos.truth.max() > 50 else SEEDS:
            x, y, _ = draw = kind(photos, labels, seed)
            space, alone = whole if len(x) == len(photos.truth) else Space(x), labels_only(x, y)
            heads = [alone, *(PoolLearner(space, x, y, settings).train(y, alone) for settings in tried)]
            errors = np.array([list(draw.errors(head.scores(x).argmax(axis=1)).values()) for head in heads])
            changes.append(errors[1:] - errors[0])
        yield np.mean(changes, axis=0)


def best_settings(out: Path = OUT, without: str = "") -> dict[str, float]:
    """The geometric mean of the trials that did best on every set but this one, to two digits."""
    table = pd.read_csv(out / "search.csv")
    best = table[table["set"] != without].groupby("trial").mean(numeric_only=True).nsmallest(BEST, "loss")
    return {name: float(f"{np.exp(np.log(best[name]).mean()):.2g}") for name in RANGES}


def search(sets: list[str] | None = None, data: Data = DATA, out: Path = OUT) -> None:
    """Score every trial on these sets, and print the settings that all recorded sets choose."""
    for name in sets or SEVEN:
        changes = np.array(list(_changes(load(name, data))))
        loss = np.where(changes > 0, HARM * changes, changes).mean(axis=(0, 2))
        table = trials().assign(set=name, loss=loss).rename_axis("trial").reset_index()
        record(out / "search.csv", table.to_dict("records"), replacing="set")
    print(best_settings(out))
