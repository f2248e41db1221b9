"""Tells when ranks exchange for different layers, at no cost in exchanges or waits.

A rank's count is a whole number, so its fraction can carry a tag: a hash of the layer's name. A tag
of zero matches any. `check_tags` in csrc/batchnorm/merge.cuh does the same on the GPU.
"""

import os
import weakref
import zlib
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ...runtime._groups import HasGroup

_TAGS = 1 << 16  # which leaves a double 37 bits for the count
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
FIX = (
    "Every rank must run the same layers in the same order; give a rank with no data an empty "
    "batch. If one layer has other names on other ranks, set TRAINOPS_CHECK_LAYERS=0."
)


class Label(NamedTuple):
    name: str = ""
    tag: float = 0.0

    def mismatch(self) -> str:
        return f"this rank is in SyncBN layer {self.name!r}, and another rank is not. {FIX}"


UNNAMED = Label()
_labels: dict[int, Label] = {}  # by the layer's id, so that no copy or pickle takes a name along


def label_of(layer: nn.Module) -> Label:
    """Its name in the outermost module that ran it first."""
    if id(layer) not in _labels:
        is_checked = os.environ.get("TRAINOPS_CHECK_LAYERS") != "0"
        callers = [m for m in private.running_modules() if any(p is layer for p in m.modules())]
        for name, module in (callers[-1] if callers and is_checked else layer).named_modules():
            if isinstance(module, HasGroup) and id(module) not in _labels:
                _labels[id(module)] = _label(name)
                weakref.finalize(module, _labels.pop, id(module))
    return _labels[id(layer)]


def _label(path: str) -> Label:
    name = ".".join(part for part in path.split(".") if part not in _WRAPPERS)
    return Label(name, (1 + zlib.crc32(name.encode()) % (_TAGS - 1)) / _TAGS) if name else UNNAMED


def check_tags(tags: Tensor, own: Label, group: ProcessGroup) -> None:
    """`tags` has one for each rank."""
    agree = ((tags == 0) | (tags == own.tag)).all()
    if tags.is_cuda:
        private.assert_async(agree, own.mismatch()[:250])  # torch's limit
    elif not agree:
        names = {label.tag: repr(label.name) for label in [*_labels.values(), own] if label.name}
        places = zip(dist.get_process_group_ranks(group), tags.tolist(), strict=True)
        first = {tag: rank for rank, tag in reversed(list(places)) if tag}
        listing = "; ".join(
            f"rank {rank} is in {names.get(tag, 'a layer that this rank lacks')}"
            for tag, rank in sorted(first.items(), key=lambda pair: pair[1])
        )
        raise RuntimeError(f"the ranks have reached different SyncBN layers: {listing}. {FIX}")
