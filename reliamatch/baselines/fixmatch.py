"""FixMatch: a confident prediction on a weak view is the label of a strong view.

Sohn et al., "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence", NeurIPS 2020.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class FixMatch(Method):
    id = "fixmatch"
    title = "FixMatch"
    views = ("weak", "strong")

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        full = base.budget in ("paper", "short")
        return base.replace(
            rounds=1,
            view="weak",
            batch_size=64 if full else 32,
            unlabeled_batch=448 if full else 48,
            learning_rate=0.03 if base.budget == "paper" else base.learning_rate,
            ema=0.01,
            options={"threshold": 0.95, "weight": 1.0},
        )

    def loss(self, net: Network, batch: Batch) -> Tensor:
        sizes = [len(images) for images in (batch.x, *batch.views)]
        labeled, weak, strong = net(torch.cat([batch.x, *batch.views])).split(sizes)
        confidence, labels = weak.detach().softmax(dim=1).max(dim=1)
        unlabeled = F.cross_entropy(strong, labels, reduction="none") * (confidence >= self.options["threshold"])
        return F.cross_entropy(labeled, batch.y) + self.options["weight"] * unlabeled.mean()
