"""With a mask, the layer equals float64 torch on the real positions alone."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn

import trainops
import trainops_export
from tests.trainops.batchnorm import reference
from tests.trainops.batchnorm.paths.test_replicas import in_threads
from tests.trainops.batchnorm.reference import Case, assert_near, cases, lay_out, make_layer
from trainops import SyncBN


def call(layer, x, mask, residual=None):
    return layer(x, residual, mask=mask)


def check(case, device, share=0.6, run=call):
    torch.manual_seed(0)
    layer = make_layer(case, device)
    x, residual, dy = (torch.randn(case.shape).to(device, case.dtype) for _ in range(3))
    mask = torch.rand(case.shape[0], *case.shape[2:]).to(device) < share
    mask.view(-1)[-2:] = True

    def real(values, where=mask):
        return values.movedim(1, -1)[where]

    own_dy = real(dy)
    packed = Case(**vars(case) | {"shape": own_dy.shape})
    expected = reference.reference_step(packed, layer, real(x), real(residual), own_dy)
    dy.movedim(1, -1)[mask] = own_dy  # it is zero at the activation's kinks
    for values in x, residual, dy:
        values.movedim(1, -1)[~mask] = torch.nan

    first = sum(case.batches[: dist.get_rank()]) if case.batches else 0
    mine = slice(first, first + case.batches[dist.get_rank()] if case.batches else None)
    rows = slice(int(mask[:first].sum()), int(mask[: mine.stop].sum()))
    x, residual = (lay_out(t[mine], case.layout).requires_grad_() for t in (x, residual))
    y = run(layer, x, mask[mine], *[residual] * case.residual)
    y.backward(dy[mine])
    for name, value in {"y": y, "dx": x.grad, "dresidual": residual.grad}.items():
        if value is not None:
            scale = expected["dx scale"] if name == "dx" else 1.0
            assert_near(real(value, mask[mine]), expected[name][rows], scale=scale)
            assert not real(value, ~mask[mine]).any()
    for name, parameter in layer.named_parameters():
        if parameter.requires_grad:
            gradient = parameter.grad.double()
            dist.all_reduce(gradient) if case.batches else None
            assert_near(gradient, expected[name], case.dtype, scale=len(own_dy) ** 0.5)
    for name, buffer in layer.named_buffers():
        assert_near(buffer, expected[name], None if buffer.is_floating_point() else torch.float64)


@pytest.mark.slow
@given(case=cases(), share=st.sampled_from([0.1, 0.6, 1]))
def test_any_layer(case, share, device):
    check(case, device, share)


@pytest.mark.slow
@given(case=cases(2), share=st.sampled_from([0, 0.6]))
def test_on_ranks(ranks_on_device, device, case, share):
    ranks_on_device(2).run(check, case, device, share)


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
@pytest.mark.parametrize("shape", [(9, 24, 520), (40, 34, 7, 7), (5, 65, 301)], ids=str)
def test_tilings(device, shape, layout):
    for dtype in torch.bfloat16, torch.float64:
        check(Case(shape, layout, dtype=dtype, activation="relu"), device)


def test_a_large_mean_behind_padding(device):
    x = 1e4 + 0.1 * torch.randn(8, 4, 700, device=device)
    mask = (torch.arange(700, device=device) >= 300).expand(8, -1)
    layer = SyncBN(4, momentum=1.0, device=device)
    y = layer(x * mask[:, None], mask=mask)
    real = x[..., 300:].double()
    assert_near(y[..., 300:], nn.functional.batch_norm(real, None, None, training=True))
    assert_near(layer.running_var, real.var((0, 2)), scale=0)


def _one_rank_has_none(device, compiles):
    x, dy = torch.randn(2, 4, 3, 5, device=device, dtype=torch.float64)
    mask = torch.arange(5, device=device) < torch.tensor([5, 5, 2, 4], device=device)[:, None]
    whole, rank = x.clone().requires_grad_(), dist.get_rank()
    z = nn.functional.batch_norm(whole.movedim(1, -1)[mask], None, None, training=True)
    z.backward(dy.movedim(1, -1)[mask])
    own = x.chunk(2)[rank].requires_grad_()
    group = dist.new_group()  # whose first exchange this is
    layer = SyncBN(3, process_group=group, device=device, dtype=torch.float64)
    layer = torch.compile(layer, backend="eager") if compiles else layer
    layer(own, mask=mask[2:] if rank else None).backward(dy.chunk(2)[rank])
    assert_near(own.grad, whole.grad.chunk(2)[rank])


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_rank_may_have_no_mask(ranks_on_device, device, compiles):
    ranks_on_device(2).run(_one_rank_has_none, device, compiles)


class Masked(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, mask, residual=None):
        return self.layer(x, residual, mask=mask)


def _exported(layer, *inputs):
    torch.export.save(torch.export.export(Masked(layer), inputs), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for name in *layer._parameters, *layer._buffers:
        setattr(layer, name, getattr(loaded.layer, name))
    return loaded(*inputs)


def _in_replicas(layer, x, mask, residual):
    run = in_threads(layer, 2, lambda replica, *inputs: call(replica, *inputs))
    return run(x, mask, residual)


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, *inputs: torch.compile(call, fullgraph=True, backend="aot_eager")(
            layer, *inputs
        ),
        lambda layer, *inputs: torch.fx.symbolic_trace(Masked(layer))(*inputs),
        lambda layer, *inputs: call(trainops.revert_sync_batchnorm(layer), *inputs),
        _exported,
        _in_replicas,
    ],
    ids=["compiled", "fx", "reverted", "exported", "replicas"],
)
@pytest.mark.slow
def test_other_ways_to_run(run, device):
    check(Case((4, 3, 5), activation="relu", residual=True), device, run=run)


def test_without_running_statistics_in_eval_mode():
    check(Case((4, 3, 5), track=False), "cpu", run=lambda layer, *rest: call(layer.eval(), *rest))


def test_a_converted_timm_layer():
    layer, x = reference.randomise(BatchNormAct2d(3)), torch.randn(2, 3, 4, 4)
    plain, mask = copy.deepcopy(layer).double(), (torch.arange(4) < 3).expand(2, 4, 4)
    y = trainops.convert_sync_batchnorm(layer, fuse=True)(x, mask=mask)
    assert_near(y, nn.functional.pad(plain(x[..., :3].double()), (0, 1)))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(2, 3, 1), SyncBN(3, activation="silu")

    def forward(self, x, mask):
        return self.bn(self.conv(x), mask=mask)


@pytest.mark.slow
def test_exact_statistics_and_export(tmp_path):
    model, x = trainops.convert_sync_batchnorm(Speech(), fuse=True), torch.randn(4, 2, 6)
    mask = torch.arange(6) < torch.tensor([6, 3, 1, 4])[:, None]
    trainops.recompute_statistics(model, [{"x": x, "mask": mask}])
    assert_near(model.bn.running_var, model.conv(x).movedim(1, -1)[mask].double().var(0))
    report = trainops_export.export(model, (x, mask), tmp_path / "model.onnx")
    assert report.parity.passed and len(report.folding.folded) == 1


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(2, 4), TypeError, "bool tensor, True at real positions, not torch.float32"),
        (torch.ones(2, 1, 4).bool(), ValueError, r"without its channels, \(2, 4\)"),
        (torch.arange(8).view(2, 4) == 0, ValueError, "more than 1 value"),
    ],
)
def test_bad_masks(mask, error, message):
    with pytest.raises(error, match=message):
        SyncBN(3)(torch.randn(2, 3, 4), mask=mask)
