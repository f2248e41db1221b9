"""A small network with every pattern that placement has a rule for, and data for it."""

from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

from tests.export.models import randomised
from trainops_export import quantize


def unit(channels_in, channels_out, kernel=1, groups=1):
    conv = nn.Conv2d(channels_in, channels_out, kernel, padding=kernel // 2, groups=groups)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out))


class Patterns(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = unit(3, 16, 3), unit(16, 16, 3), unit(16, 16)
        self.left, self.right = unit(16, 16), unit(16, 16, 3, groups=16)
        self.wide, self.depthwise, self.last = unit(32, 32), unit(32, 32, 3, 32), unit(32, 16)
        self.head = nn.Linear(16, 6)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x).relu(), 2)
        x = (self.second(self.first(x).relu()) + x).relu()
        x = torch.cat([self.left(x).relu(), self.right(x).relu()], 1)
        x = self.last(self.depthwise(F.hardswish(self.wide(x))).relu()).relu()
        return self.head(x.mean((2, 3)))


def pictures(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    colours = torch.randn(count, 3, 1, 1, generator=generator)
    return colours + 0.3 * torch.randn(count, 3, 8, 8, generator=generator)


def patterns():
    """With the statistics of its data, and channels as uneven as folding leaves them."""
    torch.manual_seed(0)
    model = randomised(Patterns())
    for layer in model.first[1], model.wide[1]:
        factors = torch.logspace(-1.5, 1, layer.num_features)
        layer.weight.data *= factors
        layer.bias.data *= factors
    for layer in model.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        model.train()(pictures(256))
        model.head.bias -= model.eval()(pictures(256)).mean(0)
    return model


def run(path, x, as_written=False, optimised_to=None):
    """In a default session, or node by node."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimised_to:
        options.optimized_model_filepath = str(optimised_to)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.asarray(x)})[0]


def every_layer(target="tensorrt"):
    """Options under which neither accuracy nor speed returns a layer to floats."""
    options = {"max_drop": 100, "metric": lambda outputs, target: 0}
    return options | {"target": target, "allow_slower": target == "onnxruntime"}


def quantised_graph(tmp_path, g, output, data, **options):
    onnx.save(g.model(output), tmp_path / "in.onnx")
    paths = tmp_path / "in.onnx", tmp_path / "out.onnx"
    return *paths, quantize(*paths, data, float_precision="fp32", **options)


def error_of(path, model, x, **options):
    """Relative to float64 torch, in the root mean square."""
    with torch.no_grad():
        expected = model.double()(x.double()).numpy()
    model.float()
    return np.linalg.norm(run(path, x, **options) - expected) / np.linalg.norm(expected)


class File:
    def __init__(self, path):
        self.model = onnx.load(path)
        graph = onnx.load(path).graph
        # TensorRT drops each Sum of one term.
        copied = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Sum"}
        for node in graph.node:
            node.input[:] = [copied.get(name, name) for name in node.input]
        self.nodes = [node for node in graph.node if node.op_type != "Sum"]
        self.tensors = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def of_type(self, *ops):
        return [node for node in self.nodes if node.op_type in ops]

    def named(self, name):
        return next(node for node in self.nodes if node.name == name)

    def array(self, name):
        return onnx.numpy_helper.to_array(self.tensors[name])

    def source(self, node, index=0):
        return self.producers[node.input[index]]

    def following(self, node):
        return [reader.op_type for reader in self.readers[node.output[0]]]

    def scaled(self, name, factor, path):
        array = self.array(name)
        changed = onnx.numpy_helper.from_array((array * factor).astype(array.dtype), name)
        self.tensors[name].CopyFrom(changed)
        onnx.save(self.model, path)
        return path
