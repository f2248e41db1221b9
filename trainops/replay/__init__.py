"""The graphs that Dynamo finds in a model in; the same out, replayed as CUDA graphs.

The user's Python always runs. `_split.py` cuts a graph into pieces. For each, `_piece.py` decides
whether a call is replayed, `_recording.py` records it in a lane of memory (`_lanes.py`), and
`_node.py` stands for it in autograd.
"""

from ._api import capture_module, capture_step, uncaptured
from ._capture import CaptureError, CaptureStats

__all__ = ["CaptureError", "CaptureStats", "capture_module", "capture_step", "uncaptured"]
