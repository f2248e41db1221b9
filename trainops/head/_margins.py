"""Margins for heads whose logits are scaled cosines, and the module such a head gathers into."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ArcFace's slope grows as 1 / sine, without bound at cosine 1.
_SMALLEST_SINE = 1e-3


@dataclass(frozen=True)
class Margin(ABC):
    scale: float
    margin: float

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive, not {self.scale}.")
        if not 0 <= self.margin <= math.pi / 2:
            raise ValueError(f"margin must be between 0 and pi / 2, not {self.margin}.")

    @abstractmethod
    def _penalise(self, cosine: Tensor) -> tuple[Tensor, Tensor]:
        """What replaces the target's cosine, and its derivative."""


@dataclass(frozen=True)
class CosFace(Margin):
    """Logits are scale * cos(angle), and the target's is scale * (cos(angle) - margin)."""

    scale: float = 64.0
    margin: float = 0.35

    def _penalise(self, cosine: Tensor) -> tuple[Tensor, Tensor]:
        return cosine - self.margin, torch.ones_like(cosine)


@dataclass(frozen=True)
class ArcFace(Margin):
    """Logits are scale * cos(angle), and the target's is scale * cos(angle + margin).

    Past angle + margin = pi that would rise again, so there the target's cosine becomes
    cos(angle) - margin * sin(margin).
    """

    scale: float = 64.0
    margin: float = 0.5

    def _penalise(self, cosine: Tensor) -> tuple[Tensor, Tensor]:
        cos_margin, sin_margin = math.cos(self.margin), math.sin(self.margin)
        sine = (1 - cosine.square()).clamp_(min=0).sqrt_()
        rotated = cosine * cos_margin - sine * sin_margin
        slope = cos_margin + sin_margin * cosine / sine.clamp(min=_SMALLEST_SINE)
        falls = cosine > -cos_margin
        return rotated.where(falls, cosine - self.margin * sin_margin), slope.where(falls, 1)


class CosineClassifier(nn.Module):
    """scale * cos(features, each class's weight): a margin head at inference, in plain torch."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        scale: float = 64.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes, self.scale = in_features, num_classes, scale
        self.weight = nn.Parameter(
            torch.randn(num_classes, in_features, device=device, dtype=dtype)
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.scale * F.normalize(features, dim=-1), F.normalize(self.weight))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, scale={self.scale}"
