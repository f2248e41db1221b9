"""Other code for the same work: torch's synchronised batch norm, and losses with their product."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as SyncFunction

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of features, weight and target


class AlwaysSyncBatchNorm(nn.SyncBatchNorm):
    """nn.SyncBatchNorm skips its exchange in a group of one. This takes the multi-rank path."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        tensors = (self.weight, self.bias, self.running_mean, self.running_var)
        group = (self.process_group, dist.get_world_size(self.process_group))
        return SyncFunction.apply(input, *tensors, self.eps, self.momentum, *group)


def convert_to_torch_sync(model: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model, group)
    for layer in model.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = AlwaysSyncBatchNorm
    return model


def linear_losses() -> dict[str, Loss | None]:
    """None for those that are not installed, or that this torch or GPU lacks."""
    found: dict[str, Loss | None] = dict.fromkeys(
        ["quack", "Liger SM90", "torch, chunked", "Cut CE", "Liger"]
    )
    has_cute = find_spec("cutlass") is not None  # nvidia-cutlass-dsl
    if has_cute and find_spec("quack"):
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        # Its loss is in the epilogue only where 128 divides the classes.
        found["quack"] = chunked_linear_cross_entropy
    if has_cute and find_spec("liger_kernel") and torch.cuda.get_device_capability() == (9, 0):
        from liger_kernel.ops.cutedsl.ops import fused_scaled_cross_entropy_sm90 as sm90

        function = sm90.LigerFusedScaledCrossEntropySM90Function
        found["Liger SM90"] = lambda *args: function.apply(*args).mean()
    if options := getattr(nn, "LinearCrossEntropyOptions", None):  # without them it is eager
        found["torch, chunked"] = lambda *args: F.linear_cross_entropy(*args, options=options())
    if find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        found["Cut CE"] = lambda *args: linear_cross_entropy(*args, filter_eps=None)
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        found["Liger"] = lambda x, weight, target: liger(weight, x, target)
    return found
