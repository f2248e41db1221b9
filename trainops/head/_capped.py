"""The module that a head with a soft cap gathers into."""

import torch
from torch import Tensor, nn


class CappedLinear(nn.Linear):
    """soft_cap * tanh(logits / soft_cap), in plain torch."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        soft_cap: float,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.soft_cap = soft_cap

    def forward(self, input: Tensor) -> Tensor:
        return self.soft_cap * (super().forward(input) / self.soft_cap).tanh()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, soft_cap={self.soft_cap}"
