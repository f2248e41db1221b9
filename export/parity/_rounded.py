"""Parity for a quantised graph: each error is held against what the rounding explains.

What it explains is measured, as the difference between two copies of the graph. The plain one
rounds no activation. The noisy one rounds them all, and moves each weight by up to half its step.

It needs ONNX Runtime 1.30: before that, the CPU's Q truncates fp16 where it should round.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..graph._flow import after_selection, on_data
from ..graph._marks import STEP_KEY, Mark, folded_before
from ..graph._nodes import (
    add_initializer,
    append_after,
    attribute,
    node_like,
    op_type,
    optional_input,
    required_input,
)
from ..load._inputs import Tensors, as_feeds
from ..passes.quantise._insert import code_look_ups
from ..passes.quantise._layers import has_plain_weights
from ..passes.quantise._storage import stored_codes
from ..report import Comparison
from ..runtimes._backend import Arrays, Backend
from ..runtimes._onnxruntime import run_session, session_of, with_outputs
from ._outputs import Oracle
from ._tolerance import FEW_VALUES, LUCK, margin_for, tolerance_for

_DRAWS = 4  # of the noise, before a layer fails


class RoundedOracle:
    """The reference, whose own error is that of the artifact's rounding steps."""

    shakes_each_step = False

    def __init__(self, exact: Oracle, graph: ir.Model) -> None:
        self._exact, self._graph, self._selected = exact, graph, after_selection(graph)
        self._last: tuple[Tensors | None, Arrays] = None, {}
        self._noisy: dict[int, Any] = {}  # a session for each look

    def results(self, inputs: Tensors) -> Arrays:
        return self._exact.results(inputs)

    def other_results(self, inputs: Tensors) -> Arrays | None:
        return self._exact.other_results(inputs)

    def rough_results(self, inputs: Tensors, look: int) -> Arrays:
        if look:  # a row at a threshold is lost in some draws only
            return self._rounded(inputs, look)
        if self._last[0] is not inputs:
            self._last = inputs, self._rounded(inputs, 0)
        return self._last[1]

    def _rounded(self, inputs: Tensors, look: int) -> Arrays:
        if look not in self._noisy:
            self._noisy[look] = session_of(_noisy(self._graph.clone(), look), optimised=False)
        expected, feeds = self.results(inputs), as_feeds(inputs)
        plain = noisy = list(run_session(self._noisy[look], feeds).values())
        if any(y.dtype.kind == "f" and name not in self._selected for name, y in expected.items()):
            plain = list(run_session(self._plain, feeds).values())
        found = dict(expected)
        for (name, y), before, after in zip(expected.items(), plain, noisy, strict=False):
            is_aligned = y.dtype.kind == "f" and y.shape == before.shape == after.shape
            is_aligned &= name not in self._selected
            with np.errstate(invalid="ignore"):
                found[name] = y + np.nan_to_num(after - before) if is_aligned else after
        return found

    def runs(self, inputs: Tensors) -> bool:
        return self._exact.runs(inputs)

    def other_paths(self, inputs_at: Callable[[int], Tensors], sizes: list[int]) -> list[int]:
        return self._exact.other_paths(inputs_at, sizes)

    @cached_property
    def _plain(self) -> Any:
        return session_of(_plain(self._graph.clone()), optimised=False)


def compare_rounded_layers(
    runtime: Backend, marks: list[Mark], batch: Tensors, expected: Arrays
) -> list[Comparison]:
    """Each layer starts from the reference's values, so that its error is its own."""
    assert runtime.graph is not None
    marks = [mark for mark in marks if mark.value in expected]
    if not marks:
        return []
    cut, feeds = with_outputs(runtime.graph, [mark.value for mark in marks]), as_feeds(batch)
    for value in list(cut.graph.outputs):
        given = ir.val(f"{value.name}.given", value.dtype)
        for node, index in list(value.uses()):
            node.replace_input_with(index, given)
        cut.graph.inputs.append(given)
        feeds[given.name or ""] = expected[value.name or ""]

    def run(copy: ir.Model) -> Arrays:
        return run_session(session_of(copy, optimised=False), feeds)

    actual, plain = run(cut), run(_plain(cut.clone()))
    # A fault makes later steps clip, as in a tuned block, and that would pass for rounding. So
    # the plain copy is judged too, with no excuse for clipping. A trained model may count on it.
    clipped = None
    if any(STEP_KEY in node.metadata_props for node in cut.graph):
        clipped = run(_clipped(cut.clone()))
    folded, problems = folded_before(runtime.graph, marks), _wrong_steps(runtime.graph, marks)
    pairs = [(actual, plain), *([(plain, clipped)] if clipped else [])]

    def judged(mark: Mark, draws: list[Arrays]) -> Comparison:
        name, found = mark.value, []
        for y, quiet in pairs:
            squares = (np.square(each[name] - quiet[name].astype("f4")) for each in draws)
            noise = np.sqrt(sum(squares) / len(draws))
            found.append(_compare(mark.module, y[name], expected[name], noise, runtime))
        return next((each for each in found if not each.passed), found[0])

    draws = [run(_shaken(_noisy(cut.clone())))]
    layers = [judged(mark, draws) for mark in marks]
    # Behind a gate, a channel's error is nearly one number, and one draw of it may be small.
    if doubted := [mark for mark, layer in zip(marks, layers, strict=True) if not layer.passed]:
        for seed in range(1, _DRAWS):
            more = run(_shaken(_noisy(cut.clone(), seed)))
            draws.append({mark.value: more[mark.value] for mark in doubted})
        layers = [
            judged(m, draws) if m in doubted else x for m, x in zip(marks, layers, strict=True)
        ]
    for mark, layer in zip(marks, layers, strict=True):
        name = mark.value
        layer.folded = [other for other in folded[name] if other != mark.module]
        if name in problems:
            layer.error, layer.problem = None, problems[name]
    return layers


def _compare(
    name: str, actual: np.ndarray, expected: np.ndarray, noise: np.ndarray, runtime: Backend
) -> Comparison:
    """The channel whose error lies furthest above its noise speaks for the layer."""
    least, finite = tolerance_for(0, runtime.precision, FEW_VALUES), np.isfinite(expected)
    if actual.shape != expected.shape or not np.isfinite(actual[finite]).all():
        return Comparison(name, None, least, "not finite, or of another shape")
    peak = float(np.abs(expected).max(where=finite, initial=0)) or 1.0
    axis = min(-1 if expected.ndim == 3 else 1, expected.ndim - 1) % max(expected.ndim, 1)
    others = tuple(other for other in range(expected.ndim) if other != axis)

    def spread(x: np.ndarray) -> np.ndarray:
        x = np.where(finite, x, 0) / np.float32(peak)
        return np.atleast_1d(np.sqrt(np.square(x).mean(others))) if x.size else np.zeros(1)

    with np.errstate(invalid="ignore"):
        errors, explained = spread(actual - expected), np.nan_to_num(spread(noise))
    # One channel's noise may be small by luck, so none is held to less than the layer's.
    explained = np.maximum(explained, np.sqrt(np.square(explained).mean()))
    margin = margin_for(runtime.quantised) * (LUCK if expected.size < FEW_VALUES else 1)
    if expected.size < FEW_VALUES * len(errors):  # the largest of many single errors is larger
        margin *= 1.5
    limits = margin * explained + least
    worst = int((errors / limits).argmax())
    return Comparison(name, float(errors[worst]), float(limits[worst]))


def _dequantisers(model: ir.Model) -> tuple[list[tuple[ir.Node, ir.Node]], list[ir.Node]]:
    """The Q and DQ of each activation, and the DQ of each weight."""
    data, pairs, weights = on_data(model), [], []
    for node in (node for node in model.graph if op_type(node) == "DequantizeLinear"):
        source = required_input(node)
        if source not in data:
            weights.append(node)
        elif (producer := source.producer()) and op_type(producer) == "QuantizeLinear":
            pairs.append((producer, node))
    return pairs, weights


def _plain(model: ir.Model) -> ir.Model:
    for quantise, dequantise in _dequantisers(model)[0]:
        dequantise.op_type = "Identity"
        dequantise.attributes.clear()
        dequantise.resize_inputs(1)
        dequantise.replace_input_with(0, quantise.inputs[0])
    passes.RemoveUnusedNodesPass()(model)
    return model


def _clipped(model: ir.Model) -> ir.Model:
    """Each activation keeps its range, but is not rounded."""
    for quantise, dequantise in _dequantisers(model)[0]:
        step, zero = _step_of(quantise), optional_input(quantise, 2)
        if step is None or step.size != 1 or zero is None or zero.const_value is None:
            continue
        code = zero.const_value.numpy()
        limits = np.iinfo(code.dtype) if code.dtype.kind in "iu" else ml_dtypes.finfo(code.dtype)
        dequantise.op_type = "Clip"
        dequantise.attributes.clear()
        dequantise.resize_inputs(3)
        dequantise.replace_input_with(0, quantise.inputs[0])
        for index, end in enumerate((limits.min, limits.max), 1):
            bound = np.array((float(end) - float(code.item())) * step.item(), step.dtype)
            name = f"{dequantise.outputs[0].name}.end{index}"
            dequantise.replace_input_with(index, add_initializer(model.graph, name, bound))
    passes.RemoveUnusedNodesPass()(model)
    return model


def _noisy(model: ir.Model, seed: int = 0) -> ir.Model:
    (pairs, weights), random = _dequantisers(model), np.random.default_rng(seed)
    for quantise, dequantise in pairs:  # a pair whose halves disagree is no rounding
        for index in range(1, min(len(quantise.inputs), len(dequantise.inputs))):
            dequantise.replace_input_with(index, quantise.inputs[index])
    for node in weights:
        stored, steps, weight = required_input(node), _step_of(node), node.outputs[0]
        if steps is None or steps.ndim > 1 or stored.shape is None or not stored.shape.is_static():
            continue
        shape, dtype = stored.shape.numpy(), steps.dtype
        noise = random.random(shape, np.float32) - 0.5
        if stored.dtype is not None and stored.dtype.is_floating_point():
            op, noise = "Mul", 1 + noise / 11  # between the steps of 1/8 and 1/16 of three bits
        else:
            axis = attribute(node, "axis", 1) % max(len(shape), 1)
            op = "Add"
            noise *= steps.reshape([-1 if a == axis else 1 for a in range(len(shape))])
        constant = add_initializer(model.graph, f"{weight.name}.noise", noise.astype(dtype))
        append_after(weight, node_like(weight, op, [weight, constant]))
    for weight in stored_codes(model):
        noise = random.random(weight.shape.numpy(), np.float32) - 0.5  # type: ignore[union-attr]
        constant = add_initializer(model.graph, f"{weight.name}.noise", noise)
        append_after(weight, node_like(weight, "Add", [weight, constant]))
    for look_up, rows in code_look_ups(model):
        noise = random.random(required_input(look_up).shape.numpy(), np.float32) - 0.5  # type: ignore[union-attr]
        table = add_initializer(model.graph, f"{rows.name}.noise", noise)
        model.graph.insert_before(
            look_up, own := node_like(rows, "Gather", [table, required_input(look_up, 1)])
        )
        own.outputs[0].name = f"{table.name}.rows"
        append_after(rows, node_like(rows, "Add", [rows, own.outputs[0]]))
    return model


def _shaken(model: ir.Model) -> ir.Model:
    """A layer may be in floats because its terms cancel, and then fp32's own rounding shows.

    So each computes at another scale, where every sum rounds anew.
    """
    factor = add_initializer(model.graph, "trainops.shake", np.array(1.37, np.float32))
    for node in filter(has_plain_weights, list(model.graph)):
        for index in 0, 2:
            if x := optional_input(node, index):
                model.graph.insert_before(node, scaled := node_like(x, "Mul", [x, factor]))
                scaled.name = scaled.outputs[0].name = f"{node.outputs[0].name}.shaken{index}"
                node.replace_input_with(index, scaled.outputs[0])
        append_after(y := node.outputs[0], node_like(y, "Div", [y, factor]))
    return model


def _step_of(node: ir.Node) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(required_input(node, 1))
    return None if tensor is None else tensor.numpy()


def _wrong_steps(model: ir.Model, marks: list[Mark]) -> Mapping[str, str]:
    """A step that is not the calibrated one, by the first marked value that it reaches."""
    marked, found = {mark.value for mark in marks}, {}
    for quantise, dequantise in _dequantisers(model)[0]:
        stored = [_step_of(node) for node in (quantise, dequantise)]
        steps = [float(step.item()) for step in stored if step is not None and step.size == 1]
        wanted = float(quantise.metadata_props.get(STEP_KEY, steps[0] if steps else 0))
        if wrong := [step for step in steps if not np.isclose(step, wanted, 1e-3, 0)]:
            reached = {dequantise.outputs[0]}
            for node in model.graph:
                if node is dequantise or reached.intersection(node.inputs):
                    reached.update(node.outputs)
                    if (name := node.outputs[0].name or "") in marked:
                        found[name] = f"its input's step is {wrong[0]:.3g}, not {wanted:.3g}"
                        break
    return found
