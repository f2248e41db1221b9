"""torch.compile, torch.export, torch.fx and CUDA graphs."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.trainops.batchnorm.fusion.test_fusion import Custom, Residual
from tests.trainops.batchnorm.reference import (
    Case,
    assert_near,
    assert_same_step,
    check,
    fusing_backend,
    lay_out,
    with_reference,
)
from trainops import SyncBN, convert_sync_batchnorm
from trainops.batchnorm.stages._activations import RELU, SILU


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def fused_with_reference(device, group=None):
    blocks = Residual(), Custom(lambda m, x: F.silu(x + m.bn(x))), BatchNormAct2d(4, momentum=None)
    model, plain = with_reference(nn.Sequential(*blocks), device)
    return convert_sync_batchnorm(model, group, fuse=True), plain


@pytest.mark.parametrize("layout", ["plain", "channels_last", "gaps"])
@pytest.mark.parametrize(("extras", "silu"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
def test_opcheck(device, layout, extras, silu):
    x, residual = (lay_out(t, layout) for t in torch.randn(2, 3, 4, 2, 2, device=device))
    weight, bias = (torch.randn(4, device=device) for _ in range(2))
    residual, weight, bias = (residual, weight, bias) if extras else (None, None, None)
    operands = x, None, residual, None, None, weight, bias, 1e-5, *(SILU if silu else RELU), None
    ops, checks = torch.ops._trainops_passes, ("test_schema", "test_faketensor")
    y, moments, *kept = ops.forward(*(forward := (None, None, ["", "", ""], *operands)))
    torch.library.opcheck(ops.forward, forward, test_utils=checks)
    backward = y, moments, kept.pop() if extras else None, kept, None, None, True, *operands
    torch.library.opcheck(ops.backward, backward, test_utils=checks)


@pytest.mark.slow
def test_compiled_model_equals_plain_torch(device):
    model, plain = fused_with_reference(device)
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(3):
        assert_same_step(model, plain, torch.randn(3, 4, 5, 5, device=device), compiled)
    with torch.profiler.profile(record_shapes=True) as profiler:
        compiled(torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64).requires_grad_())
    calls = [event for event in profiler.events() if event.name == "_trainops_passes::forward"]
    assert sum(bool(call.input_shapes[5]) for call in calls) == 2  # those with a residual
    assert sum(event.name.endswith("::is_first_run") for event in profiler.events()) == 1


@pytest.mark.slow
def test_compiled_graph_is_fused_for_any_batch_and_mode():
    model, plain = fused_with_reference("cpu")
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=fusing_backend(graphs))
    for batch, training in (3, True), (4, True), (5, True), (5, False):
        model.train(training), plain.train(training)
        assert_same_step(model, plain, torch.randn(batch, 4, 5, 5), compiled)
    assert len(graphs) == 3
    assert not any("relu(" in graph or "silu(" in graph for graph in graphs[:2])


@pytest.mark.slow
def test_compiled_checkpoint_updates_once():
    model, plain = fused_with_reference("cpu")
    run = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5), run)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_a_checkpoint_around_a_compiled_model_updates_once(device, reentrant):
    model, plain = with_reference(nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(2))), device)
    compiled = torch.compile(convert_sync_batchnorm(model), fullgraph=True, backend="aot_eager")
    assert_same_step(
        model, plain, torch.randn(5, 3), partial(checkpoint, compiled, use_reentrant=reentrant)
    )


def _compiled_on_ranks(device):
    case = Case((5, 8, 3), batches=(2, 3), activation="relu", residual=True, momentum=None)
    for group in None, dist.group.WORLD:
        check(case, device, group, lambda m: torch.compile(m, fullgraph=True, backend="aot_eager"))


@pytest.mark.slow
def test_compiled_on_two_ranks(ranks_on_device, device):
    ranks_on_device(2).run(_compiled_on_ranks, device)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_export(device, training):
    model, plain = fused_with_reference(device)
    x = torch.randn(3, 4, 5, 5, device=device, dtype=torch.float64)
    batch = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model.train(training), (x,), dynamic_shapes=(batch,))
    assert "trainops" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert_same_step(program.module(), plain.train(training), torch.cat([x, 2 * x]))


def test_fx_trace():
    model, plain = fused_with_reference("cpu")
    traced = torch.fx.symbolic_trace(model)
    assert_same_step(model, plain, torch.randn(3, 4, 5, 5), traced)


def _replay(momentum):
    layer = SyncBN(8, momentum=momentum, activation="relu", process_group=dist.group.WORLD).cuda()
    plain = nn.BatchNorm2d(8, momentum=momentum).cuda().double()
    x, dy = torch.randn(2, 64, 8, 16, 16, device="cuda")

    def step():
        y = layer(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, dy)

    fresh, graph = copy.deepcopy(layer.state_dict()), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        y, dx = step()
    layer.load_state_dict(fresh)
    rank, size = dist.get_rank(), dist.get_world_size()
    for _ in range(3):
        whole = torch.randn(size, *x.shape, device="cuda")
        x.detach().copy_(whole[rank])
        graph.replay()
        whole = whole.double().requires_grad_()
        expected = plain(whole.flatten(0, 1)).relu().view_as(whole)
        expected.backward(dy.double().expand_as(whole))
        assert_near(y, expected[rank])
        assert_near(dx, whole.grad[rank])
        torch.testing.assert_close(layer.state_dict(), plain.state_dict(), check_dtype=False)


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_cuda_graph_replays_advance_the_buffers(ranks, momentum):
    ranks(2, "nccl").run(_replay, momentum)
