"""A `Classifier` from a pretrained timm name, its linear head, and the folder from which timm loads it again."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from reliamatch.engine.classifier import Classifier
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

    def scaled(self, factor: float) -> Head:
        return Head(factor * self.weight, factor * self.bias)


def open_pretrained(name: str, side: int | None, runtime: Runtime, classes: Sequence[str] = ()) -> Classifier:
    """A timm name or a local folder. Without `side`, a folder keeps its own size and a name gets at most 224."""
    if side is not None and not MIN_SIDE <= side <= MAX_SIDE:
        raise ReliaMatchError(f"The image size must be from {MIN_SIDE} to {MAX_SIDE}, not {side}.")
    try:
        source, described, arguments = _describe(name)
        own_side = described["input_size"][-1]
        side = side or (own_side if source.startswith("local-dir:") else min(own_side, MAX_DEFAULT_SIDE))
        arguments = {key: value for key, value in arguments.items() if key != "num_classes"}  # we set our own
        if described.get("fixed_input_size"):
            arguments["img_size"] = side
        model = Classifier(source, (3, side, side), classes, pretrained=True, arguments=arguments)
        _skip_unread_tokens(model.backbone)
        blank = torch.zeros(1, *model.shape, dtype=torch.uint8)
        model.scale_like(blank, pretrained=True)
        model.place(runtime).eval().embed(blank)
    except ReliaMatchError:
        raise
    except Exception as error:  # the hub, the weights' reader and each architecture have their own kinds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ReliaMatchError(f"Could not load the backbone {name}: {reason}") from error
    described = model.backbone.pretrained_cfg
    # The architecture and its weights' tag. Never a folder, since reports get passed on.
    model.name = ".".join(filter(None, [described["architecture"], described.get("tag")]))
    return model


def _skip_unread_tokens(backbone: nn.Module) -> None:
    """Only the class token is read from a plain ViT's last block, so its projection and MLP get no other.

    Their result is then added to every token by broadcasting. The features are the same, up to rounding.
    """
    if type(backbone) is VisionTransformer and backbone.global_pool == "token" and type(backbone.blocks[-1]) is Block:
        last: Any = backbone.blocks[-1]
        for layer in last.attn.proj, last.norm2:
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])


def feature_identity(model: Classifier) -> str:
    """A digest of all that the features of a picture depend on. The head is no part of that."""
    described = [model.backbone.pretrained_cfg[name] for name in ("architecture", "mean", "std")]
    digest = hashlib.sha256(json.dumps([described, model.arguments, model.shape[-1], model.half_precision]).encode())
    skipped = {tensor.data_ptr() for layer in _classifiers(model) for tensor in layer.state_dict().values()}
    for tensor in model.backbone.state_dict().values():
        if tensor.data_ptr() not in skipped:
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _classifiers(model: Classifier) -> list[nn.Module]:
    found = model.backbone.get_classifier()
    return list(found) if isinstance(found, tuple) else [found]  # distilled networks average two


def _last_layers(model: Classifier) -> list[Any]:
    linear = nn.Linear, nn.Conv2d
    return [[part for part in found.modules() if isinstance(part, linear)][-1] for found in _classifiers(model)]


def get_head(model: Classifier) -> Head:
    layer = _last_layers(model)[0]
    return Head(layer.weight.detach().flatten(1).cpu().clone(), layer.bias.detach().cpu().clone())


@torch.no_grad()
def set_head(model: Classifier, head: Head, classes: Sequence[str]) -> None:
    """Make `head` the model's classifier, and prove that the whole network then computes what the head does."""
    refusal, backbone = ReliaMatchError(f"{model.name} does not end in a linear classifier."), model.backbone
    try:
        backbone.reset_classifier(len(classes))
        backbone.eval().to(model.device)
        for layer in _last_layers(model):
            layer.weight.copy_(head.weight.view_as(layer.weight))
            layer.bias.copy_(head.bias)
    except (AttributeError, IndexError, RuntimeError) as error:
        raise refusal from error
    maps = backbone.forward_features(model.prepare(torch.full((1, *model.shape), 100, device=model.device)))
    expected = head.logits(backbone.forward_head(maps, pre_logits=True).flatten(1).cpu())
    if (backbone.forward_head(maps).cpu() - expected).norm() > 0.02 * expected.norm():
        raise refusal
    model.classes = tuple(classes)


def save_for_timm(model: Classifier, folder: Path) -> None:
    """Write what `timm.create_model(f"local-dir:{folder}", pretrained=True)` reads."""
    described = model.backbone.pretrained_cfg
    kept = "mean", "std", "fixed_input_size", "first_conv", "classifier", "license"
    reading = {"input_size": model.shape, "interpolation": "bicubic", "crop_mode": "squash", "crop_pct": 1}
    config = {
        "architecture": described["architecture"],
        "num_classes": len(model.classes),
        "label_names": model.classes,
        "model_args": model.arguments,
        "pretrained_cfg": {name: described[name] for name in kept if name in described} | reading,
    }
    weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.backbone.state_dict().items()}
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
