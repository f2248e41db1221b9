"""The pixel loss by float64 torch in one process, and what the tests share."""

import torch
import torch.nn.functional as F

from trainops import pixel_cross_entropy

from ..reference import assert_rounded, exact

MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


def problem(device, coarse, fine, dtype=torch.float32, ignored=0.2):
    """Logits of shape `coarse`, and labels with the sides `fine`."""
    logits = (3 * torch.randn(coarse)).to(device, dtype)
    target = torch.randint(coarse[1], (coarse[0], *fine))
    return logits, target.masked_fill(torch.rand(target.shape) < ignored, -100).to(device)


def resized(logits, target, align_corners=False):
    mode = MODES[logits.dim()]
    return F.interpolate(logits, target.shape[1:], mode=mode, align_corners=align_corners)


def pixel_loss(batches, *, weight=None, hardest=None, align_corners=False, **options):
    """`batches` are (logits, target) pairs, which may differ in size."""
    weight = None if weight is None else weight.double()
    losses, labels = [], []
    for logits, target in batches:
        whole, target = resized(logits, target, align_corners), target.long()
        counted = target != options.get("ignore_index", -100)
        losses.append(F.cross_entropy(whole, target, weight, reduction="none", **options)[counted])
        labels.append(target[counted])
    losses, labels = torch.cat(losses), torch.cat(labels)
    shares = torch.ones_like(losses)
    if hardest is not None and len(losses):
        count = int(hardest * len(losses)) if isinstance(hardest, float) else hardest
        count = min(max(count, 1), len(losses))
        # Pixels beyond the outermost logits are equal, and torch rounds them differently.
        distance = losses.detach() - losses.detach().topk(count).values[-1]
        above, tied = distance > 1e-12, distance.abs() <= 1e-12
        shares = above + tied.double() * (count - above.sum()) / tied.sum()
    divisor = (shares if weight is None else shares * weight[labels]).sum()
    return (shares * losses).sum() / (divisor if divisor else 1)


def assert_gradient(actual, expected, logits):
    # fp32 rounds a resized logit by its size, and the softmax makes that a relative error.
    scale = expected.abs().max() * max(1, logits.abs().max() / 8) if expected.numel() else 0
    assert_rounded(actual, expected, scale=float(scale))


def check(logits, target, **options):
    """Compares the loss and its gradient with torch's."""
    whole = exact(logits)
    expected = pixel_loss([(whole, target)], **options)
    (1024 * expected).backward()  # as a gradient scaler would, for fp16
    logits = logits.detach().requires_grad_()
    loss = pixel_cross_entropy(logits, target, **options)
    (gradient,) = torch.autograd.grad(1024 * loss, logits)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert gradient.dtype == logits.dtype
    assert_rounded(loss, expected, scale=1)
    assert_gradient(gradient, whole.grad, logits.detach())
    return loss, gradient


def confusion_of(logits, target, ignore_index=-100):
    classes, counted = logits.shape[1], target.long() != ignore_index
    cells = target.long() * classes + resized(logits.double(), target).argmax(1)
    return cells[counted].bincount(minlength=classes**2).view(classes, classes)
