"""Each kernel against float64 torch: on a GPU, and in Triton's interpreter."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from tests.interpreter import run_interpreted
from tests.trainops.batchnorm.reference import ACTIVATIONS, assert_near
from trainops.batchnorm.spatial import _operand
from trainops.batchnorm.spatial._depthwise import Options, depthwise
from trainops.batchnorm.spatial._merge import Resize, add, fork, join
from trainops.batchnorm.spatial._operand import Operand
from trainops.batchnorm.spatial._pool import Window, pool
from trainops.batchnorm.stages._activations import parse_activation

CURVES = [None, "relu", "relu6", "leaky_relu", "silu", "hardswish"]


@contextmanager
def at_any_size():
    with patch.multiple(_operand, FEWEST_VALUES=0, LARGE_BYTES=0):
        yield


class Maker:
    """Makes inputs, each with its float64 twin, and compares what comes of both."""

    def __init__(self, seed, device, dtype):
        torch.manual_seed(seed)
        self.rng, self.device, self.dtype, self.pairs = random.Random(seed), device, dtype, []

    def tensor(self, *shape, last=True, dtype=None):
        x = torch.randn(shape, device=self.device).to(dtype or self.dtype)
        twin = x.double().requires_grad_()
        self.pairs.append((_operand.dense(x) if last else x, twin))
        return self.pairs[-1][0].requires_grad_(), twin

    def operand(self, *shape, curve="any"):
        """A deferred layer's gradient is that of its output, so its twin is the output."""
        x, twin = self.tensor(*shape)
        curve = self.rng.choice(["plain", *CURVES]) if curve == "any" else curve
        if curve == "plain":
            return x, twin
        affine = 2 * torch.randn(3, shape[1], device=self.device)
        centre, scale, shift = affine.double().view(3, -1, *[1] * (len(shape) - 2))
        twin.data = ACTIVATIONS[curve]((twin.data - centre) * scale + shift).to(x.dtype).double()
        return Operand(x, affine, parse_activation(curve, 0.2)), twin

    def compare(self, y, expected, node, twice=False):
        assert node in type(y.grad_fn).__name__
        assert_near(y, expected, self.dtype)
        dy = torch.randn_like(y) if self.rng.random() < 0.5 else torch.randn_like(y).contiguous()
        inputs, twins = zip(*self.pairs, strict=True)
        dys = dy.requires_grad_(), dy.detach().double().requires_grad_()
        found = torch.autograd.grad(y, inputs, dys[0], create_graph=twice)
        wanted = torch.autograd.grad(expected, twins, dys[1], create_graph=twice)
        if twice:
            found, wanted = (
                torch.autograd.grad(sum(g.double().square().sum() for g in each), upstream)
                for each, upstream in zip((found, wanted), dys, strict=True)
            )
        for got, twin in zip(found, wanted, strict=True):
            assert_near(got, twin, self.dtype)


# (input, output): whole and odd ratios, shrinking, one pixel, and ratios gathered side by side.
SIDES = [
    ((5, 4), (10, 8)),
    ((5, 7), (13, 9)),
    ((9, 8), (4, 5)),
    ((1, 1), (9, 10)),
    ((2, 3), (33, 41)),
    ((4, 3), (4, 1)),
    ((2, 3, 2), (4, 6, 4)),
    ((3, 2, 2), (11, 9, 14)),
]
MODES = [("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True)]


def resized(make, channels, sides, size, mode, **options):
    name = mode[0].replace("linear", "bilinear" if len(size) == 2 else "trilinear")
    x, twin = make.operand(2, channels, *sides, **options)
    if mode[0] == "linear":
        expected = F.interpolate(twin, size, None, name, mode[1])
    else:  # fp32 decides which of two equally near pixels is taken
        places = torch.arange(twin[0, 0].numel(), device=twin.device).float().view(1, 1, *sides)
        index = F.interpolate(places, size, None, name).long()[0, 0]
        expected = twin.flatten(2)[:, :, index]
    return Resize(x, size, None, name, mode[1]), expected


def check_joins(device, dtype, seeds):
    for seed in seeds:
        make, (sides, size) = Maker(seed, device, dtype), SIDES[seed % len(SIDES)]
        channels, mode = make.rng.choice([3, 8, 12]), MODES[(seed + seed // 8) % len(MODES)]
        skips = [make.operand(2, 8, *size)] if seed % 3 else []
        ours, twins = zip(*skips, resized(make, channels, sides, size, mode), strict=True)
        make.compare(join(ours, dtype, True), torch.cat(twins, 1), "Merge", seed % 5 == 4)


def check_planes(device, dtype, seeds):
    for seed in seeds:
        make, (sides, size) = Maker(seed, device, dtype), SIDES[4 * (seed % 2)]
        x, twin = make.tensor(2, 3, *sides, last=False)
        options = size, None, "bilinear", seed % 4 < 2
        y = join([Resize(x, *options)], torch.float32, False)
        assert y.is_contiguous() and y.dtype == torch.float32
        make.compare(y, F.interpolate(twin, *options), "ResizePlanes")


def check_sums(device, dtype, seeds):
    for seed in seeds:
        make, (sides, size) = Maker(seed, device, dtype), SIDES[seed % 2]
        terms = [make.operand(2, 16, *size) for _ in range(2 + seed % 2)]
        ours, twins = zip(*terms, resized(make, 16, sides, size, MODES[seed % 4]), strict=True)
        y, expected = add(ours, dtype, seed % 3 > 0), sum(twins)
        assert seed % 3 == 0 or (y.min() == 0 and expected[y == 0].max() < 0.1)
        make.compare(y, expected * (y > 0) if seed % 3 else expected, "Merge", seed % 4 == 2)


def check_forks(device, dtype, seeds):
    for seed in seeds:
        make = Maker(seed, device, dtype)
        (x, twin), (other, twin_other) = (make.tensor(2, n, 3, 5) for n in (8, 4 + 4 * seed))
        if seed % 2:
            first, _, second, third = add([x, x], dtype, True, 4)
            twin = (twin + twin).relu()
        else:
            first, _, second, third = fork(x, 4)
        assert ("Fork", "Merge")[seed % 2] in type(first.grad_fn).__name__
        y = join([first, other, second * 2, third.contiguous() / 2], dtype, True)
        make.compare(y, torch.cat([twin, twin_other, twin * 2, twin / 2], 1), "Merge", seed > 1)


WINDOWS = [
    Window((2, 2), (2, 2), (0, 0), False, True),
    Window((3, 3), (2, 2), (1, 1), True, True),
    Window((2, 2), (2, 2), (0, 0), False, False),
    Window((2, 2, 2), (2, 2, 2), (0, 0, 0), True, True),
    Window((3, 2), (1, 3), (1, 0), False, False),
    Window((5, 5), (1, 1), (2, 2), False, True),
    Window((1, 2, 3), (1, 2, 2), (0, 1, 1), False, False),
]


def check_pools(device, dtype, seeds):
    """After a ReLU most windows tie, and the gradient must go where torch sends it."""
    for seed in seeds:
        make, window = Maker(seed, device, dtype), WINDOWS[seed % len(WINDOWS)]
        sides = [make.rng.randint(5, 8) for _ in window.size]
        x, twin = make.operand(
            2, make.rng.choice([6, 16]), *sides, curve=["relu", "plain"][seed % 2]
        )
        make.compare(pool(x, window), window.over(twin), "Pool", seed % 3 == 1)


# (kernel, stride, padding, dilation)
DEPTHWISE = [
    (3, 1, (1, 1), (1, 1)),
    (3, 2, (1, 1), (1, 1)),
    (5, 1, (4, 2), (2, 1)),
    (5, 2, (2, 1), (1, 1)),
    (3, 1, (3, 5), (3, 4)),
    (3, 2, (0, 3), (1, 1)),
    (5, 1, (0, 2), (1, 1)),
]


def check_depthwise(device, dtype, seeds, largest=9):
    for seed in seeds:
        make, (size, *options) = Maker(seed, device, dtype), DEPTHWISE[seed % len(DEPTHWISE)]
        channels = make.rng.choice([6, 40, 64][: 2 if device == "cpu" else 3])
        x, twin = make.operand(2, channels, *(make.rng.randint(5, largest) for _ in "hw"))
        weight, twin_weight = make.tensor(channels, 1, size, size, last=seed % 2)
        bias, twin_bias = make.tensor(channels, last=False) if seed % 3 else (None, None)
        y, rows = depthwise(x, weight, bias, Options(*options), dtype, True)
        expected = F.conv2d(twin, twin_weight, twin_bias, *options, channels)
        assert_moments(rows, y)
        make.compare(y, expected, "Depthwise", seed % 5 == 3)


def assert_moments(rows, y):
    counts, (means, m2) = rows[:, :1], rows[:, 1:].chunk(2, 1)
    mean = (counts * means).sum(0) / counts.sum()
    variance = (m2 + counts * (means - mean) ** 2).sum(0) / counts.sum()
    expected = torch.var_mean(y.detach().double(), (0, 2, 3), correction=0)
    assert counts.sum() == y.numel() // y.shape[1]
    torch.testing.assert_close((variance, mean), expected, rtol=1e-5, atol=1e-6)


def check_hard_values(device, dtype):
    """A mean far above the deviation, and NaN, which a gradient scaler must see."""
    x = _operand.dense(torch.randn(2, 8, 6, 6, device=device).to(dtype))
    weight, bias = torch.full((8, 1, 3, 3), 0.3, device=device), torch.full((8,), 900.0).to(device)
    y, rows = depthwise(x, weight, bias, Options(1, (1, 1), (1, 1)), dtype, True)
    assert_moments(rows, y)
    x[1, 3, 2, 2] = torch.nan
    layer = Operand(x, torch.ones(3, 8, device=device), parse_activation("relu6", 0))
    assert pool(layer, WINDOWS[0]).isnan().nonzero().tolist() == [[1, 3, 1, 1]]
    assert add([layer, x.nan_to_num()], dtype, True).isnan().sum() == 1


def interpreted():
    with at_any_size(), patch.object(_operand, "runs_on", lambda _: True):
        check_joins("cpu", torch.float32, range(10))
        check_planes("cpu", torch.float16, range(2))
        check_sums("cpu", torch.float32, range(3))
        check_forks("cpu", torch.float32, range(4))
        check_pools("cpu", torch.float16, range(7))
        check_depthwise("cpu", torch.float32, range(5), largest=7)
        check_hard_values("cpu", torch.float16)


@pytest.mark.slow
def test_in_tritons_interpreter():
    run_interpreted(interpreted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sanitize), torch.float32],
    ids=str,
)
@pytest.mark.parametrize(
    ("check", "count"),
    [
        (check_joins, 32),
        (check_planes, 4),
        (check_sums, 6),
        (check_forks, 4),
        (check_pools, 14),
        (check_depthwise, 14),
    ],
    ids=["joins", "planes", "sums", "forks", "pools", "depthwise"],
)
def test_on_a_gpu(check, count, dtype):
    with at_any_size():
        check("cuda", dtype, range(count if dtype == torch.bfloat16 else count // 2))


@pytest.mark.gpu
def test_hard_values_and_many_strips_for_each_program():
    with at_any_size():
        check_hard_values("cuda", torch.float16)
        check_depthwise("cuda", torch.bfloat16, range(4), largest=700)


@pytest.mark.gpu
def test_equal_input_gives_equal_bits():
    x = _operand.dense(torch.randn(16, 64, 40, 40, device="cuda").bfloat16()).requires_grad_()
    weight = torch.randn(64, 1, 3, 3, device="cuda", requires_grad=True)

    def gradients():
        y, _ = depthwise(x, weight, None, Options(1, (1, 1), (1, 1)), x.dtype, False)
        z = join([Resize(y, None, 3.0, "bilinear")], x.dtype, True)
        return torch.autograd.grad(z, [x, weight], z.detach())

    torch.testing.assert_close(gradients(), gradients(), rtol=0, atol=0)
