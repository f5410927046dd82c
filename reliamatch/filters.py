"""Eqs. 2 to 11 of the paper as pure tensor functions, and `select`, which applies the filters in order.

docs/method.md explains each place where the paper is silent or cannot work as printed. The walkthrough shows these
functions in a notebook, so their lines are kept short.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import FilterSettings
from reliamatch.engine.batches import LabeledSet

CHUNK = 2048  # rows compared with the anchors at once, which bounds the memory used
EPSILON = 1e-8  # Eq. 7's guard against division by zero

# A researcher's own filter: (features, probabilities, anchors) -> one bool for each pool image.
Filter = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Evidence:
    """What one round's model makes of the images. The filters see nothing else."""

    ids: Tensor  # (pool,) rows of the training images, ascending
    features: Tensor  # (pool, width)
    probabilities: Tensor  # (pool, classes)
    labeled_features: Tensor  # (labeled, width)
    labels: Tensor  # (labeled,) given labels and permanent pseudo-labels

    @property
    def anchors(self) -> Tensor:
        return class_anchors(self.labeled_features, self.labels, self.probabilities.shape[1])


@dataclass(frozen=True)
class Selection:
    """One round's verdict on each pool image."""

    ids: Tensor
    labels: Tensor  # the pseudo-label that each image gets if it is admitted
    confidence: Tensor
    kept: dict[str, Tensor]  # "pool", then the survivors after each filter, in order
    thresholds: dict[str, float]  # with Eq. 7's raw terms
    aligned: bool = False  # whether `extras` aligned the probabilities to the labels' class shares

    @property
    def admitted(self) -> Tensor:
        """Eq. 10: the images that passed every filter."""
        return list(self.kept.values())[-1]


def class_anchors(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Eq. 2: a class's anchor is the mean feature of its labeled images."""
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]


def nearest_anchor(features: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 3: each image's best cosine similarity to an anchor, and that class."""
    directions = F.normalize(anchors).T
    similarity = features.new_empty(len(features))
    labels = torch.empty_like(similarity, dtype=torch.long)
    for start in range(0, len(features), CHUNK):
        rows = slice(start, start + CHUNK)
        cosines = F.normalize(features[rows]) @ directions
        similarity[rows], labels[rows] = cosines.max(dim=1)
    return similarity, labels


def similarity_thresholds(
    features: Tensor,
    labels: Tensor,
    anchors: Tensor,
    settings: FilterSettings,
) -> Tensor:
    """Eq. 4: alpha times the lowest similarity of a labeled image to its own anchor."""
    pairs = zip(features.split(CHUNK), labels.split(CHUNK), strict=True)
    own = torch.cat([F.cosine_similarity(chunk, anchors[ids]) for chunk, ids in pairs])
    thresholds = own.quantile(settings.anchor_quantile).repeat(len(anchors))  # one a class
    if settings.anchor_per_class:
        for label, members in by_class(labels):
            if len(members) > 1:  # a lone image is its own anchor
                thresholds[label] = own[members].quantile(settings.anchor_quantile)
    return settings.alpha * thresholds


def top_class(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 5: the classifier's confidence, and its hard label."""
    top = probabilities.max(dim=1)
    return top.values, top.indices


def threshold_terms(
    ids: Tensor,
    labels: Tensor,
    confidence: Tensor,
    previous: Selection | None,
) -> dict[str, float]:
    """Eq. 6 and the terms of Eq. 7, over the images that passed filter 1."""
    mean = confidence.mean().item() if len(ids) else 0.0
    terms = {"mean_confidence": mean, "sigmoid": 1 / (1 + math.exp(-mean))}
    if previous is not None:
        before = torch.searchsorted(previous.ids, ids)
        changed = int((labels != previous.labels[before]).sum())
        terms["changed_share"] = changed / max(1, len(ids))
        terms["label_change"] = math.sqrt(2 * changed)  # two one-hot entries move by 1
        moved = (confidence - previous.confidence[before]).norm().item()
        terms["confidence_change"] = moved
        terms["ratio"] = mean * terms["label_change"] / (moved + EPSILON)
    return terms


def confidence_threshold(terms: dict[str, float], settings: FilterSettings) -> float:
    """Eq. 7. As printed it passes 1 and admits nobody, so there are four readings."""
    floor = terms["sigmoid"]
    if "ratio" not in terms:  # the first round
        return max(floor, settings.tau0)
    return {
        "printed": max(floor, terms["ratio"]),
        "capped": min(max(floor, terms["ratio"]), settings.tau0),
        "described": max(floor, terms["mean_confidence"] * (1 - terms["changed_share"])),
        "sigmoid": floor,
    }[settings.threshold]


def select(
    evidence: Evidence,
    settings: FilterSettings,
    previous: Selection | None = None,
) -> Selection:
    """Label the pool, and pass it through the three filters. Each `if` is an ablation."""
    confidence, predicted = top_class(evidence.probabilities)
    labels, keep = predicted, torch.ones_like(predicted, dtype=torch.bool)
    kept, thresholds = {"pool": keep}, {}

    # Filter 1, Eqs. 2 to 4: the image is near an anchor, which gives it its label.
    if settings.feature_filter:
        anchors = evidence.anchors
        similarity, labels = nearest_anchor(evidence.features, anchors)
        if settings.similarity_filter:
            labeled = evidence.labeled_features, evidence.labels
            needed = similarity_thresholds(*labeled, anchors, settings)
            thresholds["similarity"] = needed.mean().item()
            keep = kept["similarity"] = similarity > needed[labels]
    near = evidence.ids[keep], labels[keep], confidence[keep]

    # Filter 2, Eq. 9: the classifier gives the same label.
    both_modules = settings.feature_filter and settings.pseudo_label_filter
    if both_modules and settings.agreement_filter:
        keep = kept["agreement"] = keep & (predicted == labels)

    # Filter 3, Eqs. 6 to 8: the classifier is confident.
    if settings.pseudo_label_filter and settings.confidence_filter:
        thresholds |= threshold_terms(*near, previous)
        thresholds["confidence"] = confidence_threshold(thresholds, settings)
        kept["confidence"] = keep & (confidence > thresholds["confidence"])

    return Selection(evidence.ids, labels, confidence, kept, thresholds)


def transfer(labeled: LabeledSet, selection: Selection) -> LabeledSet:
    """Eq. 11: the admitted images join the labeled set, with their pseudo-labels."""
    ids = torch.cat([labeled.ids, selection.ids[selection.admitted]])
    labels = torch.cat([labeled.labels, selection.labels[selection.admitted]])
    return LabeledSet(ids, labels, labeled.given)


def by_class(labels: Tensor) -> list[tuple[int, Tensor]]:
    """The positions of each class's members, from one sort however many classes there are."""
    return list(enumerate(labels.argsort(stable=True).split(labels.bincount().tolist())))
