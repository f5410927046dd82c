"""A backbone together with its input scaling and class names: what is trained, saved and loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from reliamatch.backbones import create_backbone
from reliamatch.data.training import as_images
from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import load_tree, save_tree
from reliamatch.errors import ReliaMatchError

FORMAT = "reliamatch-model", 1


class Classifier(nn.Module):
    """`prepare` scales raw images, and calling the module on the result gives (features, logits) in float32."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, backbone: str, shape: Sequence[int], classes: Sequence[str], pretrained: bool = False, dropout: float = 0
    ) -> None:
        super().__init__()
        self.name, self.shape, self.classes, self.dropout = backbone, tuple(shape), tuple(classes), dropout
        self.backbone: Any = create_backbone(backbone, self.shape, len(classes), pretrained, dropout)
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

    def place(self, runtime: Runtime) -> Self:
        """Move to the runtime's device, and compute in its precision."""
        self.half_precision = runtime.half_precision
        return self.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            return images.float()
        return images.to(torch.float32, memory_format=torch.channels_last).sub_(self.mean).div_(self.deviation)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.half_precision, cache_enabled=False):
            maps = self.backbone.forward_features(x)
            return self.backbone.forward_head(maps, pre_logits=True).float(), self.backbone.forward_head(maps).float()

    @torch.no_grad()
    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features and class probabilities of raw images in eval mode, left on the model's device."""
        device, was_training = self.mean.device, self.training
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
        return self.embed(images)[1].cpu()

    def predict(self, images: Any) -> list[str]:
        """The name of each image's most probable class."""
        return [self.classes[index] for index in self.probabilities(images).argmax(dim=1).tolist()]

    def error(self, images: Tensor, labels: Tensor) -> float:
        """Percent misclassified."""
        return 100 * int((self.embed(images)[1].argmax(dim=1).cpu() != labels.cpu()).sum()) / len(labels)

    def save(self, path: str | Path) -> None:
        design = {"backbone": self.name, "shape": self.shape, "classes": self.classes, "dropout": self.dropout}
        save_tree(Path(path), {"design": design, "weights": self.state_dict()}, *FORMAT)


def load_model(path: str | Path, runtime: Runtime | None = None) -> Classifier:
    """Open what `Classifier.save` wrote, ready to predict."""
    saved = load_tree(Path(path), *FORMAT)
    model = Classifier(**saved["design"])
    model.load_state_dict(saved["weights"])
    return model.place(runtime or Runtime.detect()).eval()
