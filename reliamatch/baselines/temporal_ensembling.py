"""Temporal Ensembling: an image's target is the moving average of its own past predictions.

Laine and Aila, "Temporal Ensembling for Semi-Supervised Learning", ICLR 2017.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import one_round, ramped_weight, squared_error, together
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.method import Batch, Method, Network


class TemporalEnsembling(Method):
    id = "temporal-ensembling"
    title = "Temporal Ensembling"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return one_round(cls, base, options={"weight": 30, "ramp": 80 / 300, "decay": 0.6})

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        self.ensemble = torch.nn.Buffer(torch.zeros(len(data.images), len(data.classes)))

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, pool = together(net, batch.x, *batch.views)
        past, now = self.ensemble[batch.pool_ids], pool.detach().softmax(dim=1)
        self.ensemble.index_copy_(0, batch.pool_ids, now.lerp(past, self.options["decay"]))
        # After n visits a row sums to 1 - decay^n, which is the bias correction. A first visit costs nothing.
        total = past.sum(dim=1, keepdim=True)
        consistency = squared_error(pool, torch.where(total > 0, past / total, now))
        return F.cross_entropy(labeled, batch.y) + ramped_weight(batch.progress, self.options) * consistency
