"""The method: train, select, transfer, repeat. With `filters`, this file is the whole of ReliaMatch."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.batches import LabeledSet
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.history import History, Round
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.supervisor import Progress, Supervisor
from reliamatch.engine.trainer import Span, Trainer
from reliamatch.errors import ReliaMatchError
from reliamatch.filters import Evidence, Filter, Selection, select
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
        self.data, self.settings, self.filters = data, with_own_code(settings, filters), filters
        self.trainer = Trainer(data, self.settings, method_class(settings.method), runtime or Runtime.detect())
        self.ends = round_ends(self.trainer.total_steps, settings)
        folder = None if checkpoints is None else Path(checkpoints)
        self.supervisor = Supervisor(self.trainer, folder, time_limit, on_progress)
        self.history: History = self.supervisor.history

    def __iter__(self) -> Iterator[Round]:
        """Every round from the first, those finished before an interruption included."""
        yield from list(self.history.rounds)
        while not self.history.stopped:
            yield self._round()

    def finish(self) -> Classifier:
        """Train what is left, and return the model of the best round on validation data."""
        for _ in self:
            pass
        model = copy.deepcopy(self.trainer.model)
        model.load_state_dict(self.history.best_weights)
        return model.eval()

    def _round(self) -> Round:
        settings, trainer, history = self.settings, self.trainer, self.history
        number, labeled = len(history.rounds) + 1, history.labeled
        pool = self.data.pool_ids
        if settings.permanent:
            pool = pool[~torch.isin(pool, labeled.ids)]  # Eq. 12
        last = number == settings.rounds or not len(pool)

        # 1. Train. If the pool runs out early, the last round gets the rest of the budget.
        steps = range(self.ends[number - 1], self.ends[-1 if last else number])
        error = self.supervisor.train(Span(steps, steps if settings.restart else range(self.ends[-1])))
        model = trainer.settled_model(labeled)

        # 2. Select.
        evidence = selection = None
        if last:
            history.stopped = "last round" if number == settings.rounds else "pool empty"
        else:
            evidence = observe(trainer, model, labeled if settings.permanent else LabeledSet.of(self.data), pool)
            previous = history.rounds[-1].selection if history.rounds else None
            progress = (number - 1) / max(1, settings.rounds - 2)
            selection = select(evidence, settings, previous, progress=progress, filters=self.filters)
            if settings.restart and not selection.admitted.any():
                history.stopped = "nobody survived"
        finished = Round(number, len(labeled.ids), steps.stop * trainer.images_per_step, error, selection, evidence)
        history.add(finished, model.state_dict())

        # 3. Transfer, and forget the model that chose the labels.
        if evidence and selection and not history.stopped:
            history.labeled = transfer(labeled, selection, evidence, settings)
            if settings.restart:
                trainer.restart(number + 1)
        self.supervisor.charge("selection")
        return finished


def observe(trainer: Trainer, model: Classifier, labeled: LabeledSet, pool: torch.Tensor) -> Evidence:
    """Embed the labeled set as it is, and the pool under `settings.pool_view`."""
    with trainer.runtime.seeded(trainer.settings.seed, "scoring", trainer.step):
        labeled_features, _ = trainer.embed(model, labeled.ids, "plain")
        features, probabilities = trainer.embed(model, pool, trainer.settings.pool_view)
    return Evidence(pool, features.cpu(), probabilities.cpu(), labeled_features.cpu(), labeled.labels)


def transfer(labeled: LabeledSet, selection: Selection, evidence: Evidence, settings: Settings) -> LabeledSet:
    """Eq. 11: the admitted images join the labeled set. Unless transfer is permanent, the earlier ones leave it."""
    admitted = selection.admitted
    staying = len(labeled.ids) if settings.permanent else labeled.given
    soft = None
    if settings.soft_labels:
        probabilities = evidence.aligned_probabilities if selection.aligned else evidence.probabilities
        soft = F.softmax(probabilities[admitted].log() / settings.soft_labels, dim=1)
        if settings.permanent and labeled.soft is not None:
            soft = torch.cat([labeled.soft, soft])
    ids = torch.cat([labeled.ids[:staying], selection.ids[admitted]])
    return LabeledSet(ids, torch.cat([labeled.labels[:staying], selection.labels[admitted]]), labeled.given, soft)


def round_ends(total_steps: int, settings: Settings) -> list[int]:
    """0, then the step at which each round ends."""
    lengths = torch.ones(settings.rounds, dtype=torch.float64)
    lengths[0], lengths[-1] = settings.first_round, settings.last_round
    ends = [0, *(total_steps * lengths.cumsum(0) / lengths.sum()).round().long().tolist()]
    if len(set(ends)) < len(ends):
        raise ReliaMatchError(f"images={settings.images} leaves one of the {settings.rounds} rounds without a step.")
    return ends
