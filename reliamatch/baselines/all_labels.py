"""The floor: the supervised control, which `experiments.run` hands the label of every training image."""

from reliamatch.baselines.supervised import Supervised


class AllLabels(Supervised):
    id = "all-labels"
    title = "Every label"
