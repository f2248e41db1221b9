"""Builds ONNX graphs by hand, as any framework might have, and checks folds on them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from trainops_export import fold


class Graph:
    """Each method adds a node and returns its output's name, which is also the node's."""

    def __init__(self, *shape, seed=0, opset=18, dtype=np.float32):
        self.shape, self.opset, self.dtype = shape, opset, dtype
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers = [], []

    def constant(self, array):
        array = np.asarray(array)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape):
        return self.constant(self.random.normal(0, 0.5, shape))

    def op(self, op, *inputs, name=None, outputs=(), **attributes):
        name = name or f"{op}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, inputs, [name, *outputs], name, **attributes))
        return name

    def conv(self, x, channels_in, channels_out, kernel=(1, 1), group=1, bias=True, **attributes):
        weight = self.weight(channels_out, channels_in // group, *kernel)
        biases = [self.weight(channels_out)] if bias else []
        return self.op("Conv", x, weight, *biases, group=group, **attributes)

    def bn(self, x, channels, scale=None, variance=None, **attributes):
        scale = self.random.uniform(0.5, 1.5, channels) if scale is None else scale
        variance = self.random.uniform(0.5, 2, channels) if variance is None else variance
        bias, mean = self.weight(channels), self.weight(channels)
        return self.op("BatchNormalization", x, scale, bias, mean, variance, **attributes)

    def model(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        graph = helper.make_graph(
            self.nodes,
            "graph",
            [helper.make_tensor_value_info("x", kind, self.shape)],
            [helper.make_tensor_value_info(name, kind, None) for name in outputs],
            self.initializers,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def fold(self, folder, *outputs, tolerance=2e-5):
        """Folds, and asserts that the outputs keep their names and values."""
        source, result = folder / "in.onnx", folder / "out.onnx"
        onnx.save(self.model(*outputs), source)
        report = fold(source, result, check=False)
        onnx.shape_inference.infer_shapes(onnx.load(result), check_type=True, strict_mode=True)
        x = self.random.normal(size=[3 if isinstance(n, str) else n for n in self.shape])
        before, after = (run(path, x.astype(self.dtype), outputs) for path in (source, result))
        for expected, actual in zip(before, after, strict=True):
            assert actual.shape == expected.shape
            assert np.abs(actual - expected).max() <= tolerance * max(np.abs(expected).max(), 1)
        self.left = [node.op_type for node in onnx.load(result).graph.node]
        kept = [fate for fate in report.kept if fate.kind == "batch norm"]
        assert self.left.count("BatchNormalization") <= len(kept)
        return report


def run(path, x, outputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(list(outputs), {"x": x})
