"""VAT: a prediction should survive the small change of its input that moves it most. EntMin also sharpens it.

Miyato et al., "Virtual Adversarial Training: A Regularization Method for Supervised and Semi-Supervised Learning",
TPAMI 2018.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import entropy, is_long, one_round, ramped_weight
from reliamatch.config import Settings
from reliamatch.method import Batch, Method, Network


class VAT(Method):
    id = "vat"
    title = "VAT"
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        # Both lengths are root mean squares of a standardized input's values: a norm of 6 on CIFAR is 0.108.
        # The source's xi, a norm of 1e-6, would be rounded away in bfloat16.
        eps = 0.108 if is_long(base) and base.dataset != "svhn" else 0.045
        return one_round(cls, base, options={"eps": eps, "xi": 0.01, "weight": 0.3, "ramp": 0.4, "entropy": 0})

    def loss(self, net: Network, batch: Batch) -> Tensor:
        x, count = torch.cat([batch.x, *batch.views]), len(batch.x)
        logits = net(x)
        clean = logits.detach().log_softmax(dim=1)

        def divergence(change: Tensor) -> Tensor:
            moved = net.quiet(x + change).log_softmax(dim=1)
            return F.kl_div(moved, clean, reduction="batchmean", log_target=True)

        probe = rescale(torch.randn_like(x), self.options["xi"]).requires_grad_()
        (direction,) = torch.autograd.grad(divergence(probe), probe)  # one power iteration
        smoothness = ramped_weight(batch.progress, self.options) * divergence(rescale(direction, self.options["eps"]))
        return F.cross_entropy(logits[:count], batch.y) + smoothness + self.options["entropy"] * entropy(logits[count:])


class VATEntMin(VAT):
    id = "vat-entmin"
    title = "VAT+EntMin"

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        settings = super().configure(base)
        return settings.replace(options=settings.options | {"entropy": 0.1})


def rescale(change: Tensor, length: float) -> Tensor:
    """Give each image's change this root mean square."""
    dims = tuple(range(1, change.ndim))
    # The gradient of a confident prediction is so small that its square would underflow.
    change = change / change.abs().amax(dim=dims, keepdim=True).clamp(min=torch.finfo(change.dtype).tiny)
    return F.normalize(change, dim=dims) * length * math.sqrt(change[0].numel())  # type: ignore[arg-type]
