"""Cropping a conv's idle taps changes no result."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import File, every_layer, quantised_graph, run
from trainops_export.graph._onnx_file import load_onnx
from trainops_export.passes.quantise._taps import crop_idle_taps
from trainops_export.runtimes._onnxruntime import run_session, session_of

# A size, taps, stride, dilation, and the padding before and after.
AXES = st.tuples(*(st.integers(1, n) for n in (6, 5, 3, 7)), *[st.integers(0, 15)] * 2)


@settings(max_examples=150)
@given(AXES, AXES)
def test_any_conv_gives_what_torch_does(tmp_path_factory, first, second):
    sizes, kernel, strides, dilations, before, after = zip(first, second, strict=True)
    assume(all(n + a + b > d * (k - 1) for n, k, _, d, a, b in (first, second)))
    g, path = Graph("n", 2, *sizes), tmp_path_factory.getbasetemp() / "taps.onnx"
    options = {"strides": strides, "dilations": dilations, "pads": before + after}
    onnx.save(g.model(g.conv("x", 2, 3, kernel, bias=False, **options)), path)
    crop_idle_taps(model := load_onnx(path))
    x = g.random.normal(size=(2, 2, *sizes)).astype(np.float32)
    (found,) = run_session(session_of(model, optimised=False), {"x": x}).values()
    weight = torch.tensor(onnx.numpy_helper.to_array(g.initializers[0])).double()
    padded = F.pad(torch.tensor(x).double(), (before[1], after[1], before[0], after[0]))
    expected = F.conv2d(padded, weight, stride=strides, dilation=dilations)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, strict=False)
    assert found.shape == expected.shape


@pytest.mark.parametrize(("height", "kernel"), [(4, (1, 3)), ("height", (3, 3))])
def test_only_a_file_of_fixed_sizes_is_cropped(tmp_path, height, kernel):
    g = Graph("n", 4, height, 8)
    y = g.conv("x", 4, 4, (3, 3), dilations=[6, 6], pads=[6] * 4)
    x = g.random.normal(size=(64, 4, 4, 8)).astype(np.float32)
    source, path, report = quantised_graph(tmp_path, g, y, x, **every_layer("onnxruntime"))
    file = File(path)
    assert file.array(file.source(file.of_type("Conv")[0], 1).input[0]).shape[2:] == kernel
    assert report.passed and np.std(run(path, x) - run(source, x)) < 0.03 * np.std(run(source, x))
