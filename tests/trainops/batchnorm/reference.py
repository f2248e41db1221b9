"""One training step of SyncBN, held against float64 torch on the whole batch."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

from trainops import SyncBN
from trainops.batchnorm.fusion._backend import fuse_for_inductor

# A few units of rounding of each dtype, relative to the largest value.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, 0.2),
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": lambda z: z * F.relu6(z + 3) / 6,  # on a GPU, torch's sixth is a float32
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "elu": F.elu,
    "mish": F.mish,
}


def assert_near(actual, expected, dtype=None, scale=1.0):
    assert actual.shape == expected.shape
    if expected.numel():
        expected = expected.detach().double()
        error = (actual.detach().to(expected) - expected).abs().max().item()
        limit = TOLERANCE[dtype or actual.dtype] * max(scale, expected.abs().max().item())
        assert error <= limit, f"error {error:.3g} over {limit:.3g}"


def randomise(model):
    """Fresh statistics and weights hide mistakes."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                for name, low in ("weight", 0.5), ("bias", -0.5), ("running_mean", -0.5):
                    if getattr(layer, name) is not None:
                        getattr(layer, name).uniform_(low, low + 1)
                if layer.running_var is not None:
                    layer.running_var.uniform_(0.5, 1.5)
    return model


def assert_same_step(model, reference, x, run=None):
    """Output, gradients and buffers after one step. `reference` is a float64 torch model."""
    results = []
    for module, call in (model, run or model), (reference, reference):
        module.zero_grad()
        torch.manual_seed(1)
        leaf = x.detach().to(next(module.parameters())).requires_grad_()
        y = call(leaf)
        (y * torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape)).sum().backward()
        gradients = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        results.append({"y": y, "dx": leaf.grad, **gradients, **dict(module.named_buffers())})
    limit = 1e-8 if results[0]["y"].dtype == torch.float64 else 1e-4
    torch.testing.assert_close(
        *results, rtol=limit, atol=limit, check_dtype=False, check_device=False
    )


def with_reference(model, device="cpu"):
    model = randomise(model).to(device, torch.float64)
    return model, copy.deepcopy(model)


def lay_out(values, layout):
    """The same values with other strides."""
    dims = list(range(values.dim()))
    if layout == "misaligned":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "gaps":
        return values.new_empty(*values.shape[:-1], 2 * values.shape[-1])[..., ::2].copy_(values)
    order = {"plain": dims, "channels_last": [0, *dims[2:], 1], "reversed": dims[::-1]}[layout]
    empty = torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device)
    return empty.copy_(values)


@dataclass(frozen=True)
class Case:
    shape: tuple
    layout: str = "plain"
    other_layout: str | None = None  # of the residual and the incoming gradient
    dtype: torch.dtype = torch.float32
    cast_module: bool = False
    activation: str | None = None
    residual: bool = False
    affine: bool = True
    fix_gamma: bool = False
    track: bool = True
    momentum: float | None = 0.1
    mode: str = "train"
    batches: tuple | None = None  # each rank's share of shape[0]


LAYOUTS = st.sampled_from(["plain", "channels_last", "reversed", "misaligned", "gaps"])


@st.composite
def cases(draw, ranks=1):
    batches = tuple(draw(st.integers(0, 9)) for _ in range(ranks))
    sizes = st.sampled_from([1, 2, 3, 7, 8, 16])
    channels = draw(st.sampled_from([1, 3, 8, 24, 65, 136]))
    shape = (sum(batches), channels, *draw(st.lists(sizes, max_size=3)))
    if math.prod(shape) <= channels:
        batches, shape = (batches[0] + 2, *batches[1:]), (shape[0] + 2, *shape[1:])
    mode = draw(st.sampled_from(["train", "train", "train", "eval", "global"]))
    return Case(
        shape,
        layout=draw(LAYOUTS),
        other_layout=draw(st.none() | LAYOUTS),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        cast_module=draw(st.booleans()),
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
        residual=draw(st.booleans()),
        affine=draw(st.sampled_from([True, True, False])),
        fix_gamma=draw(st.sampled_from([False, False, True])),
        track=mode != "train" or draw(st.booleans()),
        momentum=draw(st.sampled_from([0.1, 1.0, None])),
        mode=mode,
        batches=batches if ranks > 1 else None,
    )


def make_layer(case, device, group=None):
    layer = SyncBN(
        case.shape[1],
        1e-3,
        case.momentum,
        case.affine,
        case.track,
        process_group=group,
        activation=case.activation,
        negative_slope=0.2,
        fix_gamma=case.fix_gamma,
        use_global_stats=case.mode == "global",
    )
    randomise(layer).train(case.mode != "eval")
    if case.track:
        layer.num_batches_tracked.fill_(3)
    is_cast = case.cast_module or case.dtype == torch.float64
    return layer.to(device, case.dtype if is_cast else torch.float32)


def check(case, device, group=None, wrap=lambda layer: layer):
    """Returns the buffers as lists, so that ranks can be compared bit by bit."""
    torch.manual_seed(0)
    layer = make_layer(case, device, group)
    x, residual, dy = (torch.randn(case.shape, device=device).to(case.dtype) for _ in range(3))
    x = 2 * x + 1
    expected = reference_step(case, layer, x, residual, dy)

    mine = slice(None)
    if case.batches:
        rank = dist.get_rank(group)
        mine = slice(sum(case.batches[:rank]), sum(case.batches[: rank + 1]))
    other_layout = case.other_layout or case.layout
    x = lay_out(x[mine], case.layout).requires_grad_()
    residual = lay_out(residual[mine], other_layout).requires_grad_()
    y = wrap(layer)(x, residual) if case.residual else wrap(layer)(x)
    y.backward(lay_out(dy[mine], other_layout))

    assert y.dtype == case.dtype
    if case.layout != "gaps" and y.numel() and wrap(layer) is layer:
        assert all(
            n == 1 or a == b for n, a, b in zip(y.shape, y.stride(), x.stride(), strict=True)
        )
    assert_near(y, expected["y"][mine])
    assert_near(x.grad, expected["dx"][mine], scale=expected["dx scale"])
    if case.residual:
        assert_near(residual.grad, expected["dresidual"][mine])
    for name, parameter in layer.named_parameters():
        if name == "weight" and case.fix_gamma:
            assert parameter.grad is None
            continue
        gradient = parameter.grad.double()
        if case.batches:
            dist.all_reduce(gradient, group=group)
        terms = math.sqrt(math.prod(case.shape) / case.shape[1])
        assert_near(gradient, expected[name], case.dtype, scale=terms)
    for name, buffer in layer.named_buffers():
        assert_near(buffer, expected[name], None if buffer.is_floating_point() else torch.float64)
    return [buffer.tolist() for buffer in layer.buffers()]


def reference_step(case, layer, x, residual, dy):
    plain = nn.BatchNorm1d(case.shape[1], 1e-3, case.momentum, case.affine, case.track)
    plain.to(x.device, torch.float64).train(case.mode == "train")
    plain.load_state_dict(layer.state_dict())
    if case.fix_gamma and case.affine:
        nn.init.ones_(plain.weight)
    x, residual = (tensor.detach().double().requires_grad_() for tensor in (x, residual))
    flat = x.reshape(*case.shape[:2], -1)
    z = plain(flat).view(case.shape)
    z = z + residual if case.residual else z
    for kink in 0, 3, 6:  # there, rounding decides between two right derivatives
        dy[(z.abs() - kink).abs() < (4 * torch.finfo(case.dtype).eps * kink or 1e-5)] = 0
    y = ACTIVATIONS[case.activation](z)
    y.backward(dy.double())
    return {
        "y": y,
        "dx": x.grad,
        # The size of the terms of dx, which cancel where a channel has few values.
        "dx scale": (dy.abs().max() * (flat.var((0, 2), correction=0).min() + 1e-3) ** -0.5).item(),
        "dresidual": residual.grad,
        **{name: parameter.grad for name, parameter in plain.named_parameters()},
        **dict(plain.named_buffers()),
    }


def fusing_backend(graphs):
    """Our pass and autograd's tracing as Inductor runs them, without its slow code generation."""

    def backend(module, inputs):
        fuse_for_inductor(module.graph)
        module.graph.lint()
        module.recompile()
        graphs.append(module.code)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return backend
