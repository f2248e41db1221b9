import copy
import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from trainops import ShardedCrossEntropyLoss, class_range, sharded_cross_entropy

from . import reference
from .reference import assert_rounded, exact, own_classes, place, run_on

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def check(logits, target, own=None, *, inplace_backward=False, view=torch.clone, **options):
    """Compares this rank's loss and gradient with torch's on the whole logits."""
    classes = logits.shape[-1]
    whole = exact(logits)
    expected = reference.cross_entropy(whole, target, **options)
    upstream = torch.rand_like(expected).float().double() + 0.5
    expected.backward(upstream)

    start, own = (None, own_classes(classes)) if own is None else (own.start, own)
    shard = view(logits[..., own]).requires_grad_()
    loss = sharded_cross_entropy(
        shard, target, classes, class_start=start, inplace_backward=inplace_backward, **options
    )
    (gradient,) = torch.autograd.grad(loss, shard, upstream.to(loss.dtype))
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert gradient.dtype == logits.dtype
    assert_rounded(loss, expected, scale=1 + expected.sum().item() / max(1, expected.numel()))
    assert_rounded(gradient, whole.grad[..., own], scale=2 / max(1, target.numel()) ** 0.5)
    return loss.tolist()


def problem(device, shape, dtype=torch.float32):
    logits = (3 * torch.randn(shape, device=device)).to(dtype)
    return logits, torch.randint(shape[-1], shape[:-1], device=device)


@given(st.integers(1, 10**7), st.integers(1, 70))
def test_class_ranges_tile_the_classes_with_the_remainder_first(classes, size):
    ranges = [class_range(classes, rank, size) for rank in range(size)]
    assert [r.start for r in ranges] + [classes] == [0] + [r.stop for r in ranges]
    assert [len(r) for r in ranges] == [classes // size + (i < classes % size) for i in range(size)]


@pytest.mark.sanitize
@given(
    leading=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    # Around a vector, a warp's step and the parts into which the kernels split a row.
    classes=st.sampled_from([1, 2, 7, 8, 9, 255, 1024, 1031, 4096, 4099, 20_001]),
    dtype=st.sampled_from(DTYPES),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    z_loss=st.sampled_from([0.0, 1e-2]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 0]),
    weighted=st.booleans(),
    inplace_backward=st.booleans(),
)
@pytest.mark.slow
def test_equals_torch(device, leading, classes, dtype, weighted, **options):
    logits, target = problem(device, (*leading, classes), dtype)
    target[torch.rand(leading, device=device) < 0.2] = options["ignore_index"]
    weight = torch.rand(classes, device=device) + 0.5 if weighted else None
    check(logits, target, weight=weight, **options)


def every_option(device, classes, split=None):
    own = None if split is None else slice(*split[place()[0]])
    losses = []
    for dtype, smoothing, reduction in zip(
        DTYPES, [0.0, 0.1, 0.2, 0.1], ["mean", "sum", "none", "mean"], strict=True
    ):
        logits, target = problem(device, (2, 6, classes), dtype)
        target[0, 0] = -100
        for weight in (None, torch.rand(classes, device=device) + 0.5):
            options = {"label_smoothing": smoothing, "z_loss": smoothing / 10, "weight": weight}
            losses.append(check(logits, target, own, reduction=reduction, **options))
    return losses


@pytest.mark.parametrize(
    ("size", "classes", "split"),
    [
        (2, 5, None),
        (3, 2, None),  # an empty shard
        (3, 10_007, None),
        (3, 20, [(13, 20), (0, 13), (4, 4)]),  # out of order
    ],
)
@pytest.mark.slow
def test_ranks_equal_torch_and_agree_to_the_bit(ranks_on_device, device, size, classes, split):
    first, *others = ranks_on_device(size).run(every_option, device, classes, split)
    assert all(other == first for other in others)


def both_sides_of_the_border(device, smoothing):
    logits, target = torch.randn(5, 5).to(device), torch.arange(5, device=device)
    loss = check(logits, target, label_smoothing=smoothing)
    assert loss == pytest.approx(F.cross_entropy(logits, target, label_smoothing=smoothing).item())


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("size", [1, 2])
def test_labels_on_both_sides_of_the_border(ranks_on_device, device, size, smoothing):
    run_on(ranks_on_device, size, both_sides_of_the_border, device, smoothing)


def padded(before, after):
    return lambda x: F.pad(x, (before, after), value=torch.nan)[:, before : before + x.shape[1]]


@pytest.mark.slow
@pytest.mark.sanitize
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        padded(1, 0),
        padded(0, 3),
        padded(5, 6),
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: x[:1].clone().expand_as(x),
    ],
    ids=["shifted", "padded", "both", "transposed", "strided", "expanded"],
)
def test_any_layout(device, view, inplace):
    for dtype, classes in itertools.product(DTYPES[1:], [3, 5003]):
        logits, target = problem(device, (9, classes), dtype)
        check(view(logits).clone(), target, view=view, inplace_backward=inplace)


@pytest.mark.sanitize
def test_a_label_in_any_column(device):
    logits = torch.randn(1100, 1100, device=device).bfloat16()
    check(logits, torch.arange(1100, device=device), label_smoothing=0.1, reduction="none")


def test_a_single_row_without_a_batch_dimension(device):
    logits, target = problem(device, (6,))
    torch.testing.assert_close(
        sharded_cross_entropy(logits, target, 6, reduction="none"), F.cross_entropy(logits, target)
    )


def test_int32_labels_are_accepted(device):
    logits, target = problem(device, (4, 6))
    check(logits, target.int())


def far_below_the_top(device):
    logits = torch.tensor([[200.0, -300.0, -300.0, 0.0]], device=device)
    assert check(logits, torch.tensor([3], device=device)) == 200


def masked(device):
    logits, target = problem(device, (4, 6))
    logits[:2, 3:], target[:2] = -torch.inf, 1  # a whole shard
    logits[2, 0], target[2] = -torch.inf, 4
    logits[3, :5], target[3] = torch.finfo(torch.float32).min, 5
    check(logits, target, z_loss=0.01)


def far_from_zero(device):
    logits, target = problem(device, (4, 6))
    check(logits + 1e4, target)
    check(logits - 1e4, target)


def nothing_counted(device):
    for rows, reduction in itertools.product([0, 3], ["mean", "sum"]):
        logits = torch.full((rows, 6), torch.nan, device=device)[:, own_classes(6)].requires_grad_()
        target = torch.full((rows,), -100, device=device)
        loss = sharded_cross_entropy(logits, target, 6, label_smoothing=0.1, reduction=reduction)
        loss.backward()
        assert loss == 0 and (logits.grad == 0).all()


def overflowed(device):
    for value, column in itertools.product([torch.inf, torch.nan], [0, 1]):
        logits = torch.zeros(1, 6, device=device)
        logits[0, column] = value
        shard = logits[:, own_classes(6)].requires_grad_()
        loss = sharded_cross_entropy(shard, torch.tensor([0], device=device), 6)
        loss.backward()
        assert not loss.isfinite() and not shard.grad.isfinite().any()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "case", [far_below_the_top, masked, far_from_zero, nothing_counted, overflowed]
)
def test_extreme_logits(ranks_on_device, device, size, case):
    run_on(ranks_on_device, size, case, device)


def test_a_confident_row_keeps_its_small_loss_and_gradient(device):
    logits = torch.tensor([[30.0, 0.0]], device=device, requires_grad=True)
    loss = sharded_cross_entropy(logits, torch.tensor([0], device=device), 2)
    loss.backward()
    for value in (loss, -logits.grad[0, 0]):
        assert value.item() == pytest.approx(9.357623e-14, rel=1e-5, abs=0)


def test_scaled_fp16_gradients_do_not_underflow(device):
    logits = (0.1 * torch.randn(1024, 50_000 if device == "cuda" else 2000, device=device)).half()
    target = torch.zeros(1024, dtype=torch.int64, device=device)
    whole = exact(logits)
    (F.cross_entropy(whole, target) * 2**15).backward()
    (sharded_cross_entropy(logits.requires_grad_(), target, logits.shape[1]) * 2**15).backward()
    torch.testing.assert_close(logits.grad.double(), whole.grad, rtol=1e-3, atol=0)


def test_inplace_backward_reuses_the_logits(device):
    logits, target = problem(device, (2, 4, 6))
    loss = sharded_cross_entropy(logits.requires_grad_(), target, 6, inplace_backward=True)
    assert torch.autograd.grad(loss, logits)[0].data_ptr() == logits.data_ptr()


def test_inplace_backward_fails_loudly_where_the_logits_are_still_needed(device):
    inputs, target = problem(device, (4, 6))
    loss = sharded_cross_entropy(inputs.requires_grad_().tanh(), target, 6, inplace_backward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_autograd_offers_around_the_loss(device):
    logits, target = problem(device, (4, 6))
    whole = exact(logits)
    F.cross_entropy(whole, target).backward()

    def loss(x):
        return sharded_cross_entropy(x + 0, target, 6)

    assert not loss(logits).requires_grad
    logits.requires_grad_()
    with torch.inference_mode():
        assert not loss(logits).requires_grad
    twice = loss(logits)
    twice.backward(retain_graph=True)
    twice.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        twice.backward()
    checkpoint(loss, logits, use_reentrant=False).backward()
    assert_rounded(logits.grad, 3 * whole.grad)
    with pytest.raises(RuntimeError, match=r"double backward|does not require grad"):
        torch.autograd.grad(loss(logits), logits, create_graph=True)[0].sum().backward()


def test_autocast_changes_nothing(device):
    logits, target = problem(device, (4, 6), torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        check(logits, target, label_smoothing=0.1, weight=torch.rand(6, device=device) + 0.5)


def test_no_wide_copy_of_the_logits_on_the_cpu():
    logits, target = problem("cpu", (256, 65_536), torch.bfloat16)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        sharded_cross_entropy(
            logits.requires_grad_(), target, 65_536, inplace_backward=True
        ).backward()
    assert 0 < max(e.self_cpu_memory_usage for e in profiler.events()) <= logits.nbytes / 4


def count_collectives(device):
    logits, target = problem(device, (4, 6))
    count = dist.group.WORLD._get_sequence_number_for_group
    start = count()
    loss = sharded_cross_entropy(logits[:, own_classes(6)].requires_grad_(), target, 6)
    after_forward = count()
    loss.backward()
    return after_forward - start, count() - after_forward


def test_one_collective_in_forward_and_none_in_backward(ranks_on_device, device):
    assert ranks_on_device(2).run(count_collectives, device) == [(1, 0)] * 2


def compiled(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    weight = torch.rand(7, device=device) + 0.5
    options = {"weight": weight, "label_smoothing": 0.1, "z_loss": 0.01}
    group = dist.group.WORLD if dist.is_initialized() else None
    criterion = ShardedCrossEntropyLoss(7, process_group=group, inplace_backward=True, **options)
    function = torch.compile(lambda x, y: criterion(2 * x, y), fullgraph=True, backend=backend)
    for rows in (4, 6):  # the second makes the batch dynamic
        logits, target = problem(device, (rows, 3, 7))
        whole, shard = exact(logits), logits[..., own_classes(7)].clone().requires_grad_()
        expected, loss = (
            reference.cross_entropy(2 * whole, target, **options),
            function(shard, target),
        )
        (expected + loss).backward()
        assert_rounded(loss, expected)
        assert_rounded(shard.grad, whole.grad[..., own_classes(7)], scale=1)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_compiles_as_one_graph(ranks_on_device, device, size):
    run_on(ranks_on_device, size, compiled, device)


def captured():
    logits, target = problem("cuda", (8, 5000))
    shard = logits[:, own_classes(5000)].clone().requires_grad_()

    def step():
        loss = sharded_cross_entropy(shard, target, 5000, process_group=dist.group.WORLD)
        return loss.detach(), *torch.autograd.grad(loss, shard)

    step()
    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss, gradient = step()
    for _ in range(3):
        whole = exact(logits.normal_())
        shard.data.copy_(logits[:, own_classes(5000)])
        expected = F.cross_entropy(whole, target.random_(5000))
        expected.backward()
        graph.replay()
        assert_rounded(loss, expected)
        assert_rounded(gradient, whole.grad[:, own_classes(5000)], scale=1)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_never_waits_for_the_gpu_and_replays_in_a_graph(ranks, size):
    ranks(size, "nccl").run(captured)


@pytest.mark.gpu
def test_over_two_billion_logits_with_a_label_in_the_last_cell():
    rows, classes = 42_731, 50_257
    logits = torch.randn(rows, classes, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(classes, (rows,), device="cuda")
    target[-1] = classes - 1
    blocks = [slice(i, i + 2048) for i in range(0, rows, 2048)]
    expected = [F.cross_entropy(logits[b].double(), target[b], reduction="none") for b in blocks]
    last = exact(logits[-3:])
    F.cross_entropy(last, target[-3:], reduction="sum").backward()

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    losses = sharded_cross_entropy(
        logits.requires_grad_(), target, classes, reduction="none", inplace_backward=True
    )
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2**20
    assert_rounded(losses, torch.cat(expected))
    assert_rounded(gradient[-3:], last.grad, scale=0)


def bad_label(label):
    with pytest.raises(IndexError, match=rf"label {label} is outside \[0, 4\)"):
        sharded_cross_entropy(torch.zeros(2, 2), torch.tensor([0, label]), 4)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_is_an_error_on_every_rank(ranks, label):
    ranks(2).run(bad_label, label)


def inconsistent_shards():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="no shard or to several"):  # both claim classes 0 and 1
        sharded_cross_entropy(torch.zeros(1, 2), torch.tensor([1]), 4, class_start=0)
    with pytest.raises(ValueError, match="same target"):
        sharded_cross_entropy(torch.zeros(1, 2), torch.tensor([2 * rank]), 4)


def test_overlapping_shards_and_differing_targets_are_errors_on_every_rank(ranks):
    ranks(2).run(inconsistent_shards)


@pytest.mark.gpu
@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_trips_a_device_assertion(label):
    program = (
        "import torch; from trainops import sharded_cross_entropy as loss;"
        f"print(loss(torch.zeros(1, 4).cuda(), torch.tensor([{label}]).cuda(), 4))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != os.EX_OK
    assert "a label is outside [0, num_classes)" in result.stdout + result.stderr


@pytest.mark.gpu
def test_without_a_compiler_the_gpu_runs_plain_torch(tmp_path):
    program = f"from {__name__} import every_option; every_option('cuda', 300)"
    settings = {"CUDA_HOME": tmp_path, "TRAINOPS_CACHE_DIR": tmp_path, "TRAINOPS_REQUIRE_CUDA": "0"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == os.EX_OK, result.stderr
    assert result.stderr.count("runs cross_entropy in plain torch") == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(3)}, TypeError, "integer class indices, not torch.float32"),
        ({"target": torch.zeros(2).long()}, ValueError, r"need \(3,\)"),
        ({"target": torch.zeros(3, device="meta").long()}, ValueError, "target is on meta"),
        ({"logits": torch.zeros(3, 4).long()}, TypeError, "logits must be a float"),
        ({"num_classes": 5}, ValueError, "holds 5 of the 5 classes.* is 4"),
        ({"num_classes": 5, "class_start": 0}, ValueError, "Pass the process_group"),
        ({"class_start": 1}, ValueError, "do not fit"),
        ({"weight": torch.ones(2)}, ValueError, "cover all 4 classes"),
        ({"weight": torch.ones(4, requires_grad=True)}, ValueError, "no gradient for weight"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"z_loss": -1.0}, ValueError, "z_loss"),
        ({"reduction": "avg"}, ValueError, "'avg'"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    good = {"logits": torch.zeros(3, 4), "target": torch.zeros(3).long(), "num_classes": 4}
    with pytest.raises(error, match=message):
        sharded_cross_entropy(**good | change)


def in_a_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        logits, target = problem("cpu", (4, 6))
        criterion = copy.deepcopy(ShardedCrossEntropyLoss(6, process_group=group))
        loss = criterion(logits.chunk(2, 1)[group.rank()], target)
        torch.testing.assert_close(loss, F.cross_entropy(logits, target))


def test_a_copied_module_keeps_its_subgroup(ranks):
    ranks(3).run(in_a_subgroup)
