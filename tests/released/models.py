"""The stored models in plain torch. Their pickles name no class of the tests."""

import torch
from timm.layers import ConvNormAct
from timm.models._efficientnet_blocks import InvertedResidual
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidual as MobileBlock
from torchvision.models.mobilenetv3 import InvertedResidualConfig
from torchvision.models.resnet import BasicBlock

FEATURES, CLASSES = 4, 7


def torchvision_style():
    shortcut = nn.Sequential(nn.Conv2d(4, 6, 1, 2, bias=False), nn.BatchNorm2d(6))
    stem = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    blocks = BasicBlock(4, 4), BasicBlock(4, 6, 2, shortcut)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5))


def timm_style():
    stem = ConvNormAct(3, 8, 3, act_layer=nn.SiLU)
    block = InvertedResidual(8, 8, exp_ratio=2.0, act_layer=nn.ReLU)
    return nn.Sequential(stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def backbone():
    return nn.Sequential(nn.Linear(3, FEATURES), nn.BatchNorm1d(FEATURES), nn.ReLU())


def images():
    return torch.linspace(0, 900, 4 * 3 * 12 * 12).sin().view(4, 3, 12, 12)


def mobile_style():
    """With squeeze-and-excitation, and an expansion that folds."""
    config = InvertedResidualConfig(8, 3, 32, 8, True, "HS", 1, 1, 1.0)
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU6()
    return nn.Sequential(*stem, MobileBlock(config, nn.BatchNorm2d), nn.AdaptiveAvgPool2d(1))


def plain_convolutions():
    """The first one's channels differ in scale, so that INT8 equalises them."""
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))
    model[1].weight.data = torch.logspace(-1, 1, 16)
    return model.eval()


class Pads(nn.Module):
    """Its file is right only where the height is a multiple of 4."""

    def forward(self, x):
        rest = -x.shape[2] % 4
        return (nn.functional.pad(x, (0, 0, 0, rest), value=5.0) if rest else x).mean(2)


class Counts(nn.Linear):
    def __init__(self, counts):
        super().__init__(3, FEATURES)
        self.counts = counts

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, counts):
        self.counts = counts


def samples():
    return torch.linspace(0, 9000, 64 * 3 * 12 * 12).sin().view(64, 3, 12, 12)
