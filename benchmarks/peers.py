"""torch's own synchronised batch norm, as it runs on several GPUs."""

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as SyncFunction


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
