"""The ranks that torchrun has started."""

import os
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..batchnorm import convert_sync_batchnorm
from ..runtime._groups import GroupHandle, all_gather
from ..runtime._subgroups import GroupSize

Model = TypeVar("Model", bound=nn.Module)
_TIMEOUT = timedelta(minutes=10)  # one rank of each machine may have to build the kernels


class Job(NamedTuple):
    device: torch.device
    shares_gpu: bool
    group_size: GroupSize | None

    def convert(self, model: Model, **options: Any) -> Model:
        return convert_sync_batchnorm(model, fuse=True, group_size=self.group_size, **options)

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        assert dist.group.WORLD is not None
        return all_gather(values.to(self.device), dist.group.WORLD)

    def groups(self) -> list[list[int]]:
        """The ranks that share statistics."""
        group = GroupHandle(None, self.group_size).resolve()
        first = dist.get_rank() if group is None else dist.get_global_rank(group, 0)
        firsts = self.gather(torch.tensor(first)).tolist()
        return [[r for r, f in enumerate(firsts) if f == each] for each in dict.fromkeys(firsts)]


def join(on_cpu: bool, group_size: GroupSize | None) -> Job:
    gpus = 0 if on_cpu else torch.cuda.device_count()
    device, shares_gpu = torch.device("cpu"), 0 < gpus < int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    if shares_gpu:  # NCCL takes two ranks on one GPU only if they seem to be on different hosts
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    dist.init_process_group("nccl" if gpus else "gloo", timeout=_TIMEOUT)
    return Job(device, shares_gpu, group_size)
