"""The floor: the supervised control, which `experiments.run` hands the label of every training image."""

from reliamatch.baselines.supervised import Supervised
from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.errors import ReliaMatchError


class AllLabels(Supervised):
    id = "all-labels"
    title = "Every label"

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        if len(data.pool_ids):
            raise ReliaMatchError(f"{self.id} needs a label for every image.")
        super().__init__(settings, data, model)
