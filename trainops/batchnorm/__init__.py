"""Synchronised batch norm."""

from ._convert import convert_sync_batchnorm, fused_layers, revert_sync_batchnorm
from ._module import SyncBN
from ._recompute import recompute_statistics

__all__ = [
    "SyncBN",
    "convert_sync_batchnorm",
    "fused_layers",
    "recompute_statistics",
    "revert_sync_batchnorm",
]
