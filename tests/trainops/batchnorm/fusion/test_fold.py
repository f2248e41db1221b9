"""A layer folded into its 1x1 convolution: plain stages on a CPU, kernels in half precision."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import Bottleneck

from tests.trainops.batchnorm.reference import (
    ACTIVATIONS,
    assert_same_step,
    fusing_backend,
    randomise,
    with_reference,
)
from trainops import convert_sync_batchnorm, folded_layers, fused_layers

from .test_fusion import unfused_activations

HALF = [pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (torch.bfloat16, torch.float16)]
SPELLED = ACTIVATIONS | {"hardswish": F.hardswish}
PLACES = pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float64), *HALF])


class Tail(nn.Module):
    def __init__(self, inputs, outputs, activation="relu", add=None, stride=1, bias=False):
        super().__init__()
        self.conv, self.bn = (
            nn.Conv2d(inputs, outputs, 1, stride, bias=bias),
            nn.BatchNorm2d(outputs),
        )
        self.other = nn.BatchNorm2d(outputs) if add == "layer" else nn.Identity()
        self.activate, self.add, self.reuses = SPELLED[activation], add, False

    def forward(self, x, residual):
        z = self.bn(self.conv(x))
        y = self.activate(z + self.other(residual) if self.add else z)
        return y + z if self.reuses else y


def inputs_for(model, shape, device, dtype):
    x = torch.randn(shape[0], model.conv.in_channels, *shape[1:], device=device).relu() + 0.1
    rows = F.avg_pool2d(x, 1, model.conv.stride).shape[2:]
    residual, dy = torch.randn(2, shape[0], model.conv.out_channels, *rows, device=device)
    return [
        t.to(dtype).contiguous(memory_format=torch.channels_last) for t in (x, residual, dy + 1)
    ]


def step(model, x, residual, dy, run=None):
    x, residual = (t.detach().requires_grad_() for t in (x, residual))
    with torch.autocast(x.device.type, x.dtype, enabled=x.itemsize == 2):
        y = (model if run is None else run)(x, residual)
    y.backward(dy)
    learned = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: b for name, b in model.named_buffers() if "running" in name}
    return {"y": y.detach(), "dx": x.grad, "dresidual": residual.grad, **learned, **buffers}


def check(model, tensors, wrap=lambda m: None, is_folded=True, ranks=None, **changes):
    """In float64 it equals torch. In half precision it is as close to that as torch's own is."""
    x, dtype = tensors[0], tensors[0].dtype
    model = randomise(model) if ranks is not False else model
    model.to(x.device, torch.float64 if dtype == torch.float64 else torch.float32)
    for parameter in model.conv.parameters():
        parameter.data = parameter.data.to(dtype).to(parameter.dtype)
    fused = convert_sync_batchnorm(copy.deepcopy(model), fuse=True, fold="always")
    for module in model, fused:
        vars(module).update(changes)
    exact = step(copy.deepcopy(model).double(), *(t.double() for t in tensors))
    rough = step(model, *tensors)
    mine = slice(None) if not ranks else slice(*ranks[dist.get_rank() :][:2])
    actual = step(fused, *(t[mine] for t in tensors), run=wrap(fused))
    assert (
        wrap(fused) is not None or not len(x[mine]) or (folded_layers(fused) == ["bn"]) == is_folded
    )
    assert actual.keys() == exact.keys()
    for name, expected in ((n, e) for n, e in exact.items() if e is not None):
        own, floor = (
            actual[name].double(),
            expected.norm() + (name == "conv.bias") * exact["bn.bias"].norm(),
        )
        if name in ("y", "dx", "dresidual"):
            own = expected.clone().index_copy_(0, torch.arange(len(x), device=x.device)[mine], own)
        elif ranks and "running" not in name:
            dist.all_reduce(own := own.contiguous())
        limit = 1e-9 * (floor + 1)
        if dtype != torch.float64:
            limit = (
                1.5 * (rough[name] - expected).norm() + torch.finfo(dtype).eps * floor / 2 + 1e-6
            )
        assert (own - expected).norm() <= limit, (
            f"{name}: {(own - expected).norm():.3g} over {limit:.3g}"
        )
    return fused


@pytest.mark.memcheck
@PLACES
@pytest.mark.parametrize(
    ("channels", "shape", "options"),
    [
        ((64, 256), (6, 28, 28), {"add": "tensor"}),  # several blocks and steps of every kernel
        ((128, 512), (4, 14, 14), {"add": "layer"}),
        pytest.param((256, 1024), (8, 14, 14), {"add": "tensor"}, marks=pytest.mark.slow),
        ((256, 264), (8, 7, 7), {"activation": None}),  # a ragged last tile, two tiles of inputs
        ((24, 72), (1, 13, 17), {"activation": "relu6", "bias": True}),  # a prime number of rows
        ((40, 240), (3, 7, 7), {"activation": "silu"}),
        ((72, 24), (5, 7, 7), {"activation": "leaky_relu", "add": "tensor"}),
        ((16, 96), (2, 31, 32), {"activation": "hardswish", "bias": True}),
        ((8, 16), (4, 13, 17), {"activation": "gelu", "stride": 2}),
        ((24, 200), (8, 31, 31), {"activation": "silu"}),  # a warp of few inputs takes two turns
        ((32, 64), (4, 8, 8), {"activation": "mish", "add": "tensor"}),
    ],
)
def test_equals_torch(device, dtype, channels, shape, options):
    model = Tail(*channels, **options)
    check(model, inputs_for(model, shape, device, dtype))


@pytest.mark.memcheck
@PLACES
def test_a_chain_of_bottlenecks(device, dtype):
    def projected(inputs, width, stride):
        shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width))
        return Bottleneck(inputs, width, stride, shortcut)

    def gradients(model, x, dy):
        with torch.autocast(device, x.dtype, enabled=x.itemsize == 2):
            y = model(x := x.detach().requires_grad_())
        dx, *learned = torch.autograd.grad(y, [x, *model.parameters()], dy)
        return y, dx, torch.cat([gradient.flatten() for gradient in learned])

    model = randomise(nn.Sequential(projected(16, 8, 1), Bottleneck(32, 8), projected(32, 16, 2)))
    model.to(device, torch.promote_types(dtype, torch.float32), memory_format=torch.channels_last)
    x, dy = (
        torch.randn(16, side, side, channels, device=device).to(dtype).permute(0, 3, 1, 2)
        for side, channels in [(20, 16), (10, 64)]
    )
    fused = convert_sync_batchnorm(copy.deepcopy(model), fuse=True, fold="always")
    exact = gradients(copy.deepcopy(model).double(), x.double(), dy.double())
    found = zip(gradients(fused, x, dy), gradients(model, x, dy), exact, strict=True)
    for own, rough, expected in found:
        assert (own - expected).norm() <= 1.5 * (rough - expected).norm() + 1e-9 * expected.norm()
    assert len(folded_layers(fused)) == 8


@pytest.mark.parametrize(("device", "dtype"), HALF)
def test_an_expansion_that_would_lose_digits_is_not_folded(device, dtype):
    model = Tail(8, 1032, "silu")
    check(model, inputs_for(model, (8, 17, 17), device, dtype), is_folded=False)


@PLACES
@pytest.mark.parametrize("trap", ["mean of 100", "constant", "equal channels", "gamma of 0"])
def test_where_sums_would_cancel(device, dtype, trap):
    model = randomise(Tail(16, 32, None))
    x, residual, dy = inputs_for(model, (16, 14, 14), device, dtype)
    if trap == "mean of 100":
        x[:, 3] = 100 + torch.randn_like(x[:, 3]) / 2
    elif trap == "constant":
        x[:, 3] = 7.3125
        model.conv.weight.data[5] = torch.eye(16)[3, :, None, None]
    elif trap == "equal channels":
        x[:, 1] = x[:, 0]
        model.conv.weight.data[5] = (torch.eye(16)[0] - torch.eye(16)[1])[:, None, None]
    else:
        nn.init.zeros_(model.bn.weight)
    check(model, (x, residual, dy), ranks=False)


@PLACES
def test_a_tiny_gamma_with_a_scaled_loss(device, dtype):
    model = randomise(Tail(32, 128, None))
    x, residual, dy = inputs_for(model, (8, 13, 17), device, dtype)
    model.bn.weight.data *= 2**-14
    check(model, (16 * x, residual, 4096 * (dy - 1) / 64), ranks=False)


@PLACES
def test_an_output_that_is_used_again_and_a_checkpoint(device, dtype):
    tensors = inputs_for(Tail(8, 16), (4, 9, 9), device, dtype)
    check(Tail(8, 16, add="tensor"), tensors, reuses=True)
    check(
        Tail(8, 16), tensors, lambda m: lambda *inputs: checkpoint(m, *inputs, use_reentrant=False)
    )


@PLACES
@pytest.mark.parametrize("change", ["frozen", "weight norm", "pruned", "hooked"])
def test_other_convolutions(device, dtype, change):
    model = Tail(8, 16)
    if change == "frozen":
        model.conv.requires_grad_(False)
    elif change == "weight norm":
        parametrizations.weight_norm(model.conv)
    elif change == "pruned":
        with torch.no_grad():
            prune.l1_unstructured(model.conv, "weight", 0.5)
    else:
        model.conv.register_forward_hook(lambda _, inputs, y: y.neg())
    is_folded = change in ("frozen", "weight norm")
    check(model, inputs_for(model, (4, 9, 9), device, dtype), is_folded=is_folded)


@PLACES
def test_an_inf_reaches_the_output_and_not_the_statistics(device, dtype):
    model = convert_sync_batchnorm(Tail(8, 16), fuse=True, fold="always")
    model.to(device, torch.float32 if dtype.itemsize == 2 else dtype)
    x, residual, dy = inputs_for(model, (4, 9, 9), device, dtype)
    x[1, 2, 3, 4] = torch.inf
    results = step(model, x, residual, dy)
    assert folded_layers(model) == ["bn"] and not results["y"].isfinite().any()
    assert not results["conv.weight"].isfinite().all()
    assert (model.bn.running_mean == 0).all() and (model.bn.running_var == 1).all()


def _on_ranks(device, dtype, bounds):
    model = Tail(16, 40, add="tensor", bias=True)
    x, residual, dy = inputs_for(model, (bounds[-1], 9, 9), device, dtype)
    x[0] += 2  # so that the ranks' means differ
    fused = check(model, (x, residual, dy), ranks=bounds)
    return [buffer.tolist() for buffer in fused.buffers()]


@PLACES
def test_ranks_with_uneven_and_empty_batches(ranks_on_device, device, dtype):
    first, second, third = ranks_on_device(3).run(_on_ranks, device, dtype, (0, 1, 1, 6))
    assert first == second == third


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"add": "tensor"}, {"activation": "silu", "stride": 2, "bias": True}]
)
def test_compiled(options):
    torch.compiler.reset()
    model, graphs = Tail(16, 32, **options), []
    tensors = inputs_for(model, (4, 9, 9), "cuda", torch.bfloat16)
    weight = check(
        model.to(memory_format=torch.channels_last),
        tensors,
        lambda m: torch.compile(m, fullgraph=True, backend=fusing_backend(graphs)),
    ).conv.weight
    assert weight.grad.stride() == weight.stride() == (16, 1, 16, 16)  # or DDP warns
    assert not any(name in graphs[0] for name in ("conv2d(", "relu(", "silu("))


def test_it_is_shown_and_can_be_switched_off():
    model, x = convert_sync_batchnorm(Tail(8, 32), fuse=True), torch.randn(2, 8, 4, 4)
    model(x, None)
    assert fused_layers(model) == {"bn": "conv+bn+relu"} and folded_layers(model) == []
    assert fused_layers(convert_sync_batchnorm(model, fuse=True, fold=False)) == {"bn": "relu"}
    with pytest.raises(ValueError, match="fold must be"):
        convert_sync_batchnorm(model, fuse=True, fold="sometimes")


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU(True), nn.Mish()])
def test_an_activation_before_the_layer_and_a_compiled_pool(activation, compiles):
    torch.compiler.reset()
    pooled = nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(3, 2, 1), nn.BatchNorm2d(8), nn.PReLU(8)
    layers = nn.Conv2d(3, 8, 3), activation, nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), *pooled
    (model, plain), graphs = with_reference(nn.Sequential(*layers), "cuda"), []
    convert_sync_batchnorm(model, fuse=True)
    run = (
        torch.compile(model, fullgraph=True, backend=fusing_backend(graphs)) if compiles else model
    )
    x = torch.randn(4, 3, 12, 12, device="cuda", dtype=torch.float64)
    assert_same_step(model, plain, x, run)
    names = ["relu(", "gelu(", "mish(", "hardtanh(", "max_pool2d("]
    assert [name for name in names for graph in graphs if name in graph] == []
    assert unfused_activations(model, x) == 0


@PLACES
@pytest.mark.parametrize("is_cast", [False, True])
def test_a_write_through_data_before_backward_acts_as_in_torch(device, dtype, is_cast):
    """Binary networks do it. Under autocast, backward has a copy from before."""
    dtype = torch.bfloat16 if is_cast and device == "cpu" else dtype
    plain = randomise(Tail(8, 32, None, bias=True)).to(device, torch.float32 if is_cast else dtype)
    model = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True, fold="always")
    tensors = inputs_for(model, (8, 9, 9), device, dtype)

    def step_with_write(own):
        def forward(*inputs):
            y = own(*inputs)
            own.conv.weight.data.abs_(), own.conv.bias.data.add_(1)
            return y

        return step(own, *tensors, forward)

    actual, expected = step_with_write(model), step_with_write(plain)
    assert folded_layers(model) == ["bn"]
    for name in "dx", "conv.weight", "bn.weight":
        limit = max(8 * torch.finfo(dtype).eps, 1e-9) * expected[name].norm()
        assert (actual[name] - expected[name]).norm() < limit, name
