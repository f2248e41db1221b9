import copy

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainops import SyncBN

from .reference import Case, assert_near, cases, check, randomise


@settings(max_examples=250)
@given(case=cases())
def test_matches_float64_torch(case, device):
    check(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Case((4, 65, 5, 3), "channels_last", "plain", activation="relu"),
        Case((4, 65, 5, 3), "gaps", "channels_last", residual=True),
        Case((4, 64, 4, 4), "misaligned", dtype=torch.float16),
        Case((65536, 8)),
        Case((3, 65536)),
        Case((2, 65536, 2, 2), "channels_last", dtype=torch.bfloat16),
        Case((1, 1, 256, 256), dtype=torch.float16, cast_module=True),  # the count overflows fp16
    ],
    ids=str,
)
def test_awkward_inputs(case, device):
    check(case, device)


def test_large_mean_and_constant_channel(device):
    x = 1e4 + 0.1 * torch.randn(64, 4, 32, 32, device=device)
    x[:, 1] = 1234.567
    x[0, 2, 0, 0] = 0  # an outlier where a one-pass method would take its shift
    x[:, 3] -= 1e4
    for layout in torch.contiguous_format, torch.channels_last:
        layer = SyncBN(4, momentum=1.0, device=device)
        y = layer(x.contiguous(memory_format=layout))
        variance = x.double().var((0, 2, 3))
        torch.testing.assert_close(layer.running_var.double(), variance, rtol=1e-5, atol=1e-12)
        assert_near(y, nn.functional.batch_norm(x.double(), None, None, training=True))


def test_state_dict_is_interchangeable_with_torch():
    theirs, ours = randomise(nn.BatchNorm2d(3)), SyncBN(3)
    ours.load_state_dict(theirs.state_dict())
    back = nn.BatchNorm2d(3)
    back.load_state_dict(ours.state_dict())
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_fix_gamma_holds_the_scale_at_one_after_loading():
    layer = SyncBN(3, fix_gamma=True)
    layer.load_state_dict(randomise(nn.BatchNorm2d(3)).state_dict())
    assert layer.weight.tolist() == [1, 1, 1] and not layer.weight.requires_grad


def test_eval_without_running_statistics_uses_the_batch(device):
    x = torch.randn(5, 3, 4, device=device)
    y = SyncBN(3, track_running_stats=False, device=device).eval()(x)
    assert_near(y, nn.functional.batch_norm(x.double(), None, None, training=True))


def test_autocast_keeps_the_dtype_of_the_input(device):
    layer = SyncBN(8, activation="relu", device=device)
    x, residual = torch.randn(2, 6, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.bfloat16(), residual)
        assert layer(x).dtype == torch.float32
    z = nn.functional.batch_norm(x.bfloat16().double(), None, None, training=True)
    assert y.dtype == torch.bfloat16
    assert_near(y, (z + residual).relu())


def test_residual_broadcasts(device):
    x, residual = torch.randn(4, 3, 5, device=device), torch.randn(3, 1, device=device)
    SyncBN(3, device=device)(x, residual.requires_grad_()).sum().backward()
    assert residual.grad.tolist() == [[20], [20], [20]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_the_buffers_once(device, reentrant):
    layer, plain = SyncBN(3, device=device), nn.BatchNorm1d(3).to(device, torch.float64)
    x = torch.randn(8, 3, device=device, requires_grad=True)
    checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant).sum().backward()
    (expected,) = torch.autograd.grad(plain(x.double()).sin().sum(), x)
    assert_near(x.grad, expected)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), check_dtype=False)


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (2, 3, 0)])
def test_empty_batch_leaves_the_buffers(device, shape):
    layer = randomise(SyncBN(3, momentum=None, device=device))
    before = copy.deepcopy(layer.state_dict())
    layer(torch.empty(shape, device=device, requires_grad=True)).sum().backward()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([torch.ones(1, 3)], ValueError, "more than 1 value"),
        ([torch.ones(2, 4)], ValueError, r"\(batch, 3, ...\), not \(2, 4\)"),
        ([torch.ones(3)], ValueError, "expects an input of shape"),
        ([torch.ones(2, 3, dtype=torch.uint8)], TypeError, "floating-point"),
        ([torch.ones(2, 3), torch.ones(4, 3)], ValueError, "residual has shape"),
    ],
)
def test_bad_input(device, inputs, error, message):
    layer = SyncBN(3, device=device)
    with pytest.raises(error, match=message):
        layer(*(tensor.to(device) for tensor in inputs))
    assert layer.num_batches_tracked == 0


def test_a_gradient_of_zeros_that_has_no_memory(device):
    layer, x = SyncBN(3, device=device), torch.randn(4, 3, device=device, requires_grad=True)
    layer(x).sgn().sum().backward()
    assert x.grad.tolist() == [[0] * 3] * 4
    assert layer.weight.grad.tolist() == [0] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swish"}, "activation must be"),
        ({"activation": "leaky_relu", "negative_slope": -1}, "negative_slope"),
        ({"use_global_stats": True, "track_running_stats": False}, "needs running statistics"),
        ({"eps": -1}, "eps"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        SyncBN(3, **options)
