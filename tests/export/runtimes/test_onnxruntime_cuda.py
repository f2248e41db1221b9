import onnxruntime
import pytest
import torch
import torchvision
from torch import nn

from tests.export.engine.support import (
    images,
    needs_provider,
    trained,
    with_wrong_variance,
    without_gpu,
    write_graph,
)
from tests.export.quantised import every_layer, patterns, pictures
from trainops_export import ExportError, export, quantize, verify
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.runtimes._onnxruntime_cuda import _data_nodes_on_cpu

BACKEND = "onnxruntime-cuda"


@without_gpu
def test_never_falls_back_to_the_cpu(net, exported_as):
    with pytest.raises(ExportError, match="CUDA provider"):
        verify(net, exported_as(), images(), backend=BACKEND)


def test_only_arithmetic_on_shapes_may_run_on_the_cpu(tmp_path):
    path = write_graph(
        tmp_path / "a.onnx",
        """(float[n, m] x) => (float[a, b] y) <int64[2] order = {1, 0}>
        {[sizes] s = Shape(x) [swap] t = Gather(s, order) [fill] y = Expand(x, t)}""",
    )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    assert _data_nodes_on_cpu(session, load_onnx(path)) == ["fill (Expand)"]


@pytest.mark.gpu
@needs_provider
class TestOnTheGpu:
    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    @pytest.mark.parametrize("batch_norm", ["fold", "plugin"])
    def test_a_correct_file_passes(self, net, exported_as, batch_norm, precision):
        path = exported_as(batch_norm=batch_norm, precision=precision)
        report = verify(net, path, images(), backend=BACKEND)
        assert report.passed, report
        assert report.layers

    @pytest.mark.parametrize("precision", ["fp32", "fp16"])
    def test_a_resnet_passes_which_in_fp32_needs_tf32_off(self, tmp_path, precision):
        model, x = trained(torchvision.models.resnet18()), torch.randn(4, 3, 128, 128)
        export(model, x, tmp_path / "resnet.onnx", precision=precision, check=False)
        report = verify(model, tmp_path / "resnet.onnx", x, backend=BACKEND)
        assert report.passed, report
        assert report.precision == precision  # and so the tolerance has no room for TF32
        assert ("rounds to TF32, the error is" in str(report)) == (precision == "fp32")

    @pytest.mark.parametrize("precision", ["int8", "fp16"])
    def test_a_default_session_computes_the_model(self, float_patterns, tmp_path, precision):
        path, x = tmp_path / "net.onnx", pictures(32, seed=1)
        if precision == "fp16":
            export(patterns(), x, path, precision="fp16", check=False)
        else:  # 96 of them calibrate, and the others judge
            quantize(float_patterns, path, pictures(256), precision="int8", **every_layer())
        onnxruntime.preload_dlls()
        session = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
        assert session.get_providers()[0] == "CUDAExecutionProvider"
        found = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
        expected = patterns().double()(x.double())
        assert (found - expected).norm() < {"int8": 0.15, "fp16": 0.02}[precision] * expected.norm()

    def test_a_wrong_statistic_is_found(self, net, exported_as):
        wrong = with_wrong_variance(net, "norms.1")
        assert verify(wrong, exported_as(), images(), backend=BACKEND).first_divergence == "norms.1"

    def test_dynamic_shapes_are_not_taken_for_a_fallback(self, tmp_path):
        model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(2), nn.Softmax(2)), images()
        export(model, x, tmp_path / "a.onnx", dynamic=["height", "width"], check=False)
        report = verify(model, tmp_path / "a.onnx", x, backend=BACKEND)
        assert report.passed, report

    def test_bf16_inputs_and_outputs(self, tmp_path):
        model, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8)), torch.randn(4, 8)
        export(model, x, tmp_path / "a.onnx", precision="bf16", cast_io=True, check=False)
        report = verify(model, tmp_path / "a.onnx", x, backend=BACKEND)
        assert report.passed, report

    def test_an_operator_without_a_cuda_kernel_is_refused(self, tmp_path):
        class Determinant(nn.Module):
            def forward(self, x):
                return torch.linalg.det(x)

        x = torch.randn(4, 3, 3)
        export(Determinant(), x, tmp_path / "det.onnx", check=False)
        with pytest.raises(ExportError, match=r"no kernel for .*Det"):
            verify(Determinant(), tmp_path / "det.onnx", x, backend=BACKEND)
