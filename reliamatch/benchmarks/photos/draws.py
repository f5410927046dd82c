"""A draw is one seed's choice of labels and pool. Each kind of draw is a situation that users are in."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.metrics import recall_score

from reliamatch.benchmarks.photos.sets import PhotoSet, tile_numbers
from reliamatch.fewlabels import FewLabelClassifier


class Draw(NamedTuple):
    features: np.ndarray
    labels: np.ndarray  # what a method gets
    truth: np.ndarray

    @property
    def scored(self) -> np.ndarray:
        """The pool, but for its images of unknown classes."""
        return (self.labels < 0) & (self.truth <= self.labels.max())

    def errors(self, predicted: np.ndarray) -> dict[str, float]:
        truth, predicted = self.truth[self.scored], predicted[self.scored]
        recall = recall_score(truth, predicted, labels=np.unique(truth), average="macro")
        return {"error": 100 * np.mean(predicted != truth), "balanced_error": 100 * (1 - recall)}


def plain(
    photos: PhotoSet, labels: int | list[int], seed: int, pool: Callable[[float], int] | None = None, known: float = 1
) -> Draw:
    """Random labels, and at least one pool image of each class. `pool` gives its size from a class's rank, 0 to 1."""
    random, classes = np.random.default_rng(seed), photos.truth.max() + 1
    truth = random.permutation(classes)[photos.truth]  # the seed decides which classes are rare or unknown
    given, kept = np.full(len(truth), -1), np.zeros(len(truth), bool)
    for label, wanted in enumerate(np.broadcast_to(labels, classes)):
        members = random.permutation(np.flatnonzero(truth == label))
        count = min(wanted, len(members) - 1) if label < round(known * classes) else 0
        given[members[:count]] = label
        kept[members[: count + pool(label / (classes - 1)) if pool else None]] = True
    return Draw(photos.features[kept], given[kept], truth[kept])


def long_tail(photos: PhotoSet, labels: int, seed: int) -> Draw:
    largest = max(20, len(photos.truth) / (photos.truth.max() + 1))
    return plain(photos, labels, seed, pool=lambda rank: round(largest * 20**-rank))


def unknown_classes(photos: PhotoSet, labels: int, seed: int) -> Draw:
    return plain(photos, labels, seed, known=0.8)


def small_pool(photos: PhotoSet, labels: int, seed: int) -> Draw:
    return plain(photos, labels, seed, pool=lambda _: 10)


def two_classes(photos: PhotoSet, labels: int, seed: int) -> Draw:
    """Each of two classes is half of the set's own, as "defective" is many kinds of defect."""
    halves = np.random.default_rng([seed, 2]).permutation(photos.truth.max() + 1) % 2
    return plain(photos._replace(truth=halves[photos.truth]), labels, seed)


def hardest(photos: PhotoSet, labels: int, seed: int) -> Draw:
    """Half of the labels are random, and the rest are of the images that a first model was least sure of."""
    draw = plain(photos, labels // 2, seed)
    confidence = FewLabelClassifier(random_state=seed).fit(*draw[:2]).predict_proba(draw.features).max(axis=1)
    rows = np.argsort(confidence + (draw.labels >= 0))[: (draw.labels >= 0).sum()]
    draw.labels[rows] = draw.truth[rows]
    return draw


def whole_tiles(photos: PhotoSet, labels: int, seed: int) -> Draw:
    """Every exposure of this many tiles of each class is labeled, and no method is told which belong together."""
    random, tiles = np.random.default_rng(seed), tile_numbers(photos.files)
    chosen = [random.permutation(np.unique(tiles[photos.truth == label]))[:labels] for label in np.unique(photos.truth)]
    return Draw(photos.features, np.where(np.isin(tiles, np.concatenate(chosen)), photos.truth, -1), photos.truth)


def wrong_labels(photos: PhotoSet, labels: int, seed: int) -> Draw:
    """One label in twenty is changed to another class."""
    draw, random = plain(photos, labels, seed), np.random.default_rng([seed, 1])
    given, classes = np.flatnonzero(draw.labels >= 0), draw.labels.max() + 1
    rows = random.permutation(given)[: round(len(given) / 20)]
    draw.labels[rows] = (draw.labels[rows] + random.integers(1, classes, len(rows))) % classes
    return draw
