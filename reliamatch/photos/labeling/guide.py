"""The model behind the view. It works on feature vectors and class numbers, where -1 is no label."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from reliamatch.fewlabels.classifier import FOLDS, MIN_POOL
from reliamatch.fewlabels.evidence import Interval, hold_out, proportion
from reliamatch.fewlabels.folds import deal_folds
from reliamatch.fewlabels.heads import SETTINGS, Linear, PoolLearner, labels_only
from reliamatch.fewlabels.space import Space
from reliamatch.photos.labeling.choosing import FLOOR, SHORTLIST, most_telling, need

BATCH = 12
RANDOM_EVERY = 6  # one image in so many is drawn at random, for the estimate
MIN_RANDOM = 10
GUESSES = 3
MAX_LABELS, LEAST_OF_CLASS = 3000, 20  # that are trained on between two batches. `fit` takes them all


class Model(NamedTuple):
    classes: np.ndarray  # the class of each column of the scores
    head: Linear

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.classes[self.head.scores(features).argmax(axis=1)]


class Review(NamedTuple):
    accuracy: Interval | None  # on the unlabeled rows
    doubts: dict[int, int]  # rows whose label looks wrong, the most doubtful first, and the class that each looks like


class Guide:
    """It does the slow work, which needs no labels, when it is made. After that it keeps nothing about labels."""

    def __init__(self, features: np.ndarray, seed: int = 0, space: Space | None = None) -> None:
        self.features, self.seed = features, seed
        self.space = space or (Space(features, seed) if len(features) > 1 else None)
        self.order = np.random.default_rng([seed, 1]).permutation(len(features))
        self.in_graph = np.isin(np.arange(len(features)), self.space.rows if self.space else [])

    def train(self, labels: np.ndarray) -> Model | None:
        """None until two classes have a label."""
        return self._trainer(labels)(labels)

    def guesses(self, model: Model | None, row: int) -> list[int]:
        """The likeliest classes of a row, the best first."""
        return model.classes[np.argsort(-model.head.scores(self.features[row]))[:GUESSES]].tolist() if model else []

    def draw(self, available: np.ndarray, count: int) -> list[int]:
        """Random rows. Their order is fixed, so one that gets no answer comes again, and stays in the sample."""
        return self.order[available[self.order]][:count].tolist()

    def choose(
        self,
        labels: np.ndarray,
        model: Model | None,
        available: np.ndarray,
        passed: Sequence[int] = (),
        count: int = BATCH,
        floor: float = FLOOR,
        mixed: bool = True,
    ) -> dict[int, str]:
        """The next rows to label among the `available`, each with its reason.

        Those in `passed` come last of all. If the batch is `mixed`, some of it is drawn at random.
        """
        if self.space is None:
            return dict.fromkeys(self.draw(available, count), "typical")
        drawn = self.draw(available, count // RANDOM_EVERY if model and mixed else 0)
        left = available.copy()
        left[drawn] = False
        if (fresh := left & ~np.isin(np.arange(len(left)), passed)).any():
            left = fresh
        rows = np.flatnonzero(left & self.in_graph)
        rows = np.concatenate([rows, self.draw(left & ~self.in_graph, max(0, SHORTLIST - len(rows)))]).astype(int)
        needs = need(model.head.scores(self.features[rows]), floor) if model and len(rows) else np.ones(len(rows))
        skipped = ~available & (labels < 0)  # their look-alikes would only be skipped too
        known = np.concatenate([np.flatnonzero(self._usable(labels) | skipped), drawn]).astype(int)
        chosen = most_telling(self.space, self.features, rows, needs, known, count - len(drawn), self.seed)

        unsure = set(rows[needs > np.median(needs)].tolist()) if len(rows) else set()
        batch = [(row, "unsure" if row in unsure else "typical") for row in chosen]
        for number, row in enumerate(drawn, start=1):
            batch.insert(number * RANDOM_EVERY - 1, (row, "random"))
        return dict(batch)

    def review(self, labels: np.ndarray, sampled: np.ndarray) -> Review:
        """`sampled` are the labeled rows that were drawn at random."""
        if labels.max() < 1:
            return Review(None, {})
        return Review(self.accuracy(labels, sampled), self.doubts(labels))

    def accuracy(self, labels: np.ndarray, sampled: np.ndarray) -> Interval | None:
        """Only random rows are scored, each by a model without its label. The chosen ones are harder than the rest."""
        if len(sampled) < MIN_RANDOM:
            return None
        train, hits = self._trainer(labels), []
        for rows in (sampled[fold::FOLDS] for fold in range(FOLDS)):
            hidden = labels.copy()
            hidden[rows] = -1
            model = train(hidden)
            hits.append(labels[rows] == (model.predict(self.features[rows]) if model else hidden.max()))
        return proportion(np.concatenate(hits))

    def doubts(self, labels: np.ndarray) -> dict[int, int]:
        given, groups, folds = labels >= 0, np.arange(len(labels)), np.full(len(labels), -1)
        folds[given] = deal_folds(labels[given], groups[given], FOLDS, self.seed)
        train = self._trainer(labels)

        def trial(hidden: np.ndarray, rows: np.ndarray) -> np.ndarray:
            model = train(hidden)
            assert model is not None, "no fold holds all of a class"
            scores = model.head.scores(self.features[rows])
            padded = np.repeat(scores.min(axis=1, keepdims=True), labels.max() + 1, axis=1)
            padded[:, model.classes] = scores
            return padded

        held = hold_out(trial, labels, groups, folds)
        if not len(held.rows):
            return {}
        own = held.probabilities[np.arange(len(held.rows)), held.labels]
        order = np.flatnonzero(held.doubted)[own[held.doubted].argsort()]
        return dict(zip(held.rows[order].tolist(), held.scores[order].argmax(axis=1).tolist(), strict=True))

    def _usable(self, labels: np.ndarray) -> np.ndarray:
        """Which labels are trained on. Of very many, the large classes give only some, and those in the graph first."""
        usable = labels >= 0
        if usable.sum() > MAX_LABELS:
            rows = self.order[usable[self.order]]
            rows = rows[np.argsort(~self.in_graph[rows], kind="stable")]
            turns = pd.Series(rows).groupby(labels[rows]).cumcount().to_numpy()
            usable[rows[turns > max(LEAST_OF_CLASS, np.sort(turns)[MAX_LABELS])]] = False
        return usable

    def _trainer(self, labels: np.ndarray) -> Callable[[np.ndarray], Model | None]:
        """A function that trains on any part of these labels. It uses the pool whenever `fit` would try that."""
        usable, fit = self._usable(labels), partial(labels_only, self.features)
        classes = len(np.unique(labels[usable]))
        if self.space and classes > 1 and (~usable).sum() >= MIN_POOL * classes:
            fit = partial(PoolLearner(self.space, self.features, np.where(usable, labels, -1), SETTINGS).train)

        def train(part: np.ndarray) -> Model | None:
            given, numbers = usable & (part >= 0), np.full(len(part), -1)
            present, numbers[given] = np.unique(part[given], return_inverse=True)
            return Model(present, fit(numbers)) if len(present) > 1 else None

        return train
