"""PL-CB: mixup on soft pseudo-labels that are renewed every epoch, with two penalties against confirmation bias.

Arazo et al., "Pseudo-Labeling and Confirmation Bias in Deep Semi-Supervised Learning", IJCNN 2020.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import entropy, epochs, is_long, one_round
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.method import Batch, Embed, Method, Network, mixup


class PLCB(Method):
    id = "pl-cb"
    title = "PL-CB"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        options = {"prior": 0.8, "entropy": 0.4, "start": 0.025 if is_long(base) else 0.15, "each_step": 1}
        return one_round(cls, base, labeled=0.16 if is_long(base) else 0.5, mixup=1, options=options)

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        self.refreshes = epochs(self)
        self.targets = torch.nn.Buffer(torch.zeros(len(data.images), len(data.classes)))
        self.started = torch.nn.Buffer(torch.tensor(False))

    def refresh(self, embed: Embed, progress: float) -> None:
        if progress >= self.options["start"]:
            ids = self.data.pool_ids
            if self.options.get("each_step"):  # only images that no step has reached, as in a very large pool
                ids = ids[~self.targets[ids].any(dim=1).cpu()]
            if len(ids):
                self.targets[ids] = embed(ids, "plain")[1]
            self.started.fill_(True)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        x, y = torch.cat([batch.x, *batch.views]), torch.cat([batch.y, self.targets[batch.pool_ids]])
        if self.options.get("each_step"):  # next epoch's labels, normalized by unmixed images as in the source
            with torch.no_grad():
                self.targets.index_copy_(0, batch.pool_ids, net.quiet(batch.views[0]).softmax(dim=1))
        # Until the pool has labels, the labeled images take its places too.
        rows = torch.arange(len(x), device=x.device)
        rows = torch.where(self.started, rows, rows % len(batch.x))
        x, y = mixup(self.settings.mixup, x[rows], y[rows])
        logits = net(x)
        # The KL divergence from a uniform prior to the batch's mean prediction.
        log_mean = logits.log_softmax(dim=1).logsumexp(dim=0) - math.log(len(x))
        imbalance = -log_mean.mean() - math.log(len(log_mean))
        penalties = self.options["prior"] * imbalance + self.options["entropy"] * entropy(logits)
        return F.cross_entropy(logits, y) + self.started * penalties
