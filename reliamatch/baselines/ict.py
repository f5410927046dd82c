"""ICT: the prediction for a blend of two images should be the blend of a mean teacher's predictions for each.

Verma et al., "Interpolation Consistency Training for Semi-Supervised Learning", IJCAI 2019.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import is_long, one_round, ramped_weight, squared_error, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network, mixup

TEACHER_STEPS = 1000  # the source's decay of 0.999


class ICT(Method):
    id = "ict"
    title = "ICT"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        options = {"weight": 100 if is_long(base) else 30, "ramp": 0.25}
        # Teacher and student see the same views, so only a slow teacher keeps the pair from drifting together.
        ema = min(TEACHER_STEPS * base.batch_size / base.images, 0.2)
        return one_round(cls, base, labeled=0.5, ema=ema, mixup=0.1 if base.dataset == "svhn" else 1, options=options)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        (images,) = batch.views
        x, y = mixup(self.settings.mixup, batch.x, batch.y)
        blend, targets = mixup(self.settings.mixup, images, net.teacher(images).softmax(dim=1))
        labeled, student = together(net, x, blend)
        consistency = squared_error(student, targets)
        return F.cross_entropy(labeled, y) + ramped_weight(batch.progress, self.options) * consistency
