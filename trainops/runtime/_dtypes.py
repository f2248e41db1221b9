"""Which type arithmetic runs in."""

import torch


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
