import copy
import io
import os
import re
import time
import warnings
from collections import OrderedDict
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.ranks import RankError, Ranks
from tests.trainops.batchnorm.reference import Case, assert_near, cases, check, randomise
from trainops import SyncBN, convert_sync_batchnorm


def assert_all_equal(results):
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("size", [2, 3])
@given(data=st.data())
def test_any_split_matches_one_float64_batch_norm(ranks_on_device, device, size, data):
    assert_all_equal(ranks_on_device(size).run(check, data.draw(cases(size)), device))


@pytest.mark.parametrize(
    "case",
    [
        Case((3, 3, 2, 2), batches=(0, 3), activation="relu", residual=True),
        Case((2, 3), batches=(1, 1)),  # the global count decides
    ],
    ids=str,
)
def test_tiny_shares(ranks_on_device, device, case):
    assert_all_equal(ranks_on_device(2).run(check, case, device))


@pytest.mark.slow
def test_eight_ranks():
    pool = Ranks(8)
    try:
        case = Case((21, 5, 3), batches=(3, 0, 1, 7, 2, 2, 5, 1), activation="silu", residual=True)
        assert_all_equal(pool.run(check, case, "cpu"))
    finally:
        pool.close()


@pytest.mark.gpu
def test_gloo_with_cuda_tensors(ranks):
    case = Case((5, 8, 3), batches=(2, 3), activation="relu", residual=True, momentum=None)
    assert_all_equal(ranks(2).run(check, case, "cuda"))


def _through_torch_distributed():
    os.environ["TRAINOPS_DIRECT_NCCL"] = "0"
    try:
        return check(Case((5, 8, 3), batches=(2, 3), activation="silu"), "cuda", dist.new_group())
    finally:
        del os.environ["TRAINOPS_DIRECT_NCCL"]


@pytest.mark.gpu
def test_direct_nccl_can_be_switched_off(ranks):
    assert_all_equal(ranks(2, "nccl").run(_through_torch_distributed))


def _different_image_sizes(device):
    parts = [1e4 + 0.1 * torch.randn(1, 2, side, side, device=device) for side in (3, 5)]
    dys = [torch.randn_like(part) for part in parts]
    layer, rank = SyncBN(2, momentum=1.0, device=device), dist.get_rank()
    whole = torch.cat([part.flatten(2) for part in parts], 2).double().requires_grad_()
    expected = nn.functional.batch_norm(whole, None, None, training=True)
    expected.backward(torch.cat([dy.flatten(2) for dy in dys], 2).double())

    y = layer(parts[rank].requires_grad_())
    y.backward(dys[rank])
    assert_near(y.flatten(2), expected.split([9, 25], 2)[rank])
    assert_near(parts[rank].grad.flatten(2), whole.grad.split([9, 25], 2)[rank])
    assert_near(layer.running_var, whole.var((0, 2)), scale=0)
    return [buffer.tolist() for buffer in layer.buffers()]


def test_ranks_with_different_image_sizes_and_a_large_mean(ranks_on_device, device):
    assert_all_equal(ranks_on_device(2).run(_different_image_sizes, device))


def _empty_and_infinite(device):
    layer = randomise(SyncBN(3, activation="relu", device=device))
    before = copy.deepcopy(layer.state_dict())
    layer(torch.empty(0, 3, 2, 2, device=device, requires_grad=True)).sum().backward()
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)

    x = torch.randn(4, 3, 5, device=device).half()
    if dist.get_rank() == 1:
        x[2, 1, 3] = torch.inf
    y = layer(x)
    y.float().sum().backward()
    assert not y[:, 1].isfinite().any() and not layer.weight.grad.isfinite().all()
    assert layer.running_mean[1] == before["running_mean"][1]
    assert layer.running_var[1] == before["running_var"][1]
    assert layer.running_var.isfinite().all()


def test_empty_and_infinite_batches_stay_out_of_the_buffers(ranks_on_device, device):
    ranks_on_device(2).run(_empty_and_infinite, device)


def _one_value_in_all(device):
    with pytest.raises((ValueError, RuntimeError), match=r"more than 1 value|device-side assert"):
        SyncBN(3, device=device)(torch.ones(dist.get_rank(), 3, device=device)).tolist()


def test_global_count_of_one_is_an_error_on_every_rank(device, tmp_path):
    pool = Ranks(2, log=tmp_path / "log")  # its own, since an assertion spoils the CUDA context
    try:
        pool.run(_one_value_in_all, device)
    except RankError as error:
        # torch aborts where it frees a tensor of gloo's after the assertion.
        assert device == "cuda" and "died" in str(error)
        assert "more than 1 value per channel` failed" in pool.log.read_text()
    finally:
        pool.close()


def _without_exchange(device):
    if dist.get_rank() == 0:
        check(Case((4, 3), mode="eval"), device)
        check(Case((4, 3), mode="global"), device)
        x = torch.randn(4, 3, device=device)
        expected = nn.functional.batch_norm(x.double(), None, None, training=True)
        assert_near(SyncBN(3, sync=False, device=device)(x), expected)
        assert_near(SyncBN(3, track_running_stats=False, device=device).eval()(x), expected)


def test_one_rank_alone_may_evaluate_or_stay_local(ranks_on_device, device):
    ranks_on_device(2).run(_without_exchange, device)


def _subgroups(device):
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    in_pair = dist.get_rank() != 1
    group = pair if in_pair else single
    check(Case((5, 3, 2), batches=(2, 3) if in_pair else (5,)), device, group)
    with pytest.raises(ValueError, match="not a member"):
        SyncBN(3, process_group=single if in_pair else pair)

    layer, file = SyncBN(3, process_group=group), io.BytesIO()
    torch.save(layer, file)
    assert copy.deepcopy(layer).process_group is group
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).process_group is group
    return file.getvalue()


def test_subgroups_are_honoured_and_never_become_the_world(ranks_on_device, device):
    saved = ranks_on_device(3).run(_subgroups, device)[0]
    layer, x = torch.load(io.BytesIO(saved), weights_only=False), torch.randn(4, 3)
    assert_near(layer.eval()(x), x / (1 + 1e-5) ** 0.5)
    with pytest.raises(RuntimeError, match=r"ranks \[0, 2\], which does not exist"):
        layer.train()(x)
    layer.process_group = None
    assert layer(x).shape == x.shape


class _TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = SyncBN(3), SyncBN(3)

    def forward(self, x, go_left=True):
        return (self.left(x) if go_left else self.right(x)).relu()


def _different_layers(device):
    os.environ["TRAINOPS_DEBUG"] = "1"
    model, x = _TwoBranches().to(device), torch.randn(4, 3, device=device)
    try:
        model(x, True).sum().backward()
        with pytest.raises(RuntimeError, match=r"rank 0 is in .*'left'.*rank 1 is in .*'right'"):
            model(x, dist.get_rank() == 0)
    finally:
        del os.environ["TRAINOPS_DEBUG"]


def test_debug_mode_names_the_layers_and_ranks(ranks_on_device, device):
    ranks_on_device(2).run(_different_layers, device)


def _part_ways(device, fuse):
    model, x = _TwoBranches().to(device), torch.randn(4, 3, device=device)
    convert_sync_batchnorm(model, fuse=fuse)(x, dist.get_rank() == 0).tolist()


@pytest.mark.parametrize("fuse", [False, True])
def test_different_layers_are_named_by_default(ranks_on_device, device, fuse, tmp_path):
    if device == "cpu":
        ranks_on_device(2).run(_expect_both_names, fuse)
        return
    with pytest.raises(RankError):
        Ranks(2, "nccl", log=tmp_path / "log").run(_part_ways, device, fuse)
    assert re.search("this rank is in SyncBN layer '(left|right)'", (tmp_path / "log").read_text())


def _expect_both_names(fuse):
    with pytest.raises(RuntimeError, match="rank 0 is in 'left'; rank 1 is in 'right'"):
        _part_ways("cpu", fuse)


def _same_layer_in_other_surroundings(device):
    rank, x = dist.get_rank(), torch.randn(2, 4, 3, device=device)
    expected = nn.functional.batch_norm(x.flatten(0, 1).double(), None, None, training=True)

    def named(name, part):
        return nn.Sequential(OrderedDict({name: part}))

    def check_model(model):
        assert_near(model.to(device)(x[rank]), expected.chunk(2)[rank])

    check_model(named("module", named("bn", SyncBN(3))) if rank else named("bn", SyncBN(3)))
    check_model(named("bn", SyncBN(3)) if rank else SyncBN(3))
    with mock.patch.dict(os.environ, TRAINOPS_CHECK_LAYERS="0"):
        check_model(named(f"rank{rank}", SyncBN(3)))


def test_wrappers_and_bare_layers_raise_no_false_alarm(ranks_on_device, device):
    ranks_on_device(2).run(_same_layer_in_other_surroundings, device)


def _after_the_groups_end(end):
    group = dist.new_group()
    layer, x = SyncBN(3, process_group=group).cuda(), torch.randn(4, 3, device="cuda")
    runs = layer, torch.compile(layer, fullgraph=True, backend="aot_eager")
    outputs = [run(x) for run in runs]
    torch.cuda.synchronize()
    group.abort() if end == "abort" else dist.destroy_process_group(group)
    for run, y in zip(runs, outputs, strict=True):
        for attempt in partial(run, x), y.sum().backward:
            with pytest.raises(RuntimeError, match="destroyed"):
                attempt()


@pytest.mark.gpu
@pytest.mark.parametrize("end", ["abort", "destroy"])
def test_a_freed_communicator_is_never_used(ranks, end):
    ranks(2, "nccl").run(_after_the_groups_end, end)


def _after_a_time_out():
    group = dist.new_group(timeout=timedelta(seconds=6))
    layer, x = SyncBN(3, process_group=group).cuda(), torch.randn(4, 3, device="cuda")
    y = layer(x)
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        dist.all_reduce(x.clone(), group=group, async_op=True)  # which the other never joins
        torch.cuda.synchronize()  # until torch has freed the communicator
        for attempt in partial(layer, x), y.sum().backward:
            with pytest.raises(RuntimeError, match="process group has failed"):
                attempt()


@pytest.mark.gpu
def test_a_communicator_that_torchs_watchdog_freed_is_never_used():
    pool = Ranks(2, "nccl")
    try:
        pool.run(_clean_up_only)
        pool.run(_after_a_time_out)
    finally:
        pool.close()


def _clean_up_only():
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100"
    )


def _on_nccl2():
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # of a slower exchange
        check(Case((5, 8, 3), batches=(2, 3)), "cuda", dist.new_group(backend="nccl2"))


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
def test_the_nccl2_backend(ranks):
    ranks(2, "nccl").run(_on_nccl2)


def _lose_a_rank(device):
    group = dist.new_group(timeout=timedelta(seconds=8))
    layer, x = SyncBN(3, process_group=group, device=device), torch.randn(4, 3, device=device)
    layer(x).tolist()
    if dist.get_rank() == 1:
        time.sleep(200)  # silent, like a host that lost power
    layer(x).tolist()


@pytest.mark.slow
def test_a_lost_rank_ends_in_an_error(device):
    pool = Ranks(2, "nccl" if device == "cuda" else "gloo")
    with pytest.raises(RankError, match=r"(?s)rank 0 (died|failed.*Timed out)"):
        pool.run(_lose_a_rank, device)


def _wrapped_step(device, wrapper):
    def block(channels):
        return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.ReLU())

    model = randomise(nn.Sequential(block(3), block(4))).to(device, torch.float64)
    plain, x = copy.deepcopy(model), torch.randn(5, 3, 8, 8, device=device, dtype=torch.float64)
    plain(x).square().sum().backward()

    wrapped = convert_sync_batchnorm(model, fuse=True)
    if wrapper == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(device, (2,))
        for part in model[0], model[1][1], model:
            fully_shard(part, mesh=mesh)
    (2 * wrapped(x.split([2, 3])[dist.get_rank()]).square().sum()).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        gradient = ours.grad if wrapper == "ddp" else ours.grad.full_tensor()
        torch.testing.assert_close(gradient, theirs.grad)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_equals_one_process_under(ranks_on_device, device, wrapper):
    ranks_on_device(2).run(_wrapped_step, device, wrapper)
