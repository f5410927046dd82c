"""The Ladder network's Gamma model: classify through noise in every layer, and learn to denoise the top one.

Rasmus et al., "Semi-Supervised Learning with Ladder Networks", NeurIPS 2015.
"""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reliamatch.baselines.common import one_round
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.method import Batch, Method, Network, frozen_statistics


class Ladder(Method):
    id = "ladder"
    title = "Ladder Net (Γ model, adapted)"
    note = "Laine and Aila's table has 20.40 ± 0.47 for it, and 12.36 ± 0.31 for the Π model."
    views = ("weak",)

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        return one_round(cls, base, labeled=0.5, options={"noise": 0.3, "weight": 4, "clip": 1})

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        start = torch.zeros(5, 2, 1, len(data.classes))  # the source's a1 to a5 for the centre, a6 to a10 for the gain
        start[1] = 1
        self.denoiser = nn.Parameter(start)
        # The cost is quartic in `above`, whose tails are long, so without a limit SGD can make it diverge.
        if longest := self.options.get("clip"):
            self.denoiser.register_hook(lambda gradient: gradient / (gradient.norm() / longest).clamp(min=1))

    def loss(self, net: Network, batch: Batch) -> Tensor:
        x, count = torch.cat([batch.x, *batch.views]), len(batch.x)
        clean, _, _ = standardize(net(x))
        # These backbones end in a linear layer, so its batch mean and spread stand in for a last BatchNorm's.
        top, mean, spread = standardize(self.noisy_pass(net.model, x))
        top = self.corrupt(top)
        logits = mean + spread * top

        above, _, _ = standardize(logits.softmax(dim=1))
        a1, a2, a3, a4, a5 = self.denoiser
        centre, gain = a1 * (a2 * above + a3).sigmoid() + a4 * above + a5
        denoising = F.mse_loss(((top - centre) * gain + centre)[count:], clean[count:])
        return F.cross_entropy(logits[:count], batch.y) + self.options["weight"] * denoising

    def corrupt(self, values: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        noise = torch.randn_like(values.movedim(1, -1)).movedim(-1, 1)  # a CPU draws fast only in memory order
        return values + self.options["noise"] * scale * noise

    def noisy_pass(self, model: Classifier, x: Tensor) -> Tensor:
        """Logits, with noise on the input and on each BatchNorm's standardized values."""

        def hook(norm: Any, inputs: object, output: Tensor) -> Tensor:
            return self.corrupt(output, norm.weight.to(output.dtype)[:, None, None] if norm.affine else 1.0)

        with frozen_statistics(model), ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    hooks.enter_context(module.register_forward_hook(hook))
            return model(self.corrupt(x))[1]


def standardize(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column at mean 0 and spread 1 over the batch, and the mean and spread that it had."""
    variance, mean = torch.var_mean(values, dim=0, correction=0)
    spread = (variance + 1e-10).sqrt()
    return (values - mean) / spread, mean, spread
