"""The networks that are checked and timed, in torch's own layers."""

import torch
from torch import Tensor, nn


class Bottleneck(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int = 1, activation: type[nn.Module] = nn.ReLU
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_normalised(inputs, width, 1),
            activation(),
            *_normalised(width, width, 3, stride),
            activation(),
            *_normalised(width, 4 * width, 1),
        )
        keeps_shape = stride == 1 and inputs == 4 * width
        shortcut = () if keeps_shape else _normalised(inputs, 4 * width, 1, stride)
        self.shortcut, self.activation = nn.Sequential(*shortcut), activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.body(x) + self.shortcut(x))


def resnet50(width: int) -> nn.Module:
    """Without its classifier. The usual width is 64."""
    layers, inputs = [*_normalised(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
