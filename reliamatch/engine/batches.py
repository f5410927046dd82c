"""Which images each step trains on. A step's draw depends on the seed and the step's number alone."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from reliamatch.config import Settings
from reliamatch.data.training import TrainingData
from reliamatch.engine.runtime import Runtime


@dataclass(frozen=True)
class LabeledSet:
    """The paper's X_L: the given labels first, then pseudo-labels."""

    ids: Tensor
    labels: Tensor
    given: int
    soft: Tensor | None = None  # (pseudo-labels, classes) targets that replace the hard pseudo-labels

    @classmethod
    def of(cls, data: TrainingData) -> Self:
        return cls(data.labeled_ids, data.labels[data.labeled_ids], len(data.labeled_ids))


class Epochs:
    """An endless sequence of shuffled passes over `range(size)`, readable from any position."""

    def __init__(self, size: int, runtime: Runtime, *seed: object) -> None:
        self.size, self.runtime, self.seed = size, runtime, seed
        self.passes = -(-16_384 // size)  # shuffled at once, so that a tiny set costs no more than a large one
        self.number, self.order = -1, torch.empty(0)

    def read(self, start: int, count: int) -> Tensor:
        pieces = []
        while count:
            number, offset = divmod(start, self.passes * self.size)
            if number != self.number:
                with self.runtime.seeded(*self.seed, number):
                    draws = torch.rand(self.passes, self.size, device=self.runtime.device)
                self.number, self.order = number, draws.argsort(dim=1).flatten()
            pieces.append(self.order[offset : offset + count])
            start, count = start + len(pieces[-1]), count - len(pieces[-1])
        return torch.cat(pieces)


class Feed:
    """Labeled rows that fill `count` places of every batch."""

    def __init__(self, ids: Tensor, targets: Tensor, weights: Tensor, count: int, epochs: Epochs) -> None:
        self.ids, self.targets, self.weights = (part.to(epochs.runtime.device) for part in (ids, targets, weights))
        self.count, self.epochs = count, epochs

    def draw(self, first: int, steps: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, target probabilities and weights, each with the leading shape (steps, count)."""
        chosen = self.epochs.read(first * self.count, steps * self.count).view(steps, self.count)
        targets = self.targets[chosen]
        if targets.ndim == 2:
            targets = (targets[..., None] == torch.arange(classes, device=targets.device)).float()
        return self.ids[chosen], targets, self.weights[chosen]


def feeds(labeled: LabeledSet, classes: int, settings: Settings, runtime: Runtime, first_step: int) -> list[Feed]:
    """One feed for the whole set, or two if a share of each batch is kept for the given labels."""
    has_pseudo_labels = len(labeled.ids) > labeled.given
    given, pseudo = slice(labeled.given), slice(labeled.given, None)
    parts = [(slice(None), settings.batch_size)]
    if has_pseudo_labels and settings.labeled_share:
        reserved = min(max(1, round(settings.labeled_share * settings.batch_size)), settings.batch_size - 1)
        parts = [(given, reserved), (pseudo, settings.batch_size - reserved)]

    targets = labeled.labels
    if labeled.soft is not None:
        targets = torch.cat([F.one_hot(labeled.labels[given], classes).float(), labeled.soft])
    result = []
    for number, (rows, count) in enumerate(parts):
        labels = labeled.labels[rows]
        weights = balancing_weights(labels) if settings.class_weights and has_pseudo_labels else torch.ones(len(labels))
        epochs = Epochs(len(labels), runtime, settings.seed, "labeled", number, first_step)
        result.append(Feed(labeled.ids[rows], targets[rows], weights, count, epochs))
    return result


def balancing_weights(labels: Tensor) -> Tensor:
    """Weights with mean 1 that give every class the same total."""
    weights = 1 / labels.bincount()[labels]
    return weights / weights.mean()
