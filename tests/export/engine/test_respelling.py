"""What TensorRT's parser refuses is respelled, and computes the same."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from tests.export.engine.support import builds_engines, write_graph
from tests.export.models import run_file
from trainops_export import build_engine
from trainops_export.passes.tensorrt._respell import respell_for_tensorrt

GRAPHS = {
    "bytes in": """(uint8[2, 4, 3] x) => (float[2, 3, 4] y, uint8[2, 3, 4] z) {
        z = Transpose<perm=[0, 2, 1]>(x) y = Cast<to=1>(z)
    }""",
    "bytes out": """(int32[2, 4, 3] x) => (uint8[2, 3, 4] y) {
        a = Mul(x, x) b = Cast<to=2>(a) y = Transpose<perm=[0, 2, 1]>(b)
    }""",
    "capitals": """(float[2, 4, 3] x) => (float[2, 4, 4] y, float[4, 4] z) {
        y = Einsum<equation="Bia,BIa->BiI">(x, x) r = Sqrt(x) z = Einsum<equation="caB,cZB">(x, r)
    }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_computes_the_same(tmp_path, name):
    path = write_graph(tmp_path / "m.onnx", GRAPHS[name])
    model = ir.load(path)
    x = torch.from_numpy(
        torch.randint(256, (2, 4, 3)).numpy().astype(model.graph.inputs[0].dtype.numpy())
    )
    respell_for_tensorrt(model, fixed_shapes=True)
    ir.save(model, tmp_path / "respelled.onnx")
    for actual, expected in zip(
        run_file(tmp_path / "respelled.onnx", x),
        ReferenceEvaluator(str(path)).run(None, {"x": x.numpy()}),
        strict=True,
    ):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@builds_engines
@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_it_builds(tmp_path, name):
    assert build_engine(write_graph(tmp_path / "m.onnx", GRAPHS[name]), tmp_path / "e").bytes


@builds_engines
@pytest.mark.slow
def test_axes_that_are_all_named_with_a_question_mark(pooling, tmp_path):
    file = onnx.load(pooling)
    for size in file.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_param = "?"
    onnx.save(file, pooling)
    report = build_engine(pooling, tmp_path / "e", ranges={"x_2": 8, "x_3": "16:32:64"})
    assert report.profile["x_3"] == [16, 32, 64]
