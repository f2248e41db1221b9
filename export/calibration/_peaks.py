"""The largest value of each activation, from a run of the fp32 graph."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..core._files import scratch_folder
from ..graph._nodes import node_like
from ..graph._onnx_file import save_onnx
from ..runtimes._backend import Arrays
from ..runtimes._onnxruntime import cpu_session, run_session


def measure_peaks(model: ir.Model, batches: Iterable[Arrays]) -> dict[str, float]:
    """The largest magnitude of each fp32 activation, by name."""
    probe = model.clone()
    graph = probe.graph
    values = [
        v
        for v in (*graph.inputs, *(v for n in graph for v in n.outputs))
        if v.dtype == ir.DataType.FLOAT
    ]
    graph.outputs.clear()
    for value in values:
        magnitude = node_like(value, "Abs", [value])
        peak = node_like(value, "ReduceMax", magnitude.outputs, {"keepdims": 0})
        peak.outputs[0].shape = ir.Shape([])
        graph.extend([magnitude, peak])
        graph.outputs.append(peak.outputs[0])
    if not values:
        return {}
    with scratch_folder() as folder:
        save_onnx(probe, Path(folder, "model.onnx"))
        session = cpu_session(Path(folder, "model.onnx"), optimised=False)
        peaks = np.zeros(len(values))
        for feeds in batches:
            peaks = np.maximum(peaks, list(run_session(session, feeds).values()))
    return {value.name or "": float(peak) for value, peak in zip(values, peaks, strict=True)}
