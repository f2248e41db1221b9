"""What the head refuses among its arguments."""

import math

import torch
from torch import Tensor, nn

from ._margins import Margin


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name} must be a positive integer, not {size!r}.")


def check_logits(
    margin: Margin | None, bias: bool, sub_centres: int, soft_cap: float | None
) -> None:
    if not isinstance(margin, Margin | None):
        raise TypeError(
            "margin must be ArcFace(...), CosFace(...), CombinedMargin(...), AdaFace(...) or "
            f"None, not {margin!r}. For insightface's margins use InsightFaceMargin(...), and for "
            "a function of your own CustomMargin(function)."
        )
    if bias and margin is not None:
        raise ValueError("a head with a margin compares angles, and takes no bias.")
    if sub_centres > 1 and margin is None:
        raise ValueError("sub_centres compare angles, so they need a margin, which may be 0.")
    if soft_cap is not None and margin is not None:
        raise ValueError("a margin's scale already bounds the logits. Leave out soft_cap.")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise ValueError(f"soft_cap must be positive, not {soft_cap}.")


def check_filtering(threshold: float, margin: Margin | None) -> None:
    if not 0 <= threshold <= 1:
        raise ValueError(
            f"interclass_filtering_threshold is a cosine from 0 (off) to 1, not {threshold}."
        )
    if threshold and margin is None:
        raise ValueError(
            "interclass_filtering_threshold compares cosines, so it needs a margin, which may be 0."
        )


def check_sampling(sample_rate: float, sparse_grad: bool) -> None:
    if not 0 < sample_rate <= 1:
        raise ValueError(f"sample_rate must be above 0 and at most 1, not {sample_rate}.")
    if sparse_grad and sample_rate == 1:
        raise ValueError("sparse_grad needs a sample_rate below 1.")


def check_tied(weight: nn.Parameter, shape: tuple[int, int], init: object) -> None:
    if not isinstance(weight, nn.Parameter):
        raise TypeError(f"weight must be an nn.Parameter, not a {type(weight).__name__}.")
    if weight.shape != shape:
        raise ValueError(
            f"weight must have a row for each of this rank's classes, {shape}, but is "
            f"{tuple(weight.shape)}. See class_range; to copy a whole weight, use load_classes."
        )
    if init is not None:
        raise ValueError("a weight of yours is used as it is. Leave out init.")


def check_margin_factor(factor: Tensor | float, margin: Margin | None, features: Tensor) -> None:
    if margin is None:
        raise ValueError("margin_factor needs a head with a margin.")
    if not isinstance(factor, Tensor):
        return
    if factor.dim() and factor.shape != features.shape[:-1]:
        raise ValueError(
            f"margin_factor must be one number, or one for each of the {tuple(features.shape[:-1])}"
            f" samples, but has shape {tuple(factor.shape)}."
        )
    if factor.requires_grad and torch.is_grad_enabled():
        raise ValueError("the head has no gradient for margin_factor. Pass it detached.")
