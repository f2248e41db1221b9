"""Partial FC: a step over the batch's classes and a random few of the others."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_classes(
    columns: Tensor, classes: int, rate: float, may_wait: bool
) -> tuple[Tensor, Tensor]:
    """Draws from a shard's `classes`, always with those in `columns`.

    Returns the drawn classes in order, and each column's place among them, or -1. Unless it
    `may_wait` for the GPU to count them, it leaves room for all columns to differ.
    """
    positive = (columns >= 0) & (columns < classes)
    priority = torch.rand(classes + 1, device=columns.device)
    # The extra cell takes the other shards' labels.
    priority = priority.index_fill_(0, columns.where(positive, classes), 2)[:classes]
    count = math.ceil(rate * classes)
    if count < columns.shape[0]:  # only then can the positives outnumber it
        positives = int((priority == 2).sum()) if may_wait else min(columns.shape[0], classes)
        count = max(count, positives)
    drawn = priority.topk(count, sorted=False).indices.sort().values
    return drawn, torch.searchsorted(drawn, columns).where(positive, -1)


def take_rows(parameter: Tensor, rows: Tensor, sparse_grad: bool) -> Tensor:
    if not sparse_grad:
        return parameter.index_select(0, rows)
    if parameter.dim() == 1:
        return parameter.gather(0, rows, sparse_grad=True)
    return F.embedding(rows, parameter, sparse=True)
