"""Intersection over union, from the counts that the pixel loss leaves."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ...runtime import _groups
from ...runtime._exchanges import exchange


def class_iou(confusion: Tensor, *, process_group: ProcessGroup | None = None) -> Tensor:
    """Each class's IoU over the `confusion` counts of all ranks. Its `nanmean()` is the mIoU.

    A class that is neither labelled nor predicted gets NaN.
    """
    if confusion.dim() != 2 or confusion.shape[0] != confusion.shape[1]:
        raise ValueError(f"confusion must be (classes, classes), not {tuple(confusion.shape)}.")
    counts = torch.stack([confusion.diagonal(), confusion.sum(0) + confusion.sum(1)])
    if (group := _groups.resolve(process_group)) is not None:
        exchange(dist.all_reduce, group, counts)
    both, either = counts.double()
    return both / (either - both)
