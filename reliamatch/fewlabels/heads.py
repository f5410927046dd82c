"""Two linear classifiers on feature vectors: from the labels alone, and with the pool. Labels are 0, 1, ... or -1."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from reliamatch.fewlabels.space import TINY, Space

LOGISTIC_C = 100  # for features of length 1
ROUNDS = 6
OWN_VOTE = 1.2  # times the mean leverage: the part of a row's score that only echoes its own soft label

# What suits many small classes ruins a few large ones, so each setting of self-training follows the problem's shape.
# It has a value for 10 classes of 100 rows with 5 labels each, and then the powers with which those three numbers move
# it. The last power is of the classes again, and acts only below five. They were fitted on the photo benchmark's sets.
SETTINGS: Mapping[str, Sequence[float]] = {
    "unstretched": (0.13, -1.15, -2.2, 0.35, -1.9),  # the weight of the plain features beside the stretched ones
    "neighbourhood": (0.77, 0.2, -0.2, -1.25, 0),  # and that of the smoothed ones, in the first guess
    "first_penalty": (0.66, 0.3, 0.05, -0.1, 0),
    "first_sharpness": (4.2, -0.25, 0.35, 0, 0),  # the logit of a typical row's best class, over its mean class
    "penalty": (0.0014, -1.2, 0.35, 0.15, 0),
    "sharpness": (10.3, 0.6, 0.35, 0.4, 0.2),
    "labels_weight": (0.58, -0.1, -0.75, 1.05, -0.65),  # of all labels together, where the pool's is 1
    "balance": (0.22, 0.45, -0.45, -0.65, -1.2),  # a class's soft labels are scaled by its size to the minus this
    "caution": (0.09, -0.45, -0.85, 0, 0),  # the weight in the result of a model that saw no soft label
}
USUAL, LEAST, MOST = (10, 100, 5, 5), (2, 15, 3, 2), (100, 200, 40, 5)  # no shape beyond the last two was fitted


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
        model = LogisticRegression(C=LOGISTIC_C, max_iter=200)
        model.fit(((x - centre) / length).astype(np.float32), y, label_weights(y))
    weight, bias = model.coef_ / length, model.intercept_
    if len(weight) == 1:
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    return Linear(weight, bias - weight @ centre)


class PoolLearner:
    """Self-training in closed form. It is made for one set of labels, and trains on any part of them."""

    def __init__(
        self, space: Space, features: np.ndarray, labels: np.ndarray, settings: Mapping[str, Sequence[float]]
    ) -> None:
        labeled, classes = np.flatnonzero(labels >= 0), labels.max() + 1
        outside = labeled[space.places(labeled) < 0]
        self.space, self.rows = space, np.concatenate([space.rows, outside])
        shape = np.clip([classes, len(self.rows) / classes, len(labeled) / classes, classes], LEAST, MOST) / USUAL
        self.settings = {name: float(value * np.prod(shape**powers)) for name, (value, *powers) in settings.items()}
        self.settings["balance"] = min(1, self.settings["balance"])
        self.settings["penalty"] *= min(1, MOST[0] / int(classes))  # each class has ever less of the weight

        self.x = np.pad(
            np.vstack([space.points, space.project(features[outside])]), [(0, 0), (0, 1)], constant_values=1
        )
        self.smoothed = np.vstack([space.smoothed, space.smooth(features, outside)])
        self.gram = self.x.T @ self.x
        # Ridge regression on stretched and plain features side by side is that on the plain ones under this prior.
        plain, stretching = self.settings["unstretched"], space.stretching.astype(np.float64)
        self.prior = (stretching @ stretching.T + plain * np.eye(len(stretching))) / (1 + plain)
        self.penalty = block_diag(self.settings["penalty"] * np.linalg.inv(self.prior), 0)

    def train(self, labels: np.ndarray) -> Linear:
        settings, x, given = self.settings, self.x, labels[self.rows] >= 0
        y = labels[self.rows][given]
        known, weights = np.eye(y.max() + 1, dtype=np.float32)[y], label_weights(y)

        # The graph carries the labels outwards: the first guess sees each row together with its neighbourhood.
        smoothed = self.smoothed[given] * settings["neighbourhood"] ** 0.5
        wide = self._first(np.hstack([smoothed, x[given, :-1]]), known, weights, smoothed.shape[1])
        scores = self.smoothed @ (wide[: smoothed.shape[1]] * settings["neighbourhood"] ** 0.5)
        scores += x @ wide[smoothed.shape[1] :]

        # Every round is a ridge regression with the same weights, so one inverse serves them all.
        pool = len(x) - len(y)
        ratio = max(settings["labels_weight"], len(y) / max(1, pool))  # a label never counts for less than a guess
        each = np.full(len(x), usual := 1 / (1 + ratio) / max(1, pool), np.float32)
        each[given] = ratio / (1 + ratio) * weights / len(y)
        gram = usual * self.gram.astype(np.float64) + (x[given].T * (each[given] - usual)) @ x[given]
        solver = np.linalg.inv(gram + self.penalty).astype(np.float32)
        echo, sharpness = OWN_VOTE * usual * float(np.vdot(solver, self.gram)) / len(x), settings["first_sharpness"]
        for _ in range(ROUNDS):
            targets = softmax(scores * (sharpness / lead(scores)), axis=1)
            sizes = ~given @ targets + known.sum(axis=0)
            targets *= (sizes / sizes.mean()) ** -settings["balance"]
            targets[given] = known
            solution = solver @ (x.T @ (each[:, None] * targets))
            scores, sharpness = x @ solution - echo * targets, settings["sharpness"]

        cautious = self._first(x[given, :-1], known, weights, 0)
        solution = solution / lead(x @ solution) + settings["caution"] * cautious / lead(x @ cautious)
        weight = (self.space.axes.astype(np.float64) @ solution[:-1]).T
        return Linear(weight, solution[-1] - weight @ self.space.centre)

    def _first(self, x: np.ndarray, known: np.ndarray, weights: np.ndarray, extra: int) -> np.ndarray:
        """Ridge regression on labeled rows that have `extra` columns before their points. The bias comes last."""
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
