"""Training equals one process's, or stops within a few steps, whatever the cause."""

import copy
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import trainops
from tests.ranks import RankError, Ranks
from tests.trainops.loss.reference import own_classes
from tests.trainops.training.test_sharded_steps import Model

pytestmark = pytest.mark.slow
DRIFT, FACTORS = "have drifted apart", "by different factors"


def clip_by_own_norm(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clip_the_head_alone(model):
    nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)


def nudge_one_value(model):
    next(model.backbone.parameters()).data[2, 3] *= 1 + 1e-5 * dist.get_rank()


def run(device, meddle, *, way="eager", steps=16, start=6, **options):
    """Meddles before each optimiser's step from `start` on. Returns the model and its batches."""
    torch.manual_seed(0)
    model = Model(40, max_batch_size=4, **options).to(device)
    model = copy.deepcopy(model) if way == "copied" else model
    model.backbone = DistributedDataParallel(model.backbone)
    parts = [model.backbone, model.head] if way in ("two optimisers", "compiled") else [model]
    optimizers = [trainops.SparseSGD(part.parameters(), 0.1, 0.9) for part in parts]
    head = model.head
    if way == "compiled":
        head = torch.compile(head, fullgraph=True, backend="aot_eager")
    model.is_meddling = False

    def step(x, labels):
        model.zero_grad()
        head(model.backbone(x), labels).backward()
        if model.is_meddling:
            meddle(model)
        for optimizer in optimizers:
            optimizer.step()

    if way == "captured":
        step = trainops.capture_step(step, model, optimizers, strict=True)
    batches = torch.randn(steps, 2, 4, 5).to(device), torch.randint(40, (steps, 2, 4)).to(device)
    for i, batch in enumerate(zip(*batches, strict=True)):
        model.is_meddling = i >= start
        step(*(part[dist.get_rank()] for part in batch))
        assert meddle in HARMLESS or i < start + 5, "it has not stopped"
    return model, batches, step


def stops(meddle, message, options):
    with pytest.raises(RuntimeError, match=message):
        run("cpu", meddle, **options)


@pytest.mark.parametrize(
    ("meddle", "message", "options"),
    [
        (clip_by_own_norm, DRIFT, {}),
        (clip_by_own_norm, DRIFT, {"start": 0}),
        (clip_by_own_norm, DRIFT, {"way": "copied"}),
        (nudge_one_value, DRIFT, {"way": "two optimisers"}),
        (nudge_one_value, DRIFT, {"way": "compiled"}),
        (clip_the_head_alone, FACTORS, {}),
        (clip_the_head_alone, FACTORS, {"sample_rate": 0.5}),
    ],
)
def test_stops(ranks, meddle, message, options):
    ranks(2).run(stops, meddle, message, options)


def clip_rightly(model):
    trainops.clip_grad_norm_(model, 0.1)


def clip_the_backbone(model):
    nn.utils.clip_grad_norm_(model.backbone.parameters(), 0.1)  # as insightface does


def clip_by_value(model):
    nn.utils.clip_grad_value_(model.parameters(), 0.01)


def clip_each_row(model):
    model.head.weight.grad.renorm_(2, 0, 0.01)


HARMLESS = clip_rightly, clip_the_backbone, clip_by_value, clip_each_row


def equals_one_process(device, meddle, way):
    model, batches, step = run(device, meddle, way=way, steps=24, start=0)
    torch.manual_seed(0)
    alone = Model(40).to(device)
    alone.head = alone.head.gather()
    optimizer = torch.optim.SGD(alone.to(device, torch.float64).parameters(), 0.1, 0.9)
    for x, labels in zip(*batches, strict=True):
        optimizer.zero_grad()
        logits = alone.head(alone.backbone(x.flatten(0, 1).double()))
        F.cross_entropy(logits, labels.flatten()).backward()
        if meddle is clip_rightly:
            nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
        else:
            meddle(alone)
        optimizer.step()
    torch.testing.assert_close(model.head.weight, alone.head.weight[own_classes(40)].float())
    assert way != "captured" or bool(step.stats.replays) == (device == "cuda")


@pytest.mark.parametrize(
    ("meddle", "way"),
    [
        *((each, "eager") for each in HARMLESS),
        (clip_rightly, "compiled"),
        (clip_rightly, "captured"),
    ],
)
def test_what_one_process_would_do_goes_on(ranks_on_device, device, meddle, way):
    ranks_on_device(2).run(equals_one_process, device, meddle, way)


def without_ddp():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.randn(4, 5) + dist.get_rank(), torch.arange(4)).backward()
        optimizer.step()


def forgets_ddp():
    with pytest.raises(RuntimeError, match="wrap them in DistributedDataParallel"):
        without_ddp()
    with mock.patch.dict(os.environ, TRAINOPS_CHECK_REPLICAS="0"):
        without_ddp()


def test_a_backbone_outside_ddp(ranks):
    ranks(2).run(forgets_ddp)


def with_a_marked_module(device, clip):
    rows = torch.randn(8, 4, device=device)[own_classes(8)]
    model = nn.ModuleList([nn.Linear(5, 4), nn.Embedding.from_pretrained(rows, False)]).to(device)
    trainops.mark_sharded(model[1], 8)
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(10, 6, 5, device=device):
        optimizer.zero_grad()
        logits = trainops.sharded_linear(model[0](x), model[1].weight)
        trainops.sharded_cross_entropy(logits, torch.arange(6, device=device), 8).backward()
        clip(model)
        optimizer.step()


def marked(device):
    with_a_marked_module(device, clip_rightly)
    if device == "cpu":
        with pytest.raises(RuntimeError, match=DRIFT):
            with_a_marked_module(device, clip_by_own_norm)


def test_a_marked_module_without_a_head(ranks_on_device, device):
    ranks_on_device(2).run(marked, device)


def drifts_on_the_gpu(way, start):
    with mock.patch(f"{__name__}.HARMLESS", [clip_by_own_norm]):  # the host runs ahead
        run("cuda", clip_by_own_norm, way=way, steps=start + 20, start=start)
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(("way", "start"), [("eager", 6), ("captured", 20)])
def test_on_a_gpu_it_is_a_device_assertion(tmp_path, way, start):
    with pytest.raises(RankError):
        Ranks(2, "nccl", log=tmp_path / "log").run(drifts_on_the_gpu, way, start)
    assert re.search("replicas have drifted apart", (tmp_path / "log").read_text())


def never_waits():
    model, batches, step = run("cuda", clip_rightly, steps=2, start=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(9):
            step(batches[0][0, 0], batches[1][0, 0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.head.weight.isfinite().all()


@pytest.mark.gpu
def test_the_comparison_does_not_wait_for_the_gpu(ranks):
    ranks(2, "nccl").run(never_waits)
