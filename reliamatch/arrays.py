"""The whole loop in one call, on arrays in memory."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reliamatch.controls import STRONG
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.engine.history import History
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.supervisor import Progress
from reliamatch.errors import ReliaMatchError
from reliamatch.filters import Filter
from reliamatch.loop import Loop
from reliamatch.recipes import method_class, recipe

# Fields of `Settings` that no argument of `fit` can change, and what to do instead.
FIXED = {
    "labels": "every label that you pass is used. Set the others to -1",
    "pool_imbalance": "it thins a benchmark's pool. Pass only the images that you want in yours",
    "pool_unknown": "it changes a benchmark's pool. Pass the images that you want in yours",
    "image_size": "it resizes a benchmark's images. Pass yours at the size that you want",
    "features": "it embeds a benchmark. For a frozen network on your own images, use `reliamatch.photos.fit`",
    "data_digest": "it is worked out from a benchmark's images",
    "edited_code": "it is worked out from the package's code",
    "dataset": "it names a benchmark, which `reliamatch.run` trains on",
    "custom_filters": "pass your functions as filters=",
    "custom_method": "pass your method's id as method=",
}
AUGMENTATION = ["view", "shift", *STRONG]


class Fitted(NamedTuple):
    model: Classifier
    history: History


def fit(
    images: Any,
    labels: Any,
    /,
    *,
    validation: tuple[Any, Any] | None = None,
    classes: Sequence[str] | Mapping[int, str] | None = None,
    method: str = "reliamatch",
    budget: str = "cpu",
    filters: Sequence[Filter] = (),
    device: str | None = None,
    checkpoints: str | Path | None = None,
    time_limit: float | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    flip: bool = False,
    **changes: Any,
) -> Fitted:
    """Train on uint8 images whose labels are integers, with -1 for the unlabeled ones.

    Without `validation` (images, labels) the last round's model is returned. A mirror image can be of another class,
    so flips are off until you pass `flip=True`.
    `changes` are fields of `Settings`, such as `images=`, the budget.
    """
    data = TrainingData.from_arrays(images, labels, validation, classes)
    idle = dict(FIXED)
    if not method_class(method).views:
        idle["unlabeled_batch"] = f"{method} has no loss on unlabeled images"
    if data.images.ndim == 2:
        idle |= dict.fromkeys(["flip", *AUGMENTATION], "feature vectors are not augmented")
    if checkpoints is None:
        idle["time_limit"] = "without checkpoints=, a folder, the paused run would be lost"
    for name in [*changes, *(["flip"] if flip else []), *([] if time_limit is None else ["time_limit"])]:
        if name in idle:
            raise ReliaMatchError(f"{name}= cannot be used here: {idle[name]}.")
    settings = recipe(method, budget, "own", **changes | {"labels": len(data.labeled_ids), "flip": flip})
    if settings.features:
        raise ReliaMatchError(f"budget={budget!r} cannot be used here: {FIXED['features']}.")
    watching: dict[str, Any] = {"checkpoints": checkpoints, "time_limit": time_limit, "on_progress": on_progress}
    loop = Loop(data, settings, filters=filters, runtime=Runtime.detect(device), **watching)
    return Fitted(loop.finish(), loop.history)
