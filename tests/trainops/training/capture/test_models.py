"""Other people's models, half precision, randomness, the head and torch.compile, captured."""

import copy

import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import trainops
from tests.trainops.loss.reference import head_logits, own_classes

from .rig import CLASSES, STEPS, Rig, compare

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["efficientnet_b0", "vit_tiny_patch16_224"])
def test_fp16_with_dropout_equals_the_eager_loop_to_the_bit(name):
    options = {"img_size": 32, "depth": 2} if "vit" in name else {}
    start = timm.create_model(name, num_classes=5, drop_rate=0.3, drop_path_rate=0.3, **options)
    trainops.convert_sync_batchnorm(start.cuda(), fuse=True)
    images, labels = torch.randn(8, 3, 32, 32).cuda(), torch.randint(5, (8,)).cuda()

    def train(is_captured):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(init_scale=2.0**20)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)

        def step(x, y):
            with torch.autocast("cuda", torch.float16):
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        run = trainops.capture_step(step, model, optimizer, strict=True) if is_captured else step
        torch.manual_seed(1)
        with torch.backends.cudnn.flags(True, deterministic=True):
            losses = [run(images, labels) for _ in range(20)]
        assert scaler.get_scale() < 2**20 and len({loss.item() for loss in losses}) > 15
        assert not is_captured or run.stats.replays >= 15
        return losses, model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def compiled_model(rig):
    if not rig.is_reference:
        rig.model = torch.compile(rig.core, fullgraph=True)
    rig.wrap()
    step = rig.capture(rig.plain_step(optimizer := rig.sgd()), optimizer, strict=True)
    return [step(*rig.batch()) for _ in range(STEPS)], None


def test_around_a_compiled_model(ranks):
    ranks(1, "nccl").run(compare, compiled_model, "cuda")


def margin_head(rig):
    model, margin = rig.wrap(), trainops.ArcFace(8, 0.3)
    whole = nn.Linear(CLASSES, 7, bias=False).to(rig.device, torch.float64)
    head, make, mine = whole, torch.optim.SGD, own_classes(7)
    if not rig.is_reference:
        head = trainops.ShardedClassifier(CLASSES, 7, margin=margin, max_batch_size=4)
        head.to(rig.device, torch.float64).load_state_dict(whole.state_dict())
        make, mine = trainops.SparseSGD, slice(None)
    parameters = [*model.parameters(), head.weight]
    optimizer = make(parameters, 0.02, momentum=0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step(x, y):
        optimizer.zero_grad()
        if rig.is_reference:
            loss = F.cross_entropy(head_logits(model(x), head.weight, None, margin, y), y)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
        else:
            (loss := head(model(x), y)).backward()
            trainops.clip_grad_norm_([model, head], 1.0)
        optimizer.step()
        schedule.step()
        return loss.detach()

    step = rig.capture(step, optimizer, strict=True)
    return [step(*rig.batch()) for _ in range(STEPS)], head.weight[mine]


def test_a_margin_head_equals_one_process(ranks):
    ranks(2, "nccl").run(compare, margin_head, "cuda")


def _sampled(is_captured, max_batch_size=4):
    rig = Rig("cuda", False)
    model = rig.wrap()
    options = {"sample_rate": 0.2, "sparse_grad": True, "max_batch_size": max_batch_size}
    head = trainops.ShardedClassifier(CLASSES, 200, margin=trainops.CosFace(8), **options)
    head.to("cuda", torch.float64)
    optimizer = trainops.SparseSGD([*model.parameters(), head.weight], 0.02, 0.9, 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step(x, y):
        optimizer.zero_grad()
        (loss := head(model(x), 40 * y)).backward()
        trainops.clip_grad_norm_([model, head], 1.0)
        optimizer.step()
        return loss.detach()

    run, losses = rig.capture(step, optimizer, strict=True) if is_captured else step, []
    for index in range(STEPS):
        losses.append(run(*rig.batch(side=8 + index % 2)))
        schedule.step()
    assert not is_captured or run.stats.replays > 30
    assert optimizer.state[head.weight]["momentum_buffer"].any(1).all()  # new samples each time
    return losses, head.weight, rig.core.state_dict()


def _sampling_equals_the_eager_loop():
    torch.testing.assert_close(_sampled(True), _sampled(False), rtol=1e-8, atol=1e-8)
    with pytest.raises(trainops.CaptureError, match="max_batch_size"):
        _sampled(True, max_batch_size=None)
    dist.barrier()


def test_a_sampled_head(ranks):
    ranks(2, "nccl").run(_sampling_equals_the_eager_loop)


def test_ten_shapes_share_their_memory():
    def peak(is_captured):
        model = nn.Sequential(nn.Conv2d(3, 64, 3), *[trainops.SyncBN(64) for _ in range(8)]).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        run = trainops.capture_step(step, model, optimizer, strict=True) if is_captured else step
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for side in [*range(119, 129)] * 7:
            run(torch.randn(32, 3, side, side, device="cuda"))
        assert not is_captured or run.stats.graphs == 10
        return torch.cuda.max_memory_reserved()

    assert peak(True) < 2 * peak(False)  # ten pools would take ten times as much
