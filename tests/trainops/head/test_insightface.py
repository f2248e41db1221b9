"""insightface's margin, filtering and checkpoints, and a margin of the user's, in float64 torch."""

import itertools
import math
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import trainops
from tests.trainops.loss.reference import exact, own_classes, own_rows, place, run_on
from tests.trainops.replay.stand_in import replaying_on_the_cpu
from trainops import CustomMargin, InsightFaceMargin, ShardedClassifier, class_range

WIDTH, CLASSES = 4, 23


def by_class(cosine, label):
    margins = torch.linspace(0.1, 0.6, CLASSES, dtype=cosine.dtype, device=cosine.device)
    return torch.where(cosine > 0, (cosine.acos() + margins[label]).cos(), cosine)


def outside_autograd(cosine, _):
    return cosine + ((cosine.acos() + 0.5).cos() - cosine).detach()


# Each with its formula.
MARGINS = {
    "arcface": (InsightFaceMargin(64, 1.0, 0.5, 0.0), outside_autograd),
    "cosface": (InsightFaceMargin(64, 1.0, 0.0, 0.4), lambda cosine, _: cosine - 0.4),
    "custom": (CustomMargin(by_class, 8.0), by_class),
}


def row_losses(name, features, weight, labels, threshold=0, spared=None):
    margin, formula = MARGINS[name]
    cosines, is_own = F.normalize(features) @ F.normalize(weight).T, F.one_hot(labels, CLASSES) > 0
    own = formula(cosines[is_own], labels)[:, None]
    if threshold:
        cosines = cosines * ((cosines <= threshold) | (is_own if spared is None else spared))
    return F.cross_entropy(margin.scale * own.where(is_own, cosines), labels, reduction="none")


def reported(name, losses):
    excess = 0 if name == "custom" else (losses.detach() + math.log(1e-30)).clamp(min=0)
    return losses - excess


def check(device, batches, name, threshold, is_mixed=False, wrap=lambda head: head, **options):
    torch.manual_seed(1)
    options |= {"margin": MARGINS[name][0], "interclass_filtering_threshold": threshold}
    head = ShardedClassifier(WIDTH, CLASSES, device=device, dtype=torch.float64, **options)
    weight, mine = exact(head.gather().weight), own_rows(batches)
    features = exact(torch.randn(sum(batches), WIDTH, device=device))
    cosines = F.normalize(features) @ F.normalize(weight).T
    # The best class, the second best, which filtering would make the best, and the worst.
    labels = cosines.argsort(1, descending=True)[:, [0, 1, -1]].repeat(1, 3).diagonal().clone()
    own, given = exact(features[mine]), labels.clone()
    given[0] = head.ignore_index
    if is_mixed:
        others = cosines.argsort(1)[:, -3]
        spared = (F.one_hot(labels, CLASSES) + F.one_hot(others, CLASSES)) > 0
        parts = (row_losses(name, features, weight, y, threshold, spared) for y in (labels, others))
        expected = (0.3 * next(parts) + 0.7 * next(parts)).mean()
        pairs = torch.stack([labels, others], 1)[mine]
        loss = head(own, pairs, own.new_tensor([0.3, 0.7]).expand(pairs.shape))
    else:
        losses = row_losses(name, features, weight, labels, threshold)[1:]
        assert name == "custom" or losses.max() > 70
        expected = reported(name, losses).mean()
        loss, accuracy = wrap(head)(own, given[mine], return_accuracy=True)
        assert accuracy == 2 / 8
    loss.backward(), expected.backward()
    assert_close(loss, expected)
    assert_close(own.grad, len(batches) * features.grad[mine])
    assert_close(head.weight.grad, weight.grad[own_classes(CLASSES)])


def every_way(device, batches):
    for name, threshold in itertools.product(MARGINS, [0, 0.4]):
        check(device, batches, name, threshold)
        check(device, batches, name, threshold, max_workspace_bytes=900, max_batch_size=9)
        check(device, batches, name, threshold, is_mixed=True)


@pytest.mark.parametrize("batches", [[9], pytest.param([2, 7], marks=pytest.mark.slow)], ids=str)
def test_equals_the_formula(ranks_on_device, device, batches):
    run_on(ranks_on_device, len(batches), every_way, device, batches)


@pytest.mark.slow
def test_under_a_compiler_and_a_checkpoint(device):
    def compiled(is_whole):
        return lambda head: torch.compile(head, backend="aot_eager", fullgraph=is_whole)

    def checkpointed(head):
        return lambda *args, **named: checkpoint(head, *args, use_reentrant=False, **named)

    torch.compiler.reset()
    check(device, [9], "arcface", 0.4, wrap=compiled(True))
    check(device, [9], "custom", 0.4, wrap=compiled(False))
    check(device, [9], "custom", 0.4, wrap=checkpointed)


@pytest.mark.parametrize("is_custom", [False, True])
def test_a_captured_head_follows_a_schedule(device, is_custom):
    margin = CustomMargin(lambda cosine, _: cosine - m3) if is_custom else MARGINS["cosface"][0]
    head = ShardedClassifier(WIDTH, CLASSES, margin=margin, device=device, dtype=torch.float64)
    labels = torch.arange(9, device=device)

    def step(features):
        (loss := head(features, labels)).backward()
        return loss.detach()

    step = trainops.capture_step(step, head, torch.optim.SGD(head.parameters(), 0.1))
    with replaying_on_the_cpu():
        for m3, threshold in [(0.0, 0)] * 5 + [(0.4, 0.4)] * 5:
            head.interclass_filtering_threshold = threshold
            features = exact(head.weight[:9] + 0.1 * torch.randn(9, WIDTH, device=device))
            expected = row_losses("cosface", features, head.weight, labels, threshold).mean()
            assert torch.isclose(step(features), expected) == (m3 > 0 or not is_custom)
    assert (step.stats.replays > 0) != is_custom


def test_a_custom_margin_scales_by_its_factor_and_is_finite_at_cosine_one(device):
    arc = CustomMargin(lambda cosine, _: (cosine.acos() + 0.5).cos())
    head, labels = (
        ShardedClassifier(WIDTH, 3, margin=arc, device=device),
        torch.arange(3).to(device),
    )
    features = head.weight.detach().clone().requires_grad_()
    head(features, labels).backward()
    assert features.grad.isfinite().all() and head.weight.grad.isfinite().all()
    head.double().margin = CustomMargin(lambda cosine, _: cosine - 0.4)
    features = torch.randn(3, WIDTH).to(head.weight)
    logits = 64 * (
        F.normalize(features) @ F.normalize(head.weight).T - 0.1 * F.one_hot(labels).double()
    )
    with torch.inference_mode():
        assert_close(head(features, labels, margin_factor=0.25), F.cross_entropy(logits, labels))


LEARNT = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda cosine, _: cosine - LEARNT, "Detach that tensor"),
        (lambda cosine, _: cosine.detach() - 0.1, "a gradient to its cosine"),
        (lambda cosine, _: cosine.expand(2), "one cosine"),
        (lambda cosine, _: cosine if cosine > 0 else -cosine, "torch.where"),
    ],
)
def test_a_function_that_is_no_margin_is_refused(function, message):
    head = ShardedClassifier(WIDTH, CLASSES, margin=CustomMargin(function))
    with pytest.raises((ValueError, RuntimeError), match=message):
        head(torch.randn(3, WIDTH), torch.arange(3))


def test_bad_options():
    for margins in (1.0, 0.3, 0.2), (1.35, 0.0, 0.0):
        with pytest.raises(ValueError, match="use CombinedMargin"):
            InsightFaceMargin(64, *margins)
    with pytest.raises(TypeError, match="CustomMargin"):
        ShardedClassifier(WIDTH, CLASSES, margin=by_class)
    with pytest.raises(ValueError, match="needs a margin"):
        ShardedClassifier(WIDTH, CLASSES, interclass_filtering_threshold=0.4)
    with pytest.raises(ValueError, match="a cosine from 0"):
        ShardedClassifier(4, 9, margin=trainops.ArcFace(), interclass_filtering_threshold=25.6)


class Run:
    """As insightface trains. Without a `head`, in one process of plain torch."""

    def __init__(self, kind, device, head=None):
        self.backbone = nn.Sequential(nn.Linear(5, WIDTH), nn.BatchNorm1d(WIDTH))
        self.backbone.to(device, torch.float64)
        self.head = head
        self.weight = head.weight if head else exact(torch.randn(CLASSES, WIDTH, device=device))
        self.forward = self.backbone
        if head:
            trainops.convert_sync_batchnorm(self.backbone)
        if head and dist.is_initialized():
            self.forward = nn.parallel.DistributedDataParallel(self.backbone)
        groups = [{"params": self.backbone.parameters()}, {"params": [self.weight]}]
        options = {"momentum": 0.9} if kind == "SGD" else {}
        self.optimizer = getattr(torch.optim, kind)(groups, 0.01, weight_decay=0.1, **options)
        self.schedule = torch.optim.lr_scheduler.PolynomialLR(self.optimizer, 10)

    def step(self, seed):
        data = torch.Generator().manual_seed(seed)
        x = torch.randn(8, 5, generator=data).to(self.weight)
        labels = torch.randint(CLASSES, (8,), generator=data).to(x.device)
        if self.head:
            rank, ranks = place()
            loss = self.head(self.forward(x[rank::ranks]), labels[rank::ranks])
        else:
            losses = row_losses("arcface", self.backbone(x), self.weight, labels)
            loss = reported("arcface", losses).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.backbone.parameters(), 5)
        self.optimizer.step(), self.optimizer.zero_grad(), self.schedule.step()
        return loss.item()

    def save(self, folder, ranks):
        folder.mkdir(exist_ok=True)
        for rank in range(ranks):
            rows, saved = list(class_range(CLASSES, rank, ranks)), self.optimizer.state_dict()
            head = OrderedDict(weight=self.weight.detach()[rows])
            head._metadata = {"": {"version": 2}}
            saved["state"][4] = {k: v[rows] if v.dim() else v for k, v in saved["state"][4].items()}
            content = {
                "epoch": 1,
                "global_step": 2,
                "state_dict_backbone": self.backbone.state_dict(),
                "state_dict_softmax_fc": head,
                "state_optimizer": saved,
                "state_lr_scheduler": self.schedule.state_dict(),
            }
            torch.save(content, folder / f"checkpoint_gpu_{rank}.pt")


def moved(kind, device, classes=CLASSES):
    options = {"margin": InsightFaceMargin(), "device": device, "dtype": torch.float64}
    return Run(kind, device, ShardedClassifier(WIDTH, classes, **options))


def resume(folder, kind, device, expected):
    run = moved(kind, device)
    parts = run.forward, run.head, run.optimizer, run.schedule
    assert trainops.load_insightface_checkpoint(folder / "3", *parts) == {
        "epoch": 1,
        "global_step": 2,
    }
    assert [run.step(seed) for seed in (2, 3, 4)] == pytest.approx(expected, rel=1e-9)

    run, (rank, ranks) = moved(kind, device), place()  # with the script's own lines
    content = torch.load(folder / str(ranks) / f"checkpoint_gpu_{rank}.pt")
    run.backbone.load_state_dict(content["state_dict_backbone"])
    run.head.load_state_dict(content["state_dict_softmax_fc"])
    run.optimizer.load_state_dict(content["state_optimizer"])
    run.schedule.load_state_dict(content["state_lr_scheduler"])
    assert [run.step(seed) for seed in (2, 3, 4)] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_a_resumed_run_goes_on_with_the_same_losses(ranks_on_device, device, tmp_path, kind, size):
    run = Run(kind, device)
    run.step(0), run.step(1)
    for ranks in size, 3:
        run.save(tmp_path / str(ranks), ranks)
    expected = [run.step(seed) for seed in (2, 3, 4)]
    run_on(ranks_on_device, size, resume, tmp_path, kind, device, expected)


def test_files_that_do_not_fit_change_nothing(tmp_path):
    run = moved("SGD", "cpu")
    before = [each.clone() for each in (run.weight, run.backbone[0].weight)]

    def refused(error, message, backbone=run.backbone, head=run.head, optimizer=run.optimizer):
        with pytest.raises(error, match=message):
            trainops.load_insightface_checkpoint(tmp_path, backbone, head, optimizer)
        assert_close([run.weight, run.backbone[0].weight], before)

    refused(FileNotFoundError, "save_all_states")
    source = Run("SGD", "cpu")
    source.step(0), source.save(tmp_path, 2)
    refused(ValueError, "another network", backbone=run.backbone[:1])
    refused(ValueError, r"\(23, 4\), but the head has \(9, 4\)", head=moved("SGD", "cpu", 9).head)
    parameters = [*run.backbone.parameters(), run.weight]
    refused(ValueError, "another kind", optimizer=torch.optim.AdamW(parameters))
    refused(ValueError, r"groups of \[4, 1\]", optimizer=torch.optim.SGD(parameters))
    last = tmp_path / "checkpoint_gpu_1.pt"
    content, data = torch.load(last), last.read_bytes()
    start = data.index(content["state_dict_softmax_fc"]["weight"].numpy().tobytes())
    last.write_bytes(data[:start] + bytes(8) + data[start + 8 :])
    refused(trainops.DamagedCheckpointError, "is damaged")
    torch.save(content | {"global_step": 1}, last)
    refused(trainops.DamagedCheckpointError, "different steps")
    torch.save(content | {"state_dict_softmax_fc": {"weight_activated": run.weight}}, last)
    refused(ValueError, "load_classes")
    last.unlink()
    refused(ValueError, "no rank's file is missing")
