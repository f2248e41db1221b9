"""What Triton must be told of an artifact: its tensors, and whether requests may be batched.

They may only if each output has a row for each sample, which the other samples do not change. That
is tried on made-up inputs, and where those do not run, the axes' names decide. Triton forms batches
from 1 up, so batching is off for an engine whose smallest batch is larger.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..graph._nodes import op_type
from ..graph._specs import tensor_specs
from ..graph._terms import broken, read_terms
from ..load._inputs import as_feeds, random_inputs
from ..report import Condition, EngineReport, TensorSpec
from ..runtimes._onnxruntime import OnnxRuntime

ONNX_BATCH = 32  # an ONNX file has no largest batch of its own
_SIZE_TO_TRY = 64  # of other dynamic axes
Profile = Mapping[str, Sequence[int]]


@dataclass
class Interface:
    platform: str
    inputs: list[TensorSpec]  # a dynamic axis has a name
    outputs: list[TensorSpec]
    usual_batch: int
    most_batch: int  # 0 if requests are not batched
    on_cpu: bool = False


def of_onnx_file(path: Path, model: ir.Model) -> Interface:
    """Triton refuses an output whose shape is not the one that ONNX Runtime infers."""
    runtime, terms = OnnxRuntime(path), read_terms(model)
    inferred = runtime.output_shapes()
    outputs = [replace(s, shape=inferred[s.name]) for s in tensor_specs(model.graph.outputs)]
    for value in (*model.graph.inputs, *model.graph.outputs):
        if (
            value.shape is None
            and not value.is_initializer()
            and not inferred.get(value.name or "")
        ):
            raise ExportError(
                f"Triton needs the number of axes of {value.name}, which {path} lacks."
            )
    batches = _batch_sizes(runtime.inputs, outputs, {}, terms.conditions, runtime)
    on_cpu = terms.target == "onnxruntime" or (not terms.target and _has_cpu_codes(model))
    return Interface("onnxruntime_onnx", runtime.inputs, outputs, *batches, on_cpu)


def _has_cpu_codes(model: ir.Model) -> bool:
    """As another tool quantises for a CPU: no GPU kernel takes unsigned codes."""
    return any(
        op_type(node) == "DynamicQuantizeLinear"
        or (
            op_type(node) == "QuantizeLinear"
            and all(zero is None or zero.dtype == ir.DataType.UINT8 for zero in node.inputs[2:])
        )
        for node in model.graph
    )


def of_engine(record: EngineReport, source: Path | None) -> Interface:
    for spec in (spec for spec in (*record.inputs, *record.outputs) if not spec.shape):
        raise ExportError(f"Triton takes no scalar in an engine. Give {spec.name} an axis of 1.")
    try:
        runtime = OnnxRuntime(source) if source else None
    except ExportError:  # it has TensorRT's own plugins
        runtime = None
    profile = record.profile
    batches = _batch_sizes(record.inputs, record.outputs, profile, record.conditions, runtime)
    fixed = {axis: sizes[0] for axis, sizes in profile.items() if sizes[0] == sizes[-1]}
    inputs, outputs = (
        [
            TensorSpec(
                spec.name,
                spec.dtype.replace("float64", "float32"),  # as TensorRT's parser does
                [fixed.get(size, size) if isinstance(size, str) else size for size in spec.shape],
            )
            for spec in specs
        ]
        for specs in (record.inputs, record.outputs)
    )
    return Interface("tensorrt_plan", inputs, outputs, *batches)


def _batch_sizes(
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    profile: Profile,
    conditions: list[Condition],
    runtime: OnnxRuntime | None,
) -> tuple[int, int]:
    """The usual and the largest. Triton forms any batch from 1 up, or else none: (0, 0)."""
    leading = [spec.shape[0] if spec.shape else 0 for spec in (*inputs, *outputs)]
    if not inputs or not all(isinstance(size, str) for size in leading):
        return 0, 0
    labels = [str(label) for label in leading[: len(inputs)]]
    leasts, usuals, mosts = zip(*(profile.get(x, (1, 0, ONNX_BATCH)) for x in labels), strict=True)
    sizes = range(1, min(*mosts, 2**16) + 1)
    wrong = (size for size in sizes if broken(conditions, dict.fromkeys(labels, size)))
    most = next(wrong, min(mosts) + 1) - 1
    if max(leasts) > 1 or not most:
        return 0, 0
    apart = runtime and _keeps_samples_apart(runtime, labels, min(most, 3), profile)
    is_batched = len(set(leading)) == 1 if apart is None else apart
    return (min(*usuals, most), most) if is_batched else (0, 0)


def _keeps_samples_apart(
    runtime: OnnxRuntime, labels: list[str], count: int, profile: Profile
) -> bool | None:
    """A batch holds several clients' requests. None if made-up inputs do not run."""

    def size_of(size: int | str) -> int:
        if isinstance(size, int):
            return size
        return count if size in labels else profile.get(size, [_SIZE_TO_TRY])[0]

    try:
        specs = [replace(spec, shape=list(map(size_of, spec.shape))) for spec in runtime.inputs]
        feeds = as_feeds(dict(zip((s.name for s in specs), random_inputs(specs), strict=True)))
        others = {name: np.concatenate([x[:1]] * count) for name, x in feeds.items()}
        results = [list(runtime.run(each).values()) for each in (feeds, others)]
    except ExportError:
        return None
    for a, b in zip(*results, strict=True):
        if a.shape != b.shape or a.shape[:1] != (count,):
            return False
        slack = 1e-2 * np.abs(np.nan_to_num(a, posinf=0, neginf=0), dtype=float).max(initial=0)
        if not np.allclose(a[0], b[0], 0, slack, equal_nan=True):
            return False
    return True
