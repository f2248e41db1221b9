"""A file fails to run at exactly the sizes that break its conditions."""

import itertools
import json
import math

import onnx
import onnxruntime
import pytest
import torch

from tests.export.engine.support import builds_engines, needs_provider, write_graph
from tests.export.models import Composed, assert_computes, operators, run_file
from tests.export.passes.fold.graphs import Graph
from trainops_export import (
    ExportError,
    ParityError,
    build_engine,
    export,
    fold,
    quantize,
    verify,
    write_triton_repository,
)


def stating(rule, path, model=None):
    """As earlier releases wrote it: the condition is a note."""
    g = Graph("batch", 3, "height", 4)
    model = model or g.model(g.bn(g.conv("x", 3, 4), 4))
    terms = {"version": 1, "conditions": [{"rule": rule, "place": "m.py:1"}]}
    onnx.helper.set_model_props(model, {"trainops.terms": json.dumps(terms)})
    onnx.save(model, path)
    return path


def runs(path, batch, height):
    try:
        run_file(path, torch.ones(batch, 3, height, 4))
    except Exception as error:
        assert "This file is right only where" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "rule",
    [
        "batch <= 2",
        "(height % 4) == 0",
        "((height - 9) // 2) % 3 != 1 or batch > 2",
        "max(1, trunc(0.3 * float(height))) >= min(batch, 2) and not height == 5",
        "ceil(height / 3) * batch < abs(-height + 1) + height % batch",
    ],
)
def test_fold_makes_a_stated_condition_hold_and_keeps_it(tmp_path, rule):
    path = stating(rule, tmp_path / "m.onnx")
    for _ in range(2):
        fold(path, path, check=False)
    assert operators(path)["Reshape"] == 1
    for batch, height in itertools.product((1, 3), range(1, 13)):
        holds = eval(rule, vars(math) | {"batch": batch, "height": height})
        assert runs(path, batch, height) == holds, (batch, height)


@pytest.mark.gpu
@needs_provider
def test_the_cuda_provider_enforces_it(tmp_path):
    path = stating("(height % 4) == 0 and batch <= 2", tmp_path / "m.onnx")
    fold(path, path)
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    x = torch.randn(2, 3, 8, 4)
    (y,) = session.run(None, {"x": x.numpy()})
    torch.testing.assert_close(y, run_file(path, x)[0], rtol=0, atol=2e-2)  # in TF32
    for shape in (3, 3, 8, 4), (2, 3, 6, 4):
        with pytest.raises(Exception, match="This file is right only where"):
            session.run(None, {"x": torch.ones(shape).numpy()})


@pytest.mark.slow
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_a_quantised_file_keeps_it(tmp_path, target):
    path = stating("batch <= 16", tmp_path / "m.onnx")
    quantize(path, path, torch.randn(16, 3, 4, 4), target=target)
    assert runs(path, 16, 4) and not runs(path, 17, 4)


def test_a_file_that_only_states_its_condition_does_not_pass(tmp_path):
    path = write_graph(
        tmp_path / "m.onnx", "(float[batch, 4] x) => (float[batch, 4] y) {y = Tanh(x)}"
    )
    stating("batch <= 16", path, onnx.load(path))
    report = verify(Composed(branch), path)
    assert report.status == "failed" and "trainops fold" in str(report)
    fold(path, path)
    assert verify(Composed(branch), path).passed


def test_triton_gets_no_file_that_is_wrong_at_some_sizes(tmp_path):
    path = stating("batch <= 4", tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="Run trainops fold"):
        write_triton_repository(path, tmp_path / "models")
    fold(path, path)
    home = write_triton_repository(path, tmp_path / "models")
    assert "max_batch_size: 4\n" in (home / "config.pbtxt").read_text()


@builds_engines
@pytest.mark.slow
def test_an_engines_profile_stays_within_it(tmp_path):
    path = stating("(height % 4) == 0 and batch <= 6", tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="height 30"):
        build_engine(path, tmp_path / "e", batch=2, ranges={"height": "4:8:30"})
    path = stating("batch <= 6", tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="batch 7"):
        build_engine(path, tmp_path / "e", batch="1:2:7", ranges={"height": 4})
    report = build_engine(path, tmp_path / "e", ranges={"height": "4:8:32"})
    assert report.profile["batch"] == [1, 6, 6]


@builds_engines
@pytest.mark.slow
def test_tensorrt_itself_evaluates_it(tmp_path):
    path = stating("(height % 4) == 0", tmp_path / "m.onnx")
    fold(path, path)
    file = onnx.load(path)
    del file.metadata_props[:]  # as in a build by trtexec, which reads none
    onnx.save(file, path)
    with pytest.raises(ExportError, match="IShuffleLayer This file is right only where"):
        build_engine(path, tmp_path / "e", ranges={"height": "4:6:8"})


def branch(self, x):
    return x.softmax(1) if x.shape[0] > 16 else x.tanh()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["unchecked", "program"])
def test_other_ways_to_a_file_enforce_it_too(tmp_path, way):
    model, x, path = Composed(branch), torch.randn(2, 3, 1, 4), tmp_path / "m.onnx"
    if way == "program":
        shapes = [{0: torch.export.Dim("n", max=16)}]
        torch.export.save(
            torch.export.export(model, (x,), dynamic_shapes=shapes), tmp_path / "m.pt2"
        )
        model = torch.export.load(tmp_path / "m.pt2")
    export(model, x, path, check=way == "program")
    assert runs(path, 16, 1) and not runs(path, 17, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decide", "right", "wrong"),
    [
        (lambda x: x.tanh() if int(x.shape[2]) > 300 else x, 300, 301),
        (lambda x: x * (2 if x.shape[2] < 4 else 1), 4, 3),
        (lambda x: x.tanh() if x.shape[2] % 7 == 0 else x, 50, 49),
        (lambda x: x[:, :, : min(x.shape[2], 100)], 100, 102),
    ],
    ids=["far", "same calls", "periodic", "min"],
)
def test_a_decision_that_torchscripts_tracer_fixed(tmp_path, decide, right, wrong):
    gru, path = torch.nn.GRU(4, 4, batch_first=True), tmp_path / "m.onnx"
    model = Composed(lambda self, x: self.gru(decide(x).flatten(1, 2))[0].mean(1), gru=gru)
    report = export(model, torch.randn(2, 3, 8, 4), path, dynamic=["height"])
    assert report.captured_by == "torch.jit.trace"
    assert_computes(path, model, torch.randn(1, 3, right, 4))
    assert not runs(path, 1, wrong)


@pytest.mark.slow
def test_a_decision_that_no_tracer_sees_fails_far_from_the_example(tmp_path):
    model = Composed(lambda self, x: x * (2 if int(x.shape[1]) > 300 else 3))
    with pytest.raises(ParityError, match="x=2x1024"):
        export(model, torch.randn(2, 8), tmp_path / "m.onnx", dynamic=["1=length"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_large",
    [lambda batch, height: batch > 4 and height > 40, lambda batch, height: batch * height > 2e2],
    ids=["and", "float"],
)
def test_a_branch_that_takes_two_axes(tmp_path, is_large):
    model = Composed(lambda self, x: x * (2 if is_large(x.shape[0], x.shape[2]) else 3))
    export(model, torch.randn(2, 3, 8, 4), tmp_path / "m.onnx", dynamic=["height"])
    assert runs(tmp_path / "m.onnx", 4, 50) and not runs(tmp_path / "m.onnx", 5, 41)


@pytest.mark.slow
def test_an_axis_that_is_right_at_one_size_is_refused(tmp_path):
    model = Composed(lambda self, x: x.tanh() if 7 < x.shape[1] * 3 < 10 else x.sin())
    with pytest.raises(ExportError, match="length"):
        export(model, torch.randn(2, 3), tmp_path / "m.onnx", dynamic=["1=length"])
