"""Other people's models, half precision, randomness, the head and torch.compile, captured."""

import copy

import pytest
import timm
import timm.optim
import timm.utils
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection, resnet

import trainops
from tests import manual
from tests.trainops.batchnorm.reference import fusing_backend, with_reference
from tests.trainops.loss.reference import head_logits, own_classes

from .rig import CLASSES, STEPS, Rig, compare
from .stand_in import replaying_on_the_cpu

pytestmark = pytest.mark.slow


@pytest.mark.gpu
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
        backend = "inductor" if rig.device == "cuda" else fusing_backend([])
        rig.model = torch.compile(rig.core, fullgraph=True, backend=backend)
    rig.wrap()
    step = rig.plain_step(optimizer := rig.sgd())
    if not rig.is_reference:
        step = rig.captured = trainops.capture_step(step, rig.model, optimizer, strict=True)
    return [step(*rig.batch()) for _ in range(STEPS)], None


def test_around_a_compiled_model(ranks_on_device, device):
    ranks_on_device(2).run(compare, compiled_model, device)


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

    if not rig.is_reference:
        step = rig.captured = trainops.capture_step(step, [model, head], optimizer, strict=True)
    losses = [step(*rig.batch()) for _ in range(STEPS)]
    assert rig.is_reference or trainops.fusion_report(head).replays == {"": ["the head: replayed"]}
    return losses, head.weight[mine]


def test_a_margin_head_equals_one_process(ranks_on_device, device):
    ranks_on_device(2).run(compare, margin_head, device)


def _sampled(device, is_captured, max_batch_size=4):
    rig = Rig(device, False)
    model = rig.wrap()
    options = {"sample_rate": 0.2, "sparse_grad": True, "max_batch_size": max_batch_size}
    head = trainops.ShardedClassifier(CLASSES, 200, margin=trainops.CosFace(8), **options)
    head.to(device, torch.float64)
    optimizer = trainops.SparseSGD([*model.parameters(), head.weight], 0.02, 0.9, 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step(x, y):
        optimizer.zero_grad()
        (loss := head(model(x), 40 * y)).backward()
        trainops.clip_grad_norm_([model, head], 1.0)
        optimizer.step()
        return loss.detach()

    run = trainops.capture_step(step, [model, head], optimizer, strict=True)
    losses = []
    for index in range(STEPS):
        with replaying_on_the_cpu():
            losses.append((run if is_captured else step)(*rig.batch(side=8 + index % 2)))
        schedule.step()
    if is_captured:
        (line,) = trainops.fusion_report(head).replays[""]
        assert run.stats.replays > 30 and line.endswith("replayed") == bool(max_batch_size), line
    assert optimizer.state[head.weight]["momentum_buffer"].any(1).all()  # new samples each time
    return losses, head.weight, rig.core.state_dict()


def _sampling_equals_the_eager_loop(device):
    for size in (4, None) if device == "cuda" else (4,):
        results = [_sampled(device, is_captured, size) for is_captured in (True, False)]
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)
    dist.barrier()


def test_a_sampled_head(ranks_on_device, device):
    ranks_on_device(2).run(_sampling_equals_the_eager_loop, device)


@pytest.mark.gpu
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
        assert not is_captured or run.stats.graphs >= 10
        return torch.cuda.max_memory_reserved()

    assert peak(True) < 2 * peak(False)  # ten pools would take ten times as much


@pytest.mark.gpu
def test_with_cudnns_benchmark_mode():
    """It times its kernels in the eager calls, and keeps the results for each thread."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 8, 3)
    model, plain = with_reference(nn.Sequential(*layers, nn.Conv2d(8, 8, 3, groups=2)), "cuda")
    trainops.capture_module(trainops.convert_sync_batchnorm(model, fuse=True), strict=True)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for side in [9] * 4 + [11, 13] * 4:
            x = torch.randn(4, 3, side, side, device="cuda", dtype=torch.float64)
            for each in model, plain:  # ours first, so that the other leaves it no plan
                each.zero_grad(), each(x).sin().sum().backward()
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    assert model.forward.stats.replays >= 6


@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_a_whole_detector(device, kind):
    body = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    backbone = detection.backbone_utils._resnet_fpn_extractor(body, 5, [3, 4])
    anchors = detection.anchor_utils.AnchorGenerator([(16,), (32,), (64,)], [(1.0,)] * 3)
    options = {"anchor_generator": anchors}
    if kind == "FasterRCNN":
        options = {"rpn_anchor_generator": anchors, "rpn_post_nms_top_n_train": 4}
    model, plain = with_reference(getattr(detection, kind)(backbone, 3, 64, 64, **options), device)
    trainops.capture_module(trainops.convert_sync_batchnorm(model, fuse=True), strict=True)
    for count in range(1, 5):
        images = list(torch.rand(2, 3, 64, 64, dtype=torch.float64, device=device))
        boxes = images[0].new_tensor([[4, 4, 30, 40]]) + images[0].new_tensor(range(count))[:, None]
        targets = [{"boxes": boxes, "labels": boxes.new_ones(count, dtype=torch.long)}] * 2
        results = []
        for detector in model, plain:
            torch.manual_seed(count), detector.zero_grad()
            with replaying_on_the_cpu():
                losses = detector(images, targets)
                sum(losses.values()).backward()
            results.append([losses, [p.grad for p in detector.parameters()]])
        torch.testing.assert_close(*results)
    replays = trainops.fusion_report(model).replays
    for name in "backbone", "rpn.head" if kind == "FasterRCNN" else "head":
        assert replays[name][0].endswith("replayed"), replays


def test_timms_training_script(device):
    """Its parts in its order: the recipe's line comes before the average and the optimiser."""
    plain = timm.create_model("test_efficientnet", num_classes=3, drop_path_rate=0.2)
    (model, plain), results = with_reference(plain, device), []
    (recipe,) = (e for e in manual.examples("docs/trainers.md", "present", "python") if "timm" in e)
    exec(recipe, {"model": model})
    for each in model, plain:
        torch.manual_seed(0)
        average = timm.utils.ModelEmaV3(each, 0.9, use_warmup=True)
        optimizer = timm.optim.create_optimizer_v2(each, "sgd", 0.01, weight_decay=1e-3)
        for index in range(5):
            x = torch.randn(4, 3, 32, 32, dtype=torch.float64, device=device)
            with replaying_on_the_cpu():
                each(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), average.update(each, step=index)
        results.append([average.module.state_dict(), average.module(x)])
    torch.testing.assert_close(*results)
    assert model.forward.stats.replays == 3
