"""SoftMatch: FixMatch with a weight in place of the threshold. It falls off as a Gaussian below the mean confidence.

Chen et al., "SoftMatch: Addressing the Quantity-Quality Trade-off in Semi-supervised Learning", ICLR 2023.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import running_rate
from reliamatch.baselines.fixmatch import FixMatch
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier


class SoftMatch(FixMatch):
    id = "softmatch"
    title = "SoftMatch"

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        settings = super().configure(base)
        return settings.replace(options={"weight": 1, "sigmas": 2, "rate": running_rate(settings, cls)})

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        self.classes = torch.nn.Buffer(torch.zeros(len(data.classes)))  # the running mean prediction
        self.mean = torch.nn.Buffer(torch.tensor(1 / len(data.classes)))  # of the confidence
        self.variance = torch.nn.Buffer(torch.tensor(1.0))

    def weights(self, probabilities: Tensor, ids: Tensor) -> Tensor:
        """The weight comes from a prediction that is aligned to equal class shares. The label does not."""
        rate, now = self.options["rate"], probabilities.mean(dim=0)
        self.classes.copy_(torch.where(self.classes.any(), self.classes.lerp(now, rate), now))
        confidence = F.normalize(probabilities / (self.classes + 1e-6), p=1).amax(dim=1)
        self.mean.lerp_(confidence.mean(), rate)
        self.variance.lerp_(confidence.var(), rate)
        shortfall = self.options["sigmas"] * (self.mean - confidence).clamp(min=0)
        return (-(shortfall**2) / (2 * self.variance.clamp(min=1e-12))).exp()
