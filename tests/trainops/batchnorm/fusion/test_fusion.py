import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.trainops.batchnorm.reference import ACTIVATIONS, assert_same_step, with_reference
from trainops import convert_sync_batchnorm, fused_layers, fusion_report, revert_sync_batchnorm


class Residual(nn.Module):
    """torchvision's style: one ReLU for two places, and the shortcut after the last norm."""

    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)
        self.bn1, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.bn2(self.conv(self.relu(self.bn1(x))))
        out += self.shortcut(x)
        return self.relu(out)


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.flag, self.seen = body, False, []
        self.bn = nn.BatchNorm2d(4)
        self.prelu, self.slope = nn.PReLU(4), nn.Parameter(torch.tensor([-0.3]))
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x, scale=None):
        return self.body(self, x if scale is None else x * scale)


def unfused_activations(model, x):
    """How often a forward still runs activations of its own."""
    model(x)  # a trace runs them on fake tensors
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model(x)
    graph = "Torch-Compiled Region"
    events = [e for e in profiler.events() if graph in getattr(e.cpu_parent, "name", graph)]
    names = (event.name for event in events)
    ops = {f"aten::{name}" for name in [*ACTIVATIONS, "prelu", "hardtanh"]}
    return sum(name.rstrip("_") in ops for name in names)


def used_twice(m, x):
    z = m.bn(x)
    return z.relu() + z


def adds_into_the_other(m, x):
    total = x * 2
    total += m.bn(x)
    return total.relu()


def without_gradient(m, x):
    with torch.no_grad():
        z = m.bn(x)
    return F.relu(z + x)


def changes_the_residual_afterwards(m, x):
    residual = x * 2
    z = m.bn(x) + residual
    residual.zero_()
    return z.relu()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda m, x: F.leaky_relu(m.bn(x), 0.3), {"bn": "leaky_relu"}),
        (lambda m, x: F.silu(x + m.bn(x)), {"bn": "add+silu"}),
        (lambda m, x: torch.relu(torch.add(x, m.bn(x))), {"bn": "add+relu"}),
        (lambda m, x: m.bn(x).add_(x).relu_(), {"bn": "add+relu"}),
        (lambda m, x: F.relu(m.branch(x) + m.bn(x)), {"branch.1": "add+relu", "bn": "residual"}),
        (lambda m, x: m.branch(x) + m.bn(x), {"branch.1": "add", "bn": "residual"}),
        (lambda m, x: F.mish(m.branch(x) + m.bn(x)), {"branch.1": "add+mish", "bn": "residual"}),
        (lambda m, x: x + m.bn(x), {"bn": "add"}),
        (changes_the_residual_afterwards, {"bn": "add"}),
        (lambda m, x: m.bn(x).relu() if m.training else m.bn(x), {"bn": "relu"}),
        (lambda m, x: F.relu6(F.dropout(m.bn(9 * x), 0.0) + 5 * x), {"bn": "add+relu6"}),
        (lambda m, x: F.hardswish(m.bn(x), inplace=True), {"bn": "hardswish"}),
        (lambda m, x: F.gelu(m.bn(x)), {"bn": "gelu"}),
        (lambda m, x: F.gelu(m.bn(x) + x, approximate="tanh"), {"bn": "add+gelu_tanh"}),
        (lambda m, x: F.elu(m.bn(x), 0.7), {"bn": "elu"}),
        (lambda m, x: m.prelu(m.bn(x)), {"bn": "prelu"}),
        (lambda m, x: F.prelu(m.bn(x) + x, m.slope), {"bn": "add+prelu"}),
        (lambda m, x: F.relu(m.bn(m.bn(x).relu())), {"bn": "relu"}),
        (lambda m, x: F.dropout(F.relu(m.bn(x)), 0.5, m.training), {"bn": "relu"}),
    ],
)
def test_finds_and_runs_the_pattern(device, body, expected):
    model, plain = with_reference(Custom(body), device)
    convert_sync_batchnorm(model, fuse=True)
    x = torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)
    assert fused_layers(model) == expected
    if "hardswish" in expected.values():
        plain.cpu()  # on a GPU, torch's is right only to float32
    for training in True, False:
        assert_same_step(model.train(training), plain.train(training), x)
    left, report = unfused_activations(model.train(), x), fusion_report(model)
    assert fused_layers(model) == expected and report.breaks == {}
    # Only the C++ nodes wait for a residual that is computed after the layer.
    is_late = device == "cpu" and expected == {"bn": "add+relu6"}
    assert left == (is_late or body is changes_the_residual_afterwards)
    assert {n: each.fused for n, each in report.layers.items() if each.fused} == (
        {} if is_late else expected
    )


@pytest.mark.parametrize(
    "body",
    [
        used_twice,
        adds_into_the_other,
        lambda m, x: F.softplus(m.bn(x)),
        lambda m, x: setattr(m, "features", z := m.bn(x)) or z.relu(),
        lambda m, x: F.relu(m.bn(x) + 1),
        lambda m, x: F.relu(torch.add(m.bn(x), x, alpha=2)),
    ],
)
def test_leaves_other_code_alone(body):
    model, plain = with_reference(Custom(body))
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {}
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5))


@pytest.mark.parametrize(
    "body",
    [
        without_gradient,
        lambda m, x: F.relu(m.bn(x) + x.mean(0)),  # broadcasts
        lambda m, x: F.relu(m.bn(x.mean(0, keepdim=True)) + x),  # and so does the layer's output
        lambda m, x: F.relu(checkpoint(m.branch, x, use_reentrant=False)),
        lambda m, x: checkpoint(lambda x: m.bn(x).relu().sin(), x, use_reentrant=False),
        lambda m, x: checkpoint(F.relu, m.bn(x), use_reentrant=True),
        lambda m, x: without_gradient(m, x) if m.flag else F.relu(m.bn(x) + x),
        lambda m, x: used_twice(m, x) if m.flag else m.bn(x).relu(),
        lambda m, x: m.bn(x) if m.flag else m.bn(x).relu(),
        lambda m, x: torch.cat([2 * m.bn(x)[1:], x]) if m.flag else m.bn(x).relu(),
        lambda m, x: m.branch(m.bn(x)) if m.flag else m.bn(x).relu(),
    ],
)
def test_modes_checkpoints_and_branches(device, body):
    model, plain = with_reference(Custom(body), device)
    convert_sync_batchnorm(model, fuse=True)
    for layer in (*model.modules(), *plain.modules()):
        layer.track_running_stats = "checkpoint" not in body.__code__.co_names  # torch counts twice
    for model.flag in False, True:
        plain.flag = model.flag
        assert_same_step(model, plain, torch.randn(3, 4, 5, 5, device=device))


def test_a_branch_on_the_data_cuts_the_graph():
    untraceable = Custom(lambda m, x: m.bn(x).relu() if x.sum() > -1e9 else x)
    model, plain = with_reference(nn.Sequential(untraceable, Residual()))
    convert_sync_batchnorm(model, fuse=True)
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5))
    assert fused_layers(model) == {
        "0.bn": "relu",
        "1.bn1": "relu",
        "1.bn2": "add+relu",
        "1.shortcut.1": "residual",
    }


def test_tracing_leaves_no_mark():
    model = Custom(lambda m, x: m.seen.append(torch.rand(1)) or m.bn(x).relu())
    model.bn.register_forward_hook(lambda *_: model.seen.append("hook"))
    state = torch.get_rng_state()
    assert fused_layers(convert_sync_batchnorm(model, fuse=True)) == {"bn": "relu"}
    assert model.seen == [] and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["", "bn2", "relu"])
def test_hooks_see_what_they_would_see_unfused(name):
    model, plain = with_reference(Residual())
    convert_sync_batchnorm(model, fuse=True)
    x, seen = torch.randn(3, 4, 5, 5, dtype=torch.float64), {model: [], plain: []}
    for root, values in seen.items():
        root.get_submodule(name).register_forward_hook(
            lambda _, inputs, y, values=values: values.append((type(inputs[0]), type(y), y.sum()))
        )
        root(x)
    for ours, theirs in zip(*seen.values(), strict=True):
        assert ours[:2] == theirs[:2]
        torch.testing.assert_close(ours[2], theirs[2])


def test_a_fused_layer_called_from_elsewhere_is_just_a_batch_norm():
    model, plain = with_reference(Residual())
    convert_sync_batchnorm(model, fuse=True)
    with pytest.raises(ValueError):
        model(torch.randn(3, 5, 5, 5))
    assert_same_step(model.bn1, plain.bn1, torch.randn(3, 4, 5, 5))


@pytest.mark.slow
def test_copies_and_pickles_stay_fused_and_revert_removes_everything():
    model, plain = with_reference(Residual())
    convert_sync_batchnorm(convert_sync_batchnorm(model, fuse=True), fuse=True)
    file, x = io.BytesIO(), torch.randn(3, 4, 5, 5, dtype=torch.float64)
    torch.save(model, file)
    file.seek(0)
    for other in copy.deepcopy(model), torch.load(file, weights_only=False), model:
        assert unfused_activations(copy.deepcopy(other), x) == 0
        assert_same_step(other, copy.deepcopy(plain), x)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in other.modules())
        revert_sync_batchnorm(other)
        for ours, theirs in zip(other.modules(), plain.modules(), strict=True):
            assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys()
