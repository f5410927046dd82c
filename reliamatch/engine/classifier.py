"""A backbone together with its input scaling and class names: what is trained, saved and loaded."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn

from reliamatch.backbones import create_backbone
from reliamatch.data.training import Class, as_images, class_indices
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import load_tree, save_tree
from reliamatch.errors import ReliaMatchError
from reliamatch.whitening import MOST_PIXELS, WhitenedConv, WhitenedPatches

# Version 2 is the same without `mirror`. Version 1 also has names for classes, and no `arguments`.
FORMAT = "reliamatch-model", 3
_lent: dict[str, "Classifier"] = {}


class Classifier(nn.Module):
    """`prepare` scales raw images, and calling the module on the result gives (features, logits) in float32.

    With `arguments`, timm builds the backbone from those alone, and one without `classes` keeps its own classifier.
    With `mirror`, each prediction is averaged with that of the mirror image.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: str,
        shape: Sequence[int],
        classes: Sequence[Class],
        pretrained: bool = False,
        dropout: float = 0,
        arguments: dict[str, Any] | None = None,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.name: str = backbone
        self.arguments: dict[str, Any] | None = arguments
        self.shape, self.classes, self.dropout, self.mirror = tuple(shape), tuple(classes), dropout, mirror
        self.backbone: Any
        if start := _lent.get(backbone):
            self.name, self.arguments, self.backbone = start.name, start.arguments, copy.deepcopy(start.backbone).cpu()
            self.train()
        elif arguments is None:
            self.backbone = create_backbone(backbone, self.shape, len(classes), pretrained, dropout)
        else:
            self.backbone = timm.create_model(backbone, pretrained, num_classes=len(classes) or None, **arguments)
        self.register_buffer("mean", torch.zeros(shape[0], *[1] * (len(shape) - 1)))
        self.register_buffer("deviation", torch.ones_like(self.mean))
        self.half_precision = False

    def scale_like(self, images: Tensor, pretrained: bool) -> None:
        """Standardize channels as the pretrained weights expect, or else by these images' statistics."""
        if images.ndim != 4:
            return
        if pretrained:
            described = self.backbone.pretrained_cfg
            mean, deviation = (255 * torch.tensor(described[name]) for name in ("mean", "std"))
            if len(mean) != len(self.mean):
                mean, deviation = mean.mean(), deviation.mean()
        else:
            counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in images.unbind(1)]).double()
            shares, levels = counts / counts.sum(dim=1, keepdim=True), torch.arange(256.0).double()
            mean = shares @ levels
            deviation = (shares @ levels**2 - mean**2).clamp(min=1).sqrt()
        self.mean.copy_(mean.view(-1, 1, 1))
        self.deviation.copy_(deviation.view(-1, 1, 1))
        for layer in self.backbone.modules():
            if isinstance(layer, WhitenedConv | WhitenedPatches) and min(images.shape[2:]) >= 3:
                layer.measure(self.prepare(images[:: 1 + images[:, 0].numel() // MOST_PIXELS]))

    def place(self, runtime: Runtime) -> Self:
        """Move to the runtime's device, and compute in its precision."""
        self.half_precision = runtime.half_precision
        return self.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @contextmanager
    def lent(self, identity: str) -> Iterator[str]:
        """A name for `Settings.backbone`, valid within the block, under which training starts from a copy of this.

        Checkpoints are found by that name, so `identity` must stand for these weights.
        """
        name = f"lent:{identity}"
        _lent[name] = self
        try:
            yield name
        finally:
            del _lent[name]

    def prepare(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            return images.float()
        return images.to(torch.float32, memory_format=torch.channels_last).sub_(self.mean).div_(self.deviation)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.half_precision, cache_enabled=False):
            maps = self.backbone.forward_features(x)
            features = self.backbone.forward_head(maps, pre_logits=True).flatten(1)
            return features.float(), self.backbone.forward_head(maps).float()

    @torch.no_grad()
    def embed(self, images: Tensor, mirror: bool = False) -> tuple[Tensor, Tensor]:
        """Features and class probabilities of raw images in eval mode, left on the model's device."""
        if mirror and images.ndim == 4:
            plain, mirrored = self.embed(images), self.embed(images.flip(-1))
            return (plain[0] + mirrored[0]) / 2, (plain[1] + mirrored[1]) / 2
        device, was_training = self.device, self.training
        self.eval()
        # About 2,000 CIFAR images keep a GPU busy, and 128 fit a CPU's cache.
        batch = max(8, 3072 * (2048 if device.type == "cuda" else 128) // int(np.prod(self.shape)))
        outputs = [self(self.prepare(part.to(device))) for part in images.split(batch)]
        self.train(was_training)
        return torch.cat([part[0] for part in outputs]), torch.cat([part[1].softmax(dim=1) for part in outputs])

    def probabilities(self, images: Any) -> Tensor:
        """One row for each image, one column for each of `classes`."""
        images = as_images(images)
        if images.shape[1:] != self.shape:
            raise ReliaMatchError(f"The model was trained on shape {self.shape}, not {tuple(images.shape[1:])}.")
        return self.embed(images, self.mirror)[1].cpu()

    def predict(self, images: Any) -> list[Any]:
        """Each image's most probable class: its name if the classes were named, and otherwise its label number."""
        return [self.classes[index] for index in self.probabilities(images).argmax(dim=1).tolist()]

    def error(self, images: Any, labels: Any) -> float:
        """Percent misclassified. Labels are what `predict` returns, or the positions of named classes."""
        truth, guesses = class_indices(labels, self.classes), self.probabilities(images).argmax(dim=1)
        if len(truth) != len(guesses):
            raise ReliaMatchError(f"There are {len(guesses)} images, but {len(truth)} labels.")
        return 100 * int((guesses != truth).sum()) / len(truth)

    def save(self, path: str | Path) -> None:
        design = {"backbone": self.name} | {
            key: getattr(self, key) for key in ("shape", "classes", "dropout", "arguments", "mirror")
        }
        save_tree(Path(path), {"design": design, "weights": self.state_dict()}, *FORMAT)


def load_model(path: str | Path, runtime: Runtime | None = None) -> Classifier:
    """Open what `Classifier.save` wrote, ready to predict."""
    saved = load_tree(Path(path), *FORMAT, oldest=1)
    model = Classifier(**saved["design"])
    model.load_state_dict(saved["weights"])
    return model.place(runtime or Runtime.detect()).eval()
