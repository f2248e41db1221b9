"""Each rank records by itself, and all make the same collectives in the same order."""

import copy
import random
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import trainops
from tests.ranks import RankError, Ranks
from tests.trainops.batchnorm.reference import with_reference
from trainops.replay import _node
from trainops.runtime import _torch_private as private

from .rig import STEPS, Rig, compare
from .stand_in import replaying_on_the_cpu

pytestmark = pytest.mark.slow


def ten_sizes_each(rig):
    """With a bucket for each parameter, so DDP has something to send between any two layers."""
    rig.wrap(bucket_cap_mb=1e-4, gradient_as_bucket_view=True)
    step, draws = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer), random.Random(0)
    sizes = ([draws.randint(2, 11) for _ in range(rig.ranks)] for _ in range(STEPS))
    return [step(*rig.batch(sizes=each)) for each in sizes], None


def test_ranks_that_each_draw_one_of_ten_sizes(ranks_on_device, device):
    for stats in ranks_on_device(3).run(compare, ten_sizes_each, device):
        assert stats.captures < 25


def one_rank_cannot_replay(rig):
    rig.wrap(bucket_cap_mb=1e-4)
    if dist.get_rank():
        rig.core[3].bn1.register_forward_hook(lambda _, __, y: y if y.sum() < 1e9 else None)
        rig.core[3].bn2.weight.register_hook(lambda gradient: gradient)
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer)
    return [step(*rig.batch()) for _ in range(12)], None


def test_one_rank_that_traces_and_replays_less(ranks_on_device, device):
    first, _ = ranks_on_device(2).run(compare, one_rank_cannot_replay, device, 0)
    assert first.replays == 10


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
            for _ in range(2)
        )

    def forward(self, x, other):
        return self.left(x), self.right(other)


def _late_backwards(device):
    """The second rank stays eager, but for the derivative that all must have replayed."""
    rank = dist.get_rank()

    def penalty(outputs, x):
        (dx,) = torch.autograd.grad(outputs[0].sin().sum(), x, create_graph=True)
        (dx.square().sum() + outputs[1].sum()).backward()

    def twice(outputs, _):
        outputs[0].sin().sum().backward(retain_graph=True)
        outputs[0].cos().sum().backward()

    def both(outputs, _):
        (outputs[0] * outputs[1]).sum().backward()

    def one(outputs, _):
        outputs[0].sin().sum().backward()

    for late in one, twice, penalty:
        model, plain = with_reference(nn.ModuleList([nn.BatchNorm1d(3), Branches()]), device)
        trainops.capture_module(trainops.convert_sync_batchnorm(model)[1])
        for backward in both, both, both, late, late, both:
            whole = torch.randn(8, 3, dtype=torch.float64).to(device)
            for (first, second), x in (model, whole.chunk(2)[rank]), (plain, whole):
                first.zero_grad(), second.zero_grad()
                x = x.clone().requires_grad_()
                with hooks_if(rank and late is not penalty):
                    outputs = second(x, first(x))
                backward(outputs, x)
            gradients = [p.grad for p in model.parameters()]
            for gradient in filter(torch.is_tensor, gradients):
                dist.all_reduce(gradient)
            torch.testing.assert_close(gradients, [p.grad for p in plain.parameters()])
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert bool(model[1].forward.stats.replays) == (not rank or late is penalty)


def hooks_if(condition):
    return torch.autograd.graph.save_on_cpu() if condition else torch.enable_grad()


def with_the_stand_in(function, *args):
    with replaying_on_the_cpu():
        return function(*args)


def test_a_backward_that_was_not_recorded(ranks_on_device, device):
    ranks_on_device(2).run(with_the_stand_in, _late_backwards, device)


def _only_one_rank_replayed():
    model = trainops.capture_module(trainops.convert_sync_batchnorm(Branches()))
    x = torch.randn(4, 3, requires_grad=True)
    for _ in range(3):
        sum(model(x, x * 2)).sum().backward()
    with hooks_if(dist.get_rank()):
        y, _ = model(x, x * 2)
    if dist.get_rank() == 0:
        with (
            mock.patch.object(_node, "_AGREEMENT", timedelta(seconds=0.2)),
            pytest.raises(RuntimeError, match="another did not"),
        ):
            torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_second_derivative_that_would_mix_up_the_exchanges_is_refused(ranks):
    ranks(2).run(with_the_stand_in, _only_one_rank_replayed)
    ranks(2).close()


def _buckets(device, own_hook):
    wide = [nn.Linear(3, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh()]
    rest = [nn.Linear(2048, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()]
    model, plain = with_reference(nn.Sequential(*wide, *rest), device)
    ddp = DistributedDataParallel(trainops.capture_module(model), gradient_as_bucket_view=True)
    sent = []

    def hook(group, bucket):
        sent.append(bucket.index())
        return allreduce_hook(group, bucket)

    own_hook and ddp.register_comm_hook(None, hook)
    for index in range(7):
        x = torch.randn(4, 3, dtype=torch.float64).to(device)
        model.zero_grad(index != 5), plain.zero_grad(), sent.clear()
        with mock.patch.object(private, "foreach_clone", wraps=private.foreach_clone) as clone:
            ddp(x.chunk(2)[dist.get_rank()]).mean().backward(), plain(x).mean().backward()
        # Not even the first replay takes memory for a weight's gradient.
        assert all(g.shape != (2048, 2048) for call in clone.call_args_list for g in call.args[0])
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    assert bool(sent) == own_hook
    # DDP starts on the later piece's gradients before the earlier piece's backward.
    assert [line[-8:] for line in trainops.fusion_report(model).replays[""]] == ["replayed"] * 2


@pytest.mark.parametrize("own_hook", [False, True])
def test_gradients_go_through_ddps_buckets(ranks_on_device, device, own_hook):
    ranks_on_device(2).run(with_the_stand_in, _buckets, device, own_hook)


def _lose_a_rank():
    group = dist.new_group(timeout=timedelta(seconds=5))
    model = trainops.capture_module(nn.Sequential(trainops.SyncBN(3, process_group=group)).cuda())
    x = torch.randn(4, 3).cuda()
    while not model.forward.stats.replays:
        model(x).sum().backward()
    time.sleep(200 * dist.get_rank())  # like a host that lost power
    model(x).sum().item()


@pytest.mark.gpu
def test_a_lost_rank_ends_in_an_error():
    with pytest.raises(RankError, match="rank 0 died"):
        Ranks(2, "nccl").run(_lose_a_rank)


def _ends_with_graphs_alive(way):
    rig = Rig("cuda", False)
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    while not step.stats.replays:
        step(*rig.batch())
    torch.cuda.synchronize()
    dist.group.WORLD.abort() if way == "abort" else dist.destroy_process_group()
    return step.stats.graphs


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["abort", "destroy"])
def test_the_process_group_can_end_while_graphs_live(ranks, way):
    try:
        assert ranks(2, "nccl").run(_ends_with_graphs_alive, way) == [1, 1]
    finally:
        ranks(2, "nccl").close()


def _unused_under_ddp(device, on_all_ranks):
    """DDP sends autograd down an unused output, and SyncBN exchanges there with no gradient."""
    (model, _), rank = with_reference(Branches(), device), dist.get_rank()
    twin = copy.deepcopy(trainops.convert_sync_batchnorm(model))
    trainops.capture_module(model)
    both = [DistributedDataParallel(m, find_unused_parameters=True) for m in (model, twin)]
    for step in range(6):
        x = torch.randn(2, 4, 3, dtype=torch.float64).to(device)[rank]
        uses_right = step < 3 or not (on_all_ranks or rank == 0)
        for ddp in both:
            ddp.zero_grad()
            with hooks_if(rank):
                left, right = ddp(x, x * 2)
            (left.sin().sum() + (right.sin().sum() if uses_right else 0)).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))
    assert bool(model.forward.stats.replays) == (rank == 0)


@pytest.mark.parametrize("on_all_ranks", [True, False])
def test_an_unused_output_under_find_unused_parameters(ranks_on_device, device, on_all_ranks):
    ranks_on_device(2).run(with_the_stand_in, _unused_under_ddp, device, on_all_ranks)
