import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from trainops import class_iou, convert_sync_batchnorm, pixel_cross_entropy

from ..reference import assert_rounded, exact, place
from .reference import assert_gradient, confusion_of, pixel_loss, problem


def batches_of(device, kinds):
    """One for each rank, each of another size."""
    return [
        problem(
            device,
            (0 if kind == "empty" else 1 + rank, 5, 3, 4 + rank),
            (11 + rank, 16),
            ignored=1 if kind == "unlabelled" else 0.6 / (1 + rank),
        )
        for rank, kind in enumerate(kinds)
    ]


def check_share(batches, index, function=pixel_cross_entropy, process_group=None, **options):
    """This rank holds `batches[index]`."""
    wholes = [(exact(logits), target) for logits, target in batches]
    (expected := pixel_loss(wholes, **options)).backward()
    logits, target = batches[index]
    logits, confusion = logits.clone().requires_grad_(), target.new_zeros(5, 5)
    loss = function(logits, target, process_group=process_group, confusion=confusion, **options)
    loss.backward()
    assert_rounded(loss, expected)
    assert_gradient(logits.grad, len(batches) * wholes[index][0].grad, logits.detach())
    assert torch.equal(confusion, confusion_of(*batches[index]))

    counts = sum(confusion_of(*batch) for batch in batches).double()
    iou = counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())
    found = class_iou(confusion, process_group=process_group)
    torch.testing.assert_close(found, iou, equal_nan=True)
    return loss.item()


def every_option(device, kinds):
    batches, weight = batches_of(device, kinds), torch.rand(5).to(device)
    return [
        check_share(batches, place()[0], hardest=hardest, **options)
        for hardest in (None, 40, 0.3)
        for options in ({}, {"weight": weight, "label_smoothing": 0.2})
    ]


@pytest.mark.parametrize(
    "kinds",
    ["full full", "unlabelled full", "unlabelled empty", "full empty full"],
)
def test_the_mean_is_over_the_pixels_of_all_ranks(ranks_on_device, device, kinds):
    first, *others = ranks_on_device(len(kinds.split())).run(every_option, device, kinds.split())
    assert all(losses == first for losses in others)


def hardest_on_one_rank(device):
    batches = batches_of(device, ["full", "full"])
    batches[0][0].zero_()
    check_share(batches, place()[0], hardest=20)
    batches[1][0].zero_()  # now all pixels tie
    check_share(batches, place()[0], hardest=20)


def test_the_hardest_may_lie_on_one_rank_or_tie_across_ranks(ranks_on_device, device):
    ranks_on_device(2).run(hardest_on_one_rank, device)


def in_a_subgroup():
    pair, batches = dist.new_group([0, 2]), batches_of("cpu", ["full", "full"])
    if place()[0] == 1:
        with pytest.raises(ValueError, match="not a member"):
            pixel_cross_entropy(*batches[0], process_group=pair)
    else:
        check_share(batches, place()[0] // 2, process_group=pair, hardest=0.5)


def test_in_a_subgroup(ranks):
    ranks(3).run(in_a_subgroup)


def bad_label(hardest):
    logits, target = batches_of("cpu", ["full", "full"])[place()[0]]
    if place()[0] == 1:
        target[0, 0, 0] = 77
    with pytest.raises(IndexError, match="label 77"):
        pixel_cross_entropy(logits, target, hardest=hardest)


@pytest.mark.parametrize("hardest", [None, 5])
def test_every_rank_names_a_bad_label(ranks, hardest):
    ranks(2).run(bad_label, hardest)


def train(device):
    layers = nn.Conv2d(3, 8, 4, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 5, 1)
    plain = nn.Sequential(*layers).to(device, torch.float64)
    ours = nn.parallel.DistributedDataParallel(convert_sync_batchnorm(copy.deepcopy(plain)))
    optimizer = torch.optim.SGD([*plain.parameters(), *ours.parameters()], 0.1, momentum=0.9)
    own = slice(2 * place()[0], 2 * place()[0] + 2)
    for step in range(12):
        pictures = torch.randn(4, 3, 16, 20).to(device, torch.float64)
        target = problem(device, (4, 5), (16, 20))[1]
        target[:2, : 2 * step] = -100  # in the end rank 0 has no label
        hardest = 0.4 if step % 2 else None
        optimizer.zero_grad()
        pixel_loss([(plain(pictures), target)], hardest=hardest).backward()
        pixel_cross_entropy(ours(pictures[own]), target[own], hardest=hardest).backward()
        optimizer.step()
    torch.testing.assert_close(ours.module.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-12)


def test_training_under_ddp_equals_one_process(ranks_on_device, device):
    ranks_on_device(2).run(train, device)


def compiled(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    function = torch.compile(pixel_cross_entropy, fullgraph=True, backend=backend, dynamic=True)
    rank, size = place()
    options = {"weight": torch.rand(5).to(device), "label_smoothing": 0.1, "hardest": 0.5}
    for side in 9, 14:
        batches = [problem(device, (2, 5, 3, side // 2), (side, 17)) for _ in range(size)]
        check_share(batches, rank, function, **options)


@pytest.mark.slow
def test_compiles_as_one_graph(ranks_on_device, device):
    ranks_on_device(2).run(compiled, device)
