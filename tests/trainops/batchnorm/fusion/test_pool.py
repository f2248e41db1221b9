"""A max pool that is fused with the layer and its activation."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.trainops.batchnorm.reference import (
    LAYOUTS,
    TOLERANCE,
    assert_near,
    assert_same_step,
    lay_out,
    with_reference,
)
from trainops import convert_sync_batchnorm, fused_layers

from .test_fusion import Custom


def make_stem(device, channels=8, activation=None, pool=None, group=None):
    """(fused, float64 torch), with scales of both signs and of zero."""
    stem = nn.Sequential(
        nn.BatchNorm2d(channels), activation or nn.ReLU(True), pool or nn.MaxPool2d(3, 2, 1)
    )
    model, plain = with_reference(stem, device)
    for module in model, plain:
        module[0].weight.data[1::3] *= -1
        module[0].weight.data[2::5] = 0
    return convert_sync_batchnorm(model, group, fuse=True), plain


@pytest.mark.sanitize
@given(
    shape=st.tuples(
        st.integers(2, 5),
        st.sampled_from([1, 3, 8, 64, 136]),
        *[st.sampled_from([1, 2, 3, 8, 13, 32])] * 2,
    ),
    layouts=st.tuples(st.just("channels_last") | LAYOUTS, LAYOUTS),
    dtype=st.sampled_from(list(TOLERANCE)),
    leaky=st.booleans(),
    size=st.sampled_from([2, 3]),
    padding=st.sampled_from([0, 1]),
    ceil_mode=st.booleans(),
)
@pytest.mark.slow
def test_equals_torch(device, shape, layouts, dtype, leaky, size, padding, ceil_mode):
    assume(min(shape[2:]) + 2 * padding >= size)
    torch.manual_seed(0)
    activation = nn.LeakyReLU(0.2) if leaky else nn.ReLU(True)
    pool = nn.MaxPool2d(size, 2, padding, ceil_mode=ceil_mode)
    model, plain = make_stem(device, shape[1], activation, pool)
    assert fused_layers(model)["0"].endswith("relu+max_pool")
    if device == "cpu":  # there torch pools the rounded output, which has ties of its own
        dtype = torch.float64
    model.to(torch.promote_types(dtype, torch.float32))
    values = (4 * torch.randn(shape, device=device)).round().div(4).to(dtype)  # with many ties
    x, exact = lay_out(values, layouts[0]).requires_grad_(), values.double().requires_grad_()
    y, expected = model(x), plain(exact)
    dy = torch.randn_like(expected).to(dtype)
    y.backward(lay_out(dy, layouts[1]))
    expected.backward(dy.double())

    assert y.dtype == dtype
    assert_near(y, expected)
    deviation = (exact.var((0, 2, 3), correction=0).min() + 1e-5).sqrt()
    assert_near(x.grad, exact.grad, scale=(dy.abs().max() / deviation).item())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, dtype, scale=dy[:, 0].numel() ** 0.5)
    for name in "running_mean", "running_var":
        assert_near(getattr(model[0], name), getattr(plain[0], name))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_changes_no_bit_of_the_output_and_keeps_less(layout):
    model, plain = make_stem("cuda", 64)
    unfused = convert_sync_batchnorm(plain)
    x = lay_out(torch.randn(16, 64, 112, 112, device="cuda").bfloat16(), layout).requires_grad_()
    before = torch.cuda.memory_allocated()
    y = model.float()(x)
    assert torch.cuda.memory_allocated() - before < 0.7 * x.nbytes
    assert y.grad_fn.name() == "SyncBNBackward"
    torch.testing.assert_close(y, unfused.float()(x), rtol=0, atol=0, check_stride=True)


def _on_ranks(device):
    model, plain = make_stem(device, group=dist.group.WORLD)
    x = torch.randn(7, 8, 9, 9, device=device, dtype=torch.float64, requires_grad=True)
    mine = [slice(2), slice(0), slice(2, None)][dist.get_rank()]
    own = x[mine].detach().requires_grad_()
    y, expected = model(own), plain(x)
    y.sin().sum().backward(), expected.sin().sum().backward()
    assert_near(y, expected[mine])
    assert_near(own.grad, x.grad[mine])


@pytest.mark.slow
def test_uneven_ranks(ranks_on_device, device):
    ranks_on_device(3).run(_on_ranks, device)


@pytest.mark.parametrize("way", ["eval", "offloaded", "checkpointed", "compiled"])
@pytest.mark.slow
def test_other_ways_to_run(device, way):
    model, plain = make_stem(device)

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
            return model(x)

    runs = {
        "offloaded": offloaded,
        "checkpointed": lambda x: checkpoint(model, x, use_reentrant=False),
        "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
    }
    x = lay_out(torch.randn(3, 8, 6, 7, device=device), "channels_last")
    assert_same_step(model.train(way != "eval"), plain.train(way != "eval"), x, runs.get(way))


def halve(y):
    return F.max_pool2d(y, 2)


def pooled_and_kept(m, x):
    y = F.relu(m.bn(x), inplace=True)
    return halve(y) + y.mean()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), (3, 3), [2, 2]), "relu+max_pool"),
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), 3), "relu"),
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), (2, 3), 2), "relu"),
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), 2, dilation=2), "relu"),
        (lambda m, x: F.max_pool2d(m.bn(x).relu(), 2, return_indices=True)[0], "relu"),
        (lambda m, x: halve(F.silu(m.bn(x))), "silu"),
        (lambda m, x: halve(F.relu(m.bn(x) + x)), "add+relu"),
        (lambda m, x: halve(m.bn(m.bn(x).relu().sin()).relu()), "relu+max_pool"),
        (lambda m, x: checkpoint(halve, m.bn(x).relu(), use_reentrant=True), "relu"),
        (pooled_and_kept, "relu"),
        (lambda m, x: m.seen.append(y := m.bn(x).relu()) or halve(y), "relu"),
        # Each of these has another branch.
        (lambda m, x: pooled_and_kept(m, x) if m.flag else halve(m.bn(x).relu()), "relu+max_pool"),
        (lambda m, x: (m.bn(x).relu() + x) if m.flag else halve(m.bn(x).relu()), "relu+max_pool"),
        (lambda m, x: m.bn(x).relu() if m.flag else halve(m.bn(x).relu()), "relu+max_pool"),
        (lambda m, x: halve(m.bn(x) if m.flag else m.bn(x).relu()), "relu+max_pool"),
    ],
)
def test_which_pools_are_taken(device, body, expected):
    model, plain = with_reference(Custom(body), device)
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": expected}
    model.flag = plain.flag = True
    assert_same_step(model, plain, torch.randn(3, 4, 7, 7, device=device))


def test_a_hook_on_the_pool_sees_a_tensor():
    model, plain = make_stem("cpu")
    x, seen = torch.randn(3, 8, 5, 5, dtype=torch.float64), []
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(x)
    torch.testing.assert_close(seen[0], plain[:2](x))
