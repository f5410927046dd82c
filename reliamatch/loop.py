"""The method: train, select, transfer, restart. With `filters`, this file is the whole of ReliaMatch."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.history import History, Round
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.supervisor import Progress, Supervisor
from reliamatch.engine.trainer import Trainer
from reliamatch.extras import Rules
from reliamatch.filters import Evidence, Filter
from reliamatch.identity.own import running
from reliamatch.recipes import method_class, with_own_code


class Loop:
    """Iterate over it to train one round at a time, or call `finish`.

    With `checkpoints`, a folder, the same call resumes an interrupted run. `time_limit` is in seconds.
    """

    def __init__(
        self,
        data: TrainingData,
        settings: Settings,
        *,
        filters: Sequence[Filter] = (),
        runtime: Runtime | None = None,
        checkpoints: str | Path | None = None,
        time_limit: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self.data, self.settings = data, with_own_code(settings, filters)
        self.rules = Rules(self.settings, filters)  # `filters.select` and `filters.transfer`, and what plugs into them
        self.trainer = Trainer(data, self.settings, method_class(settings.method), runtime or Runtime.detect())
        self.supervisor = Supervisor(self.trainer, checkpoints, time_limit, on_progress)
        self.history: History = self.supervisor.history

    def __iter__(self) -> Iterator[Round]:
        """Every round from the first, those finished before an interruption included."""
        yield from list(self.history.rounds)
        while not self.history.stopped:
            with running([*self.rules.filters, self.trainer.method_class]):
                finished = self._round()
            yield finished

    def finish(self) -> Classifier:
        """Train what is left, and return the model of the best round on validation data."""
        for _ in self:
            pass
        model = copy.deepcopy(self.trainer.model)
        model.load_state_dict(self.history.best_weights)
        return model.eval()

    def _round(self) -> Round:
        history, settings = self.history, self.settings

        # 1. Train on the labeled set (Eq. 13). The last round stops here.
        model = self.supervisor.train_round()
        if history.stopped:
            return self.supervisor.end_round(model)

        # 2. Select among the images that have no label yet (Eqs. 2 to 10, and 12).
        labeled = history.labeled if settings.permanent else LabeledSet.of(self.data)
        pool = self.data.pool_ids[~torch.isin(self.data.pool_ids, labeled.ids)]
        evidence = observe(self.trainer, model, labeled, pool)
        selection = self.rules.select(evidence, history.rounds)
        finished = self.supervisor.end_round(model, evidence, selection)

        # 3. Transfer the survivors (Eq. 11), and forget the model that chose them.
        history.labeled = self.rules.transfer(labeled, selection, evidence)
        if settings.restart:
            self.trainer.restart(finished.number + 1)
        return finished


def observe(trainer: Trainer, model: Classifier, labeled: LabeledSet, pool: torch.Tensor) -> Evidence:
    """Embed the labeled set as it is, and the pool under `settings.pool_view`."""
    with trainer.runtime.seeded(trainer.settings.seed, "scoring", trainer.step):
        labeled_features, _ = trainer.embed(model, labeled.ids, "plain")
        features, probabilities = trainer.embed(model, pool, trainer.settings.pool_view)
    return Evidence(pool, features.cpu(), probabilities.cpu(), labeled_features.cpu(), labeled.labels)
