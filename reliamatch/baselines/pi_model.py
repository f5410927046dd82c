"""The Pi model: two random views of an image should get the same prediction.

Laine and Aila, "Temporal Ensembling for Semi-Supervised Learning", ICLR 2017.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import one_round, ramped_weight, squared_error, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class PiModel(Method):
    id = "pi-model"
    title = "Π model"
    views = ("weak", "weak")

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return one_round(cls, base, options={"weight": 20, "ramp": 0.4})

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, first, second = together(net, batch.x, *batch.views)
        consistency = squared_error(first, second.softmax(dim=1))  # the gradient flows through both views
        return F.cross_entropy(labeled, batch.y) + ramped_weight(batch.progress, self.options) * consistency
