"""Tells when ranks exchange for different layers, at no cost in exchanges or waits.

A rank's count is a whole number, so its fraction can carry a tag: a hash of the layer's name. A tag
of zero matches any. `check_tags` in csrc/batchnorm/merge.cuh does the same on the GPU.
"""

import os
import zlib
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ...runtime._exchanges import can_read
from ._names import name_layers
from ._sites import SITES, site_of

_TAGS = 1 << 16  # which leaves a double 37 bits for the count
FIX = (
    "Every rank must run the same layers in the same order. Where chance picks them, as in "
    "LayerDrop, the ranks must draw alike: seed them equally. Give a rank with no data an empty "
    "batch."
)


class Label(NamedTuple):
    name: str = ""
    tag: float = 0.0

    def title(self) -> str:
        return f"SyncBN layer {self.name!r}" if self.name else "a SyncBN layer"

    def mismatch(self) -> str:
        return f"this rank is in {self.title()}, and another rank is not. {FIX}"


UNNAMED = Label()


def label_of(key: Tensor | None) -> Label:
    site = site_of(key)
    if site is not None and site.label is None and (layer := site.layer()) is not None:
        is_checked = os.environ.get("TRAINOPS_CHECK_LAYERS") != "0"
        for named, name in name_layers(layer).items():
            tag = (1 + zlib.crc32(name.encode()) % (_TAGS - 1)) / _TAGS
            SITES[named].label = Label(name, tag * is_checked)
    return (site and site.label) or UNNAMED


def check_tags(tags: Tensor, own: Label, group: ProcessGroup) -> None:
    """`tags` has one for each rank."""
    agree = ((tags == 0) | (tags == own.tag)).all()
    if not can_read(tags):
        private.assert_async(agree, own.mismatch()[:250])  # torch's limit
    elif not agree:
        names = {site.label.tag: repr(site.label.name) for site in SITES.values() if site.label}
        places = zip(dist.get_process_group_ranks(group), tags.tolist(), strict=True)
        first = {tag: rank for rank, tag in reversed(list(places)) if tag}
        listing = "; ".join(
            f"rank {rank} is in {names.get(tag, 'a layer that this rank lacks')}"
            for tag, rank in sorted(first.items(), key=lambda pair: pair[1])
        )
        raise RuntimeError(f"the ranks have reached different SyncBN layers: {listing}. {FIX}")
