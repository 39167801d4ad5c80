"""MobileNetV3 Large and EfficientNet-B0, built around the weights that timm publishes.

The checkpoints give every size, so timm itself, which needs torchvision, is not needed.
"""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

Activation = type[nn.Module]

STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)


class Residual(nn.Sequential):
    """Layers whose result is added to their input."""

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(x) + x


class SqueezeExcite(nn.Sequential):
    """Layers that turn each channel's mean into a factor for the channel."""

    def forward(self, x: torch.Tensor) -> Any:
        return x * super().forward(x.mean((2, 3), keepdim=True))


class Classifier(nn.Sequential):
    """Layers that are called as a transformers model is."""

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return (super().forward(pixel_values),)


class Checkpoint:
    """Makes layers from the entries of a published state_dict."""

    def __init__(self, name: str) -> None:
        self.state = load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))

    def has(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self.state)

    def filled(self, layer: nn.Module, name: str) -> nn.Module:
        layer.load_state_dict({key: self.state[f"{name}.{key}"] for key in layer.state_dict()})
        return layer

    def linear(self, name: str) -> nn.Module:
        after, before = self.state[f"{name}.weight"].shape
        return self.filled(nn.Linear(before, after), name)

    def convolution(self, name: str, stride: int = 1) -> nn.Module:
        after, per_group, size, _ = self.state[f"{name}.weight"].shape
        groups = after if per_group == 1 else 1
        bias = f"{name}.bias" in self.state
        layer = nn.Conv2d(per_group * groups, after, size, stride, size // 2, 1, groups, bias)
        return self.filled(layer, name)

    def normalized(self, name: str, norm: str, stride: int = 1) -> list[nn.Module]:
        """Return a convolution and its batch norm."""
        channels = len(self.state[f"{norm}.weight"])
        return [self.convolution(name, stride), self.filled(nn.BatchNorm2d(channels), norm)]

    def block(
        self, name: str, stride: int, activation: Activation, gate: tuple[Activation, Activation]
    ) -> nn.Module:
        """Return an inverted bottleneck. The first of a network does not expand its input."""
        norms = (f"{name}.bn{number}" for number in count(1))
        expands = self.has(f"{name}.conv_pwl")
        layers = []
        if expands:
            layers += [*self.normalized(f"{name}.conv_pw", next(norms)), activation()]
        layers += [*self.normalized(f"{name}.conv_dw", next(norms), stride), activation()]
        if self.has(f"{name}.se"):
            reduce, expand = (self.convolution(f"{name}.se.conv_{s}") for s in ("reduce", "expand"))
            layers.append(SqueezeExcite(reduce, gate[0](), expand, gate[1]()))
        projection = f"{name}.conv_pwl" if expands else f"{name}.conv_pw"
        layers += self.normalized(projection, next(norms))
        keeps_shape = stride == 1 and layers[0].in_channels == layers[-1].num_features
        return Residual(*layers) if keeps_shape else nn.Sequential(*layers)

    def stages(
        self, activations: list[Activation], gate: tuple[Activation, Activation]
    ) -> Iterator[nn.Module]:
        """Yield the blocks of as many stages as there are activations."""
        for stage, activation in enumerate(activations):
            names = takewhile(self.has, (f"blocks.{stage}.{index}" for index in count()))
            for index, name in enumerate(names):
                yield self.block(name, 1 if index else STAGE_STRIDES[stage], activation, gate)


def mobilenetv3() -> nn.Module:
    """Return MobileNetV3 Large, trained on ImageNet."""
    weights = Checkpoint("mobilenetv3_large_100.ra_in1k")
    return Classifier(
        *weights.normalized("conv_stem", "bn1", stride=2),
        nn.Hardswish(),
        *weights.stages([nn.ReLU] * 3 + [nn.Hardswish] * 3, gate=(nn.ReLU, nn.Hardsigmoid)),
        *weights.normalized("blocks.6.0.conv", "blocks.6.0.bn1"),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        weights.convolution("conv_head"),
        nn.Hardswish(),
        nn.Flatten(),
        weights.linear("classifier"),
    )


def efficientnet_b0() -> nn.Module:
    """Return EfficientNet-B0, trained on ImageNet."""
    weights = Checkpoint("efficientnet_b0.ra_in1k")
    return Classifier(
        *weights.normalized("conv_stem", "bn1", stride=2),
        nn.SiLU(),
        *weights.stages([nn.SiLU] * 7, gate=(nn.SiLU, nn.Sigmoid)),
        *weights.normalized("conv_head", "bn2"),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        weights.linear("classifier"),
    )
