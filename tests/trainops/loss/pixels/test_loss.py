import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests import manual
from trainops import class_iou, pixel_cross_entropy
from trainops.loss.pixels import _stages

from ..reference import assert_rounded, exact
from .reference import check, confusion_of, pixel_loss, problem, resized

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = {
    "whole factor": ((2, 19, 4, 8), (32, 64)),
    "odd factor": ((2, 21, 5, 9), (33, 65)),
    "same size": ((2, 5, 7, 70), (7, 70)),
    "same size, with more classes than a block has threads": ((1, 301, 2, 3, 4), (2, 3, 4)),
    "same width": ((2, 5, 3, 40), (7, 40)),
    "same height": ((2, 5, 7, 9), (7, 40)),
    "just larger, so the most logits under a warp": ((1, 6, 3, 99), (4, 100)),
    "smaller": ((2, 3, 20, 150), (7, 41)),
    "much smaller": ((1, 3, 9, 200), (2, 3)),
    "one side each way": ((1, 2, 3, 40), (20, 9)),
    "one logit, whose rows are split between threads": ((2, 3, 1, 1), (130, 37)),
    "one pixel": ((3, 4, 5, 6), (1, 1)),
    "a tile of classes and one more": ((1, 33, 3, 4), (9, 17)),
    "a thousand classes": ((1, 1000, 2, 3), (5, 12)),
    "volume": ((2, 5, 3, 4, 5), (7, 16, 11)),
    "volume of the same depth": ((1, 3, 4, 3, 3), (4, 6, 12)),
    "volume of less depth": ((1, 3, 7, 3, 3), (3, 3, 3)),
    "line": ((3, 7, 11), (100,)),
}


def classes_last(logits):
    return logits.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", SHAPES)
def test_any_ratio_of_sizes(device, name):
    for dtype, align_corners in itertools.product(DTYPES, (False, True)):
        logits, target = problem(device, *SHAPES[name], dtype)
        for layout in logits, classes_last(logits):
            _, gradient = check(layout, target, align_corners=align_corners)
            assert gradient.stride() == torch.empty_like(layout).stride()


@given(
    sides=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 40)), min_size=1, max_size=3),
    classes=st.sampled_from([2, 3, 4, 5, 17]),
    align_corners=st.booleans(),
    block=st.sampled_from([1, 2000, 1 << 19]),
)
def test_random_sizes_in_blocks_of_any_size(device, sides, classes, align_corners, block):
    coarse, fine = zip(*sides, strict=True)
    logits, target = problem(device, (2, classes, *coarse), fine, torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_stages, "_BLOCK_ELEMENTS", block)
        check(logits, target, align_corners=align_corners)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    "shape", [((2, 37, 3, 5), (11, 35)), ((1, 3, 2, 3, 4), (5, 6, 9)), ((2, 3, 9, 20), (9, 20))]
)
def test_every_option(device, shape, dtype):
    logits, target = problem(device, *shape, dtype)
    weights = torch.rand(shape[0][1], device=device).index_fill(0, torch.tensor(1).to(device), 0)
    for weight, smoothing, hardest in itertools.product(
        (None, weights), (0, 0.1, 1), (None, 1, 50, 10**30, 0.25, 1.0)
    ):
        check(logits, target, weight=weight, label_smoothing=smoothing, hardest=hardest)


@pytest.mark.parametrize(
    ("dtype", "ignore_index"),
    [(torch.uint8, 255), (torch.uint8, 0), (torch.int8, -1), (torch.int16, 300), (torch.int32, 2)],
)
def test_labels_of_any_integer_type(device, dtype, ignore_index):
    logits, target = problem(device, (2, 5, 3, 4), (9, 12))
    check(logits, target.where(target >= 0, ignore_index).to(dtype), ignore_index=ignore_index)


def test_byte_156_is_not_the_default_ignore_index(device):
    logits, target = problem(device, (1, 200, 2, 2), (4, 4))
    loss, _ = check(logits, torch.full_like(target, 156, dtype=torch.uint8))
    assert loss > 0


@pytest.mark.sanitize
def test_views(device):
    logits, target = problem(device, (4, 9, 6, 10), (24, 20))
    check(logits[::2, 1:, 1:, ::3], target[::2].clamp(max=7).transpose(1, 2))
    check(logits[:, :, 1:, ::2], target[:, :5, :5])
    check(logits.transpose(2, 3), target[:, 3:, :-1])
    check(logits[:1].expand(4, -1, -1, -1), target[:1].expand(4, -1, -1))


@pytest.mark.sanitize
@pytest.mark.parametrize("hardest", [None, 5, 0.5])
@pytest.mark.parametrize("pictures", [0, 2])
def test_no_labelled_pixel(device, pictures, hardest):
    logits, target = problem(device, (pictures, 3, 2, 2), (8, 8), ignored=1)
    loss = pixel_cross_entropy(logits.requires_grad_(), target, hardest=hardest)
    loss.backward()
    assert loss == 0 and torch.equal(logits.grad, torch.zeros_like(logits))


def test_the_hardest_are_those_of_topk(device):
    logits, target = problem(device, (2, 6, 5, 5), (17, 17), torch.float64, ignored=0)
    losses = F.cross_entropy(resized(logits, target, True), target, reduction="none").flatten()
    for hardest, count in (100, 100), (0.1, 57), (1e-9, 1):
        loss = pixel_cross_entropy(logits, target, hardest=hardest, align_corners=True)
        assert_rounded(loss, losses.topk(count).values.mean())


def test_tied_pixels_share_the_places(device):
    logits = torch.zeros(1, 4, 3, 3, device=device, requires_grad=True)
    target = torch.randint(4, (1, 12, 12), device=device)
    loss = pixel_cross_entropy(logits, target, hardest=10)
    assert loss.item() == pytest.approx(math.log(4))
    of_all = F.cross_entropy(resized(logits, target), target)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits)[0] for x in (loss, of_all)))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_losses_that_differ_in_their_last_bits_are_told_apart(device, dtype):
    margins = 100 + 64 * torch.finfo(dtype).eps * torch.randperm(40, device=device).to(dtype)
    logits = torch.stack([torch.zeros_like(margins), margins])[None].requires_grad_()
    target = torch.zeros(1, 40, dtype=torch.long, device=device)
    pixel_cross_entropy(logits, target, hardest=7).backward()
    assert torch.equal(logits.grad[0, 1] != 0, margins >= margins.topk(7).values[-1])


def test_huge_logits(device):
    logits, target = problem(device, (2, 5, 4, 4), (13, 13))
    check(1e4 * logits, target)
    # Where one class leads by far, backward must find a probability of exactly 1.
    logits[:, 3] += 1e4
    loss, gradient = check(logits, torch.full_like(target, 3))
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_minus_infinity_rules_a_class_out(device, dtype):
    logits, target = problem(device, (2, 6, 3, 3), (9, 9), dtype)
    target = target.clamp(max=3)
    whole = exact(logits[:, 2:])
    (expected := pixel_loss([(whole, target)])).backward()
    logits[:, :2] = -torch.inf
    loss = pixel_cross_entropy(logits.requires_grad_(), target + 2, ignore_index=-98)
    loss.backward()
    assert_rounded(loss, expected)
    assert_rounded(logits.grad, F.pad(whole.grad, (0, 0, 0, 0, 2, 0)))


@pytest.mark.parametrize("hardest", [None, 3])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_loss_and_the_gradient(device, value, hardest):
    logits, target = problem(device, (1, 5, 4, 4), (16, 16), torch.float16, ignored=0)
    logits[0, 2, 1, 1] = value
    loss = pixel_cross_entropy(logits.requires_grad_(), target, hardest=hardest)
    loss.backward()
    assert loss.isnan() and logits.grad.isnan().any()


@pytest.mark.sanitize
@pytest.mark.parametrize("classes", [2, 45, 46, 150])  # a block counts up to 45 by itself
def test_confusion_counts_add_up(device, classes):
    confusion = torch.zeros(classes, classes, dtype=torch.int64, device=device)
    expected = confusion.clone()
    for hardest in None, 10:
        logits, target = problem(device, (2, classes, 4, 5), (19, 40))
        pixel_cross_entropy(logits, target, hardest=hardest, confusion=confusion)
        expected += confusion_of(logits, target)
    assert torch.equal(confusion, expected)


def test_the_first_of_equal_classes_is_the_prediction(device):
    logits = torch.zeros(1, 40, 2, 2, device=device)
    logits[:, [5, 6, 9, 37]] = 1
    confusion = torch.zeros(40, 40, dtype=torch.int64, device=device)
    with torch.inference_mode():
        pixel_cross_entropy(logits, confusion.new_zeros(1, 8, 8), confusion=confusion)
    assert confusion[0, 5] == confusion.sum() == 64


@pytest.mark.slow
def test_the_manuals_examples():
    training, counting = manual.examples("docs/segmentation.md", language="python")
    exec(training, names := {})
    assert names["logits"].shape == (2, 21, 4, 4)
    assert all(parameter.grad is not None for parameter in names["model"].parameters())
    exec(counting, names)
    assert names["confusion"].sum() == 3 * names["masks"].numel()


def test_class_iou():
    found = class_iou(torch.tensor([[3, 1, 0], [2, 4, 0], [0, 0, 0]]))
    assert found.tolist() == pytest.approx([3 / 6, 4 / 7, math.nan], nan_ok=True)
    with pytest.raises(ValueError, match=r"must be \(classes, classes\)"):
        class_iou(torch.zeros(2, 3))


def test_what_autograd_offers_around_the_loss(device):
    logits, target = problem(device, (2, 4, 3, 3), (8, 8), torch.bfloat16)
    loss, gradient = check(logits, target)
    logits.requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        confusion = target.new_zeros(4, 4)
        again = checkpoint(
            pixel_cross_entropy, logits, target, confusion=confusion, use_reentrant=False
        )
        for _ in range(2):
            (found,) = torch.autograd.grad(1024 * again, logits, retain_graph=True)
            assert torch.equal(again, loss) and torch.equal(found, gradient)
    assert confusion.sum() == (target >= 0).sum()
    with pytest.raises(NotImplementedError, match="pixel_cross_entropy has no double backward"):
        torch.autograd.grad(again, logits, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.grad(pixel_cross_entropy)(logits, target)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        pixel_cross_entropy(forward_ad.make_dual(logits, logits), target)

    loss = pixel_cross_entropy(logits, target)
    target.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_full_size_logits_never_exist():
    logits, target = problem("cpu", (1, 64, 16, 16), (512, 512))
    with torch.profiler.profile(profile_memory=True) as profiler:
        pixel_cross_entropy(logits.requires_grad_(), target).backward()
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < largest < 64 * target.numel() * 4 / 10


@pytest.mark.parametrize("hardest", [None, 4])
@pytest.mark.parametrize(
    ("label", "dtype"), [(255, torch.uint8), (5, torch.int64), (-1, torch.int8)]
)
def test_a_label_out_of_range_is_named(label, dtype, hardest):
    logits, target = problem("cpu", (2, 5, 3, 3), (9, 9), ignored=0)
    target[1, 4, 4] = label
    with pytest.raises(IndexError, match=rf"label {label} is outside \[0, 5\).*ignore_index"):
        pixel_cross_entropy(logits, target.to(dtype), hardest=hardest)


@pytest.mark.gpu
@pytest.mark.parametrize("hardest", [None, 4])
def test_the_gpu_names_a_label_out_of_range(hardest):
    program = (
        "import torch, trainops\n"
        "target = torch.zeros(1, 64, 64, dtype=torch.uint8).cuda()\n"
        "target[0, 40, 41] = 254\n"
        "logits = torch.zeros(1, 4, 8, 8).cuda()\n"
        f"print(trainops.pixel_cross_entropy(logits, target, hardest={hardest}))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != os.EX_OK
    assert "label 254 is outside [0, 4)" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": {"out": None}}, TypeError, "logits must be a tensor, not dict"),
        ({"logits": torch.zeros(2, 3, 4, 4).long()}, TypeError, "must be a float type"),
        ({"logits": torch.zeros(2, 3)}, ValueError, "one to three sides"),
        ({"logits": torch.zeros(2, 1, 4, 4)}, ValueError, "binary_cross_entropy_with_logits"),
        ({"logits": torch.zeros(2, 3, 0, 4)}, ValueError, "Only the batch may be empty"),
        ({"target": torch.zeros(2, 8, 8)}, TypeError, "integer class indices"),
        ({"target": torch.zeros(2, 1, 8, 8).long()}, ValueError, r"target.squeeze\(1\)"),
        ({"target": torch.zeros(3, 8, 8).long()}, ValueError, "a target of 2 pictures"),
        ({"target": torch.tensor(0).expand(2, 1, 2**20 + 1)}, ValueError, "1 to 1,048,576"),
        ({"target": torch.zeros(2, 8, 8, device="meta").long()}, ValueError, "target is on meta"),
        ({"weight": torch.ones(4)}, ValueError, "all 3 classes"),
        ({"weight": [1, 1, 1]}, TypeError, "weight must be a tensor"),
        ({"ignore_index": None}, TypeError, "one whole number"),
        ({"label_smoothing": 1.5}, ValueError, "between 0 and 1"),
        *(({"hardest": x}, ValueError, "hardest must") for x in (0, 0.0, 100.0, True, math.nan)),
        ({"confusion": torch.zeros(3, 3)}, ValueError, r"torch.zeros\(3, 3, dtype=torch.int64"),
        ({"confusion": torch.zeros(4, 4).long()}, ValueError, r"torch.zeros\(3, 3"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    arguments = {"logits": torch.zeros(2, 3, 4, 4), "target": torch.zeros(2, 8, 8).long()}
    with pytest.raises(error, match=message):
        pixel_cross_entropy(**arguments | change)


@pytest.mark.gpu
@pytest.mark.parametrize("hardest", [None, 0.3])
def test_equal_input_gives_equal_bits_without_a_wait_and_in_a_cuda_graph(hardest):
    logits, target = problem("cuda", (2, 19, 65, 129), (513, 1025), torch.bfloat16)
    confusion = torch.zeros(19, 19, dtype=torch.int64, device="cuda")
    check(logits, target)

    def step():
        leaf = logits.detach().requires_grad_()
        loss = pixel_cross_entropy(leaf, target, hardest=hardest, confusion=confusion.zero_())
        return loss.detach(), *torch.autograd.grad(loss, leaf), confusion.clone()

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # in which a wait is an error
        replayed = step()
    for _ in range(3):
        logits.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
    assert confusion.sum() == (target >= 0).sum()
    assert_rounded(replayed[0], pixel_loss([(logits.double(), target)], hardest=hardest))


@pytest.mark.gpu
def test_more_pixels_than_32_bits_count():
    logits, last = problem("cuda", (1, 2, 64, 64), (1024, 1024), ignored=0)
    loss, gradient = check(logits, last)
    target = torch.full((2050, 1024, 1024), 255, dtype=torch.uint8, device="cuda")
    target[-1] = last[0]
    batch = logits.repeat(2050, 1, 1, 1).requires_grad_()
    found = pixel_cross_entropy(batch, target, ignore_index=255)
    (1024 * found).backward()
    assert_rounded(found, loss.double())
    assert_rounded(batch.grad[-1:], gradient.double())
    assert not batch.grad[:-1].any()
