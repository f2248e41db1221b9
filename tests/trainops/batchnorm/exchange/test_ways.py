"""Peer memory between processes, beside NCCL. With several GPUs, each rank has its own."""

import copy
import functools
import os
import random
import re
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from torch import nn
from torchvision.models.resnet import Bottleneck

import trainops
from tests.ranks import RankError, Ranks
from tests.trainops.batchnorm.reference import Case, cases, check, randomise
from tests.trainops.replay.rig import compare
from tests.trainops.replay.test_ranks import _late_backwards, ten_sizes_each
from trainops.batchnorm.paths import _peers
from trainops.batchnorm.paths._exchange import exchange_handle
from trainops.batchnorm.paths._native import native_op

gpu = pytest.mark.gpu


def opened(group, way):
    with mock.patch.dict(os.environ, TRAINOPS_EXCHANGE=way):
        handle = exchange_handle(group, torch.empty(0, device="cuda"))
    assert not way or native_op("has_mailbox")(handle) == (way == "peer")
    return group


@functools.cache
def group_for(way):
    return opened(dist.new_group(), way)


def _check(case):
    return check(case, "cuda", group_for("peer"))


@gpu
@settings(max_examples=25)
@given(cases(2))
def test_any_split_matches_float64(ranks, case):
    first, second = ranks(2, "nccl").run(_check, case)
    assert first == second


@gpu
@pytest.mark.parametrize(
    "case",
    [
        # One rank each in a cluster, in two kernels, and empty.
        Case((70, 64, 64, 64), "channels_last", dtype=torch.bfloat16, batches=(2, 67, 0, 1)),
        Case(
            (9, 96, 7, 7),
            "channels_last",
            None,
            torch.half,
            False,
            "silu",
            True,
            batches=(3, 2, 1, 3),
        ),
        Case((6, 9000), batches=(1, 2, 3, 0)),  # wider than the mailbox
        Case((5, 300, 16, 16), activation="relu", batches=(1, 1, 2, 1)),  # too many blocks to wait
    ],
    ids=str,
)
def test_four_ranks(ranks, case):
    first, *others = ranks(4, "nccl").run(_check, case)
    assert all(each == first for each in others)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = Bottleneck(8, 8, 1, nn.Sequential(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32)))
        self.curves = nn.Sequential(nn.BatchNorm2d(32), nn.PReLU(32), nn.BatchNorm2d(32), nn.SiLU())
        self.padded = trainops.SyncBN(32, activation="relu")

    def forward(self, x):
        y = self.curves(self.block(self.stem(x)))
        return self.padded(y, mask=y[:, 0] > -0.1)


def _both_ways(dtype):
    source, rank, results = randomise(Mixed()), dist.get_rank(), []
    x = torch.randn(3, 5, 8, 12, 12, device="cuda")[rank, : 5 - rank].to(dtype)
    x = x.contiguous(memory_format=torch.channels_last)
    # On the second rank the ops run, and with them the stages that Python composes for a mask.
    for way in "peer", "nccl":
        model = copy.deepcopy(source).to("cuda", memory_format=torch.channels_last)
        trainops.convert_sync_batchnorm(model, group_for(way), fuse=True, fold="always")
        model.padded.process_group = group_for(way)
        if rank == 1:
            model.padded.compile(backend="aot_eager", fullgraph=True)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            y = model(x)
        y.float().sin().sum().backward()
        results.append((y, model.state_dict(), [p.grad for p in model.parameters()]))
        assert bool(trainops.folded_layers(model)) == (dtype != torch.float32)
        (line,) = trainops.fusion_report(model).exchanges
        assert ("peer memory" if way == "peer" else "NCCL") + ", since TRAINOPS_EXCHANGE" in line
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    torch.testing.assert_close(results[0][2], results[1][2], rtol=1e-2, atol=1e-2)
    return [buffer.tolist() for buffer in model.buffers()]


@gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_forward_equals_nccls_to_the_bit(ranks, dtype):
    first, *others = ranks(3, "nccl").run(_both_ways, dtype)
    assert all(each == first for each in others)


def _force(way):
    os.environ["TRAINOPS_EXCHANGE"] = way


@gpu
@pytest.mark.parametrize("way", ["peer", "nccl"])
def test_each_rank_replays_by_itself_under_ddp(way):
    pool = Ranks(2, "nccl")
    try:
        pool.run(_force, way)
        for stats in pool.run(compare, ten_sizes_each, "cuda"):
            assert stats.captures <= 10
        pool.run(_late_backwards, "cuda")
    finally:
        pool.close()


def _random_delays():
    size, rank, draws = dist.get_world_size(), dist.get_rank(), random.Random(dist.get_rank())
    handle = exchange_handle(group_for("peer"), torch.empty(0, device="cuda"))
    steps = torch.randint(1, 1000, (size, 1 + 2 * 2048)).double().cuda()
    total, weight = torch.zeros_like(steps[0]), -1 if rank else size
    for _ in range(100_000):
        if draws.random() < 0.03:
            torch.cuda._sleep(draws.randrange(400_000))
        total = native_op("share")(steps[rank].add(total, alpha=weight), handle, True)
    assert torch.equal(total, 100_000 * steps.sum(0))


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")
def test_over_the_links_between_gpus(ranks):
    ranks(min(torch.cuda.device_count(), 8), "nccl").run(_random_delays)


def _the_trial(is_broken):
    def astray(name):
        """The peers then store where nobody looks, as behind a PCIe switch that drops stores."""
        if name != "mailbox_address" or not is_broken:
            return native_op(name)
        return lambda handle: native_op(name)(native_op("open_mailbox")(handle))

    with mock.patch.object(_peers, "native_op", astray):
        group = opened(dist.new_group(), "")
    check(Case((5, 8, 3), batches=(2, 3)), "cuda", group)
    layer = trainops.SyncBN(3, process_group=group).cuda()
    layer(torch.randn(4, 3).cuda())
    return str(trainops.fusion_report(layer)).splitlines()[-1]


@gpu
@pytest.mark.parametrize("is_broken", [False, True])
def test_all_ranks_take_the_way_that_has_proved_itself(ranks, is_broken):
    first, second = ranks(2, "nccl").run(_the_trial, is_broken)
    reason = (
        "NCCL, since rank 0 failed the trial" if is_broken else "an exchange, and NCCL|took over"
    )
    assert first == second and re.search(reason, first)


def _choose(wishes, kernel):
    rank = dist.get_rank()
    with (
        mock.patch.dict(os.environ, TRAINOPS_EXCHANGE=wishes[rank]),
        mock.patch.object(_peers, "running_kernel", lambda: kernel[rank]),
    ):
        try:
            return _peers.choose(dist.group.WORLD, None, torch.device("cpu")).reason
        except (ValueError, RuntimeError) as error:
            return f"error: {error}"


@pytest.mark.parametrize(
    ("wishes", "machines", "outcome"),
    [
        (("", ""), "ab", "the group spans machines"),
        (("", ""), "aa", "a rank has no kernels"),
        (("nccl", "nccl"), "aa", "TRAINOPS_EXCHANGE asks for it"),
        (("peer", "peer"), "ab", "error: TRAINOPS_EXCHANGE=peer, but the group spans machines"),
        (("peer", ""), "aa", "error: TRAINOPS_EXCHANGE differs between the ranks"),
        (("fast", "fast"), "aa", "error: TRAINOPS_EXCHANGE must be peer or nccl"),
    ],
)
def test_what_rules_out_peer_memory(ranks, wishes, machines, outcome):
    assert all(each.startswith(outcome) for each in ranks(2).run(_choose, wishes, machines))


def _one_rank(fate):
    group = opened(dist.new_group(timeout=timedelta(seconds=4)), "peer")
    layers = nn.ModuleDict({name: nn.BatchNorm1d(3) for name in ("stem", "neck")})
    trainops.convert_sync_batchnorm(layers.cuda(), group)
    x, rank = torch.randn(4, 3).cuda(), dist.get_rank()
    model = nn.parallel.DistributedDataParallel(layers["stem"], broadcast_buffers=False)
    for step in range(3):
        model(x).sin().sum().backward()
        torch.cuda.synchronize()
        if (rank, step) == (1, 1) and fate == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if (rank, step) == (1, 1) and fate == "is slow":
            time.sleep(2)
        if (rank, step) == (1, 1) and fate == "diverges":
            layers["neck"](x).tolist()
    return layers["stem"].running_mean.tolist()


@gpu
@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("is killed", r"waited over 4 s .* for rank 1 in SyncBN layer 'stem'"),
        ("diverges", r"this rank is in SyncBN layer '(stem|neck)', and another rank is not"),
    ],
)
def test_nothing_hangs(fate, message, tmp_path):
    with pytest.raises(RankError):
        Ranks(2, "nccl", log=tmp_path / "log", may_die=[1]).run(_one_rank, fate)
    assert re.search(message, (tmp_path / "log").read_text())


@gpu
def test_a_slow_rank_is_waited_for(ranks):
    first, second = ranks(2, "nccl").run(_one_rank, "is slow")
    assert first == second


def _abort_a_wait():
    group = opened(dist.new_group(), "peer")
    layer, x = trainops.SyncBN(3, process_group=group).cuda(), torch.randn(4, 3).cuda()
    layer(x).tolist()
    before = copy.deepcopy(layer.state_dict())
    if dist.get_rank() == 0:
        y = layer(x)
        threading.Timer(0.5, group.abort).start()
        assert y.isnan().all()
        torch.testing.assert_close(layer.state_dict(), before)
        with pytest.raises(RuntimeError, match="destroyed"):
            layer(x)


@gpu
def test_aborting_the_group_ends_a_wait():
    pool = Ranks(2, "nccl")
    try:
        pool.run(_abort_a_wait)
    finally:
        pool.close()
