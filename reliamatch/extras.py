"""Selection rules that are not in the paper. They wrap `filters.select` and `filters.transfer`.

Under the paper's settings, `select` and `transfer` here give exactly what those two give.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch import filters as paper
from reliamatch.config import FilterSettings, Settings
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.history import Round
from reliamatch.errors import ReliaMatchError
from reliamatch.filters import EPSILON, Evidence, Filter, Selection, by_class


@dataclass(frozen=True)
class Rules:
    """How one run selects and transfers pseudo-labels."""

    settings: Settings
    filters: Sequence[Filter] = ()

    def select(self, evidence: Evidence, earlier: Sequence[Round]) -> Selection:
        previous, progress = earlier[-1].selection if earlier else None, len(earlier) / max(1, self.settings.rounds - 2)
        return select(evidence, self.settings, previous, progress=progress, filters=self.filters)

    def transfer(self, labeled: LabeledSet, selection: Selection, evidence: Evidence) -> LabeledSet:
        return transfer(labeled, selection, evidence, self.settings)


def select(
    evidence: Evidence,
    settings: FilterSettings | None = None,
    previous: Selection | None = None,
    *,
    progress: float = 0.0,
    filters: Sequence[Filter] = (),
) -> Selection:
    """The paper's filters, then any others. `progress` is 0 at a run's first selection and 1 at its last."""
    settings = settings or FilterSettings()
    if previous:  # decided once, by the only model that has seen no pseudo-label
        aligned = previous.aligned
    else:
        aligned = pool_resembles_labels(evidence.probabilities, evidence.labels, settings.prior_tolerance)
    evidence = _seen(evidence, aligned)
    by_share = settings.threshold in ("class-share", "pool-share")  # other methods' rules, in the place of filter 3
    selection = paper.select(evidence, settings.replace(confidence_filter=False) if by_share else settings, previous)
    keep, kept, labels = selection.admitted, selection.kept, selection.labels
    confidence, predicted = paper.top_class(evidence.probabilities)

    if by_share and settings.pseudo_label_filter and settings.confidence_filter:
        share = settings.first_share + progress * (settings.last_share - settings.first_share)
        groups = predicted if settings.threshold == "class-share" else torch.zeros_like(predicted)
        keep = kept["confidence"] = keep & confident_share(confidence, groups, share)
        selection.thresholds["share"] = share
    for own in filters:
        name, mask = own_mask(own, evidence.features, evidence.probabilities, evidence.anchors)
        keep = kept[f"{name} ({len(kept)})" if name in kept else name] = keep & mask
    if settings.count_matched:
        labels, kept = predicted, {"pool": kept["pool"], "count-matched": most_confident(confidence, int(keep.sum()))}
    return replace(selection, labels=labels, kept=kept, aligned=aligned)


def transfer(labeled: LabeledSet, selection: Selection, evidence: Evidence, settings: Settings) -> LabeledSet:
    """The paper's transfer. Unless it is `permanent`, earlier pseudo-labels leave. `soft_labels` are sharpened."""
    if not settings.permanent:
        labeled = LabeledSet(labeled.ids[: labeled.given], labeled.labels[: labeled.given], labeled.given)
    joined = paper.transfer(labeled, selection)
    if not settings.soft_labels:
        return joined
    probabilities = _seen(evidence, selection.aligned).probabilities[selection.admitted]
    soft = F.softmax(probabilities.log() / settings.soft_labels, dim=1)
    return replace(joined, soft=soft if labeled.soft is None else torch.cat([labeled.soft, soft]))


def _seen(evidence: Evidence, aligned: bool) -> Evidence:
    return replace(evidence, probabilities=align(evidence.probabilities, evidence.labels)) if aligned else evidence


def own_mask(own: Filter, features: Tensor, probabilities: Tensor, anchors: Tensor) -> tuple[str, Tensor]:
    """The name of a researcher's own filter, and the images that it keeps."""
    name = getattr(own, "__name__", type(own).__name__)
    mask = torch.as_tensor(own(features, probabilities, anchors), device=features.device)
    if mask.dtype != torch.bool or mask.shape != (len(features),):
        raise ReliaMatchError(
            f"The filter {name} must return {len(features)} bools, one for each pool image, "
            f"but returned {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return name, mask


def most_confident(confidence: Tensor, count: int) -> Tensor:
    """A mask of the `count` most confident images."""
    best = confidence.argsort(descending=True, stable=True)[:count]
    return torch.zeros_like(confidence, dtype=torch.bool).index_fill_(0, best, True)


def confident_share(confidence: Tensor, groups: Tensor, share: float) -> Tensor:
    """The most confident share of each group, so that no class is starved."""
    keep = torch.zeros_like(confidence, dtype=torch.bool)
    for _, members in by_class(groups):
        keep[members] = most_confident(confidence[members], round(share * len(members)))
    return keep


def pool_resembles_labels(probabilities: Tensor, labels: Tensor, tolerance: float) -> bool:
    """Whether the pool's predicted class shares are those of the labels, up to noise.

    The measure is the standard deviation of their log ratios. A pool with a 20:1 tail is near 0.9.
    """
    classes = probabilities.shape[1]
    predicted, given = (found.bincount(minlength=classes) + 1 for found in (probabilities.argmax(dim=1), labels))
    return (predicted / given).log().std().item() < tolerance


def align(probabilities: Tensor, labels: Tensor, passes: int = 20) -> Tensor:
    """Rescale each class until the pool's mean prediction has the labels' class shares."""
    prior = labels.bincount(minlength=probabilities.shape[1]) / len(labels)
    scale = torch.ones_like(prior)
    for _ in range(passes):
        row_scale = (probabilities @ scale).clamp(min=EPSILON).reciprocal()
        scale = prior / (row_scale @ probabilities / len(probabilities)).clamp(min=EPSILON)
    return F.normalize(probabilities * scale, p=1)
