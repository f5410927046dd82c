"""`fit` against scikit-learn, on the same features."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier
from torch import Tensor

from reliamatch.benchmarks.photos.common import DATA, OUT, SIDE, SPLITS, Data, digits, embedded, record
from reliamatch.data.training import UNLABELED
from reliamatch.photos.heads import neighbour_projection, train_head
from reliamatch.photos.network import MAX_DEFAULT_SIDE
from reliamatch.photos.training import Learner, train_frozen
from reliamatch.photos.verdicts import Exemplars, judge


class Case(NamedTuple):
    labels: list[int]  # of each known class
    pool: list[int]  # of each class, the unknown ones last


CASES = {
    "balanced": Case([4] * 10, [800] * 10),
    "long-tailed": Case([10] * 10, [round(800 * 20 ** (-rank / 9)) for rank in range(10)]),
    "unknown-classes": Case([4] * 8, [800] * 10),
}


def self_training(features: Tensor, labels: Tensor, test: Tensor, *, unit: bool, c: float, threshold: float) -> Any:
    scale = F.normalize if unit else torch.clone
    model = SelfTrainingClassifier(LogisticRegression(C=c), threshold=threshold)
    return model.fit(scale(features).numpy(), labels.numpy()).predict(scale(test).numpy())


def label_spreading(features: Tensor, labels: Tensor, test: Tensor, *, neighbours: int, alpha: float) -> Any:
    model = LabelSpreading("knn", n_neighbors=neighbours, alpha=alpha)
    return model.fit(F.normalize(features).numpy(), labels.numpy()).predict(F.normalize(test).numpy())


# The first of each has scikit-learn's default settings.
RIVALS: dict[str, list[partial]] = {
    "SelfTraining": [
        partial(self_training, unit=unit, c=c, threshold=threshold)
        for unit, c, thresholds in [
            (False, 1, (0.75, 0.95)),
            (False, 0.01, (0.75, 0.5)),
            (True, 10, (0.75, 0.5)),
            (True, 100, (0.75, 0.9)),
        ]
        for threshold in thresholds
    ],
    "LabelSpreading": [
        partial(label_spreading, neighbours=neighbours, alpha=alpha)
        for neighbours, alpha in [(7, 0.2), (7, 0.9), (20, 0.2), (20, 0.8), (20, 0.95), (50, 0.8)]
    ],
}


class Draw:
    """One seed's labels and pool. The seed also decides which classes are rare or unknown."""

    def __init__(self, case: Case, seed: int, source: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor]) -> None:
        random, self.known = np.random.default_rng(seed), len(case.labels)
        rank = torch.from_numpy(random.permutation(len(case.pool)))
        truth, test_truth = rank[source[1]], rank[test[1]]
        rows, labels = [], []
        for label, size in enumerate(case.pool):
            given = case.labels[label] if label < self.known else 0
            members = random.permutation(np.flatnonzero(truth == label))[: given + size].tolist()
            rows += members
            labels += [label] * given + [UNLABELED] * (len(members) - given)
        self.features, self.labels, self.truth = source[0][rows], torch.tensor(labels), truth[rows]
        self.test, self.test_truth = test[0][test_truth < self.known], test_truth[test_truth < self.known]
        self.shares = np.array(case.pool[: self.known]) / sum(case.pool[: self.known])

    def errors(self, predicted: Any) -> dict[str, float]:
        """`error` weighs the known classes as the pool does, and `balanced_error` weighs them alike."""
        wrong = (torch.as_tensor(predicted) != self.test_truth).double()
        by_class = 100 * (self.test_truth.bincount(wrong) / self.test_truth.bincount()).numpy()
        return {"error": by_class @ self.shares, "balanced_error": by_class.mean()}

    def rival(self, method: partial) -> dict[str, Any]:
        with warnings.catch_warnings(action="ignore"):
            return {"settings": str(method.keywords)} | self.errors(method(self.features, self.labels, self.test))

    def ours(self, seed: int) -> Iterator[dict[str, Any]]:
        """What `fit` delivers, then its parts, then the bound that only the pool's true labels can reach."""
        head, comparison = train_frozen(self.features, self.labels, seed)
        exemplars = Exemplars.choose(head, self.features, self.labels, seed)
        pool, given = self.labels == UNLABELED, self.labels != UNLABELED
        judged = judge(head, exemplars, self.features[pool], list(map(str, range(self.known))))
        accepted, truth = (judged["status"] == "accepted").to_numpy(), self.truth[pool].numpy()
        right, unknown = judged["label"].astype(int).to_numpy() == truth, truth >= self.known
        yield self.errors(head.logits(self.test).argmax(dim=1)) | {
            "method": "reliamatch fit",
            "settings": "with the pool" if comparison.rival_wins else "labels only",
            "accepted": 100 * accepted.mean(),
            "accepted_right": 100 * right[accepted].mean(),
            "unknown_accepted": 100 * accepted[unknown].mean() if unknown.any() else None,
        }
        learner, known = Learner(self.features, self.labels, seed), self.truth < self.known
        for name, part in {
            "labels only": learner.labels_only(self.labels),
            "projection only": train_head(self.features[given], self.labels[given], seed, learner.projection),
            "all labels": train_head(self.features[known], self.truth[known], seed),
        }.items():
            yield {"method": name} | self.errors(part.logits(self.test).argmax(dim=1))


def draws(data: Path, split: str, seeds: range) -> Iterator[tuple[dict[str, Any], Draw]]:
    dataset, *parts = SPLITS[split]
    source, test = (embedded(data, dataset, part) for part in parts)
    for name, case in CASES.items():
        for seed in seeds:
            yield {"dataset": dataset, "case": name, "seed": seed, "image_size": SIDE}, Draw(case, seed, source, test)


def tune_rivals(data: Data = DATA, out: Path = OUT) -> None:
    """Try scikit-learn's settings on the tuning images. `accuracy` takes the best for each case."""
    rows = [
        facts | {"method": name} | draw.rival(method)
        for facts, draw in draws(data, "tuning", range(100, 103))
        for name, methods in RIVALS.items()
        for method in methods
    ]
    record(out / "rival_tuning.csv", rows, ["case", "method", "settings"], ["error"])


def accuracy(dataset: str, data: Data = DATA, out: Path = OUT) -> None:
    """Every method on the same features of cifar10 or fashion-mnist: three kinds of pool, five seeds."""
    tuned = pd.read_csv(out / "rival_tuning.csv").groupby(["case", "method", "settings"])["error"].mean()
    rows = []
    for facts, draw in draws(data, dataset, range(5)):
        rows += [facts | {"method": row["method"]} | row for row in draw.ours(facts["seed"])]
        for name, methods in RIVALS.items():
            best = next(method for method in methods if str(method.keywords) == tuned[facts["case"], name].idxmin())
            for kind, method in ("default", methods[0]), ("tuned", best):
                rows.append(facts | {"method": f"{name}, {kind}"} | draw.rival(method))
    record(out / f"{dataset}.csv", rows, ["case", "method"], ["error", "balanced_error"])


def many_labels(data: Data = DATA, out: Path = OUT) -> None:
    """CIFAR-10 with 4,000 labels and about 4,000 unlabeled images, on the pretrained backbone at its default size."""
    parts = ("train", range(20_000, 28_000)), SPLITS["cifar10"][2]
    source, test = (embedded(data, "cifar10", part, MAX_DEFAULT_SIDE) for part in parts)
    rows = [
        {"seed": seed, "image_size": MAX_DEFAULT_SIDE, "method": row["method"]} | row
        for seed in range(5)
        for row in Draw(Case([400] * 10, [500] * 10), seed, source, test).ours(seed)
    ]
    record(out / "cifar10_4000_pretrained.csv", rows, ["method"], ["error"])


def small_pools(data: Data = DATA, out: Path = OUT) -> None:
    """What a pool gains or loses against the labels alone, even where it is too small for `fit` to use."""
    dataset, *parts = SPLITS["tuning"]
    sources = {"cifar10, tuning images": [embedded(data, dataset, part) for part in parts], "digits": digits(data)}
    rows = []
    for name, labels, pool, seed in product(sources, (2, 5, 20), (5, 10, 20, 70), range(100, 105)):
        draw = Draw(Case([labels] * 10, [pool] * 10), seed, *sources[name])
        given = draw.labels != UNLABELED
        heads = {
            "labels_only": train_head(draw.features[given], draw.labels[given], seed),
            "with_pool": train_head(draw.features, draw.labels, seed, neighbour_projection(draw.features, 10, seed)),
        }
        errors = {kind: draw.errors(head.logits(draw.test).argmax(dim=1))["error"] for kind, head in heads.items()}
        change = {"change": errors["with_pool"] - errors["labels_only"], "image_size": SIDE}
        rows.append({"dataset": name, "labels_a_class": labels, "pool_a_class": pool, "seed": seed} | errors | change)
    record(out / "small_pools.csv", rows, ["dataset", "labels_a_class", "pool_a_class"], ["change"])
