"""Pseudo-Label: a confident prediction is its own label, in the form that Oliver et al. evaluated.

Lee, "Pseudo-Label: The Simple and Efficient Semi-Supervised Learning Method for Deep Neural Networks", 2013.
Oliver et al., "Realistic Evaluation of Deep Semi-Supervised Learning Algorithms", NeurIPS 2018.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import one_round, ramped_weight, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class PseudoLabel(Method):
    id = "pseudo-label"
    title = "Pseudo-Label"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return one_round(cls, base, options={"threshold": 0.95, "weight": 1, "ramp": 0.4})

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, pool = together(net, batch.x, *batch.views)
        confidence, labels = pool.detach().softmax(dim=1).max(dim=1)
        confident = confidence > self.options["threshold"]
        self.log("pool_share", confident.float().mean())
        own = F.cross_entropy(pool, labels, reduction="none") * confident
        return F.cross_entropy(labeled, batch.y) + ramped_weight(batch.progress, self.options) * own.mean()
