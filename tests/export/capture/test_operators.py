"""Operators whose stock translation is missing, or right at the example's size alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.export.models import Composed, assert_computes, operators, run_file
from trainops_export import ExportError, export

pytestmark = pytest.mark.slow


def assert_all_outputs(path, model, *inputs):
    expected = model.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    for actual, wanted in zip(run_file(path, *inputs), expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), atol=2e-5)
    model.float()


def pools(self, x):
    volume = x[:, None]
    return (
        F.adaptive_avg_pool2d(x, (3, 6)),
        *F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
        F.adaptive_avg_pool1d(x[:, 0], 4),
        F.adaptive_avg_pool3d(volume, (2, 3, 4)),
        F.adaptive_max_pool3d(volume, 2),
    )


def resizes(self, x):
    return (
        F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
        F.interpolate(x, scale_factor=(1.3, 0.3), mode="bicubic", antialias=True),
        F.interpolate(x, (5, 30), mode="bicubic", antialias=True, align_corners=True),
    )


@pytest.mark.parametrize("forward", [pools, resizes])
def test_resampling_at_any_size(tmp_path, forward):
    model, path = Composed(forward), tmp_path / "m.onnx"
    report = export(model, torch.randn(1, 3, 13, 17), path, dynamic=["height,width"])
    assert report.captured_by == "torch.export"
    for size in (13, 17), (21, 30), (12, 18), (7, 8):
        assert_all_outputs(path, model, torch.randn(3, 3, *size))


def test_windows_that_tile_the_input_are_a_plain_pool(tmp_path):
    model = nn.AdaptiveAvgPool2d((2, 3))
    export(model, torch.randn(1, 3, 8, 9), tmp_path / "m.onnx")
    assert list(operators(tmp_path / "m.onnx")) == ["AveragePool"]
    assert_computes(tmp_path / "m.onnx", model, torch.randn(2, 3, 8, 9))


def test_a_deformable_conv_gets_the_opset_that_it_needs(tmp_path):
    layers = {"offset": nn.Conv2d(2, 18, 3), "deform": torchvision.ops.DeformConv2d(2, 4, 3)}
    model = Composed(lambda self, x: self.deform(x, self.offset(x)), **layers)
    with pytest.raises(ExportError, match="--opset 19"):
        export(model, torch.randn(1, 2, 6, 6), tmp_path / "m.onnx", opset=18)
    export(model, torch.randn(1, 2, 6, 6), tmp_path / "m.onnx")
    assert_computes(tmp_path / "m.onnx", model, torch.randn(3, 2, 6, 6))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, bidirectional=True, batch_first=True)

    def forward(self, x, lengths):
        steps, last = self.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(steps, True, total_length=x.shape[1])[0], last.sum(0)


def test_a_gru_over_packed_sequences(tmp_path):
    model, example = Packed(), (torch.randn(2, 6, 3), torch.tensor([6, 2]))
    export(model, example, tmp_path / "m.onnx", dynamic=["x:1=steps"])
    assert_all_outputs(tmp_path / "m.onnx", model, torch.randn(3, 9, 3), torch.tensor([1, 7, 4]))
