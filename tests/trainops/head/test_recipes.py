"""Each recipe against its published formula in float64."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import trainops
from tests.trainops.loss import reference
from tests.trainops.loss.reference import exact, own_classes, own_rows, relative_error, run_on
from tests.trainops.replay.stand_in import replaying_on_the_cpu
from trainops import AdaFace, ArcFace, CombinedMargin, CosFace, ShardedClassifier

WIDTH, CLASSES = 6, 61
WEIGHTS = torch.linspace(0.2, 3, CLASSES, dtype=torch.float64)
SMOOTH = {"label_smoothing": 0.1, "z_loss": 0.01}
# The head's options, the labels a row, and the margin's factor.
RECIPES = {
    "mixup": ({"bias": True, **SMOOTH}, 2, None),
    "mixup, arcface": ({"margin": ArcFace(30.0), "reduction": "sum"}, 3, "scheduled"),
    "combined": ({"margin": CombinedMargin(8.0, 1.35, 0.3, 0.2)}, None, "each"),
    "sub-centres": ({"margin": ArcFace(8.0), "sub_centres": 3}, None, 0.5),
    "adaface": ({"margin": AdaFace(8.0, momentum=0.9, concentration=9.0)}, None, None),
    "class weights": ({"class_weight": WEIGHTS, "ignore_index": 3, **SMOOTH}, None, None),
    "none": ({"margin": CosFace(8.0), "reduction": "none"}, None, "each"),
    "soft cap": ({"bias": True, "soft_cap": 0.7}, None, None),
    "all, linear": (
        {"soft_cap": 2.0, "class_weight": WEIGHTS, "ignore_index": 3, **SMOOTH},
        2,
        None,
    ),
    "all, angles": (
        {"margin": AdaFace(8.0), "sub_centres": 2, "class_weight": WEIGHTS, "reduction": "none"}
        | SMOOTH,
        2,
        "each",
    ),
}


def penalised(margin, cosine, factor, quality):
    angle = cosine.acos()
    if isinstance(margin, CombinedMargin):
        m1 = 1 + (margin.m1 - 1) * factor
        return (m1 * angle + margin.m2 * factor).cos() - margin.m3 * factor
    m = margin.margin * factor * torch.ones_like(cosine)
    if isinstance(margin, AdaFace):
        return (angle - m * quality).clamp(1e-3, math.pi - 1e-3).cos() - (m * quality + m)
    if isinstance(margin, ArcFace):
        return torch.where(angle + m < math.pi, (angle + m).cos(), cosine - m * m.sin())
    return cosine - m


def formula(head, features, whole, labels, weights, factor, drawn):
    """The loss, the accuracy and AdaFace's running norm. `labels` are (rows, k)."""
    margin, counted, quality, running = head.margin, labels != head.ignore_index, None, None
    if margin is None:
        plain = F.linear(features, *whole)
        plain = plain if head.soft_cap is None else head.soft_cap * (plain / head.soft_cap).tanh()
    else:
        centres = F.normalize(whole[0].view(CLASSES, -1, WIDTH), dim=2)
        plain = margin.scale * torch.einsum("rd,ckd->rck", F.normalize(features), centres).amax(2)
    if isinstance(margin, AdaFace):
        norms = features.detach().norm(dim=1)
        batch = torch.stack([norms[counted.any(1)].mean(), norms[counted.any(1)].std()])
        running = margin.momentum * batch + (1 - margin.momentum) * batch.new_tensor([20, 100])
        quality = (margin.concentration * (norms - running[0]) / (running[1] + 1e-3)).clamp(-1, 1)
    plain, places = plain[:, drawn], (drawn.cumsum(0) - 1)[labels * counted].where(counted, -100)
    class_weight = None if head.class_weight is None else head.class_weight[drawn].double()
    options = {"label_smoothing": head.label_smoothing, "z_loss": head.z_loss}
    losses = 0
    for place, weight in zip(places.T, weights.T, strict=True):
        logits, is_own = plain, F.one_hot(place.clamp(min=0), plain.shape[1]).bool()
        if margin is not None:
            own = penalised(margin, plain[is_own] / margin.scale, factor, quality)
            logits = (margin.scale * own[:, None]).where(is_own, plain)
        each = reference.cross_entropy(
            logits, place, weight=class_weight, reduction="none", **options
        )
        losses = losses + weight * each
    accuracy = (weights * (plain.argmax(1, True) == places)).sum() / (weights * counted).sum()
    if head.reduction == "none":
        return losses, accuracy, running
    by_weight = class_weight is not None and labels.shape[1] == 1
    divisor = class_weight[places[counted]].sum() if by_weight else counted.any(1).sum()
    return losses.sum() / (divisor if head.reduction == "mean" else 1), accuracy, running


def check(device, batches, name, dtype=torch.float64, autocast=None, backend=None, **more):
    options, k, factor = RECIPES[name]
    torch.manual_seed(len(name))
    head = ShardedClassifier(WIDTH, CLASSES, device=device, dtype=dtype, **options, **more)
    gathered, rows, mine = head.gather(), sum(batches), own_rows(batches)
    whole = [exact(parameter) for parameter in gathered.parameters()]
    features = exact(torch.randn(rows, WIDTH, device=device, dtype=dtype))
    labels = torch.randint(CLASSES, (rows, k or 1), device=device)
    labels[::2, 0] = gathered(features.to(dtype)).argmax(1)[::2]
    labels[0], labels[1], labels[2, -1] = labels[0, 0].item(), head.ignore_index, head.ignore_index
    weights = (
        torch.rand(labels.shape, device=device).double() if k else torch.ones_like(labels).double()
    )
    factors = {"each": torch.rand(rows).double(), "scheduled": torch.tensor(0.25).double()}
    factor = factors[factor].to(device) if factor in factors else factor
    upstream = torch.rand(rows, device=device).double()

    own = features[mine].detach().to(dtype).requires_grad_()
    target = (labels[mine], weights[mine]) if k else (labels[mine, 0],)
    own_factor = factor[mine] if getattr(factor, "ndim", 0) else factor
    call = torch.compile(head, backend=backend, fullgraph=True) if backend else head
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss, accuracy = call(own, *target, margin_factor=own_factor, return_accuracy=True)
    (loss @ upstream[mine].to(loss) if loss.dim() else 3 * loss).backward()

    drawn = torch.ones(CLASSES, device=device)
    if head.sample_rate < 1:
        drawn.zero_()[own_classes(CLASSES)] = head.weight.grad.to_dense().any(1).float()
        if dist.is_initialized():
            dist.all_reduce(drawn)
        assert drawn.sum() < CLASSES
    results = formula(
        head, features, whole, labels, weights, 1 if factor is None else factor, drawn > 0
    )
    expected = results[0]
    (expected @ upstream / len(batches) if loss.dim() else 3 * expected).backward()
    tolerance = 3e-2 if autocast else 1e-10 if dtype == torch.float64 else 1e-4
    assert relative_error(loss, expected[mine] if loss.dim() else expected) < tolerance, name
    assert relative_error(own.grad, len(batches) * features.grad[mine]) < tolerance, name
    for parameter, full in zip(head.parameters(), whole, strict=True):
        got = parameter.grad.to_dense()
        assert relative_error(got, full.grad[own_classes(CLASSES)]) < tolerance, name
    if not autocast:
        assert results[1] > 0 and relative_error(accuracy, results[1]) < tolerance, name
    if results[2] is not None:
        assert relative_error(head.running_norm, results[2]) < tolerance


def every_recipe(device, batches):
    ways = [
        {},
        {"max_workspace_bytes": 6000, "max_batch_size": 9},
        {"sample_rate": 0.4, "max_workspace_bytes": 6000},
        {"sample_rate": 0.4, "sparse_grad": True},
    ]
    for name, way in itertools.product(RECIPES, ways):
        check(device, batches, name, **way)


@pytest.mark.parametrize("batches", [[9], [2, 7], [5, 0, 3]], ids=str)
@pytest.mark.slow
def test_equals_the_formula(ranks_on_device, device, batches):
    run_on(ranks_on_device, len(batches), every_recipe, device, batches)


@pytest.mark.slow
def test_low_precision(device):
    for name in RECIPES:
        check(device, [9], name, torch.float32)
        check(device, [9], name, torch.float32, torch.float16)


def compiled(device, batches, backend, names):
    for name, way in names:
        torch.compiler.reset()
        check(device, batches, name, backend=backend, **way)


@pytest.mark.slow
def test_compiles_as_one_graph(ranks_on_device, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled(device, [9], backend, [("all, linear", {})])
    sampled = {"max_batch_size": 7, "sample_rate": 0.95, "max_workspace_bytes": 6000}
    ranks_on_device(2).run(compiled, device, [2, 7], "aot_eager", [("all, angles", sampled)])


def compiled_without_a_limit():
    torch.compiler.reset()
    head, rows = ShardedClassifier(4, 9), 2 + dist.get_rank()
    batch = torch.randn(rows, 4), torch.arange(rows)
    assert torch.compile(head, backend="eager")(*batch) == head(*batch)
    torch.compiler.reset()
    with pytest.raises(Exception, match="needs a max_batch_size"):
        torch.compile(head, backend="eager", fullgraph=True)(*batch)
    head = ShardedClassifier(4, 8, max_batch_size=3)
    wrapped = torch.nn.parallel.DistributedDataParallel(head)
    with pytest.raises(Exception, match="exclude_from_ddp"):
        torch.compile(wrapped, backend="eager")(*batch)


@pytest.mark.slow
def test_what_cannot_compile_runs_between_graphs_or_says_why(ranks):
    ranks(2).run(compiled_without_a_limit)


def test_with_max_batch_size_sampling_makes_room_for_the_batch(device):
    head = ShardedClassifier(3, 20, sample_rate=0.1, max_batch_size=6, device=device)
    head(torch.randn(6, 3, device=device), torch.arange(6, device=device) % 3).backward()
    assert head.weight.grad[:3].all() and head.weight.grad.any(1).sum() == 6


def test_adafaces_norms_survive_overflow_evaluation_and_half_types():
    head, target = ShardedClassifier(4, 5, margin=AdaFace()).bfloat16(), torch.arange(2)
    features = torch.ones(2, 4).bfloat16()
    head(features, target)
    after_one = torch.tensor([0.99 * 20 + 0.01 * 2, 99])
    head(features * torch.inf, target)
    head(features[:1], target[:1])
    head.eval()(features, target)
    assert_close(head.state_dict()["running_norm"], after_one)


def test_topk_and_gather_know_sub_centres_and_the_cap(device):
    features = torch.randn(5, 4, device=device)
    for options in {"margin": ArcFace(2.0), "sub_centres": 3}, {"soft_cap": 0.5}:
        head = ShardedClassifier(4, 9, device=device, **options)
        if head.margin:
            centres = head.weight.view(9, 3, 4)
            logits = 2 * F.cosine_similarity(features[:, None, None], centres, dim=3).amax(2)
        else:
            logits = 0.5 * (2 * features @ head.weight.T).tanh()
        assert_close(head.gather()(features), logits)
        assert_close(head.topk(features, 3), tuple(logits.topk(3)))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"sub_centres": 2}, {}, "need a margin"),
        ({"soft_cap": 1.0, "margin": ArcFace()}, {}, "Leave out soft_cap"),
        ({"class_weight": torch.ones(3)}, {}, "cover all 4 classes"),
        ({}, {"margin_factor": 0.5}, "needs a head with a margin"),
        ({"margin": ArcFace()}, {"margin_factor": torch.ones(3)}, "one for each"),
        ({}, {"target_weight": torch.ones(2, 2)}, "must both have shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        ShardedClassifier(3, 4, **options)(torch.ones(2, 3), torch.arange(2), **arguments)


@replaying_on_the_cpu()
def captured_recipe(device):
    options = RECIPES["all, angles"][0] | {"max_batch_size": 4, "sample_rate": 0.1}
    first = ShardedClassifier(WIDTH, CLASSES, device=device, dtype=torch.float64, **options)
    results = []
    for is_captured in False, True:
        torch.manual_seed(dist.get_rank())
        head, factor = copy.deepcopy(first), torch.zeros((), device=device)
        optimizer = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)

        def step(features, labels, weights, head=head, factor=factor, optimizer=optimizer):
            optimizer.zero_grad()
            loss, right = head(
                features, labels, weights, margin_factor=factor, return_accuracy=True
            )
            loss.mean().backward()
            trainops.clip_grad_norm_(head, 1.0)
            optimizer.step()
            return loss.detach(), right

        run = trainops.capture_step(step, head, optimizer, strict=True) if is_captured else step
        outputs = []
        for index in range(30):
            factor.fill_(index / 30)
            batch = torch.randn(4, WIDTH).double(), torch.randint(CLASSES, (4, 2)), torch.rand(4, 2)
            outputs.append(run(*(part.to(device) for part in batch)))
        results.append((outputs, head.weight, head.running_norm))
    assert run.stats.replays > 10
    assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_a_captured_step_follows_the_margins_schedule(ranks_on_device, device):
    ranks_on_device(2).run(captured_recipe, device)
