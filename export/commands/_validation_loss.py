"""Adds the cross-entropy plugin to a classifier's graph."""

import onnx_ir as ir

from trt_plugins._cross_entropy import CrossEntropy

from ..core._errors import ExportError, explained, listing
from ..core._files import PathLike, existing_file, staged
from ..graph._onnx_file import check_spares_source, load_onnx, save_onnx
from ..passes.plugins._nodes import FLOATS, plugin_node


def add_validation_loss(
    onnx_in: PathLike,
    onnx_out: PathLike,
    *,
    logits: str | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> None:
    """Writes a copy, for `build_engine`, with an int64 input "labels" and an fp32 output "loss".

    Both have one value for each row of the output named `logits` (default: the first), whose last
    axis holds the classes. The options mean what they mean in `trainops.sharded_cross_entropy`.
    """
    with explained("The loss cannot be set up"):
        settings = CrossEntropy(int(ignore_index), float(label_smoothing), float(z_loss))
    model = load_onnx(source := existing_file(onnx_in, "ONNX file"))
    check_spares_source(model, source, onnx_out)
    graph = model.graph
    outputs = {value.name or "": value for value in graph.outputs}
    scores = graph.outputs[0] if logits is None else outputs.get(logits)
    if scores is None or scores.dtype not in FLOATS or len(scores.shape or ()) < 2:
        raise ExportError(
            "`logits` must name a floating-point output of shape (rows, ..., classes). "
            f"The outputs of {onnx_in} are {listing(list(outputs), 8)}."
        )
    if taken := {"labels", "loss"} & ir.convenience.create_value_mapping(graph).keys():
        raise ExportError(f"{onnx_in} already has a value named {min(taken)!r}. Rename it.")

    rows = ir.Shape(list(scores.shape or ())[:-1])
    labels, loss = (
        ir.val("labels", ir.DataType.INT64, rows),
        ir.val("loss", ir.DataType.FLOAT, rows),
    )
    graph.inputs.append(labels)
    graph.append(plugin_node(model, settings, [scores, labels], [loss], "validation_loss"))
    graph.outputs.append(loss)
    with staged(onnx_out) as draft:
        save_onnx(model, draft)
