import io
import itertools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity, profile

from tests.trainops.loss import reference
from tests.trainops.loss.reference import (
    exact,
    own_classes,
    own_rows,
    place,
    relative_error,
    run_on,
)
from trainops import ArcFace, CosFace, ShardedClassifier

KINDS = [{}, {"bias": True}, {"margin": CosFace(8.0, 0.3)}, {"margin": ArcFace(8.0, 0.5)}]
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def check_step(device, batches, classes, dtype=torch.float64, autocast=None, width=12, **options):
    """Compares the loss and every gradient with those of one process."""
    head = ShardedClassifier(width, classes, device=device, dtype=dtype, **options)
    whole = {name: exact(parameter) for name, parameter in head.gather().named_parameters()}
    features = torch.randn(sum(batches), width, device=device, dtype=dtype)
    target = torch.randint(classes, (sum(batches),), device=device)
    target[2::5] = head.ignore_index
    joined, own = exact(features), features[own_rows(batches)].clone().requires_grad_()
    logits = reference.head_logits(joined, **whole, margin=head.margin, target=target)
    names = ("ignore_index", "label_smoothing", "z_loss")
    expected = reference.cross_entropy(logits, target, **{n: getattr(head, n) for n in names})
    (3 * expected).backward()

    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = head(own, target[own_rows(batches)])
    (3 * loss).backward()
    tolerance = max(TOLERANCES[dtype], TOLERANCES[autocast or dtype])
    assert relative_error(loss, expected) < tolerance
    assert relative_error(own.grad, len(batches) * joined.grad[own_rows(batches)]) < tolerance
    for name, parameter in head.named_parameters():
        assert relative_error(parameter.grad, whole[name].grad[own_classes(classes)]) < tolerance


@pytest.mark.sanitize
@given(
    rows=st.integers(1, 20),
    classes=st.sampled_from([2, 9, 300, 1501]),
    width=st.sampled_from([3, 16, 130, 520]),
    kind=st.sampled_from(KINDS),
    max_workspace_bytes=st.sampled_from([None, 50_000, 500_000]),
    label_smoothing=st.sampled_from([0.0, 0.1]),
    z_loss=st.sampled_from([0.0, 0.01]),
    ignore_index=st.sampled_from([-100, 1]),
)
@pytest.mark.slow
def test_equals_torch(device, rows, classes, kind, **options):
    check_step(device, [rows], classes, **kind, **options)


def every_kind(device, batches, classes):
    for kind, workspace in itertools.product(KINDS, [None, 1500]):
        check_step(device, batches, classes, max_workspace_bytes=workspace, **kind)
    check_step(device, batches, classes, max_batch_size=8, label_smoothing=0.1, **KINDS[3])
    check_step(device, batches, classes, torch.float32, torch.bfloat16, **KINDS[1])


@pytest.mark.parametrize(
    ("batches", "classes"),
    [([4, 4], 5), ([2, 7], 41), ([5, 0, 3], 41), ([3, 1, 2], 2), ([0, 0], 5)],
    ids=["even", "uneven", "empty batch", "empty shard", "no rows"],
)
@pytest.mark.slow
def test_ranks_equal_one_process(ranks_on_device, device, batches, classes):
    ranks_on_device(len(batches)).run(every_kind, device, batches, classes)


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float16, None),
        pytest.param(torch.float32, torch.bfloat16, marks=pytest.mark.memcheck),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float16),
    ],
    ids=str,
)
@pytest.mark.slow
def test_low_precision(device, dtype, autocast):
    widths = [67, 64, 1096] if device == "cuda" else [67]  # each takes another path in the kernels
    for kind, workspace, width in itertools.product(KINDS, [None, 90_000], widths):
        check_step(
            device, [32], 1043, dtype, autocast, width, max_workspace_bytes=workspace, **kind
        )


def test_a_head_wide_enough_to_recompute_a_few_classes(device):
    check_step(device, [16], 20_000, torch.float32, width=8)


def test_arcface_past_the_turning_angle(device):
    check_step(device, [64], 5, width=3, margin=ArcFace(4.0, 1.2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_arcface_is_finite_at_cosine_one_and_minus_one(device, dtype):
    head = ShardedClassifier(4, 4, margin=ArcFace(2.0), device=device, dtype=dtype)
    head.weight.data.copy_(torch.eye(4) * torch.tensor([1, 3, 1, 0]))  # the last has no direction
    features = torch.stack([head.weight[0], -head.weight[1]]).detach().requires_grad_()
    target = torch.tensor([0, 1], device=device)
    loss = head(features, target)
    loss.backward()
    logits = reference.head_logits(
        features.double(), head.weight.double(), None, head.margin, target
    )
    assert relative_error(loss, reference.cross_entropy(logits, target)) < 1e-5
    assert features.grad.isfinite().all() and head.weight.grad.isfinite().all()


def test_frozen_parts_leading_dimensions_and_a_second_backward(device):
    head = ShardedClassifier(4, 9, device=device)
    features, target = torch.randn(2, 3, 4, device=device), torch.randint(9, (2, 3), device=device)
    inputs = exact(features), exact(head.weight)
    expected = reference.cross_entropy(reference.head_logits(*inputs), target)
    for trained, gradient in zip(
        (features, head.weight), torch.autograd.grad(expected, inputs), strict=True
    ):
        features.requires_grad_(trained is features)
        head.requires_grad_(trained is not features)
        loss = head(features, target)
        loss.backward(retain_graph=True)
        loss.backward()
        assert relative_error(trained.grad, 2 * gradient) < 1e-5


@pytest.mark.slow
def test_runs_inside_a_compiled_model_and_in_inference_mode():
    head = ShardedClassifier(4, 9, margin=ArcFace())
    features, target = torch.randn(3, 4), torch.arange(3)
    logits = reference.head_logits(
        features.double(), head.weight.double(), None, head.margin, target
    )
    loss = torch.compile(lambda x: 2 * head(x + 0, target), backend="aot_eager")(features)
    loss.backward()
    with torch.inference_mode():
        assert 2 * head(features, target) == loss
    assert relative_error(loss, 2 * reference.cross_entropy(logits, target)) < 1e-5


def initial_parameters(device):
    torch.manual_seed(1)
    head = ShardedClassifier(2048, 5000, bias=True, device=device)  # three blocks of seeds
    whole = head.gather("cpu")
    assert torch.equal(whole.weight[own_classes(5000)], head.weight.cpu())
    assert len(whole.weight[:, :4].unique(dim=0)) == 5000
    assert whole.weight.std().item() == pytest.approx((3 * 2048) ** -0.5, rel=0.01)
    return whole.weight[:, ::512].tolist(), whole.bias.tolist(), torch.rand(1).item()


@pytest.mark.slow
def test_initial_weights_do_not_depend_on_the_ranks(ranks_on_device, device):
    alone = initial_parameters(device)
    for size in (2, 3):
        assert all(got == alone for got in ranks_on_device(size).run(initial_parameters, device))


def top_classes(device, batches, classes):
    for kind, workspace, k in itertools.product(KINDS[1:3], [None, 1500], {1, min(classes, 20)}):
        head = ShardedClassifier(
            6, classes, max_workspace_bytes=workspace, device=device, dtype=torch.float64, **kind
        )
        features = torch.randn(sum(batches), 6, device=device).double()[own_rows(batches)]
        whole = head.gather()
        logits = reference.head_logits(features, *whole.parameters(), margin=head.margin)
        torch.testing.assert_close(head.topk(features, k), tuple(logits.topk(k)))
        torch.testing.assert_close(whole(features), logits)


@pytest.mark.slow
@pytest.mark.parametrize(("batches", "classes"), [([5], 41), ([2, 7], 41), ([3, 0, 2], 2)])
def test_topk_and_gather_equal_the_whole_classifier(ranks_on_device, device, batches, classes):
    run_on(ranks_on_device, len(batches), top_classes, device, batches, classes)


@pytest.mark.parametrize("kind", KINDS[1:3], ids=["linear", "cosine"])
@pytest.mark.slow
def test_the_gathered_module_exports_to_onnx(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    head, features = ShardedClassifier(6, 11, **kind), torch.randn(3, 6)
    torch.onnx.export(head.gather(), (features,), tmp_path / "head.onnx", input_names=["x"])
    session = onnxruntime.InferenceSession(
        tmp_path / "head.onnx", providers=["CPUExecutionProvider"]
    )
    (logits,) = session.run(None, {"x": features.numpy()})
    expected = reference.head_logits(
        features.double(), *map(exact, head.parameters()), margin=head.margin
    )
    assert relative_error(torch.tensor(logits), expected) < 1e-5


def check_workspace(device, kind, autocast=None):
    workspace = 2**20
    head = ShardedClassifier(16, 20_000, max_workspace_bytes=workspace, device=device, **kind)
    features = torch.randn(256, 16, device=device, requires_grad=True)  # 20 MiB of logits
    target = torch.randint(20_000, (256,), device=device)

    def step():
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = head(features, target)
        torch.autograd.grad(loss, (features, head.weight))

    if device == "cuda":
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        assert torch.cuda.max_memory_allocated() - before < head.weight.nbytes + 1.2 * workspace
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
        assert 0 < max(e.self_cpu_memory_usage for e in profiler.events()) <= head.weight.nbytes


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3]], ids=["linear", "arcface"])
@pytest.mark.slow
def test_the_workspace_bounds_the_memory(device, kind):
    check_workspace(device, kind)


def captured():
    batches, group = [3, 5][: place()[1]], dist.group.WORLD
    head = ShardedClassifier(
        8, 300, margin=ArcFace(), max_batch_size=5, process_group=group, device="cuda"
    )
    features, target = torch.randn(sum(batches), 8).cuda(), torch.arange(sum(batches)).cuda()

    def step():
        loss = head(features[own_rows(batches)], target[own_rows(batches)])
        return torch.autograd.grad(loss, head.weight)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        gradient = step()
    whole = exact(head.gather().weight)
    logits = reference.head_logits(features.normal_().double(), whole, None, head.margin, target)
    reference.cross_entropy(logits, target).backward()
    graph.replay()
    assert relative_error(gradient, whole.grad[own_classes(300)]) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_with_max_batch_size_a_step_replays_in_a_graph(ranks, size):
    ranks(size, "nccl").run(captured)


def one_bad_label():
    for options in ({}, {"sample_rate": 0.5}, KINDS[3]):
        with pytest.raises(IndexError, match="label 4 is outside"):
            ShardedClassifier(3, 4, **options)(torch.ones(1, 3), torch.tensor([4 * place()[0]]))


def test_one_ranks_bad_label_is_an_error_on_every_rank(ranks):
    ranks(2).run(one_bad_label)


def used_after_pickling(pickled):
    head = torch.load(io.BytesIO(pickled), weights_only=False)
    with pytest.raises(RuntimeError, match="Create it after init_process_group"):
        head(torch.ones(1, 3), torch.tensor([0]))


def test_a_head_made_for_other_ranks_is_refused(ranks):
    torch.save(ShardedClassifier(3, 4), buffer := io.BytesIO())
    ranks(2).run(used_after_pickling, buffer.getvalue())


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: ShardedClassifier(0, 4), ValueError, "in_features"),
        (lambda: ShardedClassifier(3, 0), ValueError, "num_classes"),
        (lambda: ShardedClassifier(3, 4, margin=0.5), TypeError, "ArcFace"),
        (lambda: ShardedClassifier(3, 4, bias=True, margin=ArcFace()), ValueError, "no bias"),
        (lambda: ShardedClassifier(3, 4, sample_rate=0), ValueError, "sample_rate"),
        (lambda: ShardedClassifier(3, 4, sparse_grad=True), ValueError, "sample_rate below 1"),
        (lambda: ArcFace(0.5, 64), ValueError, "margin must be"),
        (lambda: ShardedClassifier(3, 4).topk(torch.ones(1, 3), 5), ValueError, "k must be"),
        (lambda: call(features=torch.ones(2, 5)), ValueError, r"\(\.\.\., 3\)"),
        (lambda: call(features=torch.ones(2, 3).half()), TypeError, "autocast"),
        (lambda: call(max_batch_size=1), ValueError, "exceeds max_batch_size"),
        (lambda: call(max_workspace_bytes=4), ValueError, "a single class takes 8 bytes"),
    ],
)
def test_bad_arguments_are_refused_by_name(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def call(features=None, **options):
    features = torch.ones(2, 3) if features is None else features
    return ShardedClassifier(3, 4, **options)(features, torch.tensor([0, 1]))


def test_a_head_on_the_meta_device_initialises_later():
    head = ShardedClassifier(3, 4, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    head.reset_parameters()
    torch.manual_seed(1)
    assert torch.equal(head.weight, ShardedClassifier(3, 4).weight)
    assert type(head.gather()) is nn.Linear
