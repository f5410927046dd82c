"""Linear classifiers on frozen features: from the labels alone, or with the pool through ReliaMatch's loop.

The settings were chosen on the benchmark's tuning images, which docs/own-images.md describes.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import register_model
from torch import Tensor, nn

from reliamatch.data.training import UNLABELED, TrainingData
from reliamatch.engine.runtime import Runtime
from reliamatch.filters import class_anchors
from reliamatch.loop import Loop
from reliamatch.photos.network import Head
from reliamatch.recipes import recipe

MAX_POOL = 50_000  # a linear head learns no more from a larger one
MAX_GRAPH = 12_000  # images among which neighbours are sought
NEIGHBOURS, HOPS = 10, 2
FLOOR = 0.1  # the weight left to directions along which neighbours share nothing
BIAS_INPUT = 0.1  # a constant beside features of length about 1, which stands in for the bias
STEPS = 200

# Every setting of `reliamatch-plus` that acts here, so that tuning it for other work leaves these results alone.
PLUS: dict[str, Any] = {
    "rounds": 10,
    "first_round": 1,
    "last_round": 1,
    "restart": False,
    "permanent": False,
    "feature_filter": True,
    "pseudo_label_filter": True,
    "similarity_filter": True,
    "agreement_filter": True,
    "confidence_filter": True,
    "alpha": 0.5,
    "anchor_quantile": 0,
    "anchor_per_class": False,
    "threshold": "class-share",
    "first_share": 0.5,
    "last_share": 1,
    "prior_tolerance": 0.35,  # the labels' class shares are assumed only for a pool that plainly has them
    "class_weights": False,  # equal weights would let rare classes grow into common ones
    "labeled_share": 0.25,
    "soft_labels": 0,
    "pool_view": "plain",
    "ema": 0,
    "mixup": 0,
    "dropout": 0,
    "momentum": 0.9,
    "schedule": "cosine",
    "warmup": 0,
    "curve_points": 1,
}


class LinearHead(nn.Module):
    """Features pass through unchanged, so the anchors live in the space that the head is given."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(classes, width))

    def forward_features(self, x: Tensor) -> Tensor:
        return x

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else F.linear(x, self.weight)


@register_model
def linear_head(in_chans: int = 3, num_classes: int = 10, **_: Any) -> LinearHead:
    return LinearHead(in_chans, num_classes)


def sample(rows: Tensor, most: int, seed: int) -> Tensor:
    """At most this many of `rows`, in their order."""
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:most].sort().values]


def training_rows(labels: Tensor, pool: Tensor, most: int, seed: int) -> Tensor:
    """The labeled rows, then at most this many of the pool's."""
    return torch.cat([(labels != UNLABELED).nonzero()[:, 0], sample(pool, most, seed)])


def neighbour_projection(features: Tensor, classes: int, seed: int) -> Tensor:
    """A (width, fewer) matrix that stretches the directions along which an image agrees with its neighbours.

    Neighbours mostly share their class, and differ in pose, colour and background. No label and no class prior enters.
    """
    x = features[sample(torch.arange(len(features)), MAX_GRAPH, seed)]
    x = x - x.mean(dim=0)
    unit, count = F.normalize(x), min(NEIGHBOURS + 1, len(x))
    neighbours = torch.cat([(chunk @ unit.T).topk(count).indices[:, 1:] for chunk in unit.split(512)])
    around = x
    for _ in range(HOPS):
        around = F.embedding_bag(neighbours, around, mode="mean")

    variances, axes = torch.linalg.eigh((x.T @ x).double())
    whiten = axes / (variances + variances.mean() + 1e-12).sqrt()  # only in part: faint directions are mostly noise
    shared = whiten.T @ (x.T @ around).double() @ whiten
    agreement, directions = torch.linalg.eigh(shared + shared.T)
    weights = agreement.clamp(min=0) / agreement.max().clamp(min=1e-12) + FLOOR
    return (whiten @ directions * weights)[:, -max(128, 4 * classes) :].float()


def train_head(features: Tensor, labels: Tensor, seed: int, projection: Tensor | None = None) -> Head:
    """Rows labeled UNLABELED are the pool. With none, the loop has one round, and this is logistic regression."""
    given, classes = labels != UNLABELED, int(labels.max()) + 1
    # The middle of the classes, not of the pool: that would lie inside its most common class.
    middle = class_anchors(features[given], labels[given], classes).mean(dim=0)
    projection = torch.eye(len(middle)) if projection is None else projection
    x = features @ projection - middle @ projection
    length = x.norm(dim=1).mean().clamp(min=1e-12)
    x = F.normalize(F.pad(x / length, (0, 1), value=BIAS_INPUT))

    batch, count = max(256, 4 * classes), int(given.sum())
    optimizer = {"optimizer": "sgd", "learning_rate": classes, "weight_decay": 0.02 / math.sqrt(count * classes)}
    size = {"backbone": "linear_head", "batch_size": batch, "images": STEPS * batch, "labels": count, "seed": seed}
    settings = recipe("reliamatch-plus", "cpu", "own", **PLUS | optimizer | size)
    data = TrainingData(x, labels, tuple(map(str, range(classes))))
    learned = Loop(data, settings, runtime=Runtime(torch.device("cpu"))).finish().backbone.weight.detach()

    # Scaling a row to length 1 never changes its top class, and every other step above is linear.
    weight = learned[:, :-1] @ projection.T / length
    return Head(weight, BIAS_INPUT * learned[:, -1] - weight @ middle)
