"""Curriculum Labeling: train afresh on the most confident 20, 40 ... 100% of the pool, chosen anew each round.

Cascante-Bonilla et al., "Curriculum Labeling: Revisiting Pseudo-Labeling for Semi-Supervised Learning", AAAI 2021.
ReliaMatch takes its training recipe from there, so the two share a loop, a loss and an augmentation.
"""

from reliamatch.config import Settings
from reliamatch.method import Method


class CurriculumLabeling(Method):
    id = "curriculum-labeling"
    title = "Curriculum Labeling"
    note = (
        "Its own README reports 5.09 on CIFAR-10 with 4,000 labels, below ReliaMatch's 5.86. "
        "The command published there uses WRN-28-2, heavy augmentation, mixup and weight averaging."
    )

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        # At cpu, six fresh models are each too short to beat the first. docs/tuning.md has the trials.
        rounds, first_share = (3, 0.5) if base.budget == "cpu" else (6, 0.2)
        return base.replace(
            rounds=rounds,
            restart=True,
            permanent=False,
            feature_filter=False,
            threshold="pool-share",
            first_share=first_share,
            last_share=1.0,
        )
