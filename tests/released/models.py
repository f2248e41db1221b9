"""The stored models in plain torch. Their pickles name no class of the tests."""

import torch
from timm.layers import ConvNormAct
from timm.models._efficientnet_blocks import InvertedResidual
from torch import nn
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
