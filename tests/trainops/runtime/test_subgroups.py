import copy
import io
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainops
from tests.ranks import Ranks
from tests.trainops.batchnorm.reference import randomise
from trainops import convert_sync_batchnorm
from trainops.runtime import _subgroups
from trainops.runtime._groups import GroupHandle


def make(device="cpu"):
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)
    return randomise(nn.Sequential(*layers)).to(device, torch.float64)


def _groups_of(size, members, folder):
    rank, plain, x = dist.get_rank(), make(), torch.randn(4, 5, 3, dtype=torch.float64)
    with mock.patch("socket.gethostname", return_value="aaab"[rank]):
        model = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True, group_size=size)
    if rank == 0:
        torch.save(model, folder / "model.pt")
    dist.barrier()
    loaded = torch.load(folder / "model.pt", weights_only=False)
    expected = torch.cat([plain(x[group].flatten(0, 1)) for group in members]).view(4, 5, 2)
    expected.square().sum().div(4).backward()
    for each in model, loaded:
        y = (wrapped := nn.parallel.DistributedDataParallel(each))(x[rank])
        y.square().sum().backward()
        torch.testing.assert_close(y, expected[rank])
        torch.testing.assert_close(each[0].weight.grad, plain[0].weight.grad)

    trainops.save_checkpoint(folder / "checkpoint", wrapped)
    trainops.load_checkpoint(folder / "checkpoint", model)
    trainops.recompute_statistics(model, [x[rank]])
    torch.testing.assert_close(model[1].running_var, plain[0](x).var((0, 1)))
    return model[1].process_group is dist.group.WORLD


@pytest.mark.slow
def test_each_group_is_one_batch_norm(ranks, tmp_path):
    for size, members in [
        (2, [[0, 1], [2, 3]]),
        ("node", [[0, 1, 2], [3]]),
        (1, [[0], [1], [2], [3]]),
        ("world", [[0, 1, 2, 3]]),
        (8, [[0, 1, 2, 3]]),
    ]:
        assert ranks(4).run(_groups_of, size, members, tmp_path) == [size == 8] * 4
    alone, x = torch.load(tmp_path / "model.pt", weights_only=False), torch.randn(5, 3).double()
    torch.testing.assert_close(alone(x), trainops.revert_sync_batchnorm(copy.deepcopy(alone))(x))


def _machines(folder, kernels, hosts):
    rank = dist.get_rank()
    (boot_id := folder / str(rank)).write_text(kernels[rank])
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="0"),
        mock.patch.object(_subgroups, "_BOOT_ID", boot_id),
        mock.patch("socket.gethostname", return_value=hosts[rank]),
    ):
        _subgroups._parts.clear()
        dist.group.WORLD.get_group_store().delete_key(f"trainops/node/{rank}")
        dist.barrier()
        try:
            return dist.get_process_group_ranks(GroupHandle(None, "node").resolve())
        except ValueError as error:
            return str(error)
        finally:
            _subgroups._parts.clear()
            dist.barrier()
            dist.group.WORLD.get_group_store().delete_key(f"trainops/node/{rank}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "hosts", "first"),
    [
        ("aaaa", "hhhh", [0, 1, 2, 3]),
        ("abab", "ghgh", [0, 2]),  # placed in turn
        ("abab", "hhhh", [0, 2]),  # containers of one name
        ("aabb", "efgh", [0, 1]),  # a container for each GPU
    ],
)
def test_a_node_is_a_machine_whatever_the_local_ranks(ranks, tmp_path, kernels, hosts, first):
    others = sorted({0, 1, 2, 3}.difference(first))
    expected = [first if rank in first else others for rank in range(4)]
    assert ranks(4).run(_machines, tmp_path, kernels, hosts) == expected


@pytest.mark.slow
def test_nodes_of_one_rank_are_refused(ranks, tmp_path):
    said = ranks(4).run(_machines, tmp_path, "abcd", "efgh")
    assert all("would synchronise nothing" in each for each in said)


def _compiled(saved):
    _subgroups._parts.clear()
    model, x = torch.load(io.BytesIO(saved), weights_only=False), torch.randn(2, 5, 3).double()
    y = torch.compile(model, fullgraph=True, backend="eager")(x[dist.get_rank()])
    expected = trainops.revert_sync_batchnorm(model)(x.flatten(0, 1))
    torch.testing.assert_close(y, expected.chunk(2)[dist.get_rank()])


@pytest.mark.slow
def test_a_model_converted_before_the_group_exists_splits_it_in_a_compiled_call(ranks):
    torch.save(convert_sync_batchnorm(make(), group_size="world"), file := io.BytesIO())
    ranks(2).run(_compiled, file.getvalue())


def _refusals():
    with pytest.raises(ValueError, match="does not divide the 3 ranks"):
        convert_sync_batchnorm(make(), group_size=2)
    with pytest.raises(ValueError, match="not both"):
        convert_sync_batchnorm(make(), dist.group.WORLD, group_size=3)
    for size in 0, "nodes", 2.0, True:
        with pytest.raises(ValueError, match="group_size must be"):
            convert_sync_batchnorm(make(), group_size=size)


def test_refusals(ranks):
    ranks(3).run(_refusals)


def test_only_a_size_needs_the_second_format():
    assert [GroupHandle(None, size).__getstate__()["format"] for size in (None, 2)] == [1, 2]
    assert pickle.loads(pickle.dumps(GroupHandle(None, "node")))._size == "node"


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch with NCCL")
@pytest.mark.filterwarnings("error")
def test_a_second_communicator_needs_ordered_launches(monkeypatch):
    monkeypatch.delenv("NCCL_LAUNCH_ORDER_IMPLICIT", raising=False)
    with pytest.raises(RuntimeError, match="NCCL_LAUNCH_ORDER_IMPLICIT=1"):
        _subgroups.require_launch_order()
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    _subgroups.require_launch_order()


def _without_ordered_launches():
    with mock.patch.dict(os.environ, NCCL_LAUNCH_ORDER_IMPLICIT="0"):
        for size in 2, "world":
            with pytest.raises(RuntimeError, match="NCCL_LAUNCH_ORDER_IMPLICIT=1"):
                convert_sync_batchnorm(make(), group_size=size)


@pytest.mark.gpu
def test_no_size_is_taken_that_could_deadlock(ranks):
    ranks(4, "nccl").run(_without_ordered_launches)


def _beside_ddp(device):
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"  # before NCCL's first launch
    plain, rank = make(device), dist.get_rank()
    model = convert_sync_batchnorm(copy.deepcopy(plain), fuse=True, group_size="world")
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.1) for each in (wrapped, plain)}

    def step_of(module):
        def step(x):
            optimizers[module].zero_grad()
            module(x).square().mean().backward()
            optimizers[module].step()

        return step

    step = trainops.capture_step(step_of(wrapped), wrapped, optimizers[wrapped], strict=True)
    for x in torch.randn(30, 2, 5, 3, device=device, dtype=torch.float64):
        step(x[rank]), step_of(plain)(x.flatten(0, 1))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert bool(step.stats.replays) == (device == "cuda")


@pytest.mark.slow
def test_its_own_communicator_under_ddp_and_capture(ranks, device):
    if device == "cpu":
        ranks(2).run(_beside_ddp, device)
        return
    pool = Ranks(2, "nccl")  # NCCL reads the variable once
    try:
        pool.run(_beside_ddp, device)
    finally:
        pool.close()
