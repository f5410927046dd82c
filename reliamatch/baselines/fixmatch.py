"""FixMatch: a confident prediction on a weak view is the label of a strong view.

Sohn et al., "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence", NeurIPS 2020.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import average_span, is_long, together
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
            ema=average_span(base),
            operation_chance=1,
            translation=1,
            options={"threshold": 0.95, "weight": 1.0},
        )
        if base.budget == "cpu":  # Muon is better on validation data in so short a run
            return settings.replace(optimizer="muon", schedule="linear", batch_size=64, unlabeled_batch=96)
        return settings

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, weak, strong = together(net, batch.x, *batch.views)
        probabilities = weak.detach().softmax(dim=1)
        weights = self.weights(probabilities, batch.pool_ids)
        self.log("pool_share", weights.float().mean())
        unlabeled = F.cross_entropy(strong, probabilities.max(dim=1).indices, reduction="none") * weights
        return (
            F.cross_entropy(labeled, batch.y)
            + self.options["weight"] * unlabeled.mean()
            + self.penalty(strong, weights)
        )

    def weights(self, probabilities: Tensor, ids: Tensor) -> Tensor:
        """How much each pseudo-label counts."""
        return probabilities.amax(dim=1) >= self.options["threshold"]

    def penalty(self, strong: Tensor, weights: Tensor) -> Tensor | float:
        """A further term on the strong views' logits. FixMatch has none."""
        return 0
