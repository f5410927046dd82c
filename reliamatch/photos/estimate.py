"""Cross-validation on the given labels: how accurate is a model, and did the unlabeled images help?"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from reliamatch.data.training import UNLABELED
from reliamatch.filters import class_anchors

NEAR_COPY = 0.27  # two pictures count as one below this share of the typical distance within a class
NEVER = -1  # the fold of an image that is never held out
Z = 1.96

# (labels with some hidden, the rows that were hidden) -> logits of those rows, from a model trained without them
Trial = Callable[[Tensor, Tensor], Tensor]


class Interval(NamedTuple):
    """A value and its 95% interval, in percent."""

    value: float
    low: float
    high: float


def proportion(hits: Tensor) -> Interval:
    """Wilson's interval."""
    count, share = len(hits), hits.double().mean().item()
    middle = (share * count + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return Interval(100 * share, 100 * max(0, middle - reach), 100 * min(1, middle + reach))


def difference(hits: Tensor, other_hits: Tensor) -> Interval:
    """Bonett and Price's interval for two classifiers that were tested on the same images."""
    count, wins, losses = len(hits), int((hits & ~other_hits).sum()), int((~hits & other_hits).sum())
    middle = (wins - losses) / (count + 2)
    reach = Z * math.sqrt(((wins + losses + 2) / (count + 2) - middle**2) / (count + 2))
    return Interval(100 * (wins - losses) / count, 100 * max(-1, middle - reach), 100 * min(1, middle + reach))


def near_copies(features: Tensor, labels: Tensor) -> np.ndarray:
    """A group number for each row. Resized or recompressed copies and bursts of one scene share theirs."""
    count, classes, pairs = len(labels), int(labels.max()) + 1, []
    scatter = (features - class_anchors(features, labels, classes)[labels]).square().sum().item()
    typical = math.sqrt(2 * scatter / max(1, count - classes))
    for start in range(0, count, 512):
        close = torch.cdist(features[start : start + 512], features[start:]).topk(min(8, count - start), largest=False)
        rows, ranks = (close.values < NEAR_COPY * typical).nonzero().T
        pairs.append(start + torch.stack([rows, close.indices[rows, ranks]]))
    first, second = torch.cat(pairs, dim=1).numpy()
    return connected_components(coo_array((np.ones(len(first)), (first, second)), (count, count)), directed=False)[1]


def deal_folds(labels: Tensor, groups: np.ndarray, count: int, seed: int) -> Tensor:
    """A fold for each label. Groups stay whole, classes are spread evenly, and no fold holds all of a class."""
    _, first_members = np.unique(groups, return_index=True)
    shuffled = np.random.default_rng(seed).permutation(len(first_members))
    order = shuffled[labels.numpy()[first_members[shuffled]].argsort(kind="stable")]
    folds = torch.from_numpy(order.argsort()[groups] % count)
    for label in labels.unique():
        members = labels == label
        if len(folds[members].unique()) == 1:
            folds[torch.from_numpy(np.isin(groups, groups[members.numpy()]))] = NEVER
    return folds


@dataclass(frozen=True)
class HeldOut:
    """What models made of labeled images that they were not trained on."""

    rows: Tensor
    labels: Tensor
    logits: Tensor

    @property
    def hits(self) -> Tensor:
        return self.logits.argmax(dim=1) == self.labels

    @property
    def sharpness(self) -> float:
        """The factor on the logits that makes confidence match accuracy (temperature scaling).

        The targets are smoothed by one imagined mistake, so that a few lucky images cannot prove certainty.
        """
        if not len(self.rows):
            return 1.0
        factors, smoothing = torch.logspace(-1, 1.3, 47), 1 / (len(self.rows) + 2)
        losses = [F.cross_entropy(factor * self.logits, self.labels, label_smoothing=smoothing) for factor in factors]
        return factors[torch.stack(losses).argmin()].item()


def cross_validate(trial: Trial, labels: Tensor, folds: Tensor) -> HeldOut:
    """`folds` has an entry for each row, NEVER for the pool."""
    held = [(folds == fold).nonzero()[:, 0] for fold in folds.unique() if fold != NEVER]
    logits = [trial(labels.index_fill(0, rows, UNLABELED), rows) for rows in held]
    rows = torch.cat([*held, torch.empty(0, dtype=torch.long)])
    return HeldOut(rows, labels[rows], torch.cat([*logits, torch.empty(0, int(labels.max()) + 1)]))
