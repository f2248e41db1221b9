"""`fold` on whole files: other frameworks' habits, damage, and its own check."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.export.passes.fold.graphs import Graph, run
from trainops_export import ExportError, ParityError, fold
from trainops_export.graph import _onnx_file


@pytest.fixture
def model():
    g = Graph("n", 16, 5, 5)
    return g.model(g.bn(g.conv("x", 16, 16, (3, 3)), 16, name="bn"))


def saved(model, folder, **options):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "in.onnx", **options)
    return folder / "in.onnx"


def test_a_file_folds_onto_itself_and_is_checked(tmp_path, model):
    path = saved(model, tmp_path)
    report = fold(path, path)
    assert report.passed
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv"]


def test_a_failed_check_writes_nothing(tmp_path, model):
    with pytest.raises(ParityError, match="was not written"):
        fold(saved(model, tmp_path), tmp_path / "out.onnx", tolerance=0)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]


def test_an_old_file_that_lists_its_weights_as_inputs(tmp_path):
    g = Graph(1, 4, 5, 5, opset=9)
    old = g.model(g.bn(g.conv("x", 4, 4), 4))
    old.ir_version = 3
    for tensor in old.graph.initializer:
        old.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    report = fold(saved(old, tmp_path), tmp_path / "out.onnx")
    assert report.passed and len(report.folded) == 1


def test_behind_a_custom_operator_it_folds_and_says_that_it_could_not_check(tmp_path):
    g = Graph("n", 4, 5, 5)
    custom = g.model(g.bn(g.conv(g.op("Conv", "x", domain="vendor"), 4, 4), 4))
    custom.opset_import.append(helper.make_opsetid("vendor", 1))
    report = fold(saved(custom, tmp_path), tmp_path / "out.onnx")
    assert len(report.folded) == 1
    assert report.parity.status == "not run" and not report.passed


def test_batch_norms_inside_branches(tmp_path):
    g = Graph(2, 4, 5, 5)
    outer = g.conv("x", 4, 4)
    condition = g.op("Greater", g.op("ReduceMax", "x", keepdims=0), 0.0)

    def branch(build):
        before = len(g.nodes)
        output = helper.make_tensor_value_info(build(), TensorProto.FLOAT, None)
        nodes, g.nodes = g.nodes[before:], g.nodes[:before]
        return helper.make_graph(nodes, "branch", [], [output])

    inside = branch(lambda: g.bn(g.conv("x", 4, 4, name="inner"), 4, name="inside"))
    across = branch(lambda: g.bn(outer, 4, name="across"))
    report = g.fold(tmp_path, g.op("If", condition, then_branch=inside, else_branch=across))
    assert {f.name: f.action for f in report.batch_norms} == {"inside": "folded", "across": "kept"}


@pytest.mark.parametrize("opset", [11, 18])
def test_a_training_mode_node_is_never_folded(tmp_path, opset):
    g = Graph("n", 4, 5, 5, opset=opset)
    training = {"training_mode": 1, "outputs": "ab"} if opset > 13 else {"outputs": "abcd"}
    y = g.bn(g.conv("x", 4, 4), 4, **training)
    report = fold(saved(g.model(g.conv(y, 4, 4)), tmp_path), tmp_path / "out.onnx", check=False)
    assert "depends on the batch" in report.kept[0].reason
    assert "depends on the batch" in report.notes[0]
    node = onnx.load(tmp_path / "out.onnx").graph.node[1]
    assert (list(node.output), node.attribute) == (g.nodes[1].output, g.nodes[1].attribute)


@pytest.mark.parametrize("value", [np.nan, -0.5, np.inf])
def test_bad_variance_is_refused_by_layer_and_channel(tmp_path, value):
    g = Graph("n", 3, 5, 5)
    y = g.bn("x", 3, variance=np.array([1, 1, value]), name="stem.bn")
    with pytest.raises(ExportError, match=r"stem\.bn has a running variance of .* in channel 2"):
        g.fold(tmp_path, y)


def cycle(model):
    model.graph.node[0].input[0] = "bn"
    return model.SerializeToString()


def dangling(model):
    model.graph.node[0].input[0] = "nowhere"
    return model.SerializeToString()


def short_tensor(model):
    model.graph.initializer[0].dims[0] = 2**30
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: b"", "is empty"),
        (lambda model: model.SerializeToString()[:2000], "cut short"),
        (lambda model: b"<html>Not found</html>", "not an ONNX file"),
        (cycle, "has a cycle"),
        (dangling, "nothing computes 'nowhere'"),
        (short_tensor, "is damaged"),
    ],
)
def test_a_damaged_file_is_refused_and_the_output_kept(tmp_path, model, damage, message):
    (tmp_path / "in.onnx").write_bytes(damage(model))
    (tmp_path / "out.onnx").write_text("good")
    with pytest.raises(ExportError, match=message):
        fold(tmp_path / "in.onnx", tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_text() == "good"


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder_are_refused(tmp_path, model, way):
    path = saved(model, tmp_path / "model", save_as_external_data=True, location="weights")
    outside = (tmp_path / "model/weights").rename(tmp_path / "weights")
    (tmp_path / "model/link").symlink_to(outside)
    stored = onnx.load(path, load_external_data=False)
    locations = {"relative": "../weights", "absolute": str(outside), "link": "link"}
    stored.graph.initializer[0].external_data[0].value = locations[way]
    path.write_bytes(stored.SerializeToString())
    with pytest.raises(ExportError, match="outside its own folder"):
        fold(path, tmp_path / "out.onnx")


def test_a_small_model_with_a_side_file_becomes_one_file(tmp_path, model):
    path = saved(model, tmp_path / "model", save_as_external_data=True, size_threshold=0)
    assert fold(path, tmp_path / "new/out.onnx").passed
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["out.onnx"]


def test_a_model_over_the_limit_has_a_side_file_that_moves_with_it(tmp_path, model, monkeypatch):
    monkeypatch.setattr(_onnx_file, "SINGLE_FILE_LIMIT", 1000)
    source = saved(model, tmp_path)
    fold(source, tmp_path / "first/big.onnx")
    folder = (tmp_path / "first").rename(tmp_path / "second")
    assert sorted(file.name for file in folder.iterdir()) == ["big.onnx", "big.onnx.data"]

    monkeypatch.chdir(tmp_path)
    assert fold("second/big.onnx", "second/big.onnx").passed
    x = np.random.default_rng(0).normal(size=(2, 16, 5, 5)).astype(np.float32)
    assert np.allclose(run("second/big.onnx", x, ["bn"]), run(source, x, ["bn"]), atol=1e-4)

    (folder / "big.onnx.data").write_bytes(b"cut")
    with pytest.raises(ExportError, match=r"big\.onnx\.data, .* is cut short"):
        fold("second/big.onnx", "out.onnx")
    (folder / "big.onnx.data").unlink()
    with pytest.raises(ExportError, match=r"big\.onnx\.data, which is missing"):
        fold("second/big.onnx", "out.onnx")


def test_dynamic_sizes_are_chosen_for_the_check_but_nan_proves_nothing(tmp_path):
    g = Graph("n", 4, "height", "width")
    y = g.bn(g.conv("x", 4, 4), 4)
    assert fold(saved(g.model(y), tmp_path), tmp_path / "out.onnx").passed
    source, before = saved(g.model(g.op("Log", y)), tmp_path), (tmp_path / "out.onnx").read_bytes()
    with pytest.raises(ExportError, match="stays as it was"):
        fold(source, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == before
    report = fold(source, tmp_path / "new.onnx")
    assert report.parity.status == "not run" and "--data" in report.parity.notes[0]


def test_an_axis_of_minus_one_is_dynamic(tmp_path):
    g = Graph(-1, 3, -1, -1)
    y = g.bn(g.conv("x", 3, 4), 4)
    flat = g.op("Reshape", y, g.op("Concat", g.op("Shape", y, end=2), [-1], axis=0))
    onnx.save(
        g.model(g.op("Add", flat, g.op("Cast", g.op("Size", "x"), to=1), name="y")),
        tmp_path / "in.onnx",
    )
    assert fold(tmp_path / "in.onnx", tmp_path / "out.onnx").passed
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 7)).astype(np.float32)
    before, after = (run(tmp_path / name, x, ["y"])[0] for name in ("in.onnx", "out.onnx"))
    np.testing.assert_allclose(after, before, rtol=1e-5)


def test_statistics_for_each_position_are_kept_with_the_true_reason(tmp_path):
    g = Graph(1, 2, 3, 3, opset=7)
    vectors = [g.constant(np.ones((2, 3, 3))) for _ in range(4)]
    y = g.op("BatchNormalization", g.conv("x", 2, 2), *vectors, spatial=0)
    onnx.save(g.model(y), tmp_path / "in.onnx")
    assert "spatial=0" in fold(tmp_path / "in.onnx", tmp_path / "out.onnx").kept[0].reason
