"""The logits of tensor parallelism, as the loss needs them: a plain shard and its place."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup


def local_logits(
    logits: Any, num_classes: int | None
) -> tuple[Tensor, int, int, ProcessGroup | None]:
    """This rank's logits, the number of classes, this rank's first class, and the group."""
    total, mesh = logits.shape[-1], logits.device_mesh
    if num_classes not in (None, total):
        raise ValueError(f"num_classes is {num_classes}, but the DTensor has {total} classes.")
    split = [axis for axis, how in enumerate(logits.placements) if not how.is_replicate()]
    if not split:
        return logits.to_local(), total, 0, None
    how = logits.placements[split[0]]
    if len(split) > 1 or not (how.is_shard(logits.dim() - 1) or how.is_shard(-1)):
        raise ValueError(
            "the logits must be sharded by class along one axis of their mesh, and replicated "
            f"along the others, but are {logits.placements}. Redistribute them to Shard(-1)."
        )
    # As torch.chunk splits, which is not as class_range does.
    each = -(-total // mesh.size(split[0]))
    start = min(each * mesh.get_local_rank(split[0]), total)
    return logits.to_local(), total, start, mesh.get_group(split[0])


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor
