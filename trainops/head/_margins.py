"""Margins for heads whose logits are scaled cosines, and the module such a head gathers into."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ArcFace's slope grows as 1 / sine, without bound at cosine 1.
SMALLEST_SINE = 1e-3
# AdaFace keeps its angle this far from 0 and pi.
_SMALLEST_ANGLE = 1e-3


@dataclass(frozen=True)
class Margin(ABC):
    scale: float
    _largest_loss: ClassVar[float | None] = None

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive, not {self.scale}.")
        if not 0 <= (margin := getattr(self, "margin", 0)) <= math.pi / 2:
            raise ValueError(f"margin must be between 0 and pi / 2, not {margin}.")

    @abstractmethod
    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What replaces the target's cosine at `factor` times the margin, and its derivative.

        `labels` are the targets' classes, or any class where a row is ignored.
        """

    def _for_kernel(self, factor: float) -> tuple[float, float, float] | None:
        """The angle, offset and smallest sine, if csrc/cross_entropy/margin.cu can do the same."""
        return None


@dataclass(frozen=True)
class CosFace(Margin):
    """Logits are scale * cos(angle), and the target's is scale * (cos(angle) - margin)."""

    scale: float = 64.0
    margin: float = 0.35

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        return cosine - self.margin * factor, torch.ones_like(cosine)

    def _for_kernel(self, factor: float) -> tuple[float, float, float]:
        return 0.0, self.margin * factor, SMALLEST_SINE


@dataclass(frozen=True)
class ArcFace(Margin):
    """Logits are scale * cos(angle), and the target's is scale * cos(angle + margin).

    Past angle + margin = pi that would rise again, so there the target's cosine becomes
    cos(angle) - margin * sin(margin).
    """

    scale: float = 64.0
    margin: float = 0.5

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        margin: Any = self.margin * factor
        functions: Any = torch if isinstance(margin, Tensor) else math
        cos_margin, sin_margin = functions.cos(margin), functions.sin(margin)
        sine = (1 - cosine.square()).clamp_(min=0).sqrt_()
        rotated = cosine * cos_margin - sine * sin_margin
        slope = cos_margin + sin_margin * cosine / sine.clamp(min=SMALLEST_SINE)
        falls = cosine > -cos_margin
        return rotated.where(falls, cosine - margin * sin_margin), slope.where(falls, 1)

    def _for_kernel(self, factor: float) -> tuple[float, float, float]:
        return self.margin * factor, 0.0, SMALLEST_SINE


@dataclass(frozen=True)
class CombinedMargin(Margin):
    """The target's logit is scale * (cos(m1 * angle + m2) - m3), at every angle."""

    scale: float = 64.0
    m1: float = 1.0
    m2: float = 0.3
    m3: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.m1 < math.inf and 0 <= self.m2 <= math.pi / 2 and 0 <= self.m3 <= 2):
            raise ValueError(
                "m1 must be positive, m2 between 0 and pi / 2, and m3 between 0 and 2, not "
                f"{self.m1, self.m2, self.m3}."
            )

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        m1, angle = 1 + (self.m1 - 1) * factor, cosine.clamp(-1, 1).acos()
        wider = m1 * angle + self.m2 * factor
        slope = m1 * wider.sin() / angle.sin().clamp(min=SMALLEST_SINE)
        return wider.cos() - self.m3 * factor, slope


@dataclass(frozen=True)
class InsightFaceMargin(Margin):
    """The margin of insightface's `CombinedMarginLoss`, with its values and its gradient.

    insightface adds the angle outside autograd, so the target's cosine gets the gradient that it
    would get without a margin. `ArcFace` gives the loss's true gradient, which differs by tens of
    percent. Use this class to keep a recipe that was tuned with insightface.

    As there, a sample's plain cross-entropy is reported as at most 69.08, for a probability of
    1e-30. That leaves its gradient as it is.

    Args:
        scale: multiplies every cosine; insightface's `s`.
        m1: must be 1, since insightface never applies another value.
        m2: the target's logit is scale * cos(angle + m2), also past pi.
        m3: the target's logit is scale * (cos(angle) - m3). Only one of m2 and m3 may be set.
    """

    scale: float = 64.0
    m1: float = 1.0
    m2: float = 0.5
    m3: float = 0.0
    _largest_loss = -math.log(1e-30)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.m2 <= math.pi / 2 and 0 <= self.m3 <= 2):
            raise ValueError(
                f"m2 must be between 0 and pi / 2, and m3 between 0 and 2, not {self.m2, self.m3}."
            )
        if self.m1 != 1 or (self.m2 and self.m3):
            raise ValueError(
                f"insightface does not apply the margins {self.m1, self.m2, self.m3}: it never "
                "uses m1, and it drops m2 where m3 is set. For its losses pass m1=1, and m2=0 or "
                "m3=0. To apply all three, use CombinedMargin."
            )

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.m2:
            cosine = (cosine.clamp(-1, 1).acos() + self.m2 * factor).cos()
        return cosine - self.m3 * factor, torch.ones_like(cosine)

    def _for_kernel(self, factor: float) -> tuple[float, float, float] | None:
        return None if self.m2 else (0.0, self.m3 * factor, SMALLEST_SINE)


@dataclass(frozen=True)
class AdaFace(Margin):
    """The target's logit is scale * (cos(angle - margin * q) - margin * (1 + q)).

    q is the feature's norm less its running mean, over its running deviation, times
    `concentration`, and within -1 and 1. The running values move by `momentum` in each step.
    """

    scale: float = 64.0
    margin: float = 0.4
    concentration: float = 0.333
    momentum: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.concentration < math.inf and 0 <= self.momentum <= 1):
            raise ValueError(
                "concentration must be 0 or more, and momentum between 0 and 1, not "
                f"{self.concentration} and {self.momentum}."
            )

    def _penalise(
        self, cosine: Tensor, factor: Tensor | float, quality: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert quality is not None
        margin, angle = self.margin * factor, cosine.clamp(-1, 1).acos()
        moved = angle - margin * quality
        kept = moved.clamp(_SMALLEST_ANGLE, math.pi - _SMALLEST_ANGLE)
        slope = kept.sin() / angle.sin().clamp(min=SMALLEST_SINE)
        return kept.cos() - margin * (1 + quality), slope.where(kept == moved, 0)


class CosineClassifier(nn.Module):
    """scale * cos(features, each class's weight): a margin head at inference, in plain torch.

    With `sub_centres`, a class's row holds that many centres, and the nearest counts.
    """

    sub_centres = 1

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        scale: float = 64.0,
        *,
        sub_centres: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes, self.scale = in_features, num_classes, scale
        self.sub_centres = sub_centres
        self.weight = nn.Parameter(
            torch.randn(num_classes, sub_centres * in_features, device=device, dtype=dtype)
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.scale * F.normalize(features, dim=-1)
        if self.sub_centres == 1:
            return F.linear(features, F.normalize(self.weight))
        logits = F.linear(features, F.normalize(self.weight.view(-1, self.in_features)))
        return logits.unflatten(-1, (self.num_classes, self.sub_centres)).amax(-1)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, scale={self.scale}"
