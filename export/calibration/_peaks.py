"""The largest value of each activation, from a run of the fp32 graph."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ..graph._nodes import node_like
from ..runtimes._backend import Arrays
from ..runtimes._onnxruntime import run_session, session_of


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
    session, peaks = session_of(probe, optimised=False), np.zeros(len(values))
    for feeds in batches:
        peaks = np.maximum(peaks, list(run_session(session, feeds).values()))
    return {value.name or "": float(peak) for value, peak in zip(values, peaks, strict=True)}
