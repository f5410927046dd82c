"""FixMatch: a confident prediction on a weak view is the label of a strong view.

Sohn et al., "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence", NeurIPS 2020.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import is_long, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class FixMatch(Method):
    id = "fixmatch"
    title = "FixMatch"
    views = ("weak", "strong")

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        full = is_long(base)
        settings = base.replace(
            rounds=1,
            view="weak",
            batch_size=64 if full else 32,
            unlabeled_batch=448 if full else 48,
            learning_rate=0.03 if base.budget == "paper" else base.learning_rate,
            ema=0.01,
            operation_chance=1,
            translation=1,
            options={"threshold": 0.95, "weight": 1.0},
        )
        if base.budget == "cpu":  # as for reliamatch-plus, Muon is better on validation data in so short a run
            return settings.replace(optimizer="muon", schedule="linear", batch_size=64, unlabeled_batch=96)
        return settings

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, weak, strong = together(net, batch.x, *batch.views)
        confidence, labels = weak.detach().softmax(dim=1).max(dim=1)
        unlabeled = F.cross_entropy(strong, labels, reduction="none") * self.accepts(confidence, labels, batch.pool_ids)
        return F.cross_entropy(labeled, batch.y) + self.options["weight"] * unlabeled.mean()

    def accepts(self, confidence: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        """Which pseudo-labels count."""
        return confidence >= self.options["threshold"]
