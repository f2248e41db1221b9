"""Chains of residual layers, where a kernel adds the shortcut's gradient in autograd's place."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.trainops.batchnorm.reference import ACTIVATIONS, assert_near, lay_out, randomise
from trainops import SyncBN

pytestmark = pytest.mark.gpu


def make_layers(activation="relu", dtype=torch.float64):
    layers = [SyncBN(24, activation=activation, negative_slope=0.2) for _ in range(3)]
    return randomise(nn.ModuleList(layers)).to("cuda", dtype)


def plain(layer, activation="relu"):
    def call(x, residual):
        z = F.batch_norm(x, None, None, layer.weight, layer.bias, training=True)
        return ACTIVATIONS[activation](z + residual)

    return call


def chain(layers, x):
    outputs = [x]
    for layer in layers:
        outputs.append(layer(outputs[-1].sin(), outputs[-1]))
    return outputs[1:]


def make_input(layout="plain", dtype=torch.float64):
    return lay_out(torch.randn(9, 24, 14, 14, device="cuda", dtype=dtype), layout).requires_grad_()


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", list(ACTIVATIONS))
@pytest.mark.parametrize("layout", ["plain", "channels_last", "misaligned"])
def test_gradients(activation, layout):
    layers, x, dy = make_layers(activation), make_input(layout), make_input()
    actual, expected = (
        torch.autograd.grad(chain(calls, x)[-1], [x, *layers.parameters()], dy)
        for calls in (layers, [plain(layer, activation) for layer in layers])
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_saves_launches_and_changes_no_bit(activation, dtype):
    layers, x = make_layers(activation, dtype), make_input("channels_last", dtype)
    outputs, dy = chain(layers, x), torch.randn_like(x)

    def backward():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            [dx] = torch.autograd.grad(outputs[-1], x, dy, retain_graph=True)
        return dx, sum(event.name in ("aten::add", "aten::add_") for event in profiler.events())

    fused, fused_adds = backward()
    for y in outputs:
        y.register_hook(lambda gradient: None)
    separate, separate_adds = backward()
    assert (fused_adds, separate_adds) == (1, 3)
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)


def test_shortcut_as_the_only_use():
    layers, x, dy = make_layers(), make_input(), make_input()
    actual, expected = (
        torch.autograd.grad(second(x.cos(), first(x.sin(), x)), x, dy)[0]
        for first, second, _ in (layers, map(plain, layers))
    )
    assert_near(actual, expected)


@pytest.mark.parametrize(
    "way", ["tensor hook", "node prehook", "node hook", "retain_grad", "grad", "inputs"]
)
def test_observers_see_the_whole_gradient(way):
    layers, x, dy = make_layers(), make_input(), make_input()
    _, middle, last = chain(map(plain, layers), x)
    expected, expected_dx = torch.autograd.grad(last, [middle, x], dy)

    _, middle, last = chain(layers, x)
    seen = []
    if way == "tensor hook":
        middle.register_hook(seen.append)
    elif way == "node prehook":
        middle.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0]))
    elif way == "node hook":
        middle.grad_fn.register_hook(lambda _, gradients: seen.append(gradients[0]))
    elif way == "retain_grad":
        middle.retain_grad()
    if way == "grad":
        middle.grad, x.grad = torch.autograd.grad(last, [middle, x], dy)
    else:
        last.backward(dy, inputs=[middle, x] if way == "inputs" else None)
    assert_near(seen[0] if seen else middle.grad, expected)
    assert_near(x.grad, expected_dx)
