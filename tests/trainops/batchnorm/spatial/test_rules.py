"""The rules for what stands around the layers leave every value, gradient and stride as it was."""

import copy
import random
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from timm.models.byobnet import RepVggBlock
from timm.models.hrnet import BasicBlock, HighResolutionModule
from torch import nn
from torchvision.models.densenet import _DenseBlock
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.ops import SqueezeExcitation

import trainops
from benchmarks.networks import UNet
from tests.trainops.batchnorm.fusion.test_fusion import Custom
from tests.trainops.batchnorm.fusion.test_safety import BACKWARDS
from tests.trainops.batchnorm.reference import assert_near, randomise, with_reference
from trainops import convert_sync_batchnorm, fused_layers, fusion_report
from trainops.batchnorm.fusion import _backend, _run
from trainops.batchnorm.fusion.rules import _layout, _windows
from trainops.batchnorm.spatial import _merge, _operand

from .test_kernels import at_any_size


@contextmanager
def in_any_precision():
    with (
        patch.multiple(_layout, _is_autocast=lambda _: True, _COPIES_SAVED=100),
        patch.object(_windows, "HALVES", (torch.float32, torch.float64)),
    ):
        yield


@contextmanager
def counting_calls():
    """Of the rewritten graphs."""
    counts, fuse = Counter(), _backend.fuse_graph

    def counted(graph, around):
        fuse(graph, around)
        counts.update(getattr(node.target, "__name__", "") for node in graph.nodes)

    with patch.object(_backend, "fuse_graph", counted):
        yield counts


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [8, 16, 24]
        self.stems = nn.ModuleList(nn.Conv2d(8, w, 3, 1 << i, 1) for i, w in enumerate(widths))
        self.stage = HighResolutionModule(3, BasicBlock, [1] * 3, widths, widths, "SUM")

    def forward(self, x):
        return self.stage([stem(x) for stem in self.stems])[0]


def mobile():
    options = [(8, 3, 32, 8, False, "RE", 1, 1), (8, 5, 24, 16, True, "HS", 2, 1)]
    configs = [InvertedResidualConfig(*each, 1.0) for each in options]
    # torch's hardsigmoid has no second derivative.
    parts = nn.BatchNorm2d, SqueezeExcitation
    return nn.Sequential(*(InvertedResidual(config, *parts) for config in configs))


def segmenter():
    pyramid = ASPP(8, [2], 16)
    pyramid.project[3].p = 0.0
    head = nn.Conv2d(16, 5, 1), nn.Upsample(scale_factor=8, mode="bilinear")
    return nn.Sequential(stem(), pyramid, *head)


def stem(inputs=8):
    return nn.Conv2d(inputs, 8, 3, padding=1)


# Each with its input, and the calls that its graph must have.
MODELS = {
    "unet": (lambda: UNet(3, 2), (3, 16, 16), {"join": 2, "pool": 2, "defer": 4, "fork": 2}),
    "unet3d": (lambda: UNet(2, 3), (3, 4, 8, 8), {"join": 1, "pool": 1, "defer": 2}),
    "repvgg": (
        lambda: nn.Sequential(stem(), RepVggBlock(8, 8), RepVggBlock(8, 8)),
        (8, 9, 9),
        {"add": 2, "defer": 6, "fork": 1},
    ),
    "hrnet": (Branches, (8, 16, 16), {"add": 3, "Resize": 3}),
    "densenet": (
        lambda: nn.Sequential(stem(), _DenseBlock(4, 8, 2, 8, 0)),
        (8, 7, 7),
        {"extend_moments": 4},
    ),
    "mobile": (mobile, (8, 13, 13), {"depthwise": 2, "defer": 1}),
    "deeplab": (segmenter, (8, 9, 9), {"join": 2, "Resize": 2, "fork": 1, "squeeze": 1}),
}


def results_of(model, x, backward=BACKWARDS[0]):
    model.zero_grad()
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    ys = y if isinstance(y := model(x), tuple) else (y,)
    weights = [torch.randn(y.shape, device=y.device, dtype=torch.float64) for y in ys]
    with torch.autocast(x.device.type, enabled=False):
        loss = sum((y * w).sum() for y, w in zip(ys, weights, strict=True))
        backward(loss, [x, *model.parameters()])
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    found = {f"y{i}": y.detach() for i, y in enumerate(ys)} | gradients
    return found | dict(model.named_buffers()) | ({} if x.grad is None else {"dx": x.grad})


def in_layout(model, x, is_last):
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    layout = last if is_last else torch.contiguous_format
    return model.to(memory_format=layout), x.contiguous(memory_format=layout)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_in_float64_and_left_in_nchw(name):
    make, shape, calls = MODELS[name]
    model, plain = with_reference(make())
    convert_sync_batchnorm(model, fuse=True, fold="always")
    x = torch.randn(3, *shape, dtype=torch.float64)
    with in_any_precision(), counting_calls() as counts:
        actual, expected = (results_of(each, x, BACKWARDS[2]) for each in (model, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8, check_stride=True)
    assert {call: counts[call] for call in calls} == calls
    assert counts["to_channels_first"] == 1


def forms(results, is_last):
    """In channels-last, torch's own strides for a weight's sides of 1 vary."""
    shown = {n: t for n, t in results.items() if not (is_last and 1 in t.shape)}
    return {name: (t.dtype, t.stride()) for name, t in shown.items()}


def errors(found, exact):
    def norm(tensors):
        return torch.cat([t.double().flatten() for t in tensors]).norm().item()

    kinds = [
        ["y0"],
        ["dx"],
        [n for n in exact if "weight" in n],
        [n for n in exact if "running" in n],
    ]
    return [norm(found[n] - exact[n] for n in k) / norm(exact[n] for n in k) for k in kinds]


@pytest.mark.gpu
@pytest.mark.parametrize("is_last", [True, False], ids=["channels_last", "nchw"])
@pytest.mark.parametrize("name", MODELS)
def test_under_autocast_the_kernels_err_no_more_than_torch(name, is_last):
    make, shape, _ = MODELS[name]
    model, x = in_layout(randomise(make()).cuda(), torch.randn(16, *shape).cuda(), is_last)
    plain, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    convert_sync_batchnorm(model, fuse=True)
    with at_any_size():
        for backward in BACKWARDS[2], BACKWARDS[3]:
            with torch.autocast("cuda", torch.float16):
                ours, torchs = (results_of(each, x, backward) for each in (model, plain))
            wanted = results_of(exact, x.double(), backward)
            if backward is BACKWARDS[2]:
                assert forms(ours, is_last) == forms(torchs, is_last)
            for own, other in zip(errors(ours, wanted), errors(torchs, wanted), strict=True):
                assert own < 2 * other + 1e-3 or other != other
        ran = [layer.fused for layer in fusion_report(model).layers.values()]
        assert any("inside" in fused for fused in ran) == (name != "densenet")
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            y, other = model.eval()(x), plain.eval()(x)
        expected = exact.eval()(x.double())
        assert (y - expected).norm() < 2 * (other - expected).norm()


AFTER_A_RESIZE = {
    "the end": lambda m, z, up: up,
    "a sum": lambda m, z, up: z + up,
    "a sum in place": lambda m, z, up: _add_in_place(z * 2, up),
    "a residual": lambda m, z, up: (m.bn(z) + up.tanh()).relu(),
    "a layer": lambda m, z, up: m.bn(up).relu(),
    "a cat": lambda m, z, up: torch.cat([z, up], 1),
    "a pool": lambda m, z, up: F.max_pool2d(up, 2) * F.max_pool2d(z, 2),
}


@pytest.fixture
def resizes_in_fp32(device):
    """CUDA's autocast has that rule. A CPU's gets it for the test."""

    def in_fp32(op, x, *args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            return op(x.float(), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for name in ("upsample_nearest2d", "upsample_bilinear2d") if device == "cpu" else ():
        library.impl(name, partial(in_fp32, getattr(torch.ops.aten, name).default), "AutocastCPU")
    _merge._resized_dtype.cache_clear()
    yield
    library._destroy()
    _merge._resized_dtype.cache_clear()


@pytest.mark.parametrize("is_last", [True, False], ids=["channels_last", "nchw"])
def test_dtypes_after_a_resize_are_those_of_autocast(device, resizes_in_fp32, is_last):
    for name, then in AFTER_A_RESIZE.items():

        def body(m, x, then=then):
            z = m.branch(x)
            return then(m, z, F.interpolate(F.avg_pool2d(z, 2), scale_factor=2))

        plain, x = in_layout(Custom(body).to(device), torch.randn(4, 4, 8, 8).to(device), is_last)
        model = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True)
        with at_any_size(), in_any_precision(), torch.autocast(device, torch.float16):
            y, expected = model(x), plain(x)
        assert (y.dtype, y.stride()) == (expected.dtype, expected.stride()), name
        assert_near(y, expected, torch.bfloat16)


def test_a_forward_reads_the_dtype_of_a_resize_at_any_size(device, resizes_in_fp32):
    def body(m, x):
        z = m.bn(m.branch(x)).relu()
        up = F.interpolate(z, x.shape[2:], mode="bilinear")
        return up * torch.finfo(up.dtype).bits, F.interpolate(z, scale_factor=1.5).element_size()

    model = convert_sync_batchnorm(Custom(body).to(device), fuse=True)
    for side in 8, 10, 12:
        with torch.autocast(device, torch.bfloat16):
            y, size = model(x := torch.randn(4, 4, side, side, device=device))
            z = model.branch(x).double()
        z = F.batch_norm(z, None, None, model.bn.weight.double(), model.bn.bias.double(), True)
        assert (y.dtype, size) == (torch.float32, 4) and not fusion_report(model).breaks
        assert_near(y, 32 * z.relu(), torch.bfloat16)


def _mobile_on_ranks():
    torch.manual_seed(0)
    rank, parts = torch.distributed.get_rank(), []
    for width in 3, 5:
        parts += [nn.BatchNorm2d(16), nn.LeakyReLU(0.2), nn.Conv2d(16, 16, width, groups=16)]
    model = nn.Sequential(*parts, nn.BatchNorm2d(16))
    model, x = in_layout(randomise(model).cuda(), torch.randn(6, 16, 12, 12).cuda(), True)
    exact = copy.deepcopy(model).double()
    convert_sync_batchnorm(model, fuse=True, fold="always")
    mine, whole = x.split([4, 2])[rank].requires_grad_(), x.double().requires_grad_()
    with at_any_size(), in_any_precision(), patch.object(_operand, "LARGE_BYTES", rank << 30):
        model(mine).sin().sum().backward()
    exact(whole).sin().sum().backward()
    options = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    torch.testing.assert_close(mine.grad, whole.grad.split([4, 2])[rank], **options)
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), **options)
    return [layer.fused for layer in fusion_report(model).layers.values()]


@pytest.mark.gpu
def test_a_rank_that_defers_beside_one_that_does_not(ranks):
    ran = ranks(2, "nccl").run(_mobile_on_ranks)
    assert ran == [["leaky_relu, inside depthwise"] * 2 + [""], ["leaky_relu", "leaky_relu", ""]]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["unet", "mobile", "densenet", "repvgg"])
def test_a_replay_equals_the_eager_call(name):
    make, shape, _ = MODELS[name]
    model = convert_sync_batchnorm(randomise(make()).cuda(), fuse=True)
    eager = copy.deepcopy(model)
    trainops.capture_module(model, strict=True)
    with at_any_size():
        for x in torch.randn(6, 8, *shape).cuda():
            with torch.autocast("cuda", torch.float16):
                actual, expected = results_of(model, x), results_of(eager, x)
            assert max(errors(actual, expected)) < 2e-3
    assert model.forward.stats.replays >= 3


def _add_in_place(z, other):
    z += other
    return z


def _changed_later(m, z, x):
    joined = torch.cat([z, x], 1)
    z.mul_(2)
    return torch.cat([z, x, z], 1)[:, ::3] + joined[:, ::2]


def _changed_before_the_sum(m, z, x):
    small = F.avg_pool2d(z, 2)
    large = F.interpolate(small, scale_factor=2)
    small.view(-1).neg_()
    return large + x


def _kept(m, z, x):
    m.kept = z
    return z


# Each takes (the model, a convolution's or a layer's output, the model's input).
STEPS = [
    lambda m, z, x: z + m.other(x) + m.bn(x),
    lambda m, z, x: F.relu(_add_in_place(m.other(x) + m.bn(x), z), inplace=True),
    lambda m, z, x: _add_in_place(x * 2, z),
    lambda m, z, x: (z.view(-1).mul_(2), z)[1],
    lambda m, z, x: z + F.interpolate(F.max_pool2d(z, 2), size=x.shape[2:], mode="bilinear"),
    lambda m, z, x: m.narrow(torch.cat([z, F.interpolate(x[..., ::2, ::2], scale_factor=2)], 1)),
    lambda m, z, x: m.depthwise(F.relu6(m.bn(z))),
    lambda m, z, x: F.dropout(z, 0.3),
    lambda m, z, x: F.dropout(z, 0.0).relu_() * z,
    lambda m, z, x: z * F.hardsigmoid(z.mean((2, 3), keepdim=True), inplace=True),
    lambda m, z, x: (F.hardsigmoid(z, inplace=True), z)[1],
    lambda m, z, x: z * z.mean((2, 3)).view(-1, 8, 1, 1),
    lambda m, z, x: z.as_strided(z.shape, z.stride()) + torch.rand_like(z),
    _changed_later,
    _changed_before_the_sum,
    _kept,
]


class RandomNetwork(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.kept = steps, None
        self.first, self.last = nn.Sequential(stem(), nn.BatchNorm2d(8)), stem()
        self.other, self.bn = nn.Sequential(stem(), nn.BatchNorm2d(8)), nn.BatchNorm2d(8)
        self.narrow, self.depthwise = stem(16), nn.Conv2d(8, 8, 3, padding="same", groups=8)

    def forward(self, x):
        z = self.first(x)
        for step in self.steps:
            z = step(self, z, x)
        return self.last(z).sin(), *([] if self.kept is None else [self.kept])


@pytest.mark.slow
def test_random_networks():
    compared = 0
    for seed, first in enumerate(STEPS):
        rng = random.Random(seed)
        model, plain = with_reference(RandomNetwork([first, *rng.choices(STEPS, k=seed % 3)]))
        x = torch.randn(2, 8, 4, 4, dtype=torch.float64)
        convert_sync_batchnorm(model, fuse=True, fold="always")
        try:
            expected = results_of(plain, x, backward := rng.choice(BACKWARDS))
        except RuntimeError:  # torch itself refuses some changes in place
            continue
        with in_any_precision(), counting_calls() as counts:
            actual = results_of(model, x, backward)
        options = {"rtol": 1e-8, "atol": 1e-8, "check_stride": True}
        torch.testing.assert_close(actual, expected, **options, msg=f"seed {seed}: {{}}".format)
        compared += counts["to_channels_first"] > 0
    assert compared > 11


@pytest.mark.parametrize("merge", [torch.add, lambda *both: torch.cat(both, 1)], ids=["sum", "cat"])
def test_a_resize_is_not_moved_past_a_write_to_its_input(merge):
    def body(m, x):
        small = F.avg_pool2d(z := m.branch(x), 2)
        large = F.interpolate(small, scale_factor=2)
        small[:, 0].neg_()
        return merge(large, z)

    model, x = in_layout(Custom(body), torch.randn(2, 4, 4, 4, dtype=torch.float64), True)
    model, plain = with_reference(model)
    convert_sync_batchnorm(model, fuse=True)
    torch.testing.assert_close(results_of(model, x), results_of(plain, x))


def test_the_layers_of_a_sum_are_named_before_the_first_call():
    model = nn.Sequential(stem(), RepVggBlock(8, 8)).to(memory_format=torch.channels_last)
    convert_sync_batchnorm(model, fuse=True, fold="always")
    assert list(fused_layers(model).values()) == ["sum", "sum", "conv+bn+sum"]


def test_moments_are_extended_by_those_of_the_new_channels():
    x = 3 * torch.randn(4, 12, 5, 5) + 7
    with at_any_size(), patch.object(_run, "has_kernels", lambda _: True):
        (row,) = _run.extend_moments(x, _run.extend_moments(x[:, :8], None))
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    expected = torch.cat([torch.tensor([100]), mean, 100 * variance])
    torch.testing.assert_close(row, expected, rtol=1e-6, atol=0)
