"""ICT: the prediction for a blend of two images should be the blend of a mean teacher's predictions for each.

Verma et al., "Interpolation Consistency Training for Semi-Supervised Learning", IJCAI 2019.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import is_long, one_round, ramped_weight, squared_error, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network, mixup


class ICT(Method):
    id = "ict"
    title = "ICT"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        options = {"weight": 100 if is_long(base) else 30, "ramp": 0.25}
        return one_round(cls, base, labeled=0.5, ema=0.01, mixup=0.1 if base.dataset == "svhn" else 1, options=options)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        (images,) = batch.views
        x, y = mixup(self.settings.mixup, batch.x, batch.y)
        blend, teacher = mixup(self.settings.mixup, images, net.teacher(images))  # the official code blends logits
        labeled, student = together(net, x, blend)
        consistency = squared_error(student, teacher.softmax(dim=1))
        return F.cross_entropy(labeled, y) + ramped_weight(batch.progress, self.options) * consistency
