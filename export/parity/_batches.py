"""Cuts the inputs into batches that an artifact takes, and tries each dynamic axis at two sizes."""

from collections.abc import Callable

import torch

from ..core._errors import ExportError
from ..load._inputs import Tensors, with_batch
from ..report import TensorSpec
from ..runtimes._backend import Backend

MAX_BATCH = 16
VALUES_PER_BATCH = 2**20  # of the input; every layer of one batch is held in memory


def batches_for(
    inputs: list[TensorSpec], data: Tensors, ranges: dict[str, tuple[int, int]] | None = None
) -> list[Tensors]:
    specs = [spec for spec in inputs if spec.shape]
    if not specs:
        return [data]
    axis, count = specs[0].shape[0], len(data[specs[0].name])
    batched = [spec.name for spec in specs if spec.shape[0] == axis]
    for name in batched:
        if len(data[name]) != count:
            raise ExportError(
                f"{batched[0]} has {count} samples, but {name} has {len(data[name])}."
            )
    least, most = (
        (axis, axis) if isinstance(axis, int) else (ranges or {}).get(axis, (1, MAX_BATCH))
    )
    fitting = VALUES_PER_BATCH * count // sum(data[name].numel() for name in batched)
    size = min(most, max(least, 2, min(fitting, MAX_BATCH)))

    batches = []
    for start in range(0, count, size):
        batch = data | {name: data[name][start : start + size] for name in batched}
        # A lone last sample gets company: statistics of the batch need two.
        wanted = max(least, len(batch[batched[0]]), 2 if start and size > 1 else 1)
        batches.append(with_batch(batch, batched, wanted))
    sizes = {len(batch[batched[0]]) for batch in batches}
    others = [n for n in (3, 2, least, least + 1) if least <= n <= most and n not in sizes]
    if len(sizes) == 1 and others:
        batches.append(with_batch(data, batched, others[0]))
    return batches


def resized_batches(
    backend: Backend, batch: Tensors, runs: Callable[[Tensors], bool]
) -> list[Tensors]:
    """For each other dynamic axis, a batch with that axis doubled, if the model `runs` on it."""
    found = []
    places: dict[str, list[tuple[str, int]]] = {}
    for spec in backend.inputs:
        for axis, label in enumerate(spec.shape):
            if axis and isinstance(label, str):
                places.setdefault(label, []).append((spec.name, axis))
    for label, uses in places.items():
        size = batch[uses[0][0]].shape[uses[0][1]]
        least, most = backend.ranges.get(label, (2, 2 * size))
        for other in (n for n in (2 * size, size // 2) if least <= n <= most):
            resized = dict(batch)
            for name, axis in uses:
                indices = torch.arange(other) % batch[name].shape[axis]
                resized[name] = resized[name].index_select(axis, indices)
            if runs(resized):
                found.append(resized)
                break
        else:
            backend.notes.append(f"The dynamic axis {label} was checked at size {size} only.")
    return found
