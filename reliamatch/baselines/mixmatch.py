"""MixMatch: guess a sharpened label from two views, then apply mixup across labeled and unlabeled images alike.

Berthelot et al., "MixMatch: A Holistic Approach to Semi-Supervised Learning", NeurIPS 2019.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import average_span, is_long, linear_ramp, one_round, squared_error
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network, beta, mix


class MixMatch(Method):
    id = "mixmatch"
    title = "MixMatch"
    views = ("weak", "weak")

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        weight = {"svhn": 250, "cifar100": 150}.get(base.dataset, 75) if is_long(base) else 30
        # The source's ramp is 16,384 steps: this share of `paper`, and nearly half of `short`.
        ramp = 0.075 if base.budget == "paper" else 0.4
        options = {"weight": weight, "ramp": ramp, "temperature": 0.5}
        return one_round(cls, base, labeled=1 / 3, ema=average_span(base), mixup=0.75, options=options)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        with torch.no_grad():
            mean = torch.stack([net.quiet(images).softmax(dim=1) for images in batch.views]).mean(dim=0)
            guess = (mean.log() / self.options["temperature"]).softmax(dim=1)
        x, y = torch.cat([batch.x, *batch.views]), torch.cat([batch.y, guess, guess])
        if self.settings.mixup:
            share = beta(self.settings.mixup, x, len(x))
            x, y = mix(share.maximum(1 - share), x, y)  # each blend stays closer to the image whose place it takes
        logits, count = net(x), len(batch.x)
        weight = self.options["weight"] * linear_ramp(batch.progress, self.options["ramp"])
        return F.cross_entropy(logits[:count], y[:count]) + weight * squared_error(logits[count:], y[count:])
