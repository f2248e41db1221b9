"""Tells when ranks exchange for different layers, at no cost in exchanges or waits.

A rank's count is a whole number, so its fraction can carry a tag: a hash of the layer's name. A tag
of zero matches any. `check_tags` in csrc/batchnorm/merge.cuh does the same on the GPU.
"""

import os
import weakref
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _torch_private as private
from ._names import name_layers

_TAGS = 1 << 16  # which leaves a double 37 bits for the count
FIX = (
    "Every rank must run the same layers in the same order. Where chance picks them, as in "
    "LayerDrop, the ranks must draw alike: seed them equally. Give a rank with no data an empty "
    "batch."
)


class Label(NamedTuple):
    name: str = ""
    tag: float = 0.0

    def mismatch(self) -> str:
        return f"this rank is in SyncBN layer {self.name!r}, and another rank is not. {FIX}"


UNNAMED = Label()
# By the layer's id, so that no copy or pickle takes a name along.
_labels: dict[int, Label] = {}
_by_key: dict[int, Label] = {}  # by its address


def label_of(layer: Any) -> Label:
    if id(layer) not in _labels:
        _label_new_layers([layer])
    return _labels[id(layer)]


def _label_new_layers(wanted: list[Any]) -> None:
    is_checked = os.environ.get("TRAINOPS_CHECK_LAYERS") != "0"
    for layer, name in name_layers(wanted, _labels.keys()).items():
        tag = (1 + zlib.crc32(name.encode()) % (_TAGS - 1)) / _TAGS
        _labels[id(layer)] = Label(name, tag * is_checked)
        weakref.finalize(layer, _labels.pop, id(layer))


def give_keys(layers: list[Any], device: torch.device) -> list[tuple[int, Label]]:
    """A compiled graph finds a label by the address of the layer's `_label_key`. Returns the new.

    As a constant, a label would make each block of a model compile anew.
    """
    if unnamed := [layer for layer in layers if id(layer) not in _labels]:
        _label_new_layers(unnamed)
    made = []
    for layer in layers:
        own = next((t.device for t in (layer.weight, layer.running_mean) if t is not None), device)
        if own == device and (layer._label_key is None or layer._label_key.device != device):
            layer._label_key = key = torch.zeros(1, dtype=torch.uint8, device=device)
            _by_key[key.data_ptr()] = label = label_of(layer)
            weakref.finalize(key, _by_key.pop, key.data_ptr(), None)
            made.append((key.data_ptr(), label))
    return made


def label_at(key: Tensor | None) -> Label:
    return UNNAMED if key is None else _by_key.get(key.data_ptr(), UNNAMED)


def check_tags(tags: Tensor, own: Label, group: ProcessGroup) -> None:
    """`tags` has one for each rank."""
    agree = ((tags == 0) | (tags == own.tag)).all()
    if tags.is_cuda:
        private.assert_async(agree, own.mismatch()[:250])  # torch's limit
    elif not agree:
        names = {label.tag: repr(label.name) for label in [*_labels.values(), own]}
        places = zip(dist.get_process_group_ranks(group), tags.tolist(), strict=True)
        first = {tag: rank for rank, tag in reversed(list(places)) if tag}
        listing = "; ".join(
            f"rank {rank} is in {names.get(tag, 'a layer that this rank lacks')}"
            for tag, rank in sorted(first.items(), key=lambda pair: pair[1])
        )
        raise RuntimeError(f"the ranks have reached different SyncBN layers: {listing}. {FIX}")
