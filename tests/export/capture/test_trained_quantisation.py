"""What torch.ao's quantisation-aware training leaves, with its default settings."""

import importlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

from tests.export.models import operators, run_file
from trainops_export import ExportError, export

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def trained(backend, version=1):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig(backend, version)
    model = ao.prepare_qat(ao.fuse_modules_qat(model, [["1", "2", "3"]]))
    for _ in range(4):
        model(torch.randn(16, 3, 6, 6))
    return model.eval().apply(ao.disable_observer)


@pytest.mark.parametrize(("backend", "version"), [("x86", 1), ("qnnpack", 1), ("qnnpack", 0)])
def test_its_rounding_is_kept_in_a_default_session(tmp_path, backend, version):
    model, x = trained(backend, version), 2 * torch.randn(8, 3, 6, 6)  # some of which it clips
    export(model, x, tmp_path / "m.onnx", precision="int8")
    step = model[5].activation_post_process.scale.item()
    differences = np.abs(run_file(tmp_path / "m.onnx", x)[0] - model(x).detach().numpy())
    assert differences.max() < 1.01 * step and np.median(differences) < 1e-5


def test_a_converted_model_is_refused_with_what_to_export(tmp_path):
    with pytest.raises(ExportError, match="as it was before convert"):
        export(ao.convert(trained("x86")), torch.randn(2, 3, 6, 6), tmp_path / "m.onnx")


class AsFromPt2e(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 3)

    def forward(self, x):
        ops, grid = torch.ops.quantized_decomposed, (0.02, 0, -128, 127, torch.int8)
        return self.dense(ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid))


def test_a_programs_module_with_its_own_nodes_needs_no_data(tmp_path):
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # which defines those ops
    x, shapes = torch.randn(5, 4), [{0: torch.export.Dim.AUTO}]
    module = torch.export.export(AsFromPt2e().eval(), (x,), dynamic_shapes=shapes).module()
    export(module, x, tmp_path / "m.onnx", precision="int8")
    assert operators(tmp_path / "m.onnx")["QuantizeLinear"] == 1
    np.testing.assert_allclose(run_file(tmp_path / "m.onnx", x)[0], module(x).detach(), atol=1e-5)
