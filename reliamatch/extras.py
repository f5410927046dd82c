"""Selection rules that are not in the paper. `filters.select` uses them only where a setting asks for one."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.errors import ReliaMatchError

# A researcher's own filter: (features, probabilities, anchors) -> one bool for each pool image.
Filter = Callable[[Tensor, Tensor, Tensor], Tensor]

EPSILON = 1e-8  # the guard against division by zero, here and in Eq. 7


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


def by_class(labels: Tensor) -> list[tuple[int, Tensor]]:
    """The positions of each class's members, from one sort however many classes there are."""
    return list(enumerate(labels.argsort(stable=True).split(labels.bincount().tolist())))
