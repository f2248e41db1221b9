"""Each check runs on all ranks, and again on the joined batch in plain float64 torch."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..head._classifier import ShardedClassifier
from ..replay import capture_step
from ._job import Job
from ._models import Bottleneck

_CHANNELS, _FEATURES, _CLASSES, _STEPS = 8, 32, 2003, 24


class Finding(NamedTuple):
    name: str
    error: float  # relative, of the worst tensor on the worst rank
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def check_all(job: Job) -> Iterator[Finding]:
    torch.manual_seed(0)  # every rank draws the same weights, and the data of all ranks
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield from _batch_norm(job, torch.float32, 1e-4)
        yield from _batch_norm(job, torch.float16, 2e-2)
        yield _head(job)
        yield _training(job)


def _batch_norm(job: Job, dtype: torch.dtype, limit: float) -> Iterator[Finding]:
    model = job.convert(copy.deepcopy(plain := _block(job)), fold="always")
    members = next(group for group in job.groups() if dist.get_rank() in group)
    images = [batch for rank, batch in enumerate(_batches(job, _CHANNELS, 8, 8)) if rank in members]
    own = _own_rows(images, members.index(dist.get_rank()))

    whole = torch.cat(images).double().requires_grad_()
    (expected := plain.double()(whole)).sin().sum().backward()
    x = whole.detach()[own].float().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(job.device.type, torch.float16, dtype == torch.float16):
        y = model(x)
    y.float().sin().sum().backward()

    gradients = job.gather(_flat(_gradient(p) for p in model.parameters()))[members].sum(0)
    pairs = [
        (y, expected[own]),
        (_gradient(x), _gradient(whole)[own]),
        (gradients, _flat(_gradient(p) for p in plain.parameters())),
        *zip(model.buffers(), plain.buffers(), strict=True),
    ]
    name = f"SyncBN in {str(dtype).removeprefix('torch.')}"
    yield _finding(job, name, pairs, limit)
    buffers = job.gather(_flat(model.buffers()))[members]
    yield _finding(job, "  its statistics, between ranks", [(buffers, buffers[:1])], 0)


def _head(job: Job) -> Finding:
    head = ShardedClassifier(_FEATURES, _CLASSES, label_smoothing=0.1, device=job.device)
    weight = head.gather().weight.detach().to(job.device, torch.float64).requires_grad_()
    own = _own_rows(batches := _batches(job, _FEATURES), dist.get_rank())
    whole = torch.cat(batches).double().requires_grad_()
    labels = torch.randint(_CLASSES, (len(whole),)).to(job.device)
    (expected := F.cross_entropy(whole @ weight.T, labels, label_smoothing=0.1)).backward()
    (loss := head(x := whole.detach()[own].float().requires_grad_(), labels[own])).backward()
    pairs = [
        (loss, expected),
        (_gradient(x) / len(batches), _gradient(whole)[own]),  # DDP would divide it
        (_gradient(head.weight), _gradient(weight)[head.classes.start : head.classes.stop]),
    ]
    return _finding(job, "Sharded head", pairs, 1e-4)


def _training(job: Job) -> Finding:
    plain = nn.Sequential(_block(job), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone = DistributedDataParallel(job.convert(copy.deepcopy(plain)))
    head = ShardedClassifier(_FEATURES, _CLASSES, max_batch_size=4, device=job.device)
    linear, groups = head.gather().to(job.device, torch.float64), job.groups()
    ours = [*backbone.parameters(), head.weight]
    theirs = [*plain.double().parameters(), linear.weight]
    optimizer, plain_optimizer = (torch.optim.SGD(p, 0.05, 0.9) for p in (ours, theirs))

    def own_share() -> list[Tensor]:
        return [*theirs[:-1], linear.weight[head.classes.start : head.classes.stop]]

    def step(x: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        head(backbone(x), labels).backward()
        optimizer.step()

    start, captured = (
        _flat(own_share()),
        capture_step(step, [backbone, head], optimizer, strict=True),
    )
    for _ in range(_STEPS):
        images = _batches(job, _CHANNELS, 4, 4)
        labels = [torch.randint(_CLASSES, (len(x),)).to(job.device) for x in images]
        captured(images[dist.get_rank()], labels[dist.get_rank()])
        plain_optimizer.zero_grad()
        features = [plain(torch.cat([images[rank] for rank in group]).double()) for group in groups]
        targets = torch.cat([labels[rank] for group in groups for rank in group])
        F.cross_entropy(linear(torch.cat(features)), targets).backward()
        plain_optimizer.step()
    name = f"{_STEPS} steps under DDP, {captured.stats.replays} of them replayed"
    return _finding(job, name, [(_flat(ours) - start, _flat(own_share()) - start)], 1e-3)


def _block(job: Job) -> nn.Module:
    """With no kink, at which rounding would choose between two right gradients."""
    return Bottleneck(_CHANNELS, _FEATURES // 4, activation=nn.SiLU).to(job.device)


def _batches(job: Job, *shape: int) -> list[Tensor]:
    """One for each rank, with a size and mean of its own, so that local statistics would show."""
    kinds = [rank % 3 for rank in range(dist.get_world_size())]
    return [(torch.randn(2 + kind, *shape) + kind).to(job.device) for kind in kinds]


def _own_rows(batches: Sequence[Tensor], index: int) -> slice:
    first = sum(map(len, batches[:index]))
    return slice(first, first + len(batches[index]))


def _gradient(leaf: Tensor) -> Tensor:
    return torch.full_like(leaf, torch.nan) if leaf.grad is None else leaf.grad


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


@torch.no_grad()
def _finding(job: Job, name: str, pairs: Iterable[tuple[Tensor, Tensor]], limit: float) -> Finding:
    errors = [(ours - right.double()).norm() / right.double().norm() for ours, right in pairs]
    return Finding(name, job.gather(torch.stack(errors)).max().item(), limit)
