"""A large layer that computes in floats may still store its weight in 8 bits."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.export.models import Composed, operators
from tests.export.quantised import File, error_of, run
from trainops_export import export, fold, verify

pytestmark = pytest.mark.slow


def with_offset(kind, outlier=0):
    """The middle layer reads a small signal on top of a large constant, which 8 bits lose.

    An `outlier` and its negative weigh two equal inputs, and round the other weights to nothing.
    """

    def forward(self, x):
        return self.after(self.middle(self.before(x).tanh() + 200).tanh())

    torch.manual_seed(0)
    make = nn.Linear if kind == "dense" else lambda a, b: nn.Conv2d(a, b, 1)
    model = Composed(forward, before=make(8, 128), middle=make(128, 128), after=make(128, 8))
    weight = model.middle.weight.data
    weight[:, 1:-1] -= weight[:, 1:-1].mean(1, keepdim=True)
    weight[:, 0], weight[:, -1] = outlier, -outlier
    for tensor in model.before.weight.data, model.before.bias.data:
        tensor[-1] = tensor[0]
    return model, torch.randn(64, 8, *[] if kind == "dense" else [2, 2])


def quantise(model, x, path, **options):
    options |= {"precision": "int8", "target": "onnxruntime", "allow_slower": True}
    report = export(model, None, path, data=x, **options)
    return next(x.reason for x in report.quantisation.layers if x.name == "middle"), report


@pytest.mark.parametrize("kind", ["dense", "conv"])
def test_the_file_is_small_and_a_session_restores_the_weight_once(tmp_path, kind):
    (model, x), path = with_offset(kind), tmp_path / "m.onnx"
    reason, report = quantise(model, x, path)
    assert "stored in 8 bits" in reason and report.passed and report.quantisation.share < 0.2
    stored = File(path).tensors.values()
    assert sum(len(tensor.raw_data) for tensor in stored) < 1.5 * 128 * 128
    assert error_of(path, model, torch.randn_like(x)) < 0.03
    run(path, x, optimised_to=tmp_path / "served.onnx")
    served = File(tmp_path / "served.onnx")
    weights = [served.array(name) for name in served.tensors]
    assert [w.dtype for w in weights if w.size == 128 * 128] == [np.float32]
    assert not operators(tmp_path / "served.onnx")["Cast"]

    faulty = File(path).scaled("middle.weight.step", 1.5, tmp_path / "faulty.onnx")
    assert verify(model, faulty, x).status == "failed"
    fold(path, path)
    assert verify(model, path, x).passed and path.stat().st_size < 1.1 * report.bytes


@pytest.mark.parametrize("options", [{}, {"keep_float": "middle"}])
def test_a_weight_stays_exact_for_the_budget_or_on_request(tmp_path, options):
    (model, x), path = with_offset("dense", outlier=0 if options else 30), tmp_path / "m.onnx"
    reason, report = quantise(model, x, path, **options)
    assert reason and "stored" not in reason and report.passed
    assert report.bytes > 4 * 128 * 128 and error_of(path, model, torch.randn_like(x)) < 0.03
