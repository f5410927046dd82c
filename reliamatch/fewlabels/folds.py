"""Which labels are held out together. Shots of one part, site or burst must never test each other."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from reliamatch.fewlabels.space import Space, nearest

NEVER = -1  # the fold of a label that is never held out
NEAR_COPY = 0.27  # two rows are one picture below this share of the typical distance within a class
LINKS, BACKGROUND = 5, 15  # a row's series is among its nearest five, and its fifteenth shows how near strangers come
CLOSE = 0.9, 0.85, 0.8, 0.7  # of the distance to that stranger: the first, and the others to break up chains
CHAIN = 20  # more rows than this are look-alikes that touch, and no series
WHOLE = 0.6  # the share of close neighbours that have a label too, from which series count as labeled whole
COMMON = 0.25  # the share of the labels that such series must hold


def find_series(space: Space, features: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A group number for each of the labeled `rows`.

    Near copies always share theirs. Looser series do if they were labeled whole. Where labels fell at random instead,
    the pool has as many siblings among them as a held-out label has, and a test across a series is a fair one.
    """
    count, unit = len(rows), space.whiten(features[rows])
    if count < 3:
        return np.arange(count)
    others, cosines = nearest(unit, unit, min(LINKS, count - 1), np.arange(count))
    first, second = np.arange(count).repeat(others.shape[1]), others.ravel()
    x = features[rows] - space.centre
    means = np.stack([x[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
    typical = np.sqrt(2 * np.square(x - means[labels]).sum() / max(1, count - len(means)))
    apart = np.stack([np.linalg.norm(x - x[column], axis=1) for column in others.T], axis=1)
    copies = apart.ravel() <= NEAR_COPY * typical

    def joined(links: np.ndarray) -> np.ndarray:
        return connected_components(coo_array((links[links], (first[links], second[links])), (count, count)), False)[1]

    if len(space.rows) <= 2 * BACKGROUND:
        return joined(copies)
    around, around_cosines = nearest(unit, space.whitened, BACKGROUND, space.places(rows))
    stranger = 1 - around_cosines[:, -1]  # half of a squared distance
    gap, room = 1 - cosines.ravel(), np.minimum(stranger[first], stranger[second])
    mutual = (labels[first] == labels[second]) & (others[second] == first[:, None]).any(axis=1)
    close = mutual & (gap < CLOSE[0] ** 2 * room)
    siblings = space.rows[around[:, :LINKS][1 - around_cosines[:, :LINKS] < CLOSE[0] ** 2 * stranger[:, None]]]
    if len(set(first[close])) < COMMON * count or np.isin(siblings, rows).sum() < WHOLE * len(siblings):
        return joined(copies)
    for closer in CLOSE[1:]:
        series = joined(close)
        close &= (np.bincount(series)[series[first]] <= CHAIN) | (gap < closer**2 * room)
    return joined(copies | close)


def independent(labels: np.ndarray, groups: np.ndarray, classes: int = 0) -> np.ndarray:
    """For each class, the number of groups that have it."""
    return np.bincount(np.unique(np.stack([labels, groups]), axis=1)[0], minlength=classes)


def deal_folds(labels: np.ndarray, groups: np.ndarray, most: int, seed: int) -> np.ndarray:
    """A fold for each label. Groups stay whole, classes are spread evenly, and no fold holds all of a class.

    With three labels a class there are three folds, so that every class loses one label at a time. scikit-learn's
    StratifiedGroupKFold refuses small classes, and may leave a class out of training.
    """
    count = int(np.clip(np.median(independent(labels, groups)), 2, most))
    _, first_members, groups = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first_members))
    order = shuffled[labels[first_members[shuffled]].argsort(kind="stable")]
    folds = order.argsort()[groups] % count
    for label in np.unique(labels):
        if len(np.unique(folds[labels == label])) == 1:
            folds[groups == groups[labels == label][0]] = NEVER
    return folds
