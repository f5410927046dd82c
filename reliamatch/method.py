"""What a method is to the engine: a loss, and the settings that go with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reliamatch.config import Settings, View
from reliamatch.data.training import TrainingData
from reliamatch.engine.classifier import Classifier
from reliamatch.errors import ReliaMatchError

# (rows of the training images, view) -> features and probabilities in eval mode, on the training device
Embed = Callable[[Tensor, str], tuple[Tensor, Tensor]]


class Batch(NamedTuple):
    """One step's inputs. Images are augmented and scaled already, and every shape is the same in every step."""

    x: Tensor  # labeled and pseudo-labeled images
    y: Tensor  # their targets, as (batch, classes) probabilities
    weight: Tensor  # their weights in the loss
    ids: Tensor  # their rows in the training images
    progress: Tensor  # a scalar from 0 to 1 over the schedule, for ramps
    pool_ids: Tensor  # the rows of this step's unlabeled images
    views: tuple[Tensor, ...]  # those images, once for each of the method's `views`


class Network:
    """The model in training mode, as a loss calls it."""

    def __init__(self, model: Classifier, average: Classifier | None) -> None:
        self.model = model  # never compiled, for hooks and higher derivatives
        self.average = average  # the moving average of its weights, if settings.ema is set
        self.forward: Callable[[Classifier, Tensor], tuple[Tensor, Tensor]] = Classifier.forward

    def __call__(self, x: Tensor) -> Tensor:
        """Logits. This pass updates the BatchNorm statistics."""
        return self.forward(self.model, x)[1]

    def quiet(self, x: Tensor) -> Tensor:
        """Logits from an extra pass, which leaves the BatchNorm statistics alone."""
        with frozen_statistics(self.model):
            return self.forward(self.model, x)[1]

    @torch.no_grad()
    def teacher(self, x: Tensor) -> Tensor:
        """Logits of the averaged weights, with no gradient."""
        assert self.average is not None, "a teacher needs settings.ema"
        with frozen_statistics(self.average):
            return self.forward(self.average, x)[1]


@contextmanager
def frozen_statistics(model: nn.Module) -> Iterator[None]:
    """Normalize by each batch's own statistics without recording them."""
    norms: list[Any] = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    for norm in norms:
        norm.track_running_stats = False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True


class Method(nn.Module):
    """Subclass this with an `id` to add a method. Its buffers are checkpointed and its parameters are trained.

    On CUDA `loss` is recorded once and replayed. So it must not read a tensor's value in Python (`.item()`, `if`,
    boolean indexing), and must update buffers in place.
    """

    registry: ClassVar[dict[str, type["Method"]]] = {}

    id: ClassVar[str]
    title: ClassVar[str]
    note: ClassVar[str] = ""  # a footnote for tables: where the figure that the paper quotes differs from its source
    views: ClassVar[tuple[View, ...]] = ()  # of each unlabeled image in a step
    refreshes = 0  # how many times in a run, evenly spaced, `refresh` is called

    def __init_subclass__(cls) -> None:
        """A class may replace its own earlier self, as when a cell is run again, but never another method."""
        if "id" in vars(cls):
            taken = Method.registry.get(cls.id, cls)
            if (taken.__module__, taken.__name__) != (cls.__module__, cls.__name__):
                raise ReliaMatchError(f"The id {cls.id!r} belongs to {taken.__name__}. Give {cls.__name__} another.")
            Method.registry[cls.id] = cls

    def __init__(self, settings: Settings, data: TrainingData, model: Classifier) -> None:
        super().__init__()
        self.settings, self.options, self.data = settings, settings.options, data
        self.logged: dict[str, Tensor] = {}

    @classmethod
    def configure(cls, base: Settings) -> Settings:
        """This method's settings, given those of the budget and the data set."""
        return base

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """Eq. 13: cross-entropy on the labeled set, pseudo-labels included."""
        x, y = mixup(self.settings.mixup, batch.x, batch.y * batch.weight[:, None])
        return F.cross_entropy(net(x), y)

    def log(self, name: str, value: Tensor) -> None:
        """Keep a scalar from `loss` for the logs. It stays on the device until a point of the curve reads it."""
        if name not in self.logged:
            self.logged[name] = value.new_zeros((), dtype=torch.float32)
        self.logged[name].copy_(value.detach())

    def refresh(self, embed: Embed, progress: float) -> None:
        """Work between steps that needs a pass over many images."""


def beta(alpha: float, like: Tensor, count: int = 1) -> Tensor:
    """Draws from Beta(alpha, alpha), on the device of `like`."""
    concentration = like.new_full((count,), alpha, device="cpu" if like.is_mps else None)  # older MPS has no sampler
    return torch.distributions.Beta(concentration, concentration, validate_args=False).sample().to(like.device)


def mix(share: Tensor, *tensors: Tensor) -> list[Tensor]:
    """`share` of each row, and the rest from one random partner. There is one share for all rows, or one for each."""
    partners = torch.rand(len(tensors[0]), device=share.device).argsort()
    return [torch.lerp(tensor[partners], tensor, share.view(-1, *[1] * (tensor.ndim - 1))) for tensor in tensors]


def mixup(alpha: float, *tensors: Tensor) -> list[Tensor]:
    """Zhang et al.'s mixup, with one share for the whole batch. An alpha of 0 changes nothing."""
    return mix(beta(alpha, tensors[0]), *tensors) if alpha else list(tensors)
