"""A pretrained timm network: opening it, embedding pictures with it, and saving it as a folder that timm loads."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reliamatch.engine.runtime import Runtime
from reliamatch.engine.storage import write_atomically
from reliamatch.errors import ReliaMatchError, check_name

MAX_DEFAULT_SIDE, MIN_SIDE, MAX_SIDE = 224, 16, 1024


class Head(NamedTuple):
    """A linear classifier on a network's features."""

    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def scaled(self, factor: float) -> "Head":
        return Head(factor * self.weight, factor * self.bias)


@dataclass
class Network:
    model: Any
    side: int
    arguments: dict[str, Any]  # what timm needs, beside the architecture's name, to build it again
    runtime: Runtime

    @classmethod
    def open(cls, name: str, side: int | None, runtime: Runtime) -> Self:
        """A timm name or a local folder. Without `side`, a folder keeps its own size and a name gets at most 224."""
        if side is not None and not MIN_SIDE <= side <= MAX_SIDE:
            raise ReliaMatchError(f"The image size must be from {MIN_SIDE} to {MAX_SIDE}, not {side}.")
        runtime.tune_process()
        try:
            source, described, arguments = _describe(name)
            own_side = described["input_size"][-1]
            side = side or (own_side if source.startswith("local-dir:") else min(own_side, MAX_DEFAULT_SIDE))
            if described.get("fixed_input_size"):
                arguments = arguments | {"img_size": side}
            model = timm.create_model(source, pretrained=True, **arguments)
            arguments = {key: value for key, value in arguments.items() if key != "num_classes"}  # we set our own
            network = cls(model.eval().requires_grad_(False).to(runtime.device), side, arguments, runtime)
            network.embed(torch.zeros(1, 3, side, side))
        except ReliaMatchError:
            raise
        except Exception as error:  # the hub, the weights' reader and each architecture have their own kinds
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ReliaMatchError(f"Could not load the backbone {name}: {reason}") from error
        return network

    @property
    def name(self) -> str:
        """The architecture and its weights' tag. Never a folder, since reports get passed on."""
        described = self.model.pretrained_cfg
        return ".".join(filter(None, [described["architecture"], described.get("tag")]))

    @property
    def identity(self) -> str:
        """All that the features of a picture depend on. The classifier is no part of that."""
        described = [self.model.pretrained_cfg[name] for name in ("architecture", "mean", "std")]
        digest = hashlib.sha256(
            json.dumps([described, self.arguments, self.side, self.runtime.half_precision]).encode()
        )
        skipped = {tensor.data_ptr() for layer in self._classifiers() for tensor in layer.state_dict().values()}
        for tensor in self.model.state_dict().values():
            if tensor.data_ptr() not in skipped:
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:32]

    def _scaled(self, images: Tensor) -> Tensor:
        device = self.runtime.device
        mean, deviation = (torch.tensor(self.model.pretrained_cfg[name], device=device) for name in ("mean", "std"))
        return (images.to(device) / 255 - mean.view(-1, 1, 1)) / deviation.view(-1, 1, 1)

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """What the classifier sees of uint8 images."""
        with torch.autocast(self.runtime.device.type, torch.bfloat16, enabled=self.runtime.half_precision):
            maps = self.model.forward_features(self._scaled(images))
            return self.model.forward_head(maps, pre_logits=True).flatten(1).float().cpu()

    def _classifiers(self) -> list[nn.Module]:
        found = self.model.get_classifier()
        return list(found) if isinstance(found, tuple) else [found]  # distilled networks average two

    def _last_layers(self) -> list[Any]:
        linear = nn.Linear, nn.Conv2d
        return [[part for part in found.modules() if isinstance(part, linear)][-1] for found in self._classifiers()]

    @property
    def head(self) -> Head:
        layer = self._last_layers()[0]
        return Head(layer.weight.detach().flatten(1).cpu().clone(), layer.bias.detach().cpu().clone())

    @torch.no_grad()
    def set_head(self, head: Head) -> None:
        """Make `head` the network's classifier, and prove that the whole network then computes what the head does."""
        refusal = ReliaMatchError(f"{self.name} does not end in a linear classifier.")
        try:
            self.model.reset_classifier(len(head.bias))
            self.model.eval().to(self.runtime.device)
            for layer in self._last_layers():
                layer.weight.copy_(head.weight.view_as(layer.weight))
                layer.bias.copy_(head.bias)
        except (AttributeError, IndexError, RuntimeError) as error:
            raise refusal from error
        maps = self.model.forward_features(self._scaled(torch.full((1, 3, self.side, self.side), 100)))
        expected = head.logits(self.model.forward_head(maps, pre_logits=True).flatten(1).cpu())
        if (self.model.forward_head(maps).cpu() - expected).norm() > 0.02 * expected.norm():
            raise refusal

    def save(self, folder: Path, classes: Sequence[str]) -> None:
        """Write what `timm.create_model(f"local-dir:{folder}", pretrained=True)` reads."""
        described = self.model.pretrained_cfg
        kept = "mean", "std", "fixed_input_size", "first_conv", "classifier", "license"
        reading = {"input_size": [3, self.side, self.side], "interpolation": "bicubic", "crop_mode": "squash"}
        config = {
            "architecture": described["architecture"],
            "num_classes": len(classes),
            "label_names": list(classes),
            "model_args": self.arguments,
            "pretrained_cfg": {name: described[name] for name in kept if name in described} | reading | {"crop_pct": 1},
        }
        weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.model.state_dict().items()}
        write_atomically(folder / "model.safetensors", safetensors.torch.save(weights))
        write_atomically(folder / "config.json", json.dumps(config, indent=2))


def _describe(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """timm's name for a backbone, its preprocessing, and the arguments that it was saved with."""
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith(("hf-hub:", "hf_hub:")):
        described, _, arguments = timm.models.load_model_config_from_hf(name[len("hf-hub:") :])
        return name, described, arguments
    if name.startswith("timm/") and not folder.is_dir():
        return _describe(f"hf-hub:{name}")
    if timm.is_model(name) and not (folder / "config.json").is_file():
        registered = timm.get_pretrained_cfg(name)
        if registered is None or not registered.has_weights:
            raise ReliaMatchError(f"timm has no pretrained weights for {name}.")
        return name, registered.to_dict(), {}
    if not folder.is_dir() and len(folder.parts) == 1:
        check_name("backbone", name, timm.list_pretrained())
    if not all((folder / file).is_file() for file in ("config.json", "model.safetensors")):  # timm would try pickles
        raise ReliaMatchError(f"The backbone folder {folder} needs timm's config.json and a model.safetensors.")
    config = json.loads((folder / "config.json").read_bytes())
    return f"local-dir:{folder.resolve()}", config.get("pretrained_cfg", config), config.get("model_args", {})
