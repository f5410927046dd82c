"""The networks that timm lacks, registered with it, so that `timm.create_model("wrn28_2")` works."""

from itertools import pairwise
from typing import Any

import timm
import torch.nn.functional as F
from timm.layers import ClassifierHead
from timm.models import register_model
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from reliamatch.convolution import NarrowConv2d
from reliamatch.errors import ReliaMatchError, check_name
from reliamatch.whitening import WhitenedConv, WhitenedPatches
from reliamatch.winograd import FEWEST_CHANNELS, WideConv2d

SLOPE = 0.1  # of every LeakyReLU


class ConvNet(nn.Module):
    """Convolutions, global average pooling and a linear classifier, behind timm's interface."""

    def __init__(self, layers: list[nn.Module], width: int, num_classes: int = 10, drop_rate: float = 0.0) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.num_features = self.head_hidden_size = width
        self.layers = nn.Sequential(*layers)
        self.head = ClassifierHead(width, num_classes, drop_rate=drop_rate)

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class Gelu(nn.Module):
    """`nn.GELU`. torch's fast CPU kernel takes no channels-last tensor or gradient, so it gets their memory flat."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.gelu(x)
        pixels = x.permute(0, 2, 3, 1)
        return F.gelu(pixels.flatten()).view_as(pixels).permute(0, 3, 1, 2)


class WideBlock(nn.Module):
    """The pre-activation residual block of Zagoruyko and Komodakis's wide networks."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, stride=stride)
        self.norm2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs)
        self.shortcut = _conv(inputs, outputs, 1, stride, 0) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = F.leaky_relu(self.norm1(x), SLOPE, inplace=True)
        residual = self.conv2(F.leaky_relu(self.norm2(self.conv1(active)), SLOPE, inplace=True))
        return residual + (x if self.shortcut is None else self.shortcut(active))


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    kind = nn.Conv2d
    if (kernel, stride, padding) == (3, 1, 1):
        kind = NarrowConv2d if outputs <= 32 else WideConv2d if min(inputs, outputs) >= FEWEST_CHANNELS else kind
    conv = kind(inputs, outputs, kernel, stride, padding, bias=False)
    nn.init.kaiming_normal_(conv.weight, SLOPE, mode="fan_out")
    return conv


def _unit(conv: nn.Conv2d | WhitenedConv, pool: bool = False, smooth: bool = False) -> nn.Module:
    """Convolve, normalize, activate. Pooling before the last two quarters their cost."""
    pooling = [nn.MaxPool2d(2)] if pool else []
    activation = Gelu() if smooth else nn.LeakyReLU(SLOPE, inplace=True)
    return nn.Sequential(conv, *pooling, nn.BatchNorm2d(conv.out_channels), activation)


def _passing_unit(inputs: int, outputs: int, pool: bool = False) -> nn.Module:
    """A unit that starts by passing its input on."""
    conv = _conv(inputs, outputs)
    nn.init.kaiming_uniform_(conv.weight, 5**0.5)
    nn.init.dirac_(conv.weight[:inputs])
    return _unit(conv, pool, smooth=True)


def _stages(*widths: int) -> list[nn.Module]:
    """For each width after the first, two units that halve the image's side."""
    return [unit for a, b in pairwise(widths) for unit in (_passing_unit(a, b, pool=True), _passing_unit(b, b))]


def _network(layers: list[nn.Module], width: int, pretrained: bool, options: dict[str, Any]) -> ConvNet:
    if pretrained:
        raise ReliaMatchError("This package's own networks have no pretrained weights.")
    return ConvNet(layers, width, **{name: options[name] for name in ("num_classes", "drop_rate") if name in options})


@register_model
def wrn28_2(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """WideResNet-28-2, the network of the paper's Tables 1 and 3."""
    layers: list[nn.Module] = [_conv(in_chans, 16)]
    for inputs, outputs, stride in (16, 32, 1), (32, 64, 2), (64, 128, 2):
        layers += [WideBlock(inputs, outputs, stride), *(WideBlock(outputs, outputs, 1) for _ in range(3))]
    return _network([*layers, nn.BatchNorm2d(128), nn.LeakyReLU(SLOPE, inplace=True)], 128, pretrained, options)


@register_model
def cnn13(pretrained: bool = False, in_chans: int = 3, drop_rate: float = 0.0, **options: Any) -> ConvNet:
    """The 13-layer network of the paper's Table 2. Its dropout follows each pooling."""

    def unit(inputs: int, outputs: int, kernel: int = 3, padding: int = 1) -> nn.Module:
        return _unit(weight_norm(_conv(inputs, outputs, kernel, 1, padding)))

    layers: list[nn.Module] = []
    for inputs, width in (in_chans, 128), (128, 256):
        layers += [unit(inputs, width), unit(width, width), unit(width, width), nn.MaxPool2d(2), nn.Dropout(drop_rate)]
    layers += [unit(256, 512, 3, 0), unit(512, 256, 1, 0), unit(256, 128, 1, 0)]
    return _network(layers, 128, pretrained, options)


@register_model
def small_cnn(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """Six convolutions for 32-pixel images on a CPU."""
    layers = [
        _unit(_conv(in_chans, 32), pool=True),
        _unit(_conv(32, 64), pool=True),
        _unit(_conv(64, 64)),
        _unit(_conv(64, 128), pool=True),
        _unit(_conv(128, 128)),
        _unit(_conv(128, 128)),
    ]
    return _network(layers, 128, pretrained, options)


@register_model
def whitened_cnn(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """Six convolutions, of which the first learns on whitened patches. `laptop_cnn` is better for its cost."""
    layers = [_unit(WhitenedConv(in_chans, 32), pool=True, smooth=True), _passing_unit(32, 32)]
    return _network(layers + _stages(32, 96, 160), 160, pretrained, options)


def _whitening(in_chans: int, widths: tuple[int, ...], pretrained: bool, options: dict[str, Any]) -> ConvNet:
    stem = WhitenedPatches(in_chans)
    return _network([stem, Gelu(), *_stages(stem.out_channels, *widths)], widths[-1], pretrained, options)


@register_model
def laptop_cnn(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """Whitened patches and six convolutions, after the ideas of Keller Jordan's cifar10-airbench. It suits Muon."""
    return _whitening(in_chans, (32, 96, 160), pretrained, options)


@register_model
def sprint_cnn(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """`laptop_cnn` at widths that fill a GPU's matrix units."""
    return _whitening(in_chans, (128, 256, 512), pretrained, options)


@register_model
def tiny_cnn(pretrained: bool = False, in_chans: int = 3, **options: Any) -> ConvNet:
    """Three convolutions for 8-pixel digits."""
    layers = [_unit(_conv(in_chans, 16)), _unit(_conv(16, 32), pool=True), _unit(_conv(32, 64))]
    return _network(layers, 64, pretrained, options)


class FeatureHead(nn.Module):
    """A linear classifier on features of length 1. They pass through unchanged, so the anchors live among them."""

    GAIN = 12  # so that the usual learning rate makes it confident within a hundred steps

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.fc = nn.Linear(width, classes)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def forward_features(self, x: Tensor) -> Tensor:
        return x

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else self.fc(self.GAIN * x)


@register_model
def feature_head(in_chans: int = 3, num_classes: int = 10, **_: Any) -> FeatureHead:
    return FeatureHead(in_chans, num_classes)


def create_backbone(name: str, shape: tuple[int, ...], classes: int, pretrained: bool, dropout: float) -> nn.Module:
    """Any timm model by name, for inputs of `shape`: (channels, height, width), or (width,) for feature vectors."""
    options: dict[str, Any] = {"num_classes": classes, "in_chans": shape[0], "drop_rate": dropout or None}
    if ":" not in name:  # timm itself resolves "hf-hub:" and "local-dir:" names
        check_name("backbone", name.split(".")[0], timm.list_models())
        described = timm.get_pretrained_cfg(name)
        if described is not None and described.fixed_input_size:
            options["img_size"] = shape[1:]
    return timm.create_model(name, pretrained=pretrained, **options)
