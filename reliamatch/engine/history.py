"""What a run has done so far: its finished rounds, its curve, and the labeled set that it now trains on."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from torch import Tensor

from reliamatch.engine.batches import LabeledSet
from reliamatch.filters import Evidence, Selection

StopReason = Literal["last round", "nobody survived", "pool empty"]


@dataclass(frozen=True)
class Round:
    number: int  # from 1
    labeled: int  # the size of the labeled set that it trained on, pseudo-labels included
    images_trained: int  # since the run began
    validation_error: float | None
    selection: Selection | None  # the last round selects nothing, because nothing would train on it
    evidence: Evidence | None = None  # large, so only on a round that has just been computed


@dataclass
class History:
    labeled: LabeledSet
    rounds: list[Round] = field(default_factory=list)
    curve: list[dict[str, Any]] = field(default_factory=list)  # round, images, seconds, loss, validation_error
    best_round: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    stopped: StopReason | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by activity, summed over every sitting

    def add(self, finished: Round, weights: dict[str, Tensor]) -> None:
        """Keep the weights if they are the best on validation data. A tie, or no such data, goes to the later round."""
        error = finished.validation_error
        if error is None or all(error <= (earlier.validation_error or 0) for earlier in self.rounds):
            self.best_round = finished.number
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        self.rounds.append(replace(finished, evidence=None))

    def to_tree(self) -> dict[str, Any]:
        rounds = [vars(past) | {"selection": past.selection and vars(past.selection)} for past in self.rounds]
        return vars(self) | {"labeled": vars(self.labeled), "rounds": rounds}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        rounds = [
            Round(**past | {"selection": past["selection"] and Selection(**past["selection"])})
            for past in tree["rounds"]
        ]
        rebuilt: dict[str, Any] = {"labeled": LabeledSet(**tree["labeled"]), "rounds": rounds}
        return cls(**tree | rebuilt)
