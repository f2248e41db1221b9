import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainops_export.engine._editions import installed_editions

builds_engines = pytest.mark.skipif(
    not installed_editions()
    or ("tensorrt" in installed_editions() and not torch.cuda.is_available()),
    reason="needs tensorrt-rtx, or tensorrt and a GPU",
)
only_rtx = pytest.mark.skipif(
    list(installed_editions()) != ["tensorrt-rtx"], reason="needs tensorrt-rtx, without tensorrt"
)
needs_provider = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about having no GPU")


class Net(nn.Module):
    """Batch norms before each activation, before a residual, bare, and on (N, C)."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(n, 8, 3, padding=1) for n in (3, 8, 8, 8))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8, eps=1e-3) for _ in range(4))
        self.neck, self.head = nn.BatchNorm1d(8), nn.Linear(8, 5)

    def forward(self, x):
        def block(index, x):
            return self.norms[index](self.convs[index](x))

        x = F.silu(block(1, F.leaky_relu(block(0, x), 0.2)))
        x = F.relu(block(2, x) + block(3, x))
        return self.head(self.neck(x.mean((2, 3))))


def trained(model):
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.running_mean.normal_(std=0.2)
            layer.running_var.uniform_(0.5, 2)
            if layer.weight is not None:
                layer.weight.data.uniform_(0.5, 1.5)
                layer.bias.data.normal_(std=0.2)
    return model.eval()


def with_wrong_variance(model, layer, factor=1.02):
    wrong = copy.deepcopy(model)
    wrong.get_submodule(layer).running_var[1] *= factor
    return wrong


def images(count=4):
    return torch.randn(count, 3, 12, 12)


def write_graph(path, text):
    """From ONNX's text format."""
    header = '<ir_version: 10, opset_import: ["" : 18, "trainops" : 1, "other" : 1]> graph '
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path
