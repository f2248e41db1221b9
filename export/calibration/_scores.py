"""Finds the output whose winning class an accuracy budget counts, or refuses the budget.

The largest entry of an embedding or of a detector's row means nothing, and a budget on it would
hold or fail by chance.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError
from ..core._progress import step
from ..graph._flow import after_selection, on_data
from ..graph._nodes import op_type
from ..load._inputs import as_feeds
from ..load._samples import Samples
from ..parity._task import unclear_labels
from ..runtimes._onnxruntime import run_session, session_of
from ._variance import MANY_CLASSES

_SOFTMAXES = ("Softmax", "LogSoftmax")
_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_KEEP_SCORES = (
    *("Add", "Mul", "Div", "Sigmoid", "Cast", "Identity", "Resize", "Slice", "Gather"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("GlobalAveragePool", "AveragePool", "ReduceMean"),
)
_NO_SCORES = re.compile("embed|feat|hidden|latent|pooler|descriptor|box|point|depth", re.I)


@dataclass
class Scores:
    output: str
    winners: list[np.ndarray]  # of the fp32 graph, for each sample
    labels: np.ndarray | None
    unclear: str  # why there are no labels
    may_be_numbers: bool = False  # a few values from a dense layer, as a regression has too


def find_scores(model: ir.Model, samples: Samples, is_stated: bool) -> Scores:
    """`is_stated` if the user has said that the output is scores."""
    picked = after_selection(model)
    steady = [
        v for v in model.graph.outputs if v.dtype == ir.DataType.FLOAT and v.name not in picked
    ]
    if not steady:
        _refuse("the model has none")
    output, winners, leads, shapes = steady[0], [], [], set()
    with step("Running the model on the unseen samples") as done:
        for y in by_sample(model, samples, output.name or ""):
            axis = -1 if y.ndim == 2 else 0
            if not y.ndim or y.shape[axis] < 2:
                _refuse(f"{output.name} has one number")
            winners.append(winners_in(y))
            leads.append(np.median((y.max(axis) - y.mean(axis)) / (y.std(axis) + 1e-30)))
            shapes.add(y.shape)
            done(len(winners) / len(samples))
    classes, unclear = y.shape[axis], "its output is not shaped (samples, classes)"
    if shapes == {(classes,)}:
        unclear = unclear_labels(samples, classes)
    if not unclear and samples.labels is not None:
        labels = samples.labels[samples.order]
        top1, chance = float(np.mean(np.array(winners) == labels)), 1 / classes
        if top1 <= chance + 3 * math.sqrt(chance * (1 - chance) / len(labels)):
            _refuse(f"{output.name} names the labels no better than chance ({top1:.1%})")
        return Scores(output.name or "", winners, labels, "")
    if is_stated:
        return Scores(output.name or "", winners, None, unclear)

    last, unless = _last_layer(output, on_data(model)), f"Labels would tell, but {unclear}"
    if len({str(value.shape) for value in model.graph.outputs}) > 1:
        _refuse(f"the model has outputs of several kinds. {unless}")
    if last not in _SOFTMAXES and _NO_SCORES.search(output.name or ""):
        _refuse(f"{output.name} is, by its name, something else. {unless}")
    if last not in (*_SOFTMAXES, *_LAYERS):
        _refuse(f"{output.name} comes from {last or 'the input'}, as no classifier's do. {unless}")
    if last in _LAYERS:
        if classes >= MANY_CLASSES and np.median(leads) < math.sqrt(2 * math.log(classes)):
            _refuse(f"no entry of {output.name} stands out, as in an embedding. {unless}")
        if y.ndim == 3 and any(spec.shape[1:2] == [classes] for spec in samples.specs):
            _refuse(f"{output.name} has the input's channels. If those are classes, add a softmax")
    is_open = last in _LAYERS and classes < MANY_CLASSES
    return Scores(output.name or "", winners, None, unclear, is_open)


def by_sample(model: ir.Model, samples: Samples, output: str) -> Iterator[np.ndarray]:
    session = session_of(model, optimised=True)
    for batch in samples.batches():
        y = run_session(session, as_feeds(batch.inputs))[output]
        if not samples.batched or y.shape[:1] != batch.inputs[samples.batched[0]].shape[:1]:
            raise ExportError("--max-drop needs an output whose first axis is the batch.")
        yield from y[: batch.samples].astype(np.float32)


def winners_in(scores: np.ndarray) -> np.ndarray:
    """Of one sample. Classes come last for a sequence, and else first. A map is thinned out."""
    found = np.ravel(scores.argmax(-1 if scores.ndim == 2 else 0))
    return found[:: 1 + len(found) // 1024].astype(np.int32).squeeze()


def _last_layer(value: ir.Value, data: set[ir.Value]) -> str:
    """The operator that made the value, past those that keep scores what they are."""
    while (node := value.producer()) and op_type(node) in _KEEP_SCORES:
        sources = [source for source in node.inputs if source in data]
        if len(sources) != 1 or sources[0] is None:
            break
        value = sources[0]
    return op_type(node)


def _refuse(reason: str) -> NoReturn:
    raise ExportError(
        f"--max-drop needs an output with a score for each of several classes, and {reason}. "
        "Name the task's own figure with --metric, or leave it out for the default budget."
    )
