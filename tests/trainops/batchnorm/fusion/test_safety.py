"""Whatever a model's code does, fused it computes what it did unfused."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import ConvNormAct
from timm.layers.activations_me import SwishMe
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.resnet import BasicBlock

from tests.trainops.batchnorm.reference import (
    assert_same_step,
    fusing_backend,
    randomise,
    with_reference,
)
from trainops import convert_sync_batchnorm, fused_layers, fusion_report

from .test_fusion import Custom


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


def _add_in_place(z, other):
    z += other
    return z


def _keeps(block, z):
    block.kept = z
    return z


def _counts(block, z):
    block.calls += 1
    return z / block.calls


def _moves_a_weight(block, z):
    block.shortcut[0].weight.data.mul_(0.9)
    return z


def _clamps_the_input(block, z, x, h):
    h.data.clamp_(-0.5, 0.5)
    return z


# Each takes (block, z, the block's input, the layer's input).
FUSABLE = [
    lambda m, z, x, h: z + x,
    lambda m, z, x, h: _add_in_place(z, x),
    lambda m, z, x, h: _add_in_place(z, m.shortcut(x)),
    lambda m, z, x, h: m.shortcut(x) + z,
    lambda m, z, x, h: z + m.shortcut[0](x),
    lambda m, z, x, h: m.drop(z),
]
OTHER = [
    lambda m, z, x, h: z.relu() + z,
    lambda m, z, x, h: (F.silu(z + x) * z.relu()).tanh(),
    lambda m, z, x, h: z[:, :2].mul_(-1).sum() * 0 + z,
    lambda m, z, x, h: _add_in_place(x * 2, z),
    lambda m, z, x, h: Doubled.apply(z),
    lambda m, z, x, h: z * 2 if isinstance(z, torch.Tensor) else z,
    lambda m, z, x, h: _keeps(m, z),
    lambda m, z, x, h: torch.cat([z, x], 1)[:, 2:10],
    lambda m, z, x, h: z + x.mean(0),
    lambda m, z, x, h: z + m.bn.running_mean.clone().view(-1, 1, 1),
    lambda m, z, x, h: z + m.bn(x),
    lambda m, z, x, h: z + h,
    lambda m, z, x, h: x * 1,
    lambda m, z, x, h: (r := x * 2, z + r, r.view(-1).neg_())[1],
    lambda m, z, x, h: _counts(m, z),
    lambda m, z, x, h: _moves_a_weight(m, z),
    _clamps_the_input,
    lambda m, z, x, h: F.leaky_relu(z + x).mul_(2),
    lambda m, z, x, h: z if z.sum() < 1e9 else x,
]
ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.SiLU(), nn.GELU(), nn.PReLU(8), nn.Identity()]


class RandomBlock(nn.Module):
    """Takes `steps` in its first call, and `later` in the next."""

    def __init__(self, rng):
        super().__init__()
        self.conv, self.bn = (
            nn.Conv2d(8, 8, rng.choice([1, 1, 3]), padding="same"),
            nn.BatchNorm2d(8),
        )
        self.first = rng.choice([nn.Identity(), nn.Identity(), nn.GELU(), nn.ReLU(True)])
        self.shortcut = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.drop, self.act = nn.Dropout(0.0), copy.deepcopy(rng.choice(ACTIVATIONS))
        self.steps = rng.choices(FUSABLE, k=rng.randint(0, 2))
        self.later = [*self.steps]
        if rng.random() < 0.6:
            self.later.insert(rng.randint(0, len(self.steps)), rng.choice(OTHER))
        self.steps = self.later if rng.random() < 0.2 else self.steps
        self.kept, self.calls = None, 0

    def forward(self, x):
        z = self.bn(h := self.first(self.conv(x)))
        for step in self.steps:
            z = step(self, z, x, h)
        return self.act(z).sin() + x


def _penalty(loss, leaves):
    (dx,) = torch.autograd.grad(loss, leaves[0], create_graph=True)
    dx.square().sum().backward()


def _by_grad(loss, leaves):
    found = torch.autograd.grad(loss, leaves, allow_unused=True)
    for leaf, gradient in zip(leaves, found, strict=True):
        leaf.grad = gradient


BACKWARDS = [
    lambda loss, leaves: loss.backward(),
    lambda loss, leaves: loss.backward(inputs=leaves[1::2]),
    _by_grad,
    _penalty,
]


def step_of(model, wrapped, x, upstream, backward=BACKWARDS[0]):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = wrapped(x)
    backward((y * upstream).sum(), [x, *(p for p in model.parameters() if p.requires_grad)])
    effects = [(b.calls, None if b.kept is None else b.kept.detach()) for b in model]
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    seen = {"y": y, "dx": x.grad, "effects": effects}
    return seen, gradients, copy.deepcopy(model.state_dict())


def random_models(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, plain = with_reference(nn.Sequential(RandomBlock(rng), RandomBlock(rng)), device)
    convert_sync_batchnorm(model, fuse=True, fold="always")
    return model, plain, torch.randn(2, 4, 8, 3, 3, dtype=torch.float64).to(device)


def take_later_steps(*models):
    for model in models:
        for block in model:
            block.steps = block.later


def add_hooks(model, rng):
    for module in model.modules():
        if rng.random() < 0.15:
            module.register_forward_hook(lambda *_: None)


@pytest.mark.slow
def test_random_models(device):
    compared = fused = 0
    for seed in range(32):
        model, plain, (x, upstream) = random_models(seed, device)
        for backward in random.Random(seed).sample(BACKWARDS, 2):
            if backward is _penalty and any(_clamps_the_input in block.steps for block in model):
                continue  # torch's second derivative is then that of no function
            try:
                expected = step_of(plain, plain, x, upstream, backward)
            except RuntimeError:  # torch itself refuses some changes in place
                break
            actual = step_of(model, model, x, upstream, backward)
            note = partial("seed {}: {}".format, seed)
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=note)
            compared += 1
            fused += any(layer.fused for layer in fusion_report(model).layers.values())
            take_later_steps(model, plain)
            add_hooks(model, random.Random(seed)) if seed % 3 == 0 else None
    assert compared > 45 and fused > 0.9 * compared


def _ranks_that_differ(device):
    rank, compared = dist.get_rank(), 0
    for seed in range(200, 212):
        model, plain, (x, upstream) = random_models(seed, device)
        take_later_steps(model, plain)
        try:
            own, gradients, buffers = step_of(plain, plain, x, upstream)
        except RuntimeError:
            continue
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in gradients)
        add_hooks(model, random.Random(2 * seed + rank))
        if seed % 2 and rank:
            convert_sync_batchnorm(model, fuse=True, fold=False)
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
        fresh = copy.deepcopy(model.state_dict())
        for _ in range(2):  # the second step has a bucket for each parameter
            model.load_state_dict(fresh)
            model[0].calls = model[1].calls = 0
            actual = step_of(model, wrapped, x.chunk(2)[rank], 2 * upstream.chunk(2)[rank])
        actual = actual[0]["dx"] / 2, *actual[1:]
        expected = own["dx"].chunk(2)[rank], gradients, buffers
        if not any(OTHER[8] in block.later for block in model):  # it mixes the samples
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=f"seed {seed}")
            compared += 1
    return compared


@pytest.mark.slow
def test_random_models_on_two_ranks_that_fuse_differently(ranks_on_device, device):
    assert min(ranks_on_device(2).run(_ranks_that_differ, device)) > 6


def _one_rank_has_a_hook(device):
    shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    model, plain = with_reference(BasicBlock(4, 4, downsample=shortcut), device)
    convert_sync_batchnorm(model, fuse=True)
    if dist.get_rank() == 0:
        model.bn2.register_forward_hook(lambda *_: None)
    x = torch.randn(4, 4, 3, 3, dtype=torch.float64).to(device)
    torch.testing.assert_close(
        model(x.chunk(2)[dist.get_rank()]), plain(x).chunk(2)[dist.get_rank()]
    )
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_hook_on_one_rank_swaps_no_statistics(ranks_on_device, device):
    ranks_on_device(2).run(_one_rank_has_a_hook, device)


def changes_the_input(m, x):
    view = (x := x * 1)[:, :2]
    z = m.bn(x)
    if m.flag:
        view.mul_(-1)
    return m.curve(z)


@pytest.mark.parametrize("curve", [F.relu, F.leaky_relu])
def test_an_input_that_changes_in_place(device, curve):
    model, plain = with_reference(Custom(changes_the_input), device)
    model.curve = plain.curve = curve
    convert_sync_batchnorm(model, fuse=True)
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64, device=device)
    for model.flag in False, True:
        plain.flag = model.flag
        torch.testing.assert_close(model(x), plain(x))
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=fusing_backend([]))
        torch.testing.assert_close(compiled(x), plain(x))


@pytest.mark.parametrize(
    "instead",
    [
        lambda z: F.silu(z).mul_(2) + F.silu(z),
        lambda z: z.relu() * F.silu(z),
        lambda z: F.silu(z + z.cos()),
        lambda z: F.silu(z, inplace=True) * z,
        lambda z: torch.no_grad()(F.silu)(z) * F.silu(z),
    ],
    ids=["twice", "another first", "after a sum", "in place", "without a gradient"],
)
def test_what_follows_the_layer_is_replaced(device, instead):
    model, plain = with_reference(Custom(lambda m, x: m.curve(m.bn(x))), device)
    model.curve = F.silu
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": "silu"}
    model.curve = plain.curve = F.silu
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5))
    model.curve = plain.curve = instead
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5))


def changes_the_residual(m, x):
    residual = x * 2
    total = m.bn(x) + residual
    if m.flag:
        residual.neg_()
    return total.relu()


def test_a_residual_that_changes_in_place(device):
    model, plain = with_reference(Custom(changes_the_residual), device)
    model.flag = plain.flag = False
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": "add+relu"}
    assert_same_step(model, plain, x := torch.randn(3, 4, 5, 5))
    model.flag = plain.flag = True
    assert_same_step(model, plain, x)


@pytest.mark.parametrize("curve", [F.leaky_relu, F.relu6, F.silu, F.elu])
def test_an_output_that_changes_in_place(device, curve):
    model, plain = with_reference(Custom(lambda m, x: curve(m.bn(x) + x)), device)
    convert_sync_batchnorm(model, fuse=True)
    plain.register_forward_hook(lambda _, __, y: y.neg_())
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5), lambda x: model(x).neg_())
    assert fusion_report(model).layers["bn"].fused.startswith("add+")


def binarised(m, x):
    conv, bn = m.branch
    real, conv.weight.data = conv.weight.data, conv.weight.data.sign()
    h = conv(x)
    conv.weight.data = real
    return bn(h).relu()


def with_momentum(m, x):
    m.slope.data = m.slope.data * 0.5 + m.bn.weight.data[:1]
    m.seen.append(len(m.seen))
    return m.bn(x).relu() * m.slope * len(m.seen)


@pytest.mark.parametrize("body", [binarised, with_momentum])
def test_side_effects_happen_once_a_call_and_at_no_other_time(device, body):
    model, plain = with_reference(Custom(body), device)
    fused_layers(convert_sync_batchnorm(model, fuse=True, fold="always"))
    for _ in range(3):
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert model.seen == plain.seen
        assert_same_step(model, plain, torch.randn(3, 4, 5, 5))


def chain():
    return with_reference(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU()))


def test_an_activation_that_is_swapped_for_a_custom_function():
    model, plain = chain()
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"1": "silu"}
    model[2] = SwishMe()
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5))


@pytest.mark.slow
def test_parts_of_a_fused_model_return_tensors():
    model, plain = chain()
    convert_sync_batchnorm(model, fuse=True, fold="always")
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64)
    getter = IntermediateLayerGetter(model, {"1": "out"})
    parts = (
        model[:2],
        torch.compile(model[:2], backend=fusing_backend([])),
        lambda x: getter(x)["out"],
    )
    for part in parts:
        y = part(x)
        assert type(y) is torch.Tensor
        torch.testing.assert_close(y, plain[:2](x))


def test_a_feature_inside_a_timm_layer_can_be_extracted():
    plain = randomise(ConvNormAct(3, 4, 3, act_layer=nn.GELU)).eval()
    model, x = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True), torch.randn(2, 3, 5, 5)
    extract = create_feature_extractor(model, {"bn.drop": "before", "bn.act": "after"}).eval()
    assert extract(x)["before"].min() < 0
    torch.testing.assert_close(extract(x)["after"], plain(x))
