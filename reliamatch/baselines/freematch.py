"""FreeMatch: FixMatch with thresholds that follow the model's running confidence, and a term for class fairness.

Wang et al., "FreeMatch: Self-adaptive Thresholding for Semi-supervised Learning", ICLR 2023.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.baselines.common import running_rate
from reliamatch.baselines.fixmatch import FixMatch
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier


class FreeMatch(FixMatch):
    id = "freematch"
    title = "FreeMatch"

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        settings, ceiling = super().configure(base), 0.95 if base.dataset == "svhn" else 1
        options = {"weight": 1, "fairness": 0.001, "ceiling": ceiling, "rate": running_rate(settings, cls)}
        return settings.replace(options=options)

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        chance = torch.full((len(data.classes),), 1 / len(data.classes))
        # Running means over the pool: of the top probability, of each class's probability, and of each class's votes.
        self.threshold, self.mean, self.votes = (
            torch.nn.Buffer(value.clone()) for value in (chance[0], chance, chance)
        )

    def weights(self, probabilities: Tensor, ids: Tensor) -> Tensor:
        (confidence, labels), rate = probabilities.max(dim=1), self.options["rate"]
        self.threshold.lerp_(confidence.mean(), rate).clamp_(max=self.options["ceiling"])
        self.mean.lerp_(probabilities.mean(dim=0), rate)
        self.votes.lerp_(_one_hot(probabilities).mean(dim=0), rate)
        return confidence >= self.threshold * self.mean[labels] / self.mean.max()

    def penalty(self, strong: Tensor, weights: Tensor) -> Tensor:
        """Among the accepted images, each class's probability for each vote is compared with the running one."""
        probabilities, accepted = strong.softmax(dim=1), weights.float()
        now = _for_each_vote(accepted @ probabilities, accepted @ _one_hot(probabilities))
        agreement = _for_each_vote(self.mean, self.votes) @ (now + 1e-12).log()
        return self.options["fairness"] * agreement * accepted.max()


def _one_hot(probabilities: Tensor) -> Tensor:
    return torch.zeros_like(probabilities).scatter_(1, probabilities.argmax(dim=1, keepdim=True), 1)


def _for_each_vote(probability: Tensor, votes: Tensor) -> Tensor:
    return F.normalize(probability * torch.where(votes > 1e-30, 1 / votes, 0), p=1, dim=0)
