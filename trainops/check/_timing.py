"""What the exchanges cost: a captured step with them, less the same step without."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..batchnorm import SyncBN
from ..replay import capture_step
from ._job import Job
from ._models import resnet50


class Cost(NamedTuple):
    step: str
    exchanges: int
    seconds: float
    seconds_unsynchronised: float

    @property
    def extra_seconds(self) -> float:
        return self.seconds - self.seconds_unsynchronised


def of_bare_layers(job: Job) -> Cost:
    """Ranks that have nothing else to do never wait for each other, which leaves the latency."""
    model = nn.Sequential(*(nn.BatchNorm1d(256) for _ in range(25)))
    return _compare(job, "256 channels", model, torch.randn(4, 256))


def of_a_resnet(job: Job, batch: int) -> Cost:
    name, width, side = "ResNet-50", 64, 224
    if job.device.type == "cpu":
        name, width, side = "ResNet-50 at a 16th of its width", 4, 32
    images = torch.randn(batch, 3, side, side).contiguous(memory_format=torch.channels_last)
    return _compare(job, f"{name}, {batch} images of {side} x {side}", resnet50(width), images)


def _compare(job: Job, name: str, model: nn.Module, x: Tensor) -> Cost:
    synchronised = job.convert(model.to(job.device))
    local, x = copy.deepcopy(synchronised), x.to(job.device)
    layers = [layer for layer in local.modules() if isinstance(layer, SyncBN)]
    for layer in layers:
        layer.sync = False
    warm_up, rounds, steps = (20, 5, 10) if x.is_cuda else (2, 3, 1)
    if job.shares_gpu:  # there an exchange waits milliseconds for its turn on the GPU
        warm_up, rounds, steps = 16, 1, 3
    both = [_step_of(each) for each in (synchronised, local)]
    for step in both:
        _seconds(step, x, warm_up)
    # In turns, so that a machine that slows down slows both.
    seconds = [[_seconds(step, x, steps) for step in both] for _ in range(rounds)]
    return Cost(name, 2 * len(layers), *map(statistics.median, zip(*seconds, strict=True)))


def _step_of(model: nn.Module) -> Callable[[Tensor], None]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.14 renames it
        model = DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, fused=True)

    def step(x: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, x.is_cuda):
            loss = model(x).mean(dtype=torch.float32)
        loss.backward()
        optimizer.step()

    return capture_step(step, model, optimizer, strict=True)


def _seconds(step: Callable[[Tensor], None], x: Tensor, steps: int) -> float:
    def when_all_are_done() -> float:
        dist.all_reduce(done := x.new_zeros(1))
        done.item()
        return time.perf_counter()

    start = when_all_are_done()
    for _ in range(steps):
        step(x)
    return (when_all_are_done() - start) / steps
