"""Whatever a model's code does, fused it computes what it did unfused, or raises."""

import copy
import random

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
from trainops import convert_sync_batchnorm, fused_layers

from .test_fusion import Custom

REFUSALS = ("had put off reading", "custom autograd function")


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
]
ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.SiLU(), nn.GELU(), nn.PReLU(8), nn.Identity()]


class RandomBlock(nn.Module):
    """Traced with its first plan, and run with its second."""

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
        self.kept = None

    def forward(self, x):
        z = self.bn(h := self.first(self.conv(x)))
        for step in self.steps:
            z = step(self, z, x, h)
        return self.act(z).sin() + x


def step_of(model, wrapped, x, upstream):
    x = x.clone().requires_grad_()
    (wrapped(x) * upstream).sum().backward()
    kept = [b.kept.detach() * 1 for b in model if b.kept is not None]
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {"dx": x.grad, "kept": kept}, gradients, dict(model.named_buffers())


def random_models(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, plain = with_reference(nn.Sequential(RandomBlock(rng), RandomBlock(rng)), device)
    convert_sync_batchnorm(model, fuse=True, fold="always")
    for block in *model, *plain:
        block.steps = block.later
    return model, plain, torch.randn(2, 4, 8, 3, 3, dtype=torch.float64).to(device)


def add_hooks(model, rng):
    for module in model.modules():
        if rng.random() < 0.15:
            module.register_forward_hook(lambda *_: None)


@pytest.mark.slow
def test_random_models(device):
    refused = 0
    for seed in range(100):
        model, plain, (x, upstream) = random_models(seed, device)
        add_hooks(model, random.Random(seed)) if seed % 3 == 0 else None
        try:
            expected = step_of(plain, plain, x, upstream)
        except RuntimeError:  # torch itself refuses some changes in place
            continue
        try:
            actual = step_of(model, model, x, upstream)
        except RuntimeError as error:
            assert any(refusal in str(error) for refusal in REFUSALS), seed
            refused += 1
            continue
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=f"seed {seed}")
    assert 0 < refused < 15


def _ranks_that_differ(device):
    rank, compared = dist.get_rank(), 0
    for seed in range(200, 240 if device == "cpu" else 216):  # ranks that share a GPU are slow
        model, plain, (x, upstream) = random_models(seed, device)
        if any(step in (OTHER[4], OTHER[12], OTHER[13]) for block in model for step in block.later):
            continue  # an error on one rank alone would leave the other waiting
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
            model.zero_grad()
            actual = step_of(model, wrapped, x.chunk(2)[rank], 2 * upstream.chunk(2)[rank])
        actual = actual[0]["dx"] / 2, *actual[1:]
        expected = own["dx"].chunk(2)[rank], gradients, buffers
        if not any(OTHER[8] in block.later for block in model):  # it mixes the samples
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, msg=f"seed {seed}")
            compared += 1
    return compared


@pytest.mark.slow
def test_random_models_on_two_ranks_that_fuse_differently(ranks_on_device, device):
    assert min(ranks_on_device(2).run(_ranks_that_differ, device)) > 8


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
@pytest.mark.parametrize("is_traced", [True, False])
def test_an_input_that_changes_in_place(device, is_traced, curve):
    model, plain = with_reference(Custom(changes_the_input), device)
    model.flag, model.curve, plain.curve = is_traced, curve, curve
    convert_sync_batchnorm(model, fuse=True)
    model.flag = plain.flag = True
    x = torch.randn(3, 4, 5, 5, dtype=torch.float64, device=device)
    if is_traced or (x.is_cuda and curve is F.relu):  # which the kernels make at the layer's call
        torch.testing.assert_close(model(x), plain(x))
    else:
        with pytest.raises(RuntimeError, match="'bn' of Custom had put off reading its inputs"):
            model(x)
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
def test_what_follows_is_not_what_conversion_saw(device, instead):
    model, plain = with_reference(Custom(lambda m, x: m.curve(m.bn(x))), device)
    model.curve = F.silu
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": "silu"}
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
    model.flag = True
    with pytest.raises(RuntimeError, match="had put off reading its inputs"):
        model(x.to(model.bn.weight))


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
