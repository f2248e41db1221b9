"""TensorRT's inspector needs a GPU. Without one, the plan's size and its kernels' names tell."""

import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.export.engine.support import builds_engines, only_rtx
from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import quantised_graph
from trainops_export import ParityError, build_engine, export, quantize

pytestmark = [builds_engines, pytest.mark.slow]


@only_rtx
def test_each_int8_result_is_finished_and_rounded_in_one_kernel(quantised, tmp_path):
    report = build_engine(quantised()[0], tmp_path / "m.engine", allow_larger=True)
    assert report.precision == "int8" and report.quantised_share == pytest.approx(1, abs=1e-4)
    kernels = b" ".join(re.findall(rb"__myl_([A-Za-z]+)_0x", (tmp_path / "m.engine").read_bytes()))
    assert re.search(rb"MulCastAddRelu\w*Roun", kernels)  # scale, bias, ReLU, and the next Q
    assert re.search(rb"AddAddRelu\w*Roun", kernels)  # the same with the residual


@only_rtx
def test_an_fp8_engine_builds(quantised, tmp_path):
    path, made = quantised("fp8")
    report = build_engine(path, tmp_path / "m.engine", allow_larger=True)
    assert report.precision == "fp8"
    assert report.quantised_share == pytest.approx(made.quantisation.share, abs=1e-4)


@only_rtx
def test_the_share_is_that_of_the_plans_kernels_and_not_of_the_files_word(tmp_path):
    g = Graph("n", 32, 4, 4)
    y = g.conv(g.op("Relu", g.conv("x", 32, 32)), 32, 96)
    path = quantised_graph(tmp_path, g, y, g.random.normal(size=(8, 32, 4, 4)).astype("f"))[1]
    file = onnx.load(path)
    next(node for node in file.graph.node if node.op_type == "Conv").input[0] = "x"
    onnx.save(file, path)
    report = build_engine(path, tmp_path / "m.engine", allow_larger=True)
    assert report.quantised_share == pytest.approx(0.75) and "75.0% of the" in str(report)


@only_rtx
@pytest.mark.parametrize("rest", ["fp16", "fp32"])
def test_an_engine_that_is_larger_than_the_fp16_one_is_not_written(tmp_path, rest):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 1))
    x, engine = torch.randn(8, 64, 4, 4), tmp_path / "m.engine"
    options = {"data": x, "check": False, "engine": engine}
    half = export(model, x, tmp_path / "m.onnx", precision="fp16", **options).engine.bytes
    with pytest.raises(ParityError, match=r"larger than fp16(.|\n)*--allow-larger") as failure:
        export(model, x, tmp_path / "m.onnx", precision="int8", float_precision=rest, **options)
    report = failure.value.report
    assert report.engine.fp16_bytes == pytest.approx(half, rel=0.02)
    assert engine.stat().st_size == half < report.engine.bytes and not report.passed


def test_an_int8_engine_is_under_a_third_of_the_size(tmp_path):
    g, y = Graph("n", 512, 4, 4), "x"
    for _ in range(3):
        y = g.op("Relu", g.op("Conv", y, g.random.normal(0, 0.02, (512, 512, 3, 3)), pads=[1] * 4))
    onnx.save(g.model(y), source := tmp_path / "fp32.onnx")
    x = g.random.normal(size=(24, 512, 4, 4)).astype(np.float32)
    quantize(source, tmp_path / "int8.onnx", x, check=False)
    sizes = [build_engine(tmp_path / f"{n}.onnx", tmp_path / n).bytes for n in ("fp32", "int8")]
    assert sizes[1] < sizes[0] / 3


def test_an_engine_keeps_an_embedding_table_in_int8(tmp_path):
    g = Graph("n", 4)
    y = g.op("MatMul", g.op("Gather", g.weight(30_000, 128), "x"), g.weight(128, 16))
    file = g.model(y)
    file.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(file, source := tmp_path / "fp32.onnx")
    quantize(source, tmp_path / "int8.onnx", g.random.integers(30_000, size=(48, 4)))
    assert build_engine(tmp_path / "int8.onnx", tmp_path / "m.engine").bytes < 1.5 * 30_000 * 128
