"""What only the CUDA path can get wrong."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.trainops.batchnorm.reference import (
    ACTIVATIONS,
    Case,
    assert_near,
    check,
    lay_out,
    randomise,
)
from trainops import SyncBN
from trainops.batchnorm.stages._activations import Activation
from trainops.runtime import _extension

pytestmark = pytest.mark.gpu

TILINGS = [
    ((16, 64, 28, 28), "channels_last"),  # one tile, split over the whole chip
    ((9, 1160, 5, 5), "channels_last"),  # a last tile that is not full
    ((33, 65, 9, 9), "channels_last"),  # rows that are not whole vectors
    ((8, 3, 100, 104), "plain"),  # long planes, few channels
    ((5, 300, 16, 24), "plain"),  # long planes, more tiles than multiprocessors
    ((64, 72, 7, 7), "plain"),  # vectors that cross channels
    ((40, 34, 14, 14), "plain"),
    ((4, 8, 33, 33), "plain"),  # long odd planes
]


@pytest.mark.sanitize
@pytest.mark.parametrize(("shape", "layout"), TILINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_every_tiling(shape, layout, dtype):
    for activation in ACTIVATIONS:
        for residual in False, True:
            check(Case(shape, layout, None, dtype, False, activation, residual), "cuda")


@pytest.mark.sanitize
@pytest.mark.parametrize(("shape", "layout"), TILINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_gradients_that_are_slices(shape, layout, dtype):
    """As a concatenation sends them back, and others that need a copy."""
    batch, channels, height, width = shape
    layer = randomise(SyncBN(channels, activation="silu")).cuda()
    x = lay_out(torch.randn(shape, device="cuda", dtype=dtype), layout).requires_grad_()
    wide = torch.randn(2 * batch, channels + 24, height, width, device="cuda", dtype=dtype)
    wide, exact = lay_out(wide, layout), x.detach().double().requires_grad_()
    weight, bias = layer.weight.double(), layer.bias.double()
    for residual in None, torch.randn_like(x):
        z = nn.functional.batch_norm(exact, None, None, weight, bias, True)
        y, expected = (
            layer(x, residual),
            nn.functional.silu(z if residual is None else z + residual),
        )
        for dy in (
            wide[:batch, :channels],
            wide[batch:, 16:-8],
            wide[::2, 24:],
            wide[:batch, 1:-23],
            wide[:1, :channels].expand(shape),
        ):
            (dx,) = torch.autograd.grad(y, x, dy, retain_graph=True)
            assert_near(dx, torch.autograd.grad(expected, exact, dy.double(), retain_graph=True)[0])


def test_a_slice_of_channels_is_not_copied():
    x = lay_out(torch.randn(8, 64, 32, 32, device="cuda"), "channels_last").requires_grad_()
    y, dy = SyncBN(64, device="cuda")(x), torch.cat([x, x], 1).detach()[:, 64:]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(y, x, dy)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * x.nbytes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_over_two_to_the_31_elements(layout):
    x = torch.empty(33, 64, 1024, 1024, device="cuda", dtype=torch.bfloat16, memory_format=layout)
    x.normal_()[-1].add_(5)
    assert x.numel() > 2**31
    dy = torch.randn_like(x)
    layer = SyncBN(64, momentum=1.0, device="cuda")
    y = layer(x.requires_grad_())
    y.backward(dy)

    last = x.detach()[:, -1:].double().requires_grad_()
    expected = nn.functional.batch_norm(last, None, None, training=True)
    expected.backward(dy[:, -1:].double())
    assert_near(layer.running_var[-1], last.var())
    assert_near(y[:, -1:], expected)
    assert_near(x.grad[:, -1:], last.grad)


@pytest.mark.parametrize(("shape", "layout"), TILINGS[:4])
def test_repeated_runs_give_the_same_bits(shape, layout):
    layer = SyncBN(shape[1], activation="silu", device="cuda")
    x, dy = torch.randn(2, *shape, device="cuda")
    if layout == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)

    def step():
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], dy)

    first = step()
    for _ in range(20):
        torch.testing.assert_close(step(), first, rtol=0, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("ranks", [2, 16, 17, 512])
def test_merges_many_ranks(ranks):
    assert _extension.available("batchnorm")
    kernels = torch.ops._trainops_batchnorm
    parts = [torch.randn(rank % 5, 37, 3, device="cuda") + rank for rank in range(1, ranks + 1)]
    rows = torch.stack([kernels.collect_moments(part, None) for part in parts])
    y, _ = kernels.transform(parts[0], None, None, rows, None, None, 1e-5, *Activation())
    expected = nn.functional.batch_norm(torch.cat(parts).double(), None, None, training=True)
    assert_near(y, expected[:1])


def _costs():
    layer = SyncBN(64, activation="relu", process_group=dist.group.WORLD, device="cuda")
    x = torch.randn(32, 64, 28, 28, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn_like(x)

    def step(*inputs):
        torch.autograd.grad(layer(*inputs), [x, layer.weight, layer.bias], dy)

    step(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(x)
        step(x, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    for inputs in (x,), (x, dy):
        before = torch.cuda.memory_allocated()
        y = layer(*inputs)
        moments, applied = 1536, 1024  # 129 and 128 doubles, in the allocator's blocks of 512
        assert torch.cuda.memory_allocated() - before <= y.nbytes + moments + applied
        del y

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step(x)
        torch.cuda.synchronize()
    return [e.name for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def test_no_host_wait_no_kept_copy_and_few_launches(ranks):
    for launches in ranks(2, "nccl").run(_costs):
        assert len(launches) == 6, launches


def test_streams_do_not_share_scratch_memory():
    x = torch.randn(64, 64, 16, 16, device="cuda").contiguous(memory_format=torch.channels_last)
    expected = nn.functional.batch_norm(x.double(), None, None, training=True)
    layer, results = SyncBN(64, track_running_stats=False, affine=False), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 20:
        with torch.cuda.stream(stream):
            results.append(layer(x))
    torch.cuda.synchronize()
    for y in results:
        assert_near(y, expected)


def test_layer_on_another_device_is_refused():
    with pytest.raises(ValueError, match="is on cpu but its input is on cuda"):
        SyncBN(3)(torch.randn(2, 3, device="cuda"))
