"""Two linear classifiers on feature vectors: from the labels alone, and with the pool. Labels are 0, 1, ... or -1."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import inv
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from reliamatch.fewlabels.space import TINY, Space

LOGISTIC_C = 100  # for features of length 1
START_PENALTY = 0.5


class Linear(NamedTuple):
    weight: np.ndarray  # (classes, width)
    bias: np.ndarray

    def scores(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T.astype(features.dtype) + self.bias.astype(features.dtype)


@dataclass(frozen=True)
class Rounds:
    """The settings of self-training. The photo benchmark's `tune` compares them."""

    count: int = 8
    penalty: float = 0.003  # of ridge regression, for features of length 1 and weights that sum to 1
    sharpness: float = 8  # the logit of a typical row's best class, over the mean of its classes
    labels_share: float = 0.3  # of the weight
    balance: float = 0.1  # a class's soft labels are scaled by its size to the minus this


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
    """Self-training in closed form. It is made for one set of labeled rows, and trains on any part of their labels."""

    def __init__(self, space: Space, features: np.ndarray, labeled: np.ndarray, rounds: Rounds) -> None:
        outside = labeled[space.places(labeled) < 0]
        self.space, self.rounds, self.rows = space, rounds, np.concatenate([space.rows, outside])
        points = np.vstack([space.points, space.project(features[outside])])
        self.wide = np.hstack([np.vstack([space.smoothed, space.smooth(features, outside)]), points])
        self.x = np.pad(points, [(0, 0), (0, 1)], constant_values=1)
        self.gram = self.x.T @ self.x

    def train(self, labels: np.ndarray) -> Linear:
        rounds, x, given = self.rounds, self.x, labels[self.rows] >= 0
        y = labels[self.rows][given]
        known, weights = np.eye(y.max() + 1, dtype=np.float32)[y], label_weights(y)

        # The graph carries the labels outwards: the first guess sees each row together with its neighbourhood.
        start = Ridge(START_PENALTY).fit(self.wide[given], known, weights)
        scores = self.wide @ start.coef_.T + start.intercept_

        # Every round is a ridge regression with the same weights, so one inverse serves them all.
        share = max(rounds.labels_share, given.mean())
        each = np.full(len(x), plain := (1 - share) / max(1, (~given).sum()), np.float32)
        each[given] = share * weights / len(y)
        gram = plain * self.gram.astype(np.float64) + (x[given].T * (each[given] - plain)) @ x[given]
        solver = inv(gram + np.diag([rounds.penalty] * (x.shape[1] - 1) + [0])).astype(np.float32)
        for _ in range(rounds.count):
            targets = softmax(scores * (rounds.sharpness / lead(scores)), axis=1)
            sizes = ~given @ targets + known.sum(axis=0)
            targets *= (sizes / sizes.mean()) ** -rounds.balance
            targets[given] = known
            solution = solver @ (x.T @ (each[:, None] * targets))
            scores = x @ solution

        weight = (self.space.matrix.astype(np.float64) @ solution[:-1]).T
        return Linear(weight, solution[-1] - weight @ self.space.centre)
