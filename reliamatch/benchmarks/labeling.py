"""How much labeling the view saves, with the true labels standing in for the user, and how soon a batch comes.

`python -m reliamatch.benchmarks.labeling --help` lists the commands. The rivals need `pip install scikit-activeml`.
"""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import normalize

from reliamatch.benchmarks.photos import sets
from reliamatch.benchmarks.photos.common import DATA, OUT, Data, record
from reliamatch.fewlabels import FewLabelClassifier
from reliamatch.fewlabels.heads import lead
from reliamatch.photos.labeling.choosing import SHARPNESS
from reliamatch.photos.labeling.collection import Collection
from reliamatch.photos.labeling.guide import BATCH, Guide
from reliamatch.photos.labeling.session import Session
from reliamatch.photos.labeling.store import LabelFile

COUNTS = 2, 3, 5, 10  # labels in all, divided by the number of classes
REFERENCE = 50
FOLDS = 4
SHOWN = ["view", "TypiClust", "margin", "random", "logistic regression"]

Rule = Callable[[np.ndarray, int], dict[int, str]]  # from the labels so far and a number, to rows and their reasons


def by_view(guide: Guide, floor: float, labels: np.ndarray, count: int) -> dict[int, str]:
    return guide.choose(labels, guide.train(labels), labels < 0, count=count, floor=floor)


def by_chance(guide: Guide, labels: np.ndarray, count: int) -> dict[int, str]:
    return dict.fromkeys(guide.draw(labels < 0, count), "")


def by_typiclust(points: np.ndarray, seed: int, labels: np.ndarray, count: int) -> dict[int, str]:
    from skactiveml.pool import TypiClust

    return dict.fromkeys(TypiClust(missing_label=-1, random_state=seed).query(points, labels, batch_size=count), "")


def by_margin(guide: Guide, start: Rule, labels: np.ndarray, count: int) -> dict[int, str]:
    """The margins are those of the view's own model."""
    from skactiveml.base import SkactivemlClassifier
    from skactiveml.pool import UncertaintySampling

    if (model := guide.train(labels)) is None:
        return start(labels, count)
    head = model.head

    class Trained(SkactivemlClassifier):
        def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
            return self

        def predict_proba(self, X: Any) -> np.ndarray:
            scores = head.scores(X).astype(np.float64)
            return softmax(scores * (SHARPNESS / lead(scores)), axis=1)

    rule = UncertaintySampling("margin_sampling", missing_label=-1, random_state=guide.seed)
    rows = rule.query(guide.features, labels, Trained(missing_label=-1), fit_clf=False, batch_size=count)
    return dict.fromkeys(rows, "")


def rules(guide: Guide) -> dict[tuple[str, str], Rule]:
    """Every rule that has a setting gets two."""
    assert guide.space
    chance = partial(by_chance, guide)
    typical = partial(by_typiclust, guide.space.smoothed, guide.seed)
    return {
        ("view", "floor 0.02"): partial(by_view, guide, 0.02),
        ("view", "floor 0.2"): partial(by_view, guide, 0.2),
        ("TypiClust", "plain features"): partial(by_typiclust, normalize(guide.features), guide.seed),
        ("TypiClust", "smoothed features"): typical,
        ("margin", "random start"): partial(by_margin, guide, chance),
        ("margin", "TypiClust start"): partial(by_margin, guide, typical),
        ("random", "-"): chance,
    }


def play(rule: Rule, truth: np.ndarray, batch: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """At each of the COUNTS: that count, the labels so far, and the rows that the rule drew at random."""
    labels, sampled = np.full(len(truth), -1), list[int]()
    for count in COUNTS:
        while (missing := count * (truth.max() + 1) - (labels >= 0).sum()) > 0:
            for row, why in rule(labels, int(min(batch, missing))).items():
                labels[row] = truth[row]
                sampled += [row] * (why == "random")
        yield count, labels.copy(), np.array(sampled, int)


def one_fold(
    x: np.ndarray, truth: np.ndarray, unseen: np.ndarray, answers: np.ndarray, seed: int
) -> Iterator[dict[str, Any]]:
    """Label some of `x`, and score on `unseen`."""
    guide, classes = Guide(x, seed), truth.max() + 1

    def error(predicted: np.ndarray) -> float:
        return 100 * float((predicted != answers).mean())

    for (name, setting), rule in rules(guide).items():
        # TypiClust uses no label's class, and so clusters once for each count.
        for count, labels, sampled in play(rule, truth, len(x) if name == "TypiClust" else max(BATCH, classes)):
            model, pool = guide.train(labels), labels < 0
            row: dict[str, Any] = {"rule": name, "setting": setting, "labels_a_class": count, "labels": (~pool).sum()}
            row["error"] = error(model.predict(unseen) if model else labels.max())
            if name == "view" and model and count == COUNTS[-1]:
                fitted = FewLabelClassifier(random_state=seed).fit(x, labels)
                row["fit_error"] = error(fitted.predict(unseen))
                if estimate := guide.accuracy(labels, sampled):
                    row["pool_accuracy"] = 100 * (model.predict(x[pool]) == truth[pool]).mean()
                    row |= {f"estimate_{key}": value for key, value in estimate._asdict().items()}
            yield row

    order = guide.order
    each = order[pd.Series(order).groupby(truth[order]).cumcount().to_numpy() < REFERENCE]
    for setting, rows in {"equal classes": each, "any classes": order[: REFERENCE * classes]}.items():
        fitted = LogisticRegression(alpha=0.01, max_iter=300).fit(normalize(x[rows]), truth[rows])
        row = {"rule": "logistic regression", "setting": setting, "labels_a_class": REFERENCE, "labels": len(rows)}
        yield row | {"error": error(fitted.predict(normalize(unseen)))}


def one_set(name: str, features: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> list[dict[str, Any]]:
    """Each image is scored once, in a fold that is neither labeled nor part of the pool."""
    with warnings.catch_warnings(action="ignore"):  # about classes that are smaller than the number of folds
        folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0).split(features, truth, groups)
        return [
            {"set": name, "seed": seed} | row
            for seed, (rows, held) in enumerate(folds)
            for row in one_fold(features[rows], truth[rows], features[held], truth[held], seed)
        ]


def left_out(table: pd.DataFrame) -> pd.DataFrame:
    """For each set and rule, only the rows of the setting that did best on the other sets."""
    kept = []
    for (name, rule), rows in table.groupby(["set", "rule"], sort=False):
        others = table[(table["set"] != name) & (table["rule"] == rule)]
        kept.append(rows[rows["setting"] == others.groupby("setting")["error"].mean().idxmin()])
    return pd.concat(kept)


def savings(
    names: Annotated[list[str] | None, typer.Argument(help="Photo sets. Default: all seven.")] = None,
    data: Data = DATA,
    out: Path = OUT,
) -> None:
    """The error after 2 to 10 labels a class, for each way of choosing them."""
    for name in names or sets.SEVEN:
        files, features, truth = sets.load(name, data)
        groups = sets.tile_numbers(files) if name == "tiles" else np.arange(len(truth))
        rows = one_set(name, features, truth, groups)
        record(out / "labeling.csv", rows, replacing="set")
    tables(out)


def tables(out: Path = OUT) -> None:
    """Print the manual's tables from the record."""
    if (table := pd.read_csv(out / "labeling.csv"))["set"].nunique() < 2:
        return  # there is no other set to choose the settings on
    reference, table = table[table["labels_a_class"] == REFERENCE], left_out(table)
    print(table.pivot_table("error", "rule", "labels_a_class").loc[SHOWN].to_markdown(floatfmt=".1f"), end="\n\n")
    last = table[table["labels_a_class"] >= COUNTS[-1]]
    print(last.pivot_table("error", "rule", "set").loc[SHOWN].to_markdown(floatfmt=".1f"), end="\n\n")
    by_set = reference.pivot_table("error", ["rule", "setting"], "set", margins=True, margins_name="mean")
    print(by_set.iloc[:-1].to_markdown(floatfmt=".1f"), end="\n\n")
    view = last.dropna(subset="estimate_value")
    inside = view["pool_accuracy"].between(view["estimate_low"], view["estimate_high"])
    print(f"`fit` on the view's labels: {last['fit_error'].mean():.1f}% error.")
    print(f"The estimate's interval held the truth {inside.sum()} times in {len(view)}.")
    print(f"The estimate minus the truth: {(view['estimate_value'] - view['pool_accuracy']).mean():+.1f} points.")


def waiting(data: Data = DATA, out: Path = OUT, batches: int = 9) -> None:
    """Processor seconds that the view waits for, on EuroSAT's features repeated with noise. No picture is decoded."""
    _, features, truth = sets.load("eurosat", data)
    rows = [row for images in (5000, 100_000) for row in timed_session(features, truth, images, batches)]
    table = record(out / "labeling_waiting.csv", rows)
    print(table.groupby(["images", "step"], sort=False)["cpu_seconds"].agg(["median", "max"]).round(3))


def timed_session(features: np.ndarray, truth: np.ndarray, images: int, batches: int) -> list[dict[str, Any]]:
    random, records = np.random.default_rng(0), []
    rows = random.integers(len(truth), size=images)
    x = features[rows] + features.std(axis=0) / 2 * random.standard_normal((images, features.shape[1]), np.float32)

    def timed(step: str, work: Callable[..., Any], *arguments: Any) -> Any:
        start, output = time.process_time(), work(*arguments)
        records.append({"images": images, "seed": 0, "step": step, "cpu_seconds": time.process_time() - start})
        return output

    with tempfile.TemporaryDirectory() as folder:
        pictures, file = [[f"{row}.jpg"] for row in range(images)], LabelFile(Path(folder, "labels.csv"))
        session = timed("open", Session, Collection(Path(folder), pictures, x, file))
        for _ in range(batches):
            items = timed("batch", session.answer, {"action": "batch"})["items"]
            timed("estimate", session.answer, {"action": "review"})
            for item in items:
                request = {"action": "label", "id": item["id"], "label": str(truth[rows[item["id"]]])}
                timed("save", session.answer, request | {"why": item["why"]})
    return records


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, help="What the labeling view saves, and how fast it is.")
    for command in savings, tables, waiting:
        app.command()(command)  # type: ignore[type-var]
    app()
