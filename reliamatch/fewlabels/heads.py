"""Two linear classifiers on feature vectors: from the labels alone, and with the pool. Labels are 0, 1, ... or -1."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from reliamatch.fewlabels.space import TINY, Space

LOGISTIC_PENALTY = 0.01  # for features of length 1
ROUNDS = 6

# `python -m reliamatch.benchmarks.photos search` chooses these, and paper_results/photos/search.csv has its trials.
SETTINGS: Mapping[str, float] = {
    "unstretched": 0.071,  # the weight of the plain features beside the stretched ones
    "stretching_rows": 390,  # with fewer rows the stretching is mostly noise, and the plain features weigh more
    "neighbourhood": 0.58,  # the weight of the smoothed features, in the first guess
    "first_penalty": 0.24,
    "first_vote": 0.1,  # the weight that the first guess keeps in later rounds
    "penalty": 0.036,
    "sharpness": 3,  # the logit of a typical row's best class over its mean class, in units of 1 + log(classes)
    "labels_weight": 0.66,  # of all labels together, where the pool's is 1
    "label_noise": 0.19,  # the variance of a class's log size that one label a class would cause by chance
    "pool_noise": 1.4,  # and that one pool row a class would
    "last_balance": 0.39,  # the share of the remaining difference in class sizes that the last round evens out
    "caution": 0.1,  # the weight in the result of the model of the labels alone
    "labels_caution": 1.4,  # and what it gains when there are as many labels as pool rows
}


class Linear(NamedTuple):
    weight: np.ndarray  # (classes, width)
    bias: np.ndarray

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T.astype(features.dtype) + self.bias.astype(features.dtype)


def lead(scores: np.ndarray) -> float:
    """How far a typical row's best class is above its mean class. It makes the scores of any model comparable."""
    return max(TINY, float((scores.max(axis=1) - scores.mean(axis=1)).mean()))


def label_weights(labels: np.ndarray) -> np.ndarray:
    """Weights with a mean of 1 under which every class counts alike."""
    weights = 1 / np.bincount(labels)[labels]
    return (weights / weights.mean()).astype(np.float32)


def labels_only(features: np.ndarray, labels: np.ndarray) -> Linear:
    """Logistic regression, which sees nothing of the unlabeled rows."""
    x, y = features[labels >= 0], labels[labels >= 0]
    centre = x.mean(axis=0, dtype=np.float64)
    length = np.linalg.norm(x - centre, axis=1).mean() or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # as with one label a class
        model = LogisticRegression(alpha=LOGISTIC_PENALTY, solver="lbfgs", max_iter=200)
        model.fit(((x - centre) / length).astype(np.float32), y, label_weights(y))
    weight, bias = model.coef_ / length, model.intercept_
    if len(weight) == 1:
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    return Linear(weight, bias - weight @ centre)


class PoolLearner:
    """Self-training in closed form. It is made for one set of labels, and trains on any part of them."""

    def __init__(self, space: Space, features: np.ndarray, labels: np.ndarray, settings: Mapping[str, float]) -> None:
        labeled, classes = np.flatnonzero(labels >= 0), int(labels.max()) + 1
        outside = labeled[space.places(labeled) < 0]
        self.space, self.features, self.settings = space, features, settings
        self.rows = np.concatenate([space.rows, outside])
        self.x = np.pad(
            np.vstack([space.points, space.project(features[outside])]), [(0, 0), (0, 1)], constant_values=1
        )
        self.smoothed = np.vstack([space.smoothed, space.smooth(features, outside)])
        self.gram = self.x.T @ self.x
        # Ridge regression on stretched and plain features side by side is that on the plain ones under this prior.
        plain = settings["unstretched"] + (settings["stretching_rows"] / len(self.rows)) ** 2
        stretching = space.stretching.astype(np.float64)
        self.prior = (stretching @ stretching.T + plain * np.eye(len(stretching))) / (1 + plain)
        # Among many classes, each has less of the weight, and so gets less of the penalty.
        self.penalty = block_diag(settings["penalty"] / (classes + 10) * np.linalg.inv(self.prior), 0)

    def train(self, labels: np.ndarray, alone: Linear | None = None) -> Linear:
        """`alone` is `labels_only` of these labels, if that is at hand."""
        settings, x, given = self.settings, self.x, labels[self.rows] >= 0
        y = labels[self.rows][given]
        known, weights = np.eye(y.max() + 1, dtype=np.float32)[y], label_weights(y)
        pool, classes = max(1, len(x) - len(y)), known.shape[1]

        # The graph carries the labels outwards: the first guess sees each row together with its neighbourhood.
        smoothed = self.smoothed[given] * settings["neighbourhood"] ** 0.5
        wide = self._first(np.hstack([smoothed, x[given, :-1]]), known, weights)
        first = self.smoothed @ (wide[: smoothed.shape[1]] * settings["neighbourhood"] ** 0.5)
        first += x @ wide[smoothed.shape[1] :]
        scores = first = first / lead(first)

        # Every round is a ridge regression with the same weights, so one inverse serves them all.
        ratio = settings["labels_weight"] + 2 * len(y) / pool  # a label counts for at least two guesses
        each = np.full(len(x), usual := 1 / (1 + ratio) / pool, np.float32)
        each[given] = ratio / (1 + ratio) * weights / len(y)
        gram = usual * self.gram.astype(np.float64) + (x[given].T * (each[given] - usual)) @ x[given]
        solver = np.linalg.inv(gram + self.penalty).astype(np.float32)
        # The pool's mean leverage is the part of a row's score that only echoes its own soft label.
        echo = usual * float(np.vdot(solver, self.gram) - np.vdot(x[given] @ solver, x[given])) / pool
        chance = classes * (settings["label_noise"] / len(y) + settings["pool_noise"] / pool)
        for rounds_left in reversed(range(ROUNDS)):
            targets = softmax(scores * (settings["sharpness"] * (1 + math.log(classes)) / lead(scores)), axis=1)
            # Class sizes are evened out only as far as chance explains their differences, so a long tail stays one.
            guessed = ~given @ targets
            balance = min(1, chance / (float(np.log1p(guessed).var()) + TINY))
            balance += 0 if rounds_left else (1 - balance) * settings["last_balance"]
            sizes = guessed + known.sum(axis=0)
            targets *= (sizes / sizes.mean()) ** -balance
            targets[given] = known
            solution = solver @ (x.T @ (each[:, None] * targets))
            scores = x @ solution - echo * targets
            scores = scores / lead(scores) + settings["first_vote"] * first

        solution /= lead(x @ solution)
        weight = (self.space.axes.astype(np.float64) @ solution[:-1]).T
        bias = solution[-1] - weight @ self.space.centre
        # The more of the rows have a label, the less the pool has to add, and the more a rare class has to lose.
        alone, caution = alone or labels_only(self.features, labels), settings["caution"]
        caution += settings["labels_caution"] * len(y) / pool
        share = caution / (1 + caution) / lead(alone.scores(self.features[self.rows]))
        return Linear(weight / (1 + caution) + share * alone.weight, bias / (1 + caution) + share * alone.bias)

    def _first(self, x: np.ndarray, known: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Ridge regression on labeled rows that have smoothed columns before their points. The bias comes last."""
        extra = self.smoothed.shape[1]
        middle, mean, root = weights @ x / len(x), weights @ known / len(x), np.sqrt(weights)[:, None]
        x, known = root * (x - middle), root * (known - mean)
        spread = np.hstack([x[:, :extra], x[:, extra:] @ self.prior.astype(np.float32)]).T
        if len(x) <= x.shape[1]:
            solution = spread @ np.linalg.solve(x @ spread + self.settings["first_penalty"] * np.eye(len(x)), known)
        else:
            solution = np.linalg.solve(
                spread @ x + self.settings["first_penalty"] * np.eye(len(spread)), spread @ known
            )
        return np.vstack([solution, mean - middle @ solution]).astype(np.float32)
