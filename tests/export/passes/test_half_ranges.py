"""An fp16 file is finite on what real inputs reach, in arithmetic that never widens."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from tests.export.engine.support import write_graph
from tests.export.models import Composed, run_file
from trainops_export import export, verify

pytestmark = pytest.mark.slow


def assert_right_in_true_half(path, model, *inputs):
    reference = ReferenceEvaluator(str(path))
    feeds = {name: x.numpy() for name, x in zip(reference.input_names, inputs, strict=True)}
    expected = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    expected = expected.detach().numpy()
    atol = 5e-3 * np.abs(expected).max()
    np.testing.assert_allclose(reference.run(None, feeds)[0], expected, atol=atol)


def test_a_smooth_input_that_noise_never_reaches(tmp_path):
    model = Composed(lambda self, x: self.blur(x).square().mean((2, 3)), blur=nn.Conv2d(3, 2, 7))
    model.blur.weight.data.uniform_(0.8, 1.2)
    export(model, torch.randn(1, 3, 9, 9), tmp_path / "m.onnx", precision="fp16")
    assert_right_in_true_half(tmp_path / "m.onnx", model, torch.full((1, 3, 9, 9), 2.2))


def test_the_batch_norms_tell_that_real_inputs_are_pixels_up_to_255(tmp_path):
    def forward(self, x):
        return (
            self.bn(self.conv(x)).square().mean((2, 3)) + x.square().sum((1, 2, 3))[:, None] / 1e5
        )

    model = Composed(forward, conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(4, momentum=1.0))
    pixels = 255 * torch.rand(8, 3, 6, 6)
    model.train()(pixels)
    export(model.eval(), torch.randn(1, 3, 6, 6), tmp_path / "m.onnx", precision="fp16")
    assert_right_in_true_half(tmp_path / "m.onnx", model, pixels)


def test_a_sum_along_dynamic_axes_holds_at_sizes_far_beyond_the_example(tmp_path):
    def forward(self, x):
        return self.dense(x.relu().sum((2, 3)) / (x.shape[2] * x.shape[3]))

    model, path = Composed(forward, dense=nn.Linear(3, 4)), tmp_path / "m.onnx"
    report = export(
        model, torch.randn(1, 3, 8, 8), path, precision="fp16", dynamic=["height,width"]
    )
    assert [node.op for node in report.kept_in_fp32] == ["ReduceSum", "Div"]
    assert_right_in_true_half(path, model, 1 + torch.rand(1, 3, 300, 300))


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x + (1 - mask) * torch.finfo(torch.float32).min).softmax(-1)


def test_a_mask_of_the_least_float_from_data_with_no_padding(tmp_path):
    data = torch.randn(4, 6), torch.ones(4, 6)
    export(Masked(), None, tmp_path / "m.onnx", precision="fp16", data=data)
    mask = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0] * 6])
    assert_right_in_true_half(tmp_path / "m.onnx", Masked(), torch.randn(2, 6), mask)


def test_an_overflow_that_a_cpu_hides_fails(tmp_path):
    text = """(float[n, 40] x) => (float[n, 40] y) {
        h = Cast<to=10>(x) a = Mul(h, h) b = Sqrt(a) y = Cast<to=1>(b)
    }"""
    path, model, x = (
        write_graph(tmp_path / "m.onnx", text),
        Composed(lambda s, x: x.abs()),
        torch.randn(2, 40),
    )
    assert verify(model, path, x).passed
    assert np.isfinite(run_file(path, 300 * x)[0]).all()
    report = verify(model, path, 300 * x)
    assert not report.passed and "in true fp16" in str(report)


def test_without_data_verify_tries_flat_inputs(tmp_path):
    text = """(float[n, 99] x) => (float[n, 1] y) {
        h = Cast<to=10>(x) axes = Constant<value_ints=[1]>()
        s = ReduceSum(h, axes) a = Mul(s, s) y = Cast<to=1>(a)
    }"""
    model = Composed(lambda self, x: x.sum(1, keepdim=True).square())
    report = verify(model, write_graph(tmp_path / "m.onnx", text))
    assert not report.passed and "overflows on flat" in str(report)
