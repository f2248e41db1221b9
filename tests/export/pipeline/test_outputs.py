import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.export.models import Composed, operators, run_file
from trainops_export import ExportError, export, load_model, verify


def two_heads():
    def forward(self, x):
        return {"main": self.main(x), "state": object(), "aux": [self.aux(x).tanh(), x + 1]}

    torch.manual_seed(0)
    return Composed(forward, main=nn.Linear(4, 3), aux=nn.Linear(4, 2))


@pytest.mark.slow
def test_what_is_not_chosen_leaves_the_file(tmp_path):
    model, x, path = two_heads(), torch.randn(3, 4), tmp_path / "m.onnx"
    report = export(model, x, path, outputs="aux_1=shifted, main")
    assert [spec.name for spec in report.outputs] == ["shifted", "main"]
    assert operators(path) == {"Gemm": 1, "Add": 1}
    assert verify(model, path).passed
    expected = model.double().main(x.double()).detach()
    np.testing.assert_allclose(run_file(path, x)[1], expected, atol=1e-6)
    stored = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(stored["trainops.terms"])["version"] == 2  # which a release before refuses


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("logits", "no output logits. It has main, aux_0, aux_1"),
        ("main=a,aux_0=a", "a name twice"),
        ("main=", "Write --outputs like"),
        ("", "Write --outputs like"),
        ("main=x", "x is the name of an input"),
    ],
)
def test_bad_names(tmp_path, outputs, message):
    with pytest.raises(ExportError, match=message):
        export(two_heads(), torch.randn(1, 4), tmp_path / "m.onnx", outputs=outputs)


def test_a_part_of_a_model():
    assert load_model(f"{__name__}:two_heads#aux").weight.equal(two_heads().aux.weight)
    with pytest.raises(ExportError, match=r"no part model\.aux\. It has aux"):
        load_model(f"{__name__}:two_heads#model.aux")
