"""What held-out labels say about a model: its accuracy on the pool, which predictions to accept, which labels to doubt.

The labels are seldom a fair sample of the pool. They have other class shares, and often are the hardest rows. So they
are not simply counted. They show how often a given lead in the scores is right, and that is applied to the pool's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax
from scipy.stats import binomtest

from reliamatch.fewlabels.folds import NEVER, independent
from reliamatch.fewlabels.heads import lead
from reliamatch.fewlabels.space import sample

Z = 1.96
ENOUGH = 3  # independent labels, for a class to be judged
THIN_CLASSES = 0.1  # the share of the classes that may have fewer, before no accuracy is given
FACTORS = np.geomspace(0.05, 40, 50)  # on scores with a lead of 1
SLIPS = np.geomspace(0.002, 0.5, 10)  # the share of rows whose class has nothing to do with their scores
DRAWS = 30
# A strong model finds the pool's class shares in one step. A weak one drifts, and the spread of the draws shows that.
EM_STEPS = 0, 1, 2, 4, 8
MAX_VALUES = 60_000  # of the pool's scores, that each draw looks at
MISFIT = 0.1  # the share of the error by which a forecast may be off, however many labels there are
STRETCH = 0.1  # and the share of its distance from the held-out labels' own accuracy
MARGIN = 0.7  # the share of the allowed mistakes that acceptance plans for
LUCK = 0.25  # nothing is accepted if a model short of the precision would get every label right this often
DOUBT = 0.07  # a label is doubted if it is less than this times as probable as the best class


class Interval(NamedTuple):
    """A value and its 95% interval, in percent."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1f}% (95% interval {self.low:.0f} to {self.high:.0f}%)"


def proportion(hits: np.ndarray) -> Interval:
    """Wilson's interval."""
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Interval(100 * float(hits.mean()), 100 * float(low), 100 * float(high))


@dataclass(frozen=True)
class HeldOut:
    """The scores of the labeled rows that could be held out, each from a model trained without its label."""

    rows: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    scores: np.ndarray
    counts: np.ndarray  # of each class's labels, held out or not

    @property
    def hits(self) -> np.ndarray:
        return self.scores.argmax(axis=1) == self.labels

    @cached_property
    def weights(self) -> np.ndarray:
        """What each label is worth as evidence. Those of one group and class are taken to be half correlated."""
        _, series, sizes = np.unique(self.groups * len(self.counts) + self.labels, False, True, True)
        return 2 / (sizes[series] + 1)

    @cached_property
    def thin(self) -> np.ndarray:
        """For each class, whether it has too few independent labels to be judged."""
        return independent(self.labels, self.groups, len(self.counts)) < ENOUGH

    @cached_property
    def factor(self) -> float:
        """What turns the scores into logits (temperature scaling), were all classes equally common.

        One imagined mistake is added, so that a few lucky rows cannot prove certainty.
        """
        if not len(self.rows):
            return 1.0
        losses, factors = [], FACTORS / lead(self.scores)
        for factor in factors:
            logs = log_softmax(factor * self.scores + np.log(self.counts), axis=1)
            losses.append(-self.weights @ logs[np.arange(len(logs)), self.labels] - logs.mean())
        return float(factors[np.argmin(losses)])

    @property
    def probabilities(self) -> np.ndarray:
        return softmax(self.factor * self.scores.astype(np.float64), axis=1)

    @property
    def doubted(self) -> np.ndarray:
        """For each row, whether its label looks wrong."""
        chances, bar = self.probabilities, DOUBT + 1.5 / (len(self.rows) + 1)  # few labels allow no sharp probabilities
        return (chances[np.arange(len(chances)), self.labels] < bar * chances.max(axis=1)) & ~self.thin[self.labels]


def hold_out(
    trial: Callable[[np.ndarray, np.ndarray], np.ndarray], labels: np.ndarray, groups: np.ndarray, folds: np.ndarray
) -> HeldOut:
    """`trial` gets the labels with one fold hidden, and that fold's rows, and returns their scores.

    All three arrays have an entry for each row. The pool's fold is NEVER.
    """
    rows, counts = np.flatnonzero(folds != NEVER), np.bincount(labels[labels >= 0])
    scores = np.empty((len(rows), len(counts)), np.float32)
    for fold in np.unique(folds[rows]):
        scores[folds[rows] == fold] = trial(np.where(folds == fold, -1, labels), np.flatnonzero(folds == fold))
    return HeldOut(rows, labels[rows], groups[rows], scores, counts)


class Forecast:
    """How often a model will be right on the pool, under many calibrations and class shares that fit the labels."""

    def __init__(self, held: HeldOut, pool_scores: np.ndarray, folds: int, seed: int = 0) -> None:
        classes, self.held, self.folds, self.size = len(held.counts), held, folds, len(pool_scores)
        if len(pool_scores) < max(20, 2 * classes):  # then the model is for new rows, like the labeled ones
            pool_scores = np.vstack([pool_scores, held.scores])
        self.scores = pool_scores[sample(len(pool_scores), max(MAX_VALUES // classes, 20 * classes), seed)]
        self.chances, self.worth = np.zeros((DRAWS, len(self.scores))), 0.0
        if not len(held.rows):
            return

        random, scale, predicted = np.random.default_rng(seed), lead(self.scores), self.scores.argmax(axis=1)
        evidence, variance, foreseen = np.bincount(held.labels, held.weights, classes), 0.0, 0.0
        for chances, (factor, slip), steps in zip(self.chances, _calibrations(held, scale), cycle(EM_STEPS)):
            tested = softmax(factor / scale * held.scores + np.log(held.counts), axis=1)
            top = (1 - slip) * tested[np.arange(len(tested)), held.scores.argmax(axis=1)] + slip / classes
            foreseen += held.weights @ (1 - top) / DRAWS
            offsets = _offsets(held, tested) + random.standard_normal(classes) / np.sqrt(evidence + 1)
            logits = np.float32(factor / scale) * self.scores + offsets.astype(np.float32)
            likelihood = np.float32(1 - slip) * softmax(logits, axis=1) + np.float32(slip / classes)
            shares = _class_shares(likelihood, steps)
            chances[:] = likelihood[np.arange(len(predicted)), predicted] * shares[predicted] / (likelihood @ shares)
            # A class with few labels may be common and overlooked, whatever the predictions say.
            shares = np.where(evidence < 2 * ENOUGH, shares.clip(1 / classes), shares)
            variance += np.sum(shares**2 / evidence.clip(0.5)) / DRAWS
        # With many classes a softmax foresees too few mistakes, and the held-out labels show by how much.
        self.chances = 1 - ((1 - self.chances) * (held.weights @ ~held.hits + 3) / (foreseen + 3)).clip(0, 1)
        self.worth = 1 / variance  # the size of a fair sample of the pool that would say as much as the labels do

    @property
    def accuracy(self) -> Interval | None:
        """None if the labels cannot support a figure."""
        if self.held.thin.mean() > THIN_CLASSES:
            return None
        angles = np.arcsin(np.sqrt(self.chances.mean(axis=1).clip(0, 1)))  # here a share's variance is 1 / (4 n)
        # The delivered model has more labels than the tested ones had.
        value = 1 - np.cos(angles.mean()) ** 2 * (1 - 1.2 / self.folds**2)
        noise = (0.5 + 3 / self.worth) / self.worth + 1 / max(self.size, len(self.scores))
        noise += MISFIT**2 * (1 - value) / max(value, 0.5)
        counted = np.arcsin(np.sqrt(np.average(self.held.hits, weights=self.held.weights)))
        variance = angles.var() + noise / 4 + (STRETCH * (angles.mean() - counted)) ** 2
        reach = Z * np.sqrt(variance) * np.array([0, -1, 1])
        return Interval(*(100 * np.sin((np.arcsin(np.sqrt(value)) + reach).clip(0, np.pi / 2)) ** 2).tolist())

    def thresholds(self, precision: float) -> np.ndarray:
        """For each class, the least confidence at which its accepted predictions have this precision, or infinity."""
        thin, allowed = self.held.thin, 1 - precision
        thresholds = np.full(len(thin), np.inf)
        if precision**self.worth > LUCK:
            return thresholds
        mistakes = 1 - self.chances * (1 - thin.mean() / 4)  # a thin class loses unknown numbers of rows to the others
        confidence = softmax(self.held.factor * self.scores.astype(np.float64), axis=1).max(axis=1)
        order = np.argsort(-confidence)
        predicted = self.scores.argmax(axis=1)[order]
        for label in np.flatnonzero(~thin):
            members = order[predicted == label]
            so_far = np.quantile(mistakes[:, members].cumsum(axis=1), 0.9, axis=0) / np.arange(1, len(members) + 1)
            # A doubtful row is not carried in by the sure ones.
            fine = np.flatnonzero((so_far <= MARGIN * allowed) & (mistakes[:, members].mean(axis=0) <= 2 * allowed))
            if len(fine):
                thresholds[label] = np.floor(confidence[members[fine[-1]]] * 10**4) / 10**4
        return thresholds


def _calibrations(held: HeldOut, scale: float) -> list[tuple[float, float]]:
    """Evenly spaced draws of (factor, slip) from their posterior, given the held-out labels."""
    shares, own = held.counts / held.counts.sum(), (np.arange(len(held.rows)), held.labels)
    right = np.stack([softmax(factor / scale * held.scores + np.log(shares), axis=1)[own] for factor in FACTORS])
    posterior = np.stack([np.log((1 - slip) * right + slip * shares[held.labels]) @ held.weights for slip in SLIPS], 1)
    # The priors favour few slips and a usual factor, and have tails that let the labels overrule them.
    posterior += 0.25 * np.log(SLIPS) + 4 * np.log1p(-SLIPS)
    posterior -= 2 * np.log1p(np.log(FACTORS / (2.5 + np.log(len(shares))))[:, None] ** 2 / 1.5)
    drawn = np.searchsorted(softmax(posterior).cumsum(), (np.arange(DRAWS) + 0.5) / DRAWS)
    return list(zip(FACTORS[drawn // len(SLIPS)], SLIPS[drawn % len(SLIPS)], strict=True))


def _offsets(held: HeldOut, chances: np.ndarray) -> np.ndarray:
    """What to add to each class's logit, since a model may favour a class: one Newton step from a normal prior."""
    missing = np.bincount(held.labels, held.weights, len(held.counts)) - held.weights @ chances
    return missing / (2 * held.weights @ (chances * (1 - chances)) + 2)


def _class_shares(likelihood: np.ndarray, steps: int) -> np.ndarray:
    """The pool's, by expectation maximization (Saerens, Latinne and Decaestecker, 2002)."""
    shares = np.full(likelihood.shape[1], 1 / likelihood.shape[1], np.float32)
    for _ in range(steps):
        shares = shares * ((1 / (likelihood @ shares)) @ likelihood) + 1
        shares /= shares.sum()
    return shares
