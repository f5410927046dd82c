"""Eqs. 2 to 10 of the paper as pure tensor functions, and `select`, which applies them in order.

docs/method.md explains each place where the paper is silent or cannot work as printed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch import extras
from reliamatch.config import FilterSettings
from reliamatch.extras import EPSILON, Filter

CHUNK = 2048  # rows compared with the anchors at once, which bounds the memory used


@dataclass(frozen=True)
class Evidence:
    """What one round's model makes of the images. The filters see nothing else."""

    ids: Tensor  # (pool,) rows of the training images, ascending
    features: Tensor  # (pool, width)
    probabilities: Tensor  # (pool, classes)
    labeled_features: Tensor  # (labeled, width)
    labels: Tensor  # (labeled,) given labels and permanent pseudo-labels

    @cached_property
    def aligned_probabilities(self) -> Tensor:
        return extras.align(self.probabilities, self.labels)


@dataclass(frozen=True)
class Selection:
    """One round's verdict on each pool image."""

    ids: Tensor
    labels: Tensor  # the pseudo-label that each image gets if it is admitted
    confidence: Tensor
    kept: dict[str, Tensor]  # "pool", then the survivors after each filter, in order
    thresholds: dict[str, float]  # with Eq. 7's raw terms
    aligned: bool = False  # whether probabilities were aligned to the labels' class shares

    @property
    def admitted(self) -> Tensor:
        """Eq. 10: the images that passed every filter."""
        return list(self.kept.values())[-1]


def class_anchors(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Eq. 2: a class's anchor is the mean feature of its labeled images."""
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / labels.bincount(minlength=classes).clamp(min=1)[:, None]


def nearest_anchor(features: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 3: each image's highest cosine similarity to an anchor, and that anchor's class."""
    directions = F.normalize(anchors).T
    similarity, labels = features.new_empty(len(features)), features.new_empty(len(features), dtype=torch.long)
    for chunk, *out in zip(features.split(CHUNK), similarity.split(CHUNK), labels.split(CHUNK), strict=True):
        torch.max(F.normalize(chunk) @ directions, dim=1, out=tuple(out))
    return similarity, labels


def similarity_thresholds(features: Tensor, labels: Tensor, anchors: Tensor, settings: FilterSettings) -> Tensor:
    """Eq. 4: alpha times the lowest similarity of a labeled image to its own anchor. One value for each class."""
    pairs = zip(features.split(CHUNK), labels.split(CHUNK), strict=True)
    own = torch.cat([F.cosine_similarity(chunk, anchors[classes]) for chunk, classes in pairs])
    thresholds = own.quantile(settings.anchor_quantile).repeat(len(anchors))
    if settings.anchor_per_class:
        for label, members in extras.by_class(labels):
            if len(members) > 1:  # a lone image is its own anchor, and says nothing about the class's spread
                thresholds[label] = own[members].quantile(settings.anchor_quantile)
    return settings.alpha * thresholds


def top_class(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 5: the classifier's confidence, and its hard label."""
    top = probabilities.max(dim=1)
    return top.values, top.indices


def threshold_terms(ids: Tensor, labels: Tensor, confidence: Tensor, previous: Selection | None) -> dict[str, float]:
    """Eq. 6 and the terms of Eq. 7, over the images that passed filter 1."""
    mean = confidence.mean().item() if len(ids) else 0.0
    terms = {"mean_confidence": mean, "sigmoid": 1 / (1 + math.exp(-mean))}
    if previous is not None:
        before = torch.searchsorted(previous.ids, ids)
        # A changed label moves two entries of its one-hot row by 1.
        terms["label_change"] = math.sqrt(2 * (labels != previous.labels[before]).sum().item())
        terms["confidence_change"] = (confidence - previous.confidence[before]).norm().item()
        terms["ratio"] = mean * terms["label_change"] / (terms["confidence_change"] + EPSILON)
    return terms


def confidence_threshold(terms: dict[str, float], settings: FilterSettings) -> float:
    """Eq. 7. As printed its ratio has no upper bound, and above 1 it admits nobody: hence three readings."""
    if "ratio" not in terms:
        return max(terms["sigmoid"], settings.tau0)
    printed = max(terms["sigmoid"], terms["ratio"])
    return {"printed": printed, "capped": min(printed, settings.tau0), "sigmoid": terms["sigmoid"]}[settings.threshold]


def select(
    evidence: Evidence,
    settings: FilterSettings | None = None,
    previous: Selection | None = None,
    *,
    progress: float = 0.0,
    filters: Sequence[Filter] = (),
) -> Selection:
    """Label the pool and pass it through the filters. `progress` is 0 at a run's first selection and 1 at its last."""
    settings = settings or FilterSettings()
    aligned = (  # never in the paper. It is decided once, by the only model that has seen no pseudo-label
        previous.aligned
        if previous
        else extras.pool_resembles_labels(evidence.probabilities, evidence.labels, settings.prior_tolerance)
    )
    probabilities = evidence.aligned_probabilities if aligned else evidence.probabilities
    confidence, predicted = top_class(probabilities)
    anchors = class_anchors(evidence.labeled_features, evidence.labels, probabilities.shape[1])

    labels = predicted
    keep = torch.ones_like(labels, dtype=torch.bool)
    kept, thresholds = {"pool": keep}, {}

    # Filter 1, Eqs. 3 and 4: the image is near an anchor, which gives it its label.
    if settings.feature_filter:
        similarity, labels = nearest_anchor(evidence.features, anchors)
        if settings.similarity_filter:
            needed = similarity_thresholds(evidence.labeled_features, evidence.labels, anchors, settings)
            thresholds["similarity"] = needed.mean().item()
            keep = kept["similarity"] = keep & (similarity > needed[labels])
    near = keep

    # Filter 2, Eq. 9: the classifier gives the same label.
    if settings.feature_filter and settings.pseudo_label_filter and settings.agreement_filter:
        keep = kept["agreement"] = keep & (predicted == labels)

    # Filter 3, Eqs. 6 to 8: the classifier is confident.
    if settings.pseudo_label_filter and settings.confidence_filter:
        if settings.threshold in ("class-share", "pool-share"):  # other methods' rules
            share = thresholds["share"] = settings.first_share + progress * (settings.last_share - settings.first_share)
            groups = predicted if settings.threshold == "class-share" else torch.zeros_like(predicted)
            confident = extras.confident_share(confidence, groups, share)
        else:
            thresholds |= threshold_terms(evidence.ids[near], labels[near], confidence[near], previous)
            thresholds["confidence"] = confidence_threshold(thresholds, settings)
            confident = confidence > thresholds["confidence"]
        keep = kept["confidence"] = keep & confident

    # For ablations: a researcher's own filters, and the control that admits as many images by confidence alone.
    for own in filters:
        name, mask = extras.own_mask(own, evidence.features, probabilities, anchors)
        keep = kept[f"{name} ({len(kept)})" if name in kept else name] = keep & mask
    if settings.count_matched:
        labels = predicted
        kept = {"pool": kept["pool"], "count-matched": extras.most_confident(confidence, int(keep.sum()))}
    return Selection(evidence.ids, labels, confidence, kept, thresholds, aligned)
