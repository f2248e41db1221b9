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


def projected_chain(layers, x):
    """The last shortcut has a layer of its own, after what stands for a convolution."""
    first, shortcut, last = layers
    y = first(x.sin(), x)
    return None, y, last(y.sin(), shortcut(y.cos(), x))


def make_input(layout="plain", dtype=torch.float64):
    return lay_out(torch.randn(9, 24, 14, 14, device="cuda", dtype=dtype), layout).requires_grad_()


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", list(ACTIVATIONS))
@pytest.mark.parametrize("layout", ["plain", "channels_last", "misaligned"])
@pytest.mark.parametrize("chain", [chain, projected_chain])
def test_gradients(chain, activation, layout):
    layers, x, dy = make_layers(activation), make_input(layout), make_input()
    actual, expected = (
        torch.autograd.grad(chain(calls, x)[-1], [x, *layers.parameters()], dy)
        for calls in (layers, [plain(layer, activation) for layer in layers])
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)


def backward(y, x, dy, keeps_graph=True):
    """The gradient, and the number of additions that autograd made for it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        [dx] = torch.autograd.grad(y, x, dy, retain_graph=keeps_graph)
    return dx, sum(event.name in ("aten::add", "aten::add_") for event in profiler.events())


@pytest.mark.sanitize
@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_saves_launches_and_changes_no_bit(activation, dtype):
    layers, x = make_layers(activation, dtype), make_input("channels_last", dtype)
    outputs, dy = chain(layers, x), torch.randn_like(x)
    fused, fused_adds = backward(outputs[-1], x, dy)
    for y in outputs:
        y.register_hook(lambda gradient: None)
    separate, separate_adds = backward(outputs[-1], x, dy)
    assert (fused_adds, separate_adds) == (1, 3)
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)


def test_a_projected_shortcut_saves_a_launch_unless_the_graph_is_kept():
    layers, x = make_layers(dtype=torch.bfloat16), make_input("channels_last", torch.bfloat16)
    y, dy = projected_chain(layers, x)[-1], torch.randn_like(x)
    (kept, kept_adds), (last, last_adds) = (backward(y, x, dy, keeps) for keeps in (True, False))
    assert last_adds == kept_adds - 1
    torch.testing.assert_close(last, kept, rtol=0, atol=0)


def test_passes_that_each_want_one_gradient():
    layers, x, residual, dy = make_layers(), make_input(), make_input(), make_input()
    results = []
    for layer in layers[0], plain(layers[0]):
        y = layer(x, doubled := residual * 2)
        wanted = doubled, layers[0].bias, x, doubled, layers[0].weight
        results.append([torch.autograd.grad(y, each, dy, retain_graph=True)[0] for each in wanted])
    for pair in zip(*results, strict=True):
        assert_near(*pair)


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
@pytest.mark.parametrize("chain", [chain, projected_chain])
def test_observers_see_the_whole_gradient(chain, way):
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
