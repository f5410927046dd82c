"""The whole loop in one call, on arrays in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.history import History
from reliamatch.engine.runtime import Runtime
from reliamatch.filters import Filter
from reliamatch.loop import Loop
from reliamatch.recipes import recipe


class Fitted(NamedTuple):
    model: Classifier
    history: History


def fit(
    images: Any,
    labels: Any,
    /,
    *,
    validation: tuple[Any, Any] | None = None,
    classes: Sequence[str] | None = None,
    method: str = "reliamatch",
    budget: str = "cpu",
    filters: Sequence[Filter] = (),
    device: str | None = None,
    checkpoints: str | Path | None = None,
    time_limit: float | None = None,
    flip: bool = False,
    **changes: Any,
) -> Fitted:
    """Train on uint8 images whose labels are integers, with -1 for the unlabeled ones.

    Without `validation` (images, labels) the last round's model is returned. A mirror image can be of another class,
    so flips are off until you pass `flip=True`.
    `changes` are fields of `Settings`, such as `images=`, the budget.
    """
    data = TrainingData.from_arrays(images, labels, validation, classes)
    settings = recipe(method, budget, "own", **changes | {"labels": len(data.labeled_ids), "flip": flip})
    runtime = Runtime.detect(device)
    loop = Loop(data, settings, filters=filters, runtime=runtime, checkpoints=checkpoints, time_limit=time_limit)
    return Fitted(loop.finish(), loop.history)
