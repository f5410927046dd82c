"""Mean Teacher: the target for one view is what the averaged weights predict for another.

Tarvainen and Valpola, "Mean Teachers Are Better Role Models", NeurIPS 2017.
"""

import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import average_span, is_long, one_round, ramped_weight, squared_error, together
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class MeanTeacher(Method):
    id = "mean-teacher"
    title = "Mean Teacher"
    note = (
        "The SVHN cell is Oliver et al.'s, whose CIFAR-10 figure is 15.87 ± 0.28, and MixMatch's rerun has "
        "10.36 ± 0.25. Both were read in secondary copies."
    )
    views = ("weak", "weak")

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        options = {"weight": 100 if is_long(base) else 30, "ramp": 0.4}
        return one_round(cls, base, ema=average_span(base), options=options)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        labeled, student = together(net, batch.x, batch.views[0])
        consistency = squared_error(student, net.teacher(batch.views[1]).softmax(dim=1))
        return self.fit(labeled, student, batch) + ramped_weight(batch.progress, self.options) * consistency

    def fit(self, labeled: Tensor, pool: Tensor, batch: Batch) -> Tensor:
        """The part of the loss that has labels."""
        return F.cross_entropy(labeled, batch.y)
