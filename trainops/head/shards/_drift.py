"""Compares the ranks all through training, in a few numbers and with no wait for the GPU.

A report has two intervals, which must overlap between all ranks: one for a digest of the replicas,
and one for the factor by which the gradient of this rank's classes was scaled after backward.
"""

import gc
import math
from collections.abc import Iterable
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ...runtime import _torch_private as private
from ...runtime._dtypes import wide
from ...runtime._exchanges import can_read
from ...runtime._instances import instances_of

REPORT_SIZE = 4  # both lower ends, then both upper ends negated, so that one maximum joins reports
SAMPLED_ROWS = 64
# Relative. DDP keeps replicas equal to the bit, and norms are summed in float64, in any order.
# Replicas that each compute their own gradient differ by rounding.
_UNDER_DDP, _ON_THEIR_OWN = 1e-13, 1e-6
_CLIP = "Use trainops.clip_grad_norm_(model, max_norm), or train through trainops.trainers."
_DRIFT = (
    "parameters that should be equal on all ranks have drifted apart. Clipping or scaling by each "
    f"rank's own norm does that. {_CLIP} Otherwise, wrap them in DistributedDataParallel, or "
    "declare a rank's own rows with trainops.mark_sharded."
)
_FACTORS = (
    "the ranks scaled their classes' gradients by different factors, as clipping by each rank's "
    f"own norm does. {_CLIP}"
)
_EITHER = (  # a device assertion takes 255 characters
    "trainops: replicas have drifted apart, or the ranks scaled gradients by different factors. "
    "Clip with trainops.clip_grad_norm_, keep replicas in DDP, and declare other shards with "
    "trainops.mark_sharded."
)


def blank_report(device: torch.device) -> Tensor:
    return torch.full((REPORT_SIZE,), -math.inf, dtype=torch.float64, device=device)


def check_reports(reports: Tensor, own: Tensor) -> None:
    """`reports` has a row for each rank."""
    ends = reports.amax(0)
    overlap = ends[:2] <= -ends[2:]
    if torch.compiler.is_compiling() or not can_read(reports):
        private.assert_async(overlap.all(), _EITHER)
    elif not overlap.all():
        own.fill_(-math.inf)  # so that a program can load a checkpoint and go on
        raise RuntimeError(_FACTORS if overlap[0] else _DRIFT)


def write_report(
    report: Tensor, exact: list[Tensor], rounded: list[Tensor], factor: Tensor
) -> None:
    first, second = _digest(exact, report.device), _digest(rounded, report.device)
    total, slack = first + second, first * _UNDER_DDP + second * _ON_THEIR_OWN
    torch.stack([total - slack, factor[0], -total - slack, -factor[1]], out=report)


def _digest(replicas: Iterable[Tensor], device: torch.device) -> Tensor:
    """The sum of their norms. One that is not finite counts as zero."""
    plain = [torch.view_as_real(t) if t.is_complex() else t for t in replicas if t.numel()]
    total = torch.zeros((), dtype=torch.float64, device=device)
    for _, alike in groupby(sorted(plain, key=_kind), _kind):
        norms = torch.stack(list(private.foreach_norm(list(alike), torch.float64)))
        total += norms.nan_to_num_(0, 0, 0).sum().to(device, non_blocking=device.type == "cuda")
    return total


def _kind(tensor: Tensor) -> tuple[int, int]:
    return tensor.get_device(), id(tensor.dtype)


def values_of(gradient: Tensor) -> Tensor:
    return private.sparse_entries(gradient)[1] if gradient.is_sparse else gradient


def sample_rows(gradient: Tensor, into: Tensor) -> None:
    """The sizes of rows from all over. The rest of `into` stays."""
    values = values_of(gradient)
    rows = values[:: max(1, len(values) // len(into))][: len(into)].unsqueeze(-1).flatten(1)
    torch.linalg.vector_norm(rows, 1, 1, dtype=wide(rows.dtype), out=into[: len(rows)])


def common_factor(before: Tensor, gradient: Tensor | None) -> Tensor:
    """The interval of the one factor that turns the sample `before` into `gradient`'s.

    It is unbounded where there is none, as after clipping by value, which is right for any split.
    """
    unbounded = torch.stack([before.new_full((), end) for end in (-math.inf, math.inf)]).double()
    if gradient is None:
        return unbounded
    sample_rows(gradient, after := torch.full_like(before, math.nan))
    counts = (before > 0) & ~after.isnan()
    pairs = torch.stack([after / before, before]).double()
    low, high = pairs.where(counts, math.inf).amin(1), pairs.where(counts, -math.inf).amax(1)
    slack = 1 + 16 * torch.finfo(before.dtype).eps + 2 * torch.finfo(gradient.dtype).eps
    # Rows that are all alike would have one factor whatever was done to them.
    is_common = (high[0] <= low[0] * slack) & (high[1] > low[1] * slack**2) & high[0].isfinite()
    return torch.stack([low[0] / slack, high[0] * slack]).where(is_common, unbounded)


def under_ddp(group: ProcessGroup) -> tuple[set[Tensor], set[Tensor]]:
    """The parameters that DDP keeps equal on all of the group's ranks, and those that it does not.

    They may have another optimiser than the classes, or be compiled out of autograd's sight.
    """
    if instances_of(DistributedDataParallel):
        gc.collect()  # which the ranks would else do at different times
    equal: set[Tensor] = set()
    others: set[Tensor] = set()
    members = set(dist.get_process_group_ranks(group))
    for ddp in instances_of(DistributedDataParallel):
        if private.is_alive(getattr(ddp, "process_group", None)):  # type: ignore[arg-type]
            others.update(ddp.parameters())
            if members <= set(dist.get_process_group_ranks(ddp.process_group)):
                equal.update(private.parameters_of_ddp(ddp))
    return equal, others - equal


def may_be_replica(parameter: Tensor) -> bool:
    """FSDP's parameters are subclasses, or marked."""
    return (
        type(parameter) in (nn.Parameter, Tensor)
        and parameter.requires_grad
        and not private.is_flattened_by_fsdp(parameter)
    )
