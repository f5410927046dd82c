"""Try filters on the features of a first round that is trained once and kept."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from reliamatch.config import Settings
from reliamatch.errors import ReliaMatchError
from reliamatch.experiments import LOCAL
from reliamatch.experiments.run import benchmark_for, stages
from reliamatch.experiments.sources import project_path
from reliamatch.extras import select
from reliamatch.filters import Filter
from reliamatch.loop import Loop


class SavedRound:
    """The round is read from `out` if any run with these settings has trained it, whatever its filters were."""

    def __init__(self, settings: Settings, out: str | Path = LOCAL, data: str | Path = "data") -> None:
        self.settings, self.benchmark = settings, benchmark_for(settings, project_path(data))
        checkpoints = project_path(out) / settings.budget / "checkpoints"
        # Under a filter of its own, this loop never resumes a paused run that is past its first round.
        evidence = next(iter(Loop(self.benchmark.data, settings, filters=[_all], checkpoints=checkpoints))).evidence
        if evidence is None:
            raise ReliaMatchError(f"{settings.method} has one round, and so selects no pseudo-labels.")
        self.evidence = evidence

    def funnel(self, filters: Sequence[Filter] = (), **changes: Any) -> pd.DataFrame:
        """How many pool images are left after each filter, and what percentage of their pseudo-labels is right."""
        selection = select(self.evidence, self.settings.replace(**changes), filters=filters)
        left = {stage.name: (sum(stage.kept), stage.precision) for stage in stages(selection, self.benchmark)}
        return pd.DataFrame.from_dict(left, orient="index", columns=["kept", "precision"]).round(1)


def _all(features: Tensor, probabilities: Tensor, anchors: Tensor) -> Tensor:
    return torch.ones(len(features), dtype=torch.bool)
