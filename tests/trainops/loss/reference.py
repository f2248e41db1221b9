"""One-process float64 versions of the loss and the head, and what the tests share."""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F

from trainops import ArcFace, class_range


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def own_classes(num_classes):
    classes = class_range(num_classes, *place())
    return slice(classes.start, classes.stop)


def own_rows(batches):
    first = sum(batches[: place()[0]])
    return slice(first, first + batches[place()[0]])


def run_on(ranks_on_device, size, function, *args, **kwargs):
    """Size 1 runs here, with no process group at all."""
    if size == 1:
        return [function(*args, **kwargs)]
    return ranks_on_device(size).run(function, *args, **kwargs)


def cross_entropy(logits, target, *, weight=None, z_loss=0.0, reduction="mean", **options):
    logits, labels = logits.flatten(0, -2), target.flatten().long()
    weight = None if weight is None else weight.double()
    losses = F.cross_entropy(logits, labels, weight, reduction="none", **options)
    counted = labels != options.get("ignore_index", -100)
    weights = counted.double() if weight is None else counted * weight[labels * counted]
    if z_loss:
        losses = losses + z_loss * weights * logits.logsumexp(1) ** 2
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / (weights.sum() if reduction == "mean" and counted.any() else 1)


def head_logits(features, weight, bias=None, margin=None, target=None):
    if margin is None:
        return F.linear(features, weight, bias)
    cosines = F.normalize(features, dim=-1) @ F.normalize(weight).T
    if target is None:
        return margin.scale * cosines
    is_target = target[:, None] == torch.arange(len(weight), device=weight.device)
    own = (cosines * is_target).sum(1, keepdim=True)
    if isinstance(margin, ArcFace):
        angle = own.acos() + margin.margin
        beyond = own - margin.margin * math.sin(margin.margin)
        own = torch.where(angle < math.pi, angle.cos(), beyond)
    else:
        own = own - margin.margin
    return margin.scale * own.where(is_target, cosines)


def exact(tensor):
    return tensor.detach().double().requires_grad_()


def assert_rounded(actual, expected, scale=None):
    """Each value is right to its dtype's rounding, beside the arithmetic's error at `scale`."""
    info = torch.finfo(actual.dtype)
    arithmetic = 1e-13 if actual.dtype == torch.float64 else 2e-6
    if scale is None:
        scale = expected.detach().abs().max().item() if expected.numel() else 0
    atol = arithmetic * scale + info.tiny * info.eps
    torch.testing.assert_close(actual.double(), expected, rtol=info.eps + arithmetic, atol=atol)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()
