"""A write through `.data` between forward and backward, as weight clipping makes, acts as in torch.

There an activation keeps its input, and backward through a layer or a conv reads the new weights.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.trainops.batchnorm.reference import randomise
from trainops import convert_sync_batchnorm, folded_layers, fused_layers

PLACES = [
    ("cpu", torch.float64),
    *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (torch.float64, torch.float16)),
]
SEQUELS = {
    "relu": lambda m, z, x: F.relu(z),
    "silu": lambda m, z, x: F.silu(z),
    "prelu": lambda m, z, x: m.prelu(z),
    "add+gelu": lambda m, z, x: F.gelu(z + x),
    "add+relu": lambda m, z, x: F.relu(z + x),
    "relu+max_pool": lambda m, z, x: F.max_pool2d(F.relu(z), 3, 2, 1),
}
CASES = [*((name, 0) for name in SEQUELS), ("relu", 16), ("silu", 16), ("silu", 64)]


class Block(nn.Module):
    def __init__(self, sequel, folded_channels):
        super().__init__()
        width, size = folded_channels or 16, 1 if folded_channels else 3
        self.conv, self.bn = nn.Conv2d(width, width, size, padding="same"), nn.BatchNorm2d(width)
        self.prelu, self.sequel = nn.PReLU(width), SEQUELS[sequel]

    def forward(self, x):
        return self.sequel(self, self.bn(self.conv(x)), x)


def gradients(model, x, is_differentiated):
    leaves = [x.detach().requires_grad_(), model.conv.weight, *model.bn.parameters()]
    y = model(leaves[0])
    model.bn.weight.data[::2] *= -0.5
    model.bn.bias.data += 1
    model.conv.weight.data.abs_(), model.conv.bias.data.add_(1), model.prelu.weight.data.add_(1)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    found = torch.autograd.grad(y, leaves, dy, create_graph=is_differentiated)
    if is_differentiated:
        found += torch.autograd.grad(found[0].square().sum() / 16, leaves[2])
    return found


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(("sequel", "folded_channels"), CASES)
def test_the_gradients_are_torchs(sequel, folded_channels, device, dtype):
    plain = randomise(Block(sequel, folded_channels)).to(device, dtype)
    x = torch.randn(4, 6, 6, plain.bn.num_features, device=device).to(dtype).movedim(3, 1)
    for is_differentiated in False, True:
        model = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True, fold="always")
        actual = gradients(model, x, is_differentiated)
        rough = gradients(copy.deepcopy(plain), x, is_differentiated)
        exact = gradients(copy.deepcopy(plain).double(), x.double(), is_differentiated)
        for own, torchs, expected in zip(actual, rough, exact, strict=True):
            rounding = max(8 * torch.finfo(dtype).eps, 1e-9) * expected.norm()
            assert (own - expected).norm() < 2 * (torchs - expected).norm() + rounding
    assert fused_layers(model)["bn"].endswith(sequel)
    is_folded = bool(folded_channels) and (device == "cpu" or dtype == torch.float16)
    assert folded_layers(model) == ["bn"] * is_folded
