"""Finds a model's layers in a file that has no marks, because another tool wrote it."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..graph._marks import Mark
from ..load._inputs import Tensors, as_feeds
from ..runtimes._onnxruntime import OnnxRuntime, run_session, with_outputs
from ._reference import Reference

_SAMPLE = 512  # values of each tensor that are compared
_MAX_DISTANCE = 0.5  # relative; unrelated tensors lie at about 1 or more


def guess_marks(reference: Reference, runtime: OnnxRuntime, batch: Tensors) -> list[Mark]:
    """Pairs a layer and a value if each is the other's nearest. A layer folded away gets none."""
    layers = defaultdict(list)
    calls = reference.each_layer(
        batch,
        lambda module, call, y: layers[tuple(y.shape)].append((module, call, _sample(y.numpy()))),
    )
    passes.ShapeInferencePass(strict_mode=False)(runtime.graph)
    floats = ir.DataType.FLOAT, ir.DataType.FLOAT16
    names = [v.name for n in runtime.graph.graph for v in n.outputs if v.name and v.dtype in floats]
    if not names:
        return []
    session = runtime.session_for(with_outputs(runtime.graph, names))
    values = defaultdict(list)
    for name, array in run_session(session, as_feeds(batch)).items():
        values[array.shape].append((name, _sample(array)))

    marks = {}
    for shape in layers.keys() & values.keys():
        found = np.stack([sample for _, sample in values[shape]])
        distances = np.stack([_distance(found, sample) for *_, sample in layers[shape]])
        for row, column in enumerate(distances.argmin(1)):
            if distances[:, column].argmin() == row and distances[row, column] < _MAX_DISTANCE:
                (module, call, _), name = layers[shape][row], values[shape][column][0]
                marks[name] = Mark(name, module, call, calls[module])
    return [marks[name] for name in names if name in marks]


def _sample(array: np.ndarray) -> np.ndarray:
    places = np.random.default_rng(0).choice(array.size, min(array.size, _SAMPLE), replace=False)
    return np.nan_to_num(array.ravel()[places].astype(np.float64), posinf=0, neginf=0)


def _distance(candidates: np.ndarray, sample: np.ndarray) -> np.ndarray:
    return np.linalg.norm(candidates - sample, axis=1) / (np.linalg.norm(sample) or 1)
