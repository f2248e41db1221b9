"""Operators that need a plugin in TensorRT, in files as other exporters write them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torchvision import ops

from tests.export.engine.support import builds_engines, only_rtx, write_graph
from tests.export.models import operators, run_file
from trainops_export import Engine, ExportError, build_engine
from trainops_export.passes.tensorrt._respell import respell_for_tensorrt
from trainops_export.runtimes.tensorrt._engine import real_rows

REFUSED = {"NonZero", "NonMaxSuppression", "RoiAlign", "DeformConv", "Resize"}


def roi_align(ratio=2, mode="half_pixel"):
    return f"""(float[n, 3, 9, 11] x, float[7, 4] boxes, int64[7] samples)
        => (float[7, 3, 2, 3] y) {{
        y = RoiAlign<output_height=2, output_width=3, sampling_ratio={ratio}, spatial_scale=0.5,
                     coordinate_transformation_mode="{mode}">(x, boxes, samples)
    }}"""


def resize(options, target=" , sizes"):
    return f"""(float[2, 3, 21, 10] x) => (float[2, 3, h, w] y)
        <int64[4] sizes = {{2, 3, 8, 17}}, float[4] scales = {{1, 1, 0.5, 0.3}}> {{
        y = Resize<antialias=1, {options}>(x, , {target})
    }}"""


DEFORM = """(float[n, 4, 7, 9] x, float[6, 2, 2, 3] w, float[n, 24, 4, 7] offsets, float[6] b,
             float[n, 12, 4, 7] mask) => (float[n, 6, 4, 7] y) {
    y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 1, 1, 1], dilations=[1, 2]>(
        x, w, offsets, b, mask)
}"""
NMS = """(float[n, 400, 4] boxes, float[n, 2, 400] scores) => (int64[k, 3] picked, float[k, 4] y)
    <int64[1] most = {500}, float[1] iou = {0.3}, float[1] least = {-1.5}, int64[2] at = {0, 2}> {
    picked = NonMaxSuppression(boxes, scores, most, iou, least)
    rows = Gather<axis=1>(picked, at)
    y = GatherND(boxes, rows)
}"""


def written(path, text, opset=19):
    file = onnx.load(write_graph(path, text))
    file.opset_import[0].version = opset
    onnx.save(file, path)
    return path


def rewritten(path, *inputs):
    """The outputs without their padding."""
    padded, _ = respell_for_tensorrt(model := ir.load(path), fixed_shapes=True)
    ir.save(model, new := path.with_name("rewritten.onnx"))
    assert not REFUSED & operators(new).keys()
    names = [value.name for value in model.graph.outputs]
    outputs = dict(zip(names, map(torch.from_numpy, run_file(new, *inputs)), strict=True))
    return list(real_rows(outputs, padded).values())


def corners(*shape, side=30):
    first = torch.rand(*shape, 2) * side - 4
    return torch.cat([first, first + torch.rand(*shape, 2) * side], -1)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
def test_roi_align(tmp_path, ratio, mode):
    x, boxes, samples = torch.randn(3, 3, 9, 11), corners(7), torch.arange(7) % 3
    boxes[0], boxes[1] = torch.tensor([3, 3, 3.5, 3]), torch.tensor([-40, -30, 61, 70])
    (y,) = rewritten(written(tmp_path / "m.onnx", roi_align(ratio, mode)), x, boxes, samples)
    rows = torch.cat([samples[:, None], boxes], 1).double()
    expected = ops.roi_align(x.double(), rows, (2, 3), 0.5, ratio, mode == "half_pixel")
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-5)


def test_deformable_conv(tmp_path):
    shapes = (2, 4, 7, 9), (6, 2, 2, 3), (2, 24, 4, 7), (6,), (2, 12, 4, 7)
    inputs = [torch.randn(shape) for shape in shapes]
    (y,) = rewritten(written(tmp_path / "m.onnx", DEFORM), *inputs)
    x, w, offsets, b, mask = (x.double() for x in inputs)
    expected = ops.deform_conv2d(x, offsets, w, b, (2, 1), (1, 1), (1, 2), mask)
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiased_resize_as_torch_does_it(tmp_path, mode):
    text = resize(f'mode="{mode}", exclude_outside=1, cubic_coeff_a=-0.5')
    (y,) = rewritten(written(tmp_path / "m.onnx", text), x := torch.randn(2, 3, 21, 10))
    expected = F.interpolate(x.double(), (8, 17), mode=f"bi{mode}", antialias=True)
    torch.testing.assert_close(y.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        resize('mode="cubic"', "scales"),
        resize('mode="linear", coordinate_transformation_mode="align_corners"'),
    ],
    ids=["scales", "corners"],
)
def test_other_antialiased_resizes_as_onnx_defines_them(tmp_path, text):
    path, x = written(tmp_path / "m.onnx", text), torch.randn(2, 3, 21, 10)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(rewritten(path, x)[0], expected, atol=1e-5)


def test_suppression_of_each_class_in_a_batch(tmp_path):
    boxes, scores = corners(2, 400), torch.randn(2, 2, 400)
    picked, y, count = rewritten(written(tmp_path / "m.onnx", NMS, opset=13), boxes, scores)
    expected = [
        [sample, label, index]
        for sample in range(2)
        for label, own in enumerate(scores[sample].double())
        for index in ops.nms(boxes[sample].double(), own, 0.3).tolist()
        if own[index] > -1.5
    ]
    assert picked.tolist() == expected and count == len(expected)
    assert y.equal(boxes[picked[:, 0], picked[:, 2]])


def test_a_chain_in_which_each_box_frees_the_next_but_one(tmp_path):
    left = torch.arange(400.0)
    boxes = torch.stack([left, 0 * left, left + 3, 0 * left + 1], 1)[None]
    picked, *_ = rewritten(written(tmp_path / "m.onnx", NMS), boxes, (500 - left).expand(1, 2, -1))
    assert picked[:, 2].tolist() == 2 * list(range(0, 400, 2))


class Selecting(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, boxes, scores):
        return self.function(boxes, scores)


def filtered_then_suppressed(boxes, scores):
    boxes, scores = boxes[scores > 0.3], scores[scores > 0.3]
    kept = ops.nms(boxes, scores, 0.4)[:9]
    return boxes[kept] * 2, scores[kept]


def assigned(boxes, scores):
    (rows,) = torch.where(scores > 0.3)
    boxes = boxes.clone()
    boxes[rows] = boxes[rows].sigmoid()
    return (boxes,)


def by_torch(path, function):
    example = corners(60), torch.rand(60)
    torch.onnx.export(Selecting(function), example, path, dynamo=False, opset_version=17)
    return path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [filtered_then_suppressed, assigned])
@pytest.mark.parametrize("largest", [0.2, 1.0], ids=["none", "many"])
def test_selections_as_torch_exports_them(tmp_path, function, largest):
    boxes, scores = corners(60), torch.rand(60) * largest
    found = rewritten(by_torch(tmp_path / "m.onnx", function), boxes, scores)
    for actual, expected in zip(found, function(boxes.double(), scores.double()), strict=False):
        torch.testing.assert_close(actual.double(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda b, s: b[s > 0.3].mean(0),
        lambda b, s: b[s > 0.3][-1],
        lambda b, s: s[s > 0.3].cumsum(0),
    ],
)
def test_what_padding_would_change_is_refused(tmp_path, function):
    with pytest.raises(ExportError, match=r"padding would change.*--nms"):
        respell_for_tensorrt(ir.load(by_torch(tmp_path / "m.onnx", function)), fixed_shapes=True)


@only_rtx
@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [roi_align(), roi_align(0), DEFORM, resize('mode="cubic"'), NMS],
    ids=["RoiAlign", "adaptive RoiAlign", "DeformConv", "Resize", "NonMaxSuppression"],
)
def test_it_builds(tmp_path, text):
    report = build_engine(written(tmp_path / "m.onnx", text), tmp_path / "m.engine")
    assert not report.plugins
    assert [(p.name, p.count) for p in report.padded] == [("picked", "count"), ("y", "count")] * (
        text == NMS
    )


@pytest.mark.engine
@builds_engines
@pytest.mark.usefixtures("runs_engines")
def test_an_engine_gives_the_rows_of_its_file(tmp_path):
    path, inputs = written(tmp_path / "m.onnx", NMS), (corners(2, 400), torch.randn(2, 2, 400))
    build_engine(path, tmp_path / "m.engine", batch="1:2:4")
    with Engine(tmp_path / "m.engine") as engine:
        for actual, expected in zip(engine(*inputs).values(), run_file(path, *inputs), strict=True):
            np.testing.assert_array_equal(actual, expected)
