"""A check that could not have failed is no pass."""

import onnx
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from tests.export.engine.support import write_graph
from tests.export.models import Composed
from tests.export.passes.fold.graphs import Graph
from trainops_export import ParityError, export, fold, verify
from trainops_export.cli import app
from trainops_export.parity._source_file import compare_files


def seeded(seed, end, bias=0.0):
    torch.manual_seed(seed)
    model = Composed(lambda self, x: end(self.dense(x)), dense=nn.Linear(8, 5))
    model.dense.bias.data[0] += bias
    return model


def foreign(model, path):
    """The dense layer, with no layer marks, and what follows it."""
    g = Graph("n", 8)
    weight, bias = (x.detach().numpy() for x in model.dense.parameters())
    return g, g.op("Gemm", "x", weight, bias, transB=1), path / "m.onnx"


def saved(g, y, path, kind=onnx.TensorProto.FLOAT):
    file = g.model(y)
    file.graph.output[0].type.tensor_type.elem_type = kind
    onnx.save(file, path)
    return path


@pytest.mark.parametrize(
    ("bias", "own", "other"), [(9, "passed", "failed"), (1e4, "inconclusive", "inconclusive")]
)
@pytest.mark.parametrize("end", ["argmax", "softmax"])
def test_one_class_on_every_input_calls_for_better_inputs(tmp_path, end, bias, own, other):
    def build(seed):
        return seeded(seed, lambda y: getattr(y, end)(1), bias * (2 if end == "softmax" else 1))

    g, y, path = foreign(build(1), tmp_path)
    if end == "argmax":
        saved(g, g.op("ArgMax", y, axis=1, keepdims=0), path, onnx.TensorProto.INT64)
    else:
        saved(g, g.op("Softmax", y), path)
    assert [verify(build(seed), path).status for seed in (1, 2)] == [own, other]


def test_an_output_that_the_model_lacks_is_no_pass(tmp_path):
    g, y, path = foreign(model := seeded(1, lambda y: y), tmp_path)
    extra, file = g.op("Neg", y), g.model(y)
    file.graph.output.append(onnx.helper.make_tensor_value_info(extra, 1, ["n", 5]))
    onnx.save(file, path)
    report = verify(model, path)
    assert report.status == "inconclusive" and f"compare {extra} with" in report.notes[0]
    assert verify(seeded(1, lambda y: (y, -y)), path).passed
    assert verify(seeded(2, lambda y: y), path).status == "failed"


def test_weights_that_the_tolerance_would_hide(tmp_path):
    model = Composed(lambda self, x: x[:, :5] + 1e-3 * self.dense(x), dense=nn.Linear(8, 5))
    g, y, path = foreign(model, tmp_path)
    saved(g, g.op("Add", g.op("Slice", "x", [0], [5], [1]), g.op("Mul", y, 1e-3)), path)
    assert verify(model, path).passed
    report = verify(model, path, tolerance=0.01)
    assert report.status == "inconclusive" and "other weights" in report.notes[0]


def test_a_tenth_is_caught_under_any_tolerance(tmp_path):
    g, y, path = foreign(model := seeded(0, lambda y: y), tmp_path)
    x = torch.randn(32, 8)
    assert verify(model, saved(g, y, path), x, tolerance=0.5).passed
    report = verify(model, saved(g, g.op("Mul", y, 1.1), path), x, tolerance=0.5)
    assert report.outputs[0].problem == "1.10 times its size"


@pytest.mark.slow
def test_a_tenth_is_caught_where_rounding_moves_each_value_further(tmp_path):
    def build(gain):
        torch.manual_seed(0)
        first, last = nn.Linear(8, 48), nn.Linear(48, 30, bias=False)
        first.bias.data += 30

        def forward(self, x):
            y = self.first(x)
            return self.last(y - y.mean(1, keepdim=True)) * gain

        return Composed(forward, first=first, last=last)

    x, path = torch.randn(32, 8), tmp_path / "m.onnx"
    report = export(build(1), x, path, precision="bf16", data=x).parity
    assert report.passed and report.outputs[0].tolerance > 0.25
    assert not verify(build(1.1), path, x).passed


@pytest.mark.slow
def test_an_inconclusive_export_writes_nothing(tmp_path):
    with pytest.raises(ParityError, match="Give --data") as failure:
        export(Composed(lambda self, x: x[x > 1e9]), torch.randn(2, 4), tmp_path / "m.onnx")
    assert failure.value.report.parity.status == "inconclusive" and not list(tmp_path.iterdir())


def test_an_inconclusive_fold_is_exit_1_and_replaces_nothing(tmp_path):
    path = write_graph(tmp_path / "m.onnx", "(float[n, 4] x) => (bool[n, 4] y) {y = IsNaN(x)}")
    result = CliRunner().invoke(app, f"fold {path} -o {tmp_path}/new.onnx")
    assert result.exit_code == 1 and result.stdout.startswith("Verdict: inconclusive")
    (tmp_path / "new.onnx").write_text("good")
    with pytest.raises(ParityError):
        fold(path, tmp_path / "new.onnx")
    assert (tmp_path / "new.onnx").read_text() == "good"


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("seq(float[n, 4])", "a = Mul(x, k) y = SequenceConstruct(x, a)"),
        ("string[n, 4]", "a = Mul(x, k) b = Cast<to=7>(a) y = Cast<to=8>(b)"),
    ],
)
def test_outputs_that_are_no_numeric_tensors_are_compared_too(tmp_path, kind, nodes):
    def file(k):
        text = f"(float[n, 4] x) => (float[n, 4] z, {kind} y) <float k = {{{k}}}>"
        return write_graph(tmp_path / f"{k}.onnx", f"{text} {{z = Tanh(x) {nodes}}}")

    assert fold(file(10), tmp_path / "out.onnx").passed
    assert compare_files(file(10), file(11), None, None).first_divergence == "y"


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_a_tenth_in_one_column_of_rows_that_rounding_mostly_replaces(tmp_path, factor, status):
    """The scores all but tie, so in fp16 other rows win, and many lack a partner."""

    def best(self, x):
        scores, places = (1 + 4e-3 * x[:, 0]).topk(200)
        return x[:, 1][places], scores

    text = f"""(float[600, 2] x) => (float[200] y, float[200] scores)
        <int64 a = {{0}}, int64 b = {{1}}, int64[1] k = {{200}}, float one = {{1}},
         float step = {{0.004}}, float factor = {{{factor}}}> {{
        first = Gather<axis=1>(x, a) moved = Mul(first, step) exact = Add(moved, one)
        half = Cast<to=10>(exact) top, places = TopK(half, k) scores = Cast<to=1>(top)
        second = Gather<axis=1>(x, b) picked = Gather(second, places) y = Mul(picked, factor)
    }}"""
    path = write_graph(tmp_path / "m.onnx", text)
    assert verify(Composed(best), path, torch.rand(600, 2)).status == status
