"""Train with the pool and without it, compare the two on held-out labels, and choose."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from reliamatch.data.training import UNLABELED
from reliamatch.photos.estimate import NEVER, HeldOut, Interval, cross_validate, deal_folds, difference, near_copies
from reliamatch.photos.heads import MAX_POOL, neighbour_projection, train_head, training_rows
from reliamatch.photos.network import Head

FOLDS = 5


def min_pool(classes: int) -> int:
    """With fewer unlabeled images, an image's neighbours are of other classes, and learning from them does harm."""
    return max(50, 20 * classes)


class Learner:
    """Trains heads on one set of features, from the given labels or from a part of them."""

    def __init__(self, features: Tensor, labels: Tensor, seed: int = 0) -> None:
        self.features, self.labels, self.seed = features, labels, seed
        self.pool = (labels == UNLABELED).nonzero()[:, 0]
        self.projection = None
        if len(self.pool) >= min_pool(classes := int(labels.max()) + 1):
            self.projection = neighbour_projection(features, classes, seed)

    def labels_only(self, labels: Tensor) -> Head:
        given = labels != UNLABELED
        return train_head(self.features[given], labels[given], self.seed)

    def with_pool(self, labels: Tensor) -> Head:
        """Images whose label is hidden do not join the pool."""
        if self.projection is None:
            return self.labels_only(labels)
        rows = training_rows(labels, self.pool, MAX_POOL, self.seed)
        return train_head(self.features[rows], labels[rows], self.seed, self.projection)

    def folds(self, count: int) -> Tensor:
        given = self.labels != UNLABELED
        groups = near_copies(self.features[given], self.labels[given])
        folds = torch.full_like(self.labels, NEVER)
        folds[given] = deal_folds(self.labels[given], groups, count, self.seed)
        return folds

    def test(self, train: Callable[[Tensor], Head], folds: Tensor) -> HeldOut:
        return cross_validate(lambda labels, rows: train(labels).logits(self.features[rows]), self.labels, folds)


@dataclass(frozen=True)
class Comparison:
    labels_only: HeldOut
    rival: HeldOut | None  # trained with the pool, or fine-tuned. None if there was nothing to try

    @property
    def gain(self) -> Interval | None:
        """The rival's accuracy minus that of the labels alone, if any label could be held out."""
        if self.rival is None or not len(self.rival.rows):
            return None
        return difference(self.rival.hits, self.labels_only.hits)

    @property
    def rival_wins(self) -> bool:
        """It does unless the labels alone are clearly better."""
        return self.rival is not None and (self.gain is None or self.gain.high >= 0)

    @property
    def delivered(self) -> HeldOut:
        return self.rival if self.rival and self.rival_wins else self.labels_only


def train_frozen(features: Tensor, labels: Tensor, seed: int = 0) -> tuple[Head, Comparison]:
    """The head to deliver, with calibrated confidence, and the evidence for it."""
    learner = Learner(features, labels, seed)
    folds = learner.folds(FOLDS)
    rival = None if learner.projection is None else learner.test(learner.with_pool, folds)
    comparison = Comparison(learner.test(learner.labels_only, folds), rival)
    head = learner.with_pool(labels) if comparison.rival_wins else learner.labels_only(labels)
    return head.scaled(comparison.delivered.sharpness), comparison
