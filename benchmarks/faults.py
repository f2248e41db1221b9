"""Plants one fault at a time in a right ONNX file, and asks `verify` about it."""

import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

import trainops_export

METHOD = (
    "Each fault is planted in the fp32 file, in a layer drawn with a fixed seed, and verified on "
    "one random sample. One weight moves by its tensor's deviation. One batch norm's variances are "
    "2% off. The slice of an output that has the smallest values is 10% too small. One "
    "convolution's padding moves to one side. In the fp16 file, the first output is a tenth "
    "larger, or the model has other weights, each matrix moved by a tenth of its deviation. A dash "
    "marks a model without such a layer."
)
Feeds = dict[str, np.ndarray]


def verdicts(model: nn.Module, path: Path, inputs: list[torch.Tensor]) -> dict[str, str | None]:
    def verdict(model: nn.Module, path: Path) -> str:
        return "MISSED" if trainops_export.verify(model, path, inputs).passed else "caught"

    def planted(fault: Callable[[onnx.GraphProto], bool]) -> str | None:
        file = onnx.load(path)
        if not fault(file.graph):
            return None
        onnx.save(file, path.with_name("faulty.onnx"))
        return verdict(model, path.with_name("faulty.onnx"))

    if not (right := trainops_export.verify(model, path, inputs)).passed:
        print(right)
        return {"Right, fp32": "FAILS"}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    stale = with_stale_statistics(model)
    return {
        "One weight": planted(one_weight),
        "Statistics": None if stale is None else verdict(stale, path),
        "Small output": planted(lambda graph: small_output(graph, session.run(None, feeds))),
        "Padding": planted(one_padding),
    }


def half_verdicts(model: nn.Module, path: Path, inputs: list[torch.Tensor]) -> dict[str, str]:
    def verdict(model: nn.Module, path: Path) -> str:
        return "MISSED" if trainops_export.verify(model, path, inputs).passed else "caught"

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    larger = a_tenth_larger(onnx.load(path), session.run(None, feeds))
    assert larger is not None
    onnx.save(larger, path.with_name("faulty.onnx"))
    other = copy.deepcopy(model)
    for weight in (weight.data for weight in other.parameters() if weight.ndim > 1):
        weight += 0.1 * weight.std() * torch.randn_like(weight)
    return {
        "A tenth, fp16": verdict(model, path.with_name("faulty.onnx")),
        "Other weights, fp16": verdict(other, path),
    }


def a_tenth_larger(file: onnx.ModelProto, outputs: list[np.ndarray]) -> onnx.ModelProto | None:
    """A copy in which that holds for the first floating-point output that is not all zeros."""
    for info, y in zip(file.graph.output, outputs, strict=True):
        if y.dtype.kind == "f" and y[np.isfinite(y)].any():
            faulty = copy.deepcopy(file)
            _multiply(faulty.graph, info.name, np.array(1.1, y.dtype))
            return faulty
    return None


def _multiply(graph: onnx.GraphProto, output: str, factors: np.ndarray) -> None:
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = ["before_fault" if other == output else other for other in names]
    constant = helper.make_node("Constant", [], ["fault"], value=numpy_helper.from_array(factors))
    graph.node.extend([constant, helper.make_node("Mul", ["before_fault", "fault"], [output])])


def _drawn(count: int) -> int:
    return int(np.random.default_rng(1).integers(count))


def one_weight(graph: onnx.GraphProto) -> bool:
    used = {node.input[1] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    weights = [tensor for tensor in graph.initializer if tensor.name in used]
    tensor = weights[_drawn(len(weights))]
    array = numpy_helper.to_array(tensor).copy()
    array.flat[_drawn(array.size)] += array.std()
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return True


def with_stale_statistics(model: nn.Module) -> nn.Module | None:
    """The file and the model then disagree, as if either were stale."""
    stale = copy.deepcopy(model)
    variances = [x for name, x in stale.named_buffers() if name.endswith("running_var")]
    if variances:
        variances[_drawn(len(variances))].mul_(1.02)
    return stale if variances else None


def small_output(graph: onnx.GraphProto, outputs: list[np.ndarray]) -> bool:
    slices = []
    for info, y in zip(graph.output, outputs, strict=True):
        if y.dtype.kind == "f" and y.size:
            dims = info.type.tensor_type.shape.dim
            axis = next((a for a in range(1, len(dims)) if dims[a].dim_value > 1), None)
            peaks = np.abs(y).max(tuple(a for a in range(y.ndim) if a != axis), keepdims=True)
            slices.append((peaks.min(), info.name, np.where(peaks == peaks.min(), 0.9, 1)))
    _, name, factors = min(slices, key=lambda found: found[0])
    _multiply(graph, name, factors.astype(np.float32))
    return True


def one_padding(graph: onnx.GraphProto) -> bool:
    convs = (node for node in graph.node if node.op_type == "Conv")
    pads = [a.ints for node in convs for a in node.attribute if a.name == "pads" and a.ints[0]]
    if pads:
        chosen = pads[_drawn(len(pads))]
        chosen[0] -= 1
        chosen[len(chosen) // 2] += 1
    return bool(pads)
