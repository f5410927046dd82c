"""`fit` against scikit-learn and cleanlab on the same features, and whether what it claims is true."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

from reliamatch.benchmarks.photos import draws
from reliamatch.benchmarks.photos.common import DATA, OUT, Data, record
from reliamatch.benchmarks.photos.draws import Draw
from reliamatch.benchmarks.photos.search import best_settings
from reliamatch.benchmarks.photos.sets import SEVEN, load
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.photos.training import as_head
from reliamatch.photos.verdicts import Exemplars, judge

SCORED = [*SEVEN, "digits", "fashion"]
COUNTS, SEEDS = (3, 10), range(5)


def labels_only(draw: Draw, c: float = 100) -> np.ndarray:
    unit, given = normalize(draw.features), draw.labels >= 0
    return LogisticRegression(alpha=1 / c, max_iter=300).fit(unit[given], draw.labels[given]).predict(unit)


def self_training(draw: Draw, c: float, **selection: Any) -> np.ndarray:
    unit = normalize(draw.features)
    if "share" in selection:  # of the pool, added in each of ten rounds
        selection = {"criterion": "k_best", "k_best": max(1, round(selection["share"] * (draw.labels < 0).sum()))}
    return SelfTrainingClassifier(LogisticRegression(alpha=1 / c), **selection).fit(unit, draw.labels).predict(unit)


def label_spreading(draw: Draw, neighbours: int, alpha: float) -> np.ndarray:
    model = LabelSpreading("knn", n_neighbors=neighbours, alpha=alpha)
    return model.fit(normalize(draw.features - draw.features.mean(axis=0)), draw.labels).transduction_


RIVALS: dict[str, list[partial]] = {
    "SelfTraining": [
        *(
            partial(self_training, c=c, threshold=threshold)
            for c, threshold in [(10, 0.5), (100, 0.5), (100, 0.75), (100, 0.9), (1000, 0.9), (1000, 0.98)]
        ),
        partial(self_training, c=100, share=0.05),
    ],
    "LabelSpreading": [
        partial(label_spreading, neighbours=neighbours, alpha=alpha)
        for neighbours, alpha in product((7, 15, 30), (0.5, 0.9))
    ],
}


def _rival(method: Callable[[Draw], np.ndarray], draw: Draw) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        return draw.errors(method(draw))


def _ours(draw: Draw, seed: int, settings: dict[str, float] | None = None) -> dict[str, Any]:
    """What `fit` delivers and claims. An accepted image of an unknown class counts as wrong."""
    fitted, pool = FewLabelClassifier(settings=settings, random_state=seed).fit(*draw[:2]), draw.labels < 0
    head, features = as_head(fitted), torch.from_numpy(draw.features)
    exemplars = Exemplars.choose(head, features, torch.from_numpy(draw.labels), fitted.thresholds_, seed)
    judged = judge(head, exemplars, features, list(map(str, fitted.classes_)))
    predicted, accepted = judged["label"].astype(int).to_numpy(), (judged["status"] == "accepted").to_numpy() & pool
    claimed = dict(zip(("expected", "expected_low", "expected_high"), fitted.accuracy_ or (), strict=False))
    counts = {
        "pool": pool.sum(),
        "accepted": accepted.sum(),
        "accepted_right": (predicted == draw.truth)[accepted].sum(),
    }
    return draw.errors(predicted) | {"settings": fitted.model_} | counts | claimed


def tune(sets: list[str] | None = None, data: Data = DATA, out: Path = OUT) -> None:
    """Try scikit-learn's settings. `accuracy` gives each set those that did best on the other sets."""
    for name in sets or SEVEN:
        photos, rows = load(name, data), []
        for labels, seed in product(COUNTS, range(100, 101 if photos.truth.max() > 50 else 102)):
            facts, draw = {"set": name, "labels": labels, "seed": seed}, draws.plain(photos, labels, seed)
            for rival, methods in RIVALS.items():
                rows += [facts | {"method": rival, "settings": str(m.keywords)} | _rival(m, draw) for m in methods]
        record(out / "tuning.csv", rows, replacing="set")


def _tuned(out: Path, name: str, labels: int) -> Iterator[tuple[str, partial]]:
    tried = pd.read_csv(out / "tuning.csv")
    others = tried[(tried["set"] != name) & (tried["labels"] == labels)]
    errors = others.pivot_table("error", ["method", "settings"], "set").mean(axis=1)
    for rival, methods in RIVALS.items():
        yield rival, next(method for method in methods if str(method.keywords) == errors[rival].idxmin())


def accuracy(sets: list[str] | None = None, data: Data = DATA, out: Path = OUT, rivals: bool = True) -> None:
    """Every method, with 3 and 10 random labels a class. --no-rivals keeps scikit-learn's slow rows."""
    for name in sets or SCORED:
        photos, left_out = load(name, data), best_settings(out, name) if name in SEVEN else None
        model, folds = LogisticRegression(alpha=0.01, max_iter=300), KFold(5, shuffle=True, random_state=0)
        taught, rows = cross_val_predict(model, normalize(photos.features), photos.truth, cv=folds), []
        for labels, seed in product(COUNTS, SEEDS):
            facts, draw = {"set": name, "labels": labels, "seed": seed}, draws.plain(photos, labels, seed)
            rows.append(facts | {"method": "labels only"} | _rival(labels_only, draw))
            for rival, method in _tuned(out, name, labels) if rivals else ():
                rows.append(facts | {"method": rival, "settings": str(method.keywords)} | _rival(method, draw))
            rows.append(facts | {"method": "reliamatch"} | _ours(draw, seed))
            if left_out:
                rows.append(facts | {"method": "reliamatch, set left out"} | _ours(draw, seed, left_out))
            rows.append(facts | {"method": "all labels"} | draw._replace(truth=photos.truth).errors(taught))
        record(out / "accuracy.csv", rows, replacing="set method")


def _situations(name: str) -> Iterator[tuple[str, Callable[..., Draw], Any]]:
    if name == "pets":
        yield from (("too few labels", draws.plain, labels) for labels in ([20, 1], [50, 2], [2, 2]))
        return
    kinds = {"20:1 pool": draws.long_tail, "unknown classes": draws.unknown_classes, "small pool": draws.small_pool}
    yield from ((title, kind, labels) for (title, kind), labels in product(kinds.items(), COUNTS))
    yield "hardest labeled", draws.hardest, 10
    if name == "tiles":
        yield "whole tiles labeled", draws.whole_tiles, 4


def hard_cases(sets: list[str] | None = None, data: Data = DATA, out: Path = OUT) -> None:
    """`fit` and the labels alone, where the pool or the labels are not as a method would like them."""
    for name in sets or [*SCORED, "pets"]:
        rows = []
        for (title, kind, labels), seed in product(_situations(name), SEEDS):
            facts = {"set": name, "case": title, "labels": labels, "seed": seed}
            draw = kind(load(name, data), labels, seed)
            rows.append(facts | {"method": "labels only"} | _rival(labels_only, draw))
            rows.append(facts | {"method": "reliamatch"} | _ours(draw, seed))
        record(out / "hard_cases.csv", rows, replacing="set")


def _doubted(draw: Draw, seed: int, rivals: bool) -> Iterator[tuple[str, str, np.ndarray]]:
    yield "reliamatch", "", FewLabelClassifier(random_state=seed).fit(draw.features, draw.labels).doubted_
    if not rivals:
        return
    from cleanlab.filter import find_label_issues  # only this benchmark needs it

    given, folds = np.flatnonzero(draw.labels >= 0), StratifiedKFold(5, shuffle=True, random_state=seed)
    x, y = normalize(draw.features[given]), draw.labels[given]
    for c in 10, 100:
        with warnings.catch_warnings(action="ignore"):
            chances = cross_val_predict(
                LogisticRegression(alpha=1 / c, max_iter=300), x, y, cv=folds, method="predict_proba"
            )
            for rule in "prune_by_noise_rate", "both", "confident_learning":  # the first is its default
                yield "cleanlab", f"C={c}, {rule}", given[find_label_issues(y, chances, filter_by=rule, n_jobs=1)]


def wrong_labels(sets: list[str] | None = None, data: Data = DATA, out: Path = OUT, rivals: bool = True) -> None:
    """Find the wrong ones among 10 labels a class. The rival needs `pip install cleanlab`."""
    for name in sets or SCORED:
        rows = []
        for seed in SEEDS:
            draw = draws.wrong_labels(load(name, data), 10, seed)
            wrong = (draw.labels >= 0) & (draw.labels != draw.truth)
            for method, settings, flagged in _doubted(draw, seed, rivals):
                counts = {"wrong": wrong.sum(), "found": wrong[flagged].sum(), "false_alarms": (~wrong[flagged]).sum()}
                rows.append({"set": name, "seed": seed, "method": method, "settings": settings} | counts)
        record(out / "wrong_labels.csv", rows, replacing="set method")
