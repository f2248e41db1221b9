"""Exact running statistics over a data set."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..runtime import _groups
from ..runtime._torch_private import BatchNorm, pytree
from ._layer import SyncBN
from .paths._passes import stages_for
from .stages._arithmetic import mean_and_variance, merge_moments


@torch.no_grad()
def recompute_statistics(
    model: nn.Module, batches: Iterable[Any], *, process_group: ProcessGroup | None = None
) -> None:
    """Sets each batch norm's running statistics to the moments of all its inputs on all ranks.

    Every value counts once, whatever the sizes and numbers of the ranks' batches. Batch norms
    normalise as in training, and the rest of the model runs as in evaluation. Layers with
    `use_global_stats` are left alone. After an error the model is unchanged.

    Args:
        batches: Tensors, (input, target, ...) sequences, or dicts of keyword arguments. They are
            moved to the model's device.
        process_group: The ranks that hold copies of the model, all of which must call this.
    """
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    collectors = [
        _Collector(name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm)
        and layer.running_mean is not None
        and not getattr(layer, "use_global_stats", False)
    ]
    if not collectors:
        raise ValueError("the model has no batch norm with running statistics to recompute.")
    group, device = _groups.resolve(process_group), collectors[0].mean.device
    steps = 0
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for collector in collectors:
            undo.callback(collector.assign, collector.mean.clone(), collector.var.clone())
            undo.enter_context(
                collector.layer.register_forward_pre_hook(collector, with_kwargs=True)
            )
        for batch, is_new in _in_step(batches, group, device):
            for collector in collectors:
                collector.counts_input = is_new
            _call(model, batch, device)
            steps += 1

    results = [(collector, collector.finish(group)) for collector in collectors]
    for collector, moments in results:
        if moments[0] > 0:  # otherwise the layer is not part of this forward
            collector.assign(*mean_and_variance(moments, correction=1))
            if collector.layer.num_batches_tracked is not None:
                collector.layer.num_batches_tracked.fill_(steps)


class _Collector:
    """A pre-hook that pools a layer's input, and has it normalise with the batch's statistics."""

    def __init__(self, name: str, layer: BatchNorm) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        self.name, self.layer = name, layer
        self.mean, self.var = layer.running_mean, layer.running_var
        self.total = self.mean.new_zeros(1 + 2 * len(self.mean), dtype=torch.float64)
        self.counts_input = True
        self.group = None
        if isinstance(layer, SyncBN):
            self.group = layer._group.resolve() if layer.sync else None
        elif isinstance(layer, nn.SyncBatchNorm):
            self.group = _groups.resolve(layer.process_group)

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs["x" if "x" in kwargs else "input"]
        mask = kwargs.get("mask")
        if mask is None and isinstance(layer, SyncBN) and layer._reach is not None:
            mask = layer._reach.mask_for(x)
        x, mask = (x, mask) if self.counts_input else (x[:0], None)
        row = stages_for(x).collect_moments(x, mask)
        self.total = merge_moments(torch.stack([self.total, row]))
        self.assign(*mean_and_variance(_over_ranks(row, self.group)))

    def assign(self, mean: Tensor, var: Tensor) -> None:
        self.mean.copy_(mean)
        self.var.copy_(var)

    def finish(self, group: ProcessGroup | None) -> Tensor:
        moments = _over_ranks(self.total, group)
        if moments[0] == 1 or not moments.isfinite().all():
            raise ValueError(
                f"the input of {self.name!r} is not finite or has only one value per channel. "
                "Check the batches; no statistics were changed."
            )
        return moments


def _over_ranks(row: Tensor, group: ProcessGroup | None) -> Tensor:
    return row if group is None else merge_moments(_groups.all_gather(row, group))


def _in_step(
    batches: Iterable[Any], group: ProcessGroup | None, device: torch.device
) -> Iterator[tuple[Any, bool]]:
    """(batch, is new). A rank that has run out repeats its last batch to join the exchanges."""
    remaining, last = iter(batches), None
    while True:
        batch = next(remaining, None)
        last = last if batch is None else batch
        ranks = torch.tensor([batch is not None, last is None], dtype=torch.int64, device=device)
        if group is not None:
            dist.all_reduce(ranks, group=group)
        with_more, without_any = ranks.tolist()
        if without_any:
            raise ValueError("recompute_statistics needs at least one batch on every rank.")
        if not with_more:
            return
        yield last, batch is not None


def _call(model: nn.Module, batch: Any, device: torch.device) -> None:
    if isinstance(batch, Mapping):
        model(**pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(batch)))
    else:
        first = batch[0] if isinstance(batch, tuple | list) else batch
        model(pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), first))
