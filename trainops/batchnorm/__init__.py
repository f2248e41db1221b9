"""Synchronised batch norm: a batch on each rank in; each normalised with the moments of all out.

`_layer.py` turns a call into a record. `fusion/` may add what surrounds the layer to that record,
`paths/` runs it, and `stages/` is the arithmetic. `conversion/` puts layers into a model,
and `padding/` brings them the mask of a `masked` block.
"""

from ._layer import SyncBN
from ._masked import masked
from ._recompute import recompute_statistics
from .conversion._convert import convert_sync_batchnorm, revert_sync_batchnorm
from .fusion._report import FusionReport, folded_layers, fused_layers, fusion_report

__all__ = [
    "FusionReport",
    "SyncBN",
    "convert_sync_batchnorm",
    "folded_layers",
    "fused_layers",
    "fusion_report",
    "masked",
    "recompute_statistics",
    "revert_sync_batchnorm",
]
