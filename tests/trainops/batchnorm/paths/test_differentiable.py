"""Gradients of gradients, and torch.func, against one float64 process."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jvp, vmap
from torchvision.models.resnet import BasicBlock

from tests.trainops.batchnorm.fusion.test_safety import add_hooks
from tests.trainops.batchnorm.paths.test_replicas import WRAP
from tests.trainops.batchnorm.reference import ACTIVATIONS, randomise, with_reference
from trainops import SyncBN, convert_sync_batchnorm


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), activation

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + x)


def critic():
    """One of each thing that is fused."""
    shortcut = nn.Sequential(nn.Conv2d(8, 8, 1, 2), nn.BatchNorm2d(8))
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(BasicBlock(8, 8), BasicBlock(8, 8, 2, shortcut), Gated(nn.SiLU()), Gated(nn.PReLU(8))),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.GELU(), nn.BatchNorm2d(8)),
        *(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Mish()),
    )


def penalised(model, x, run=None, own=slice(None)):
    """The gradients of a loss with a gradient penalty, and of a step of meta-learning."""
    x, parameters = x[own].clone().requires_grad_(), list(model.parameters())
    score = (run or model)(x).sin().sum()
    dx, *first = torch.autograd.grad(score, [x, *parameters], create_graph=True)
    loss = score + dx.square().sum() + sum(g.sum() for g in first)
    dx, *second = torch.autograd.grad(loss, [x, *parameters])
    return dx, second, list(model.buffers())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"fuse": True, "fold": "always"}], ids=str)
def test_a_gradient_penalty(device, options, training):
    model, plain = with_reference(critic().train(training), device)
    x = torch.randn(4, 2, 10, 10, device=device, dtype=torch.float64)
    assert_equal(penalised(convert_sync_batchnorm(model, **options), x), penalised(plain, x))


def _on_ranks(device, batches):
    rank = dist.get_rank()
    own = slice(sum(batches[:rank]), sum(batches[: rank + 1]))
    model, plain = with_reference(critic(), device)
    x = torch.randn(sum(batches), 2, 10, 10, device=device, dtype=torch.float64)
    convert_sync_batchnorm(model, fuse=rank > 0, fold="always")
    add_hooks(model, random.Random(rank))
    dx, gradients, buffers = penalised(model, x, own=own)
    for gradient in (gradients := [g.contiguous() for g in gradients]):
        dist.all_reduce(gradient)
    expected = penalised(plain, x)
    assert_equal((dx, gradients, buffers), (expected[0][own], *expected[1:]))


@pytest.mark.parametrize("batches", [(1, 3), (2, 0, 3)])
@pytest.mark.slow
def test_on_ranks_that_fuse_differently(ranks_on_device, device, batches):
    ranks_on_device(len(batches)).run(_on_ranks, device, batches)


def exported(layer):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, residual):
            return self.layer(x, residual)

    example = tuple(torch.randn(2, 6, 3, 2).to(layer.weight))
    return torch.export.export(Both(), example).module()


@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu", "relu6"])
@pytest.mark.parametrize("way", ["eager", "replicas", "exported"])
@pytest.mark.slow
def test_with_a_residual(device, way, activation):
    layer = SyncBN(3, activation=activation, negative_slope=0.2, device=device, dtype=torch.float64)
    plain = nn.BatchNorm1d(3).to(layer.weight)
    plain.load_state_dict(randomise(layer).state_dict())
    run = {"eager": lambda m: m, "replicas": WRAP[device], "exported": exported}[way](layer)
    x = torch.randn(6, 3, 2).to(layer.weight)
    assert_equal(
        penalised(layer, x, lambda x: run(x, x.cos())),
        penalised(plain, x, lambda x: ACTIVATIONS[activation](plain(x) + x.cos())),
    )


def test_with_a_mask(device):
    plain, x = (
        randomise(nn.BatchNorm1d(3)).to(device).double(),
        torch.randn(6, 3).double().to(device),
    )
    layer, mask = convert_sync_batchnorm(copy.deepcopy(plain)), x[:, 0] > x[:, 0].min()
    assert_equal(
        penalised(layer, x, lambda x: layer(x, mask=mask)),
        penalised(plain, x, lambda x: plain(x[mask])),
    )


def test_the_third_derivative(device):
    x, results = torch.randn(5, 2, device=device, dtype=torch.float64).requires_grad_(), []
    layer = SyncBN(2, activation="silu").to(x)
    # torch's own layer takes its saved statistics for constants from here on.
    for y in layer(x), F.silu((x - x.mean(0)) / (x.var(0, correction=0) + layer.eps).sqrt()):
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        results.append(y)
    assert_equal(*results)


def test_a_penalty_after_a_pass_that_failed(device):
    x, results = torch.randn(5, 2, device=device, dtype=torch.float64).requires_grad_(), []
    for layer in SyncBN(2).to(x), nn.BatchNorm1d(2).to(x):
        score = layer(inner := x * 2).sin().sum()
        with inner.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            torch.autograd.grad(score, x, create_graph=True)
        (dx,) = torch.autograd.grad(score, x, create_graph=True)
        results.append(torch.autograd.grad(score + dx.square().sum(), [x, layer.weight]))
    assert_equal(*results)


@pytest.mark.gpu
def test_a_folded_layer_in_half_precision():
    model, plain = with_reference(nn.Sequential(Gated(nn.ReLU()), Gated(nn.Identity())), "cuda")
    x = torch.randn(8, 8, 8, 8, device="cuda").half().contiguous(memory_format=torch.channels_last)
    expected = penalised(plain, x.double())[0]
    ours = penalised(convert_sync_batchnorm(model.half(), fuse=True, fold="always"), x)[0]
    # torch's own is NaN in half precision. The median leaves out where rounding flips a ReLU.
    assert ours.isfinite().all()
    assert (ours - expected).abs().median() < 2 * torch.finfo(torch.half).eps * expected.std()


def without_running_statistics(device):
    model = torch.func.replace_all_batch_norm_modules_(critic())
    model, plain = with_reference(model, device)
    return convert_sync_batchnorm(model, fuse=True, fold="always"), plain


def loss_of(model):
    return lambda parameters, x: functional_call(model, parameters, x).sin().sum()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
@pytest.mark.slow
def test_torch_func(device, training):
    x, results = torch.randn(2, 3, 2, 10, 10, device=device, dtype=torch.float64), []
    for model in without_running_statistics(device):
        parameters, loss = dict(model.train(training).named_parameters()), loss_of(model)
        results.append(
            [
                grad(loss)(parameters, x[0]),
                vmap(grad(loss), (None, 0))(parameters, x),
                jvp(model, (x[0],), (x[1],)),
            ]
        )
    assert_equal(*results)


def _func_on_ranks(device):
    model, plain = without_running_statistics(device)
    x = torch.randn(4, 2, 10, 10, device=device, dtype=torch.float64)
    ours = grad(loss_of(model), 1)(dict(model.named_parameters()), x.chunk(2)[dist.get_rank()])
    expected = grad(loss_of(plain), 1)(dict(plain.named_parameters()), x)
    assert_equal(ours, expected.chunk(2)[dist.get_rank()])


@pytest.mark.slow
def test_torch_func_on_ranks(ranks_on_device, device):
    ranks_on_device(2).run(_func_on_ranks, device)
