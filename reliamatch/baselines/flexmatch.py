"""FlexMatch: FixMatch with a lower threshold for each class that the model has not learned yet.

Zhang et al., "FlexMatch: Boosting Semi-Supervised Learning with Curriculum Pseudo Labeling", NeurIPS 2021.
"""

import torch
from torch import Tensor

from reliamatch.baselines.fixmatch import FixMatch
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier


class FlexMatch(FixMatch):
    id = "flexmatch"
    title = "FlexMatch"
    note = "On SVHN its code also trains on the extra split, which no run here uses."

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__(settings, data, model)
        # Each image's last confident class. One extra class stands for "none yet", and another for "labeled".
        classes = len(data.classes)
        self.learned = torch.nn.Buffer(torch.full_like(data.labels, classes + 1).index_fill(0, data.pool_ids, classes))

    def weights(self, probabilities: Tensor, ids: Tensor) -> Tensor:
        confidence, labels = probabilities.max(dim=1)
        counts = self.learned.new_zeros(len(self.data.classes) + 2)
        counts.index_add_(0, self.learned, torch.ones_like(self.learned))
        effect = counts[labels] / counts[:-1].max()  # "none yet" takes part, which is the thresholds' warm-up
        confident = super().weights(probabilities, ids)
        self.learned.index_copy_(0, ids, torch.where(confident, labels, self.learned[ids]))
        return confidence >= self.options["threshold"] * effect / (2 - effect)
