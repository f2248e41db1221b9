"""TensorRT's inspector needs a GPU. Without one, the plan's size and its kernels' names tell."""

import re

import numpy as np
import onnx
import pytest

from tests.export.engine.support import builds_engines, only_rtx
from tests.export.passes.fold.graphs import Graph
from trainops_export import build_engine, quantize

pytestmark = [builds_engines, pytest.mark.slow]


@only_rtx
def test_each_int8_result_is_finished_and_rounded_in_one_kernel(quantised, tmp_path):
    assert build_engine(quantised()[0], tmp_path / "m.engine").precision == "int8"
    kernels = b" ".join(re.findall(rb"__myl_([A-Za-z]+)_0x", (tmp_path / "m.engine").read_bytes()))
    assert re.search(rb"MulCastAddRelu\w*Roun", kernels)  # scale, bias, ReLU, and the next Q
    assert re.search(rb"AddAddRelu\w*Roun", kernels)  # the same with the residual


@only_rtx
def test_an_fp8_engine_builds(quantised, tmp_path):
    assert build_engine(quantised("fp8")[0], tmp_path / "m.engine").precision == "fp8"


def test_an_int8_engine_is_under_a_third_of_the_size(tmp_path):
    g, y = Graph("n", 512, 4, 4), "x"
    for _ in range(3):
        y = g.op("Relu", g.op("Conv", y, g.random.normal(0, 0.02, (512, 512, 3, 3)), pads=[1] * 4))
    onnx.save(g.model(y), source := tmp_path / "fp32.onnx")
    x = g.random.normal(size=(4, 512, 4, 4)).astype(np.float32)
    quantize(source, tmp_path / "int8.onnx", x, check=False)
    sizes = [build_engine(tmp_path / f"{n}.onnx", tmp_path / n).bytes for n in ("fp32", "int8")]
    assert sizes[1] < sizes[0] / 3
