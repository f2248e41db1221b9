"""The operators that gradients pass through compute what ONNX Runtime's do."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.export.passes.fold.graphs import Graph
from trainops_export.calibration._torch_graph import TorchGraph
from trainops_export.calibration._torch_ops import OPS
from trainops_export.graph._specs import input_specs
from trainops_export.load._samples import open_samples
from trainops_export.runtimes._onnxruntime import run_session, session_of

X = np.random.default_rng(0).normal(size=(2, 4, 7, 6)).astype(np.float32)
UNARY = "Neg Abs Exp Erf Tanh Sin Cos Relu HardSwish Mish Softplus Sigmoid Identity LeakyRelu Elu "
UNARY += "Gelu HardSigmoid Softmax LogSoftmax GlobalAveragePool GlobalMaxPool Transpose Flatten"


def graph_of(g, *outputs):
    model = ir.from_proto(onnx.shape_inference.infer_shapes(g.model(*outputs)))
    samples = open_samples(X, input_specs(model))
    return model, TorchGraph(model, samples), samples


def every_operator(g):
    op, size, four = g.op, g.op("Abs", "x"), lambda: g.random.uniform(1, 2, 4)
    yield from (op(name, "x") for name in UNARY.split())
    yield from (op(name, size) for name in ("Log", "Sqrt", "Reciprocal"))
    yield from (op(name, size, "x") for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"))
    yield from (op(f"Reduce{name}", "x", [1, -1]) for name in ("Mean", "Sum", "Max", "L2"))
    yield op("Where", op("Less", "x", 0.0), size, 2.0)
    yield op("Cast", op("Less", "x", 0.0), to=1)
    yield op("Clip", "x", "", 0.5)
    yield op("PRelu", "x", g.weight(4, 1, 1))
    yield op("MatMul", "x", g.weight(6, 3))
    yield op("Gemm", op("Flatten", "x"), g.weight(3, 168), g.weight(3), transB=1, alpha=2.0)
    yield op("Einsum", "x", "x", equation="nchw,ndhw->ncd")
    yield g.conv("x", 4, 4, (3, 2), group=2, pads=[0, 1, 2, 0], dilations=[2, 1])
    yield g.conv("x", 4, 2, (2, 3), strides=[2, 2], auto_pad="SAME_LOWER")
    options = {"strides": [2, 2], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}
    yield op("ConvTranspose", "x", g.weight(4, 2, 3, 3), g.weight(2), **options)
    yield op("MaxPool", "x", kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 1, 0])
    yield op("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4)
    yield op("LayerNormalization", "x", g.weight(6), g.weight(6))
    yield op("InstanceNormalization", "x", four(), four())
    yield g.bn("x", 4)
    yield op("Squeeze", op("Unsqueeze", op("Reshape", "x", [0, -1]), [-1, 0]), [0])
    yield op("Expand", "x", [3, 1, 1, 1, 1])
    yield op("Concat", op("Split", "x", outputs=["rest"], axis=2, num_outputs=2), "rest", axis=2)
    yield op("Slice", "x", [-1, 1], [-9, 2**62], [3, 1], [-2, 1])
    yield op("Gather", "x", [[0, -1]], axis=2)
    yield op("Pad", "x", [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect")
    yield op("Resize", "x", "", np.array([1, 1, 2, 2.0]), mode="linear")


def test_every_operator():
    g = Graph("n", 4, 7, 6, opset=20)
    model, graph, samples = graph_of(g, *every_operator(g))
    assert {node.op_type for node in graph.nodes} == OPS.keys()
    assert len(graph.nodes) == sum(node.op_type != "Less" for node in model.graph)
    graph.run(graph.nodes, values := graph.given_for(samples)[0])
    expected = run_session(session_of(model, optimised=False), {"x": X})
    for value in model.graph.outputs:
        found = values[value].cpu()
        np.testing.assert_allclose(found, expected[value.name], 1e-2, 5e-3, err_msg=value.name)


@pytest.mark.parametrize("kind", ["unknown", "unlike"])
def test_gradients_start_again_before_what_torch_does_not_reproduce(kind):
    g = Graph("n", 4, 7, 6, opset=20)
    y = g.conv("x", 4, 4)
    odd = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    z = g.op("Hardmax", y) if kind == "unknown" else g.op("Resize", y, "", [1, 1, 2, 2.0], **odd)
    _, graph, _ = graph_of(g, last := g.conv(z, 4, 4))
    assert [value.name for value in graph.ends] == [y, last]
