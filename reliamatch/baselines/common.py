"""The pieces that several baselines share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import Settings
from reliamatch.engine.trainer import images_per_step
from reliamatch.method import Method, Network

FEWEST_REFRESHES = 8  # or a run of one epoch would never label its pool


def one_round(method: type[Method], base: Settings, labeled: float = 0.25, **changes: Any) -> Settings:
    """The budget's optimizer, batch and steps, with `labeled` of a batch for labeled images, the rest for the pool."""
    batch_size = max(2, round(labeled * base.batch_size))
    pool = max(2, (base.batch_size - batch_size) // len(method.views))
    shared = {"rounds": 1, "first_round": 1, "last_round": 1, "view": "weak", "mixup": 0}
    return base.replace(batch_size=batch_size, unlabeled_batch=pool, **shared | changes)


def is_long(settings: Settings) -> bool:
    """Whether the budget suits a source's own loss weights and ramps, which were set for hundreds of epochs."""
    return settings.budget in ("paper", "short")


def average_span(base: Settings) -> float:
    """`ema` for a method that needs averaged weights: the network's own, or else 1% of the run."""
    return base.ema or 0.01


def epochs(method: Method) -> int:
    """How many times a run passes over the pool, or `FEWEST_REFRESHES` if that is more."""
    steps = method.settings.images // images_per_step(method.settings, type(method))
    return max(FEWEST_REFRESHES, math.ceil(steps * method.settings.unlabeled_batch / len(method.data.pool_ids)))


def running_rate(settings: Settings, method: type[Method]) -> float:
    """The step of a running mean over batches: the sources' 0.001, or more if that would span over 2% of the run."""
    return round(min(1, max(0.001, 50 * images_per_step(settings, method) / settings.images)), 4)


def together(net: Network, *images: Tensor) -> tuple[Tensor, ...]:
    """The logits of each group of images, from one pass, so that all are normalized alike."""
    return net(torch.cat(images)).split([len(group) for group in images])


def linear_ramp(progress: Tensor, length: float) -> Tensor:
    """From 0 to 1 over the first `length` of the run."""
    return (progress / length).clamp(max=1) if length else torch.ones_like(progress)


def ramped_weight(progress: Tensor, options: dict[str, float]) -> Tensor:
    """The option `weight`, raised along Laine and Aila's curve exp(-5 (1 - t)^2) over the first `ramp` of the run."""
    return options["weight"] * (-5 * (1 - linear_ramp(progress, options["ramp"])) ** 2).exp()


def squared_error(logits: Tensor, targets: Tensor) -> Tensor:
    """Between predicted and target probabilities: a mean over images and over classes, as in every source."""
    return F.mse_loss(logits.softmax(dim=1), targets)


def entropy(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, logits.softmax(dim=1))
