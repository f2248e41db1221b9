"""The mean and the product of squeeze-and-excitation, which run in kernels of ours on a GPU."""

import copy
import cProfile
import pickle

import pytest
import torch
import torch.nn.functional as F
from timm.layers import SEModule
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torchvision.ops import SqueezeExcitation

import trainops
from tests.trainops.batchnorm.reference import (
    TOLERANCE,
    assert_near,
    assert_same_step,
    lay_out,
    with_reference,
)
from trainops import convert_sync_batchnorm, revert_sync_batchnorm

SHAPE = 64, 16, 3, 5


def hugging_face(channels):
    module = pytest.importorskip("transformers.models.efficientnet.modeling_efficientnet")
    return module.EfficientNetSqueezeExciteLayer(module.EfficientNetConfig(), channels, channels)


LIBRARIES = {
    "torchvision": lambda channels: SqueezeExcitation(channels, 4),
    "timm": SEModule,
    "timm_efficientnet": SqueezeExcite,
    "transformers": hugging_face,
}


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.fc = nn.AdaptiveAvgPool2d((1, 1)), nn.Conv2d(16, 16, 1)

    def gate(self, mean):
        return torch.sigmoid(self.fc(mean))


def written(*lines):
    names = {"F": F, "torch": torch}
    exec("def forward(self, x):\n" + "".join(f"    {line}\n" for line in lines), names)
    return type("Written", (Parts,), {"forward": names["forward"]})()


def fused(part):
    """As part of a model with a batch norm."""
    return convert_sync_batchnorm(nn.Sequential(nn.BatchNorm2d(1), part), fuse=True)[1]


def image(device, shape=SHAPE, dtype=torch.float64, layout="channels_last"):
    return lay_out(torch.randn(shape, device=device).to(dtype), layout)


def took_kernels(y):
    seen, nodes = set(), [y.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [function for function, _ in node.next_functions]
    return any(node.name() == "ExciteBackward" for node in seen)


def is_rewritten(module, x):
    """On a CPU, the call that the rule puts in leaves the work to torch."""
    module(x)
    with cProfile.Profile() as profile:
        module(x)
    return any(getattr(entry.code, "co_name", "") == "excite" for entry in profile.getstats())


@pytest.mark.parametrize("name", LIBRARIES)
def test_library_blocks(device, name):
    block = nn.Sequential(nn.BatchNorm2d(16), nn.SiLU(), LIBRARIES[name](16))
    model, plain = with_reference(block, device)
    convert_sync_batchnorm(model, fuse=True)
    assert_same_step(model, plain, x := image(device))
    assert_same_step(model.eval(), plain.eval(), x)
    assert took_kernels(model(x)) == (device == "cuda")
    with torch.no_grad():
        assert_near(model(x), plain(x))

    stored = pickle.loads(pickle.dumps(model))[2]
    assert is_rewritten(stored.train(), x)
    assert not is_rewritten(revert_sync_batchnorm(model)[2].train(), x)


# The forward, and whether the kernels make a product.
FORWARDS = [
    ("return self.gate(self.pool(x)) * x", True),
    ("return torch.mul(x, self.gate(torch.mean(x, (-2, -1), True)))", True),
    ("return x * x.mean(dim=(2, 3), keepdim=True)", True),
    ("m = self.pool(x); return x * self.gate(m) + x * torch.tanh(m) + x + m", True),
    ("m = self.pool(x); y = x * self.gate(m); return y * self.gate(self.pool(y))", True),
    ("m = self.pool(x); y = x * self.gate(m); return torch.relu_(y)", True),
    ("m = self.pool(x); return x * self.gate(F.adaptive_max_pool2d(x, 1))", True),
    ("m = self.pool(x); y = x * self.gate(m); return m", False),
    ("x = x + 0; m = self.pool(x); torch.relu_(x); return x * self.gate(m)", False),
    ("return x * self.gate(torch.relu_(self.pool(x)))", False),
    ("return x * self.gate(torch.detach(self.pool(x)))", True),
    ("return x * torch.detach(self.gate(self.pool(x)))", False),
    ("return x * self.gate(self.pool(x) + x)", False),
    ("return x * self.pool(x).mean(0, True)", False),
    ("return x * self.gate(x.mean((0, 2, 3), keepdim=True))", False),
    ("return x * self.gate(x.mean((2,), keepdim=True))", False),
    ("m = self.pool(x); return x * x + m", False),
]


@pytest.mark.parametrize(("forward", "is_taken"), FORWARDS)
def test_other_forwards(device, forward, is_taken):
    part, plain = with_reference(written(forward), device)
    assert_same_step(fused(part), plain, x := image(device))
    assert took_kernels(part(x.requires_grad_())) == (is_taken and device == "cuda")
    assert is_rewritten(part, x) or not is_taken


def _twice(y, x, module):
    y.square().sum().backward(retain_graph=True)
    y.sum().backward()
    return x.grad, module.fc.weight.grad


def _penalty(y, x, module):
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum() + y.sum(), (x, module.fc.weight))


def _batched(y, x, module):
    upstream = torch.stack([y, y.cos()]).detach()
    return torch.autograd.grad(y, (x, module.fc.weight), upstream, is_grads_batched=True)


BACKWARDS = {
    "twice": _twice,
    "penalty": _penalty,
    "batched": _batched,
    "input only": lambda y, x, _: torch.autograd.grad(y.square().sum(), x),
    "weight only": lambda y, _, module: torch.autograd.grad(y.square().sum(), module.fc.weight),
    "misaligned": lambda y, x, _: torch.autograd.grad(y, x, lay_out(y.detach(), "misaligned")),
    "zeros without memory": lambda y, x, _: torch.autograd.grad(y.sgn().sum() + x.sum(), x),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKWARDS)
def test_ways_of_backward(name):
    part, plain = with_reference(written(FORWARDS[0][0]), "cuda")
    x, results = image("cuda"), []
    for module in fused(part), plain:
        y = module(leaf := x.clone().requires_grad_())
        assert took_kernels(y) == (module is part)
        results.append(BACKWARDS[name](y, leaf, module))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.gpu
def test_a_change_after_the_product_is_refused():
    x = image("cuda").requires_grad_() + 0
    y = fused(written(FORWARDS[0][0]).to(x))(x)
    assert took_kernels(y)
    x.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("shape", "layout", "is_taken"),
    [
        ((128, 8, 1, 2), "channels_last", True),
        ((15, 72, 7, 7), "channels_last", True),  # the last tile is short
        ((1, 1152, 5, 13), "channels_last", True),
        ((32, 32, 57, 41), "channels_last", True),
        ((6, 184, 29, 31), "channels_last", True),
        ((128, 9, 3, 3), "channels_last", False),
        ((2, 16, 3, 3), "channels_last", False),
        ((0, 16, 3, 3), "channels_last", False),
        ((64, 16, 1, 1), "channels_last", False),
        (SHAPE, "plain", False),
    ],
)
def test_kernels(dtype, shape, layout, is_taken):
    x = (image("cuda", shape, dtype, layout) + 1).requires_grad_()
    y = fused(written(FORWARDS[2][0]))(x)
    y.backward(dy := image("cuda", shape, dtype, layout))
    exact = x.detach().double().requires_grad_()
    (expected := exact * exact.mean((2, 3), keepdim=True)).backward(dy.double())
    assert took_kernels(y) == is_taken
    assert y.is_contiguous(memory_format=torch.channels_last) == (layout == "channels_last")
    assert_near(y, expected)
    assert_near(x.grad, exact.grad)


@pytest.mark.gpu
def test_a_captured_step_under_autocast():
    block = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.SiLU(), SEModule(16))
    plain = copy.deepcopy(block.to("cuda", memory_format=torch.channels_last)).double()
    model = convert_sync_batchnorm(block, fuse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            y = model(x)
        y.float().square().sum().backward()
        optimizer.step()
        return y.detach()

    captured = trainops.capture_step(step, model, optimizer, strict=True)
    for _ in range(8):
        y = captured(x := image("cuda", dtype=torch.float32))
    (expected := plain(x.double())).square().sum().backward()
    assert_near(y, expected)
    assert_near(model[1].weight.grad, plain[1].weight.grad, torch.float16)
    with torch.autocast("cuda", torch.float16):
        assert took_kernels(model(x))
