"""What the rewrites do not know, they leave as it is."""

import numpy as np
import onnx
import pytest
import torch

from tests.export.models import run_file
from tests.export.passes.fold.graphs import Graph
from trainops_export import fold


@pytest.mark.parametrize("opset", [11, 13])
def test_sequences_in_an_old_opset(tmp_path, opset):
    g, path = Graph(2, 6, opset=opset), tmp_path / "m.onnx"
    parts = g.op("SplitToSequence", "x", 2, axis=1)
    model = g.model(g.op("ConcatFromSequence", parts, axis=0, new_axis=1))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    assert fold(path, path).passed
    onnx.checker.check_model(path, full_check=True)
    x = torch.randn(2, 6)
    np.testing.assert_array_equal(run_file(path, x)[0], torch.stack(x.split(2, 1)))


def test_attributes_survive(tmp_path):
    g, path = Graph(2, 3, 4, 4, opset=21), tmp_path / "m.onnx"
    y = g.bn(g.conv("x", 3, 4, name="conv"), 4, name="norm", from_the_future=1)
    like = g.op("Cast", "x", to=onnx.TensorProto.FLOAT8E5M2)
    onnx.save(g.model(g.op("Cast", g.op("CastLike", y, like, saturate=0), to=1)), path)
    fold(path, path, check=False)
    kept = {(a.name, a.i) for node in onnx.load(path).graph.node for a in node.attribute}
    assert {("from_the_future", 1), ("saturate", 0)} <= kept
