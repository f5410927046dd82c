"""Eqs. 2 to 10 of the paper as pure tensor functions, and `select`, which applies them in order.

docs/method.md explains each place where the paper is silent or cannot work as printed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import FilterSettings
from reliamatch.errors import ReliaMatchError

# A researcher's own filter: (features, probabilities, anchors) -> one bool for each pool image.
Filter = Callable[[Tensor, Tensor, Tensor], Tensor]

CHUNK = 2048  # rows compared with the anchors at once, which bounds the memory used
EPSILON = 1e-8  # Eq. 7's guard against division by zero


@dataclass(frozen=True)
class Evidence:
    """What one round's model makes of the images. The filters see nothing else."""

    ids: Tensor  # (pool,) rows of the training images, ascending
    features: Tensor  # (pool, width)
    probabilities: Tensor  # (pool, classes)
    labeled_features: Tensor  # (labeled, width)
    labels: Tensor  # (labeled,) given labels and permanent pseudo-labels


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
        for label, members in _by_class(labels):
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


def most_confident(confidence: Tensor, count: int) -> Tensor:
    """A mask of the `count` most confident images."""
    best = confidence.argsort(descending=True, stable=True)[:count]
    return torch.zeros_like(confidence, dtype=torch.bool).index_fill_(0, best, True)


def confident_share(confidence: Tensor, groups: Tensor, share: float) -> Tensor:
    """Not in the paper: the most confident share of each group, so that no class is starved."""
    keep = torch.zeros_like(confidence, dtype=torch.bool)
    for _, members in _by_class(groups):
        keep[members] = most_confident(confidence[members], round(share * len(members)))
    return keep


def pool_resembles_labels(probabilities: Tensor, labels: Tensor, tolerance: float) -> bool:
    """Not in the paper: whether the pool's predicted class shares are those of the labels, up to noise.

    The measure is the standard deviation of their log ratios. A pool with a 20:1 tail is near 0.9.
    """
    classes = probabilities.shape[1]
    predicted, given = (found.bincount(minlength=classes) + 1 for found in (probabilities.argmax(dim=1), labels))
    return (predicted / given).log().std().item() < tolerance


def align(probabilities: Tensor, labels: Tensor, passes: int = 20) -> Tensor:
    """Not in the paper: rescale each class until the pool's mean prediction has the labels' class shares."""
    prior = labels.bincount(minlength=probabilities.shape[1]) / len(labels)
    scale = torch.ones_like(prior)
    for _ in range(passes):
        row_scale = (probabilities @ scale).clamp(min=EPSILON).reciprocal()
        scale = prior / (row_scale @ probabilities / len(probabilities)).clamp(min=EPSILON)
    return F.normalize(probabilities * scale, p=1)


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
    probabilities = evidence.probabilities
    aligned = (
        previous.aligned  # decided once, by the only model that has seen no pseudo-label
        if previous
        else pool_resembles_labels(probabilities, evidence.labels, settings.prior_tolerance)
    )
    if aligned:
        probabilities = align(probabilities, evidence.labels)
    confidence, predicted = top_class(probabilities)
    anchors = class_anchors(evidence.labeled_features, evidence.labels, probabilities.shape[1])

    labels = predicted
    keep = torch.ones_like(labels, dtype=torch.bool)
    kept, thresholds = {"pool": keep}, {}

    if settings.feature_filter:
        similarity, labels = nearest_anchor(evidence.features, anchors)
        if settings.similarity_filter:  # filter 1
            needed = similarity_thresholds(evidence.labeled_features, evidence.labels, anchors, settings)
            thresholds["similarity"] = needed.mean().item()
            keep = kept["similarity"] = keep & (similarity > needed[labels])
    near = keep

    if settings.pseudo_label_filter:
        if settings.feature_filter and settings.agreement_filter:  # filter 2, Eq. 9
            keep = kept["agreement"] = keep & (predicted == labels)
        if settings.confidence_filter:  # filter 3, Eq. 8
            if settings.threshold in ("class-share", "pool-share"):
                share = settings.first_share + progress * (settings.last_share - settings.first_share)
                thresholds["share"] = share
                groups = predicted if settings.threshold == "class-share" else torch.zeros_like(predicted)
                confident = confident_share(confidence, groups, share)
            else:
                thresholds |= threshold_terms(evidence.ids[near], labels[near], confidence[near], previous)
                thresholds["confidence"] = confidence_threshold(thresholds, settings)
                confident = confidence > thresholds["confidence"]
            keep = kept["confidence"] = keep & confident

    for own in filters:
        name = getattr(own, "__name__", type(own).__name__)
        mask = torch.as_tensor(own(evidence.features, probabilities, anchors), device=keep.device)
        if mask.dtype != torch.bool or mask.shape != keep.shape:
            raise ReliaMatchError(
                f"The filter {name} must return {len(keep)} bools, one for each pool image, "
                f"but returned {mask.dtype} of shape {tuple(mask.shape)}."
            )
        keep = kept[f"{name} ({len(kept)})" if name in kept else name] = keep & mask

    if settings.count_matched:
        labels, kept = predicted, {"pool": kept["pool"], "count-matched": most_confident(confidence, int(keep.sum()))}
    return Selection(evidence.ids, labels, confidence, kept, thresholds, aligned)


def _by_class(labels: Tensor) -> list[tuple[int, Tensor]]:
    """The positions of each class's members, from one sort however many classes there are."""
    return list(enumerate(labels.argsort(stable=True).split(labels.bincount().tolist())))
