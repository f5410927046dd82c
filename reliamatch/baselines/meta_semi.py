"""Meta-Semi: train on a soft-labeled blend only if its gradient also lowers the loss on labeled images.

Wang et al., "Meta-Semi: A Meta-Learning Approach for Semi-Supervised Learning", arXiv 2007.02394.
Only the abstract could be checked, and no official code was found: docs/baselines.md lists what is assumed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import average_span, one_round
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network, mixup


class MetaSemi(Method):
    id = "meta-semi"
    title = "Meta-Semi (unverified reconstruction)"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return one_round(cls, base, ema=average_span(base), mixup=1)

    def loss(self, net: Network, batch: Batch) -> Tensor:
        parameters = [parameter for parameter in net.model.parameters() if parameter.requires_grad]
        x, y = mixup(self.settings.mixup, batch.x, batch.y)
        wanted = torch.autograd.grad(F.cross_entropy(net.quiet(x), y), parameters)

        guess = net.teacher(*batch.views).softmax(dim=1)
        x, y = mixup(self.settings.mixup, torch.cat([batch.x, *batch.views]), torch.cat([batch.y, guess]))
        losses = F.cross_entropy(net.model(x)[1], y, reduction="none")  # a compiled pass has no second derivative

        # The batch's gradient is linear in the images' weights. So differentiating its dot product with `wanted`
        # by those weights gives every image's own dot product, without one backward pass for each.
        weights = torch.zeros_like(losses, requires_grad=True)
        gradient = torch.autograd.grad(losses, parameters, weights, create_graph=True)
        (agreement,) = torch.autograd.grad(gradient, weights, wanted, retain_graph=True)
        keep = agreement >= 0
        return (losses * keep).sum() / keep.sum().clamp(min=1)
