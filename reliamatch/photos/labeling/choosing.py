"""Which images are worth a label: those that stand for many that no label is near and the model is unsure of."""

import numpy as np
from scipy.special import softmax

from reliamatch.fewlabels.heads import lead
from reliamatch.fewlabels.space import Space, nearest, sample

SHORTLIST = 1500  # rows that are compared with each other
MAX_COVERING = 3000  # labeled rows that they are compared with
WIDTH = 0.5  # the fall in cosine over which likeness falls by a factor of e
SHARPNESS = 4  # the logit of a typical row's best class, over the mean of its classes
FLOOR = 0.2  # the need of a row that the model is sure of. It may yet be of a class that has no label


def need(scores: np.ndarray, floor: float = FLOOR) -> np.ndarray:
    """For each row of class scores: about 1 where the best two tie, and `floor` where the best is far ahead."""
    top = np.partition(softmax(scores * (SHARPNESS / lead(scores)), axis=1), -2, axis=1)
    return (1 - top[:, -1] + top[:, -2]) ** 2 + floor


def most_telling(
    space: Space, features: np.ndarray, rows: np.ndarray, needs: np.ndarray, labeled: np.ndarray, count: int, seed: int
) -> list[int]:
    """Up to `count` of the `rows`, the best first. Each row has a need, and is covered by the label most like it.

    Every step takes the row that adds most to the sum of need times cover. With equal needs and no labels, that gives
    the typical members of distinct clusters.
    """
    if not len(rows) or count < 1:
        return []
    if len(rows) > SHORTLIST:  # priority sampling, under which the sums keep their expected values
        priorities = needs / (1 - np.random.default_rng([seed, len(labeled)]).random(len(rows)))
        order = np.argsort(-priorities)
        rows, needs = rows[order[:SHORTLIST]], needs[order[:SHORTLIST]].clip(priorities[order[SHORTLIST]])
    points, needs = space.smooth(features, rows), needs.astype(np.float32)
    likeness, cover = _likeness(points @ points.T), np.zeros(len(rows), np.float32)
    if len(labeled):
        anchors = space.smooth(features, labeled[sample(len(labeled), MAX_COVERING, seed)])
        cover = _likeness(nearest(points, anchors, 1, np.full(len(rows), -1))[1][:, 0])

    gains, chosen = np.maximum(likeness - cover, 0) @ needs, list[int]()
    while len(chosen) < min(count, len(rows)):
        best = int(gains.argmax())
        gains[best] = np.maximum(likeness[best] - cover, 0) @ needs
        if gains.argmax() == best:  # gains only ever fall, so the others need no update
            chosen.append(best)
            cover, gains[best] = np.maximum(cover, likeness[best]), -np.inf
    return rows[chosen].tolist()


def _likeness(cosines: np.ndarray) -> np.ndarray:
    return np.exp((cosines - 1) / WIDTH)
