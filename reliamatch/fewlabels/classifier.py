"""The scikit-learn estimator."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from reliamatch.fewlabels import evidence
from reliamatch.fewlabels.choice import compare
from reliamatch.fewlabels.folds import NEVER, deal_folds, find_series
from reliamatch.fewlabels.heads import SETTINGS, Linear, PoolLearner, labels_only
from reliamatch.fewlabels.space import MAX_ROWS, Space, sample

MODELS = "auto", "pool", "labels"
FOLDS = 5
MIN_POOL = 5  # unlabeled rows for each class. With fewer, a row's neighbours are of other classes


class FewLabelClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier for feature vectors of which only a few have a label. The label of the others is -1.

    Parameters
    ----------
    model : "auto", "pool" or "labels"
        Train with the unlabeled rows, or on the labels alone. "auto" takes the one that is expected to be better.
    precision : float
        The share of the predictions that `accept` lets through that must be right.
    warm_start : bool
        When `fit` gets the same features again, reuse the work that needs no labels. The result is the same.
    settings : dict or None
        Replaces entries of `reliamatch.fewlabels.heads.SETTINGS`, which steer self-training.
    random_state : int, RandomState or None
        Deals the folds, and samples a pool of more than 15,000 rows.

    Attributes
    ----------
    classes_, coef_, intercept_
        The probabilities are the softmax of `X @ coef_.T + intercept_`. There is a row for each class, even of two.
    model_, reason_
        "pool" or "labels", and a sentence that says why.
    accuracy_
        The accuracy to expect on the unlabeled rows, with its 95% interval. None if the labels cannot support one.
    gain_
        What the pool added on the held-out labels, in points, with its 95% interval. None if it was not tested.
    thresholds_
        For each class, the confidence from which a prediction is accepted. Infinite if none is.
    doubted_
        The rows whose label looks wrong, the most doubtful first.
    held_out_
        For each model that was tried, the scores of labeled rows from fits without their label.
    groups_, folds_
        For each row, the group that it was held out with, and its fold. -1 for a row that has none.
    space_
        What was learned without labels. `space_.smoothed` has a unit vector for each of `space_.rows`.
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        precision: float = 0.9,
        warm_start: bool = False,
        settings: Mapping[str, float] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.precision = precision
        self.warm_start = warm_start
        self.settings = settings
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows of one of `groups`, such as shots of one part, are held out together. Without it, series are sought."""
        check_options(self.model, self.precision)
        if unknown := set(self.settings or ()) - set(SETTINGS):
            raise ValueError(f"There is no setting {min(unknown)!r}. The settings are {', '.join(SETTINGS)}.")
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        self.classes_, labels = _numbered(y)
        seed = int(check_random_state(self.random_state).randint(2**31))
        digest = hashlib.sha256(repr((X.shape, seed)).encode() + X[sample(len(X), MAX_ROWS, seed)].tobytes()).digest()
        if not (self.warm_start and digest == getattr(self, "_space_digest", None)):
            self.space_, self._space_digest = Space(X, seed), digest

        given = np.flatnonzero(labels >= 0)
        self.groups_, self.folds_ = np.full(len(X), -1), np.full(len(X), NEVER)
        if groups is None:
            self.groups_[given] = find_series(self.space_, X, given, labels[given])
        else:
            check_consistent_length(X, groups)
            numbers = pd.factorize(column_or_1d(np.asarray(groups, dtype=object))[given])[0]
            self.groups_[given] = np.where(numbers < 0, len(given) + given, numbers)  # a missing group is one's own
        self.folds_[given] = deal_folds(labels[given], self.groups_[given], FOLDS, seed)

        fitted: dict[bytes, Linear] = {}

        def alone(part: np.ndarray) -> Linear:  # both models need it for each fold
            if (kept := (part[given] >= 0).tobytes()) not in fitted:
                fitted[kept] = labels_only(X, part)
            return fitted[kept]

        trainers: dict[str, Callable[[np.ndarray], Linear]] = {"labels": alone}
        if self.model == "pool" or len(X) - len(given) >= MIN_POOL * len(self.classes_):
            learner = PoolLearner(self.space_, X, labels, {**SETTINGS, **(self.settings or {})})
            trainers["pool"] = lambda part: learner.train(part, alone(part))
        self.held_out_ = {
            name: evidence.hold_out(partial(_trial, train, X), labels, self.groups_, self.folds_)
            for name, train in trainers.items()
        }
        self._choose()

        held, head = self.held_out_[self.model_], trainers[self.model_](labels)
        pool = np.flatnonzero(labels < 0)
        scores = head.scores(X[pool[sample(len(pool), MAX_ROWS, seed)]])
        forecast = evidence.Forecast(held, scores, self.folds_.max() + 1, seed)
        self.coef_, self.intercept_ = held.factor * head.weight, held.factor * head.bias
        self.accuracy_, self.thresholds_ = forecast.accuracy, forecast.thresholds(self.precision)
        own = held.probabilities[np.arange(len(held.rows)), held.labels]
        self.doubted_ = held.rows[held.doubted][own[held.doubted].argsort()]
        return self

    def _choose(self) -> None:
        if "pool" not in self.held_out_:
            self.model_, self.gain_ = "labels", None
            needed = MIN_POOL * len(self.classes_)
            self.reason_ = f"With {len(self.classes_):,} classes, a pool is used from {needed:,} unlabeled examples."
            return
        self.gain_, wins = compare(self.held_out_["labels"], self.held_out_["pool"])
        self.model_ = "pool" if wins else "labels"
        if not wins:
            self.reason_ = "The pool usually helps, but here the held-out labels speak against it."
        elif self.gain_ and self.gain_.value > 0:
            self.reason_ = "The pool usually helps, and it did better on the held-out labels."
        else:
            self.reason_ = "The pool usually helps, and the held-out labels do not show otherwise."
        if self.model != "auto":
            agreed, self.model_ = self.model == self.model_, self.model
            self.reason_ = f"You chose it{'' if agreed else ' over the model that is expected to be better'}."

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return Linear(self.coef_, self.intercept_).scores(X).astype(np.float64)

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits. For two classes, as scikit-learn has it, the second's minus the first's."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def accept(self, X: Any) -> np.ndarray:
        """For each row, whether its prediction is sure enough for `precision`."""
        probabilities = self.predict_proba(X)
        return probabilities.max(axis=1) >= self.thresholds_[probabilities.argmax(axis=1)]


def check_options(model: str, precision: float) -> None:
    if model not in MODELS:
        raise ValueError(f"The model must be one of {', '.join(MODELS)}, not {model!r}.")
    if not (isinstance(precision, Real) and 0 < float(precision) < 1):
        raise ValueError(f"The precision is a share between 0 and 1, such as 0.95, not {precision!r}.")


def _trial(train: Callable[[np.ndarray], Linear], X: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return train(labels).scores(X[rows])


def _numbered(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, and each row's place among them or -1."""
    given = ~np.isin(y, ["-1"]) if y.dtype.kind == "U" else y != -1  # NumPy turns ["cat", -1] into strings
    if y.dtype.kind in "if" and np.array_equal(np.unique(y), [-1, 1]):
        warnings.warn("The only labels are -1 and 1, so -1 is read as a class and not as unlabeled.", stacklevel=4)
        given[:] = True
    if given.any():
        check_classification_targets(y[given])
    labels = np.full(len(y), -1)
    classes, labels[given] = np.unique(y[given], return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"Training needs labels of two classes, but y has {len(classes)} class(es) besides -1.")
    return classes, labels
