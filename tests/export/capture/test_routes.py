"""Small stand-ins for models that torch.export cannot trace, or traces on a hidden condition."""

import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from tests.export.models import Composed, assert_computes, randomised, run_file, small_net
from trainops_export import ExportError, ParityError, TensorSpec, export, load_model, verify

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_an_lstm_of_any_length(path):
    def forward(self, x):
        return self.lstm(self.bn(self.conv(x)).relu_().transpose(1, 2))[0].mean(1)

    lstm = nn.LSTM(6, 5, batch_first=True)
    model = Composed(forward, conv=nn.Conv1d(4, 6, 3), bn=nn.BatchNorm1d(6), lstm=lstm)
    report = export(model, torch.randn(1, 4, 9), path, dynamic=["2=frames"])
    assert report.captured_by == "torch.jit.trace" and report.folding.folded[0].name == "bn"
    assert_computes(path, model, torch.randn(5, 4, 23))
    model.bn.running_var[2] *= 1.02
    assert verify(model, path, torch.randn(2, 4, 7)).first_divergence == "bn"


class KeepsItsGrid(nn.Module):
    """As a YOLO's head does."""

    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, torch.arange(x.shape[3], dtype=x.dtype)
        return x + self.grid


def test_a_model_that_remembers_its_last_size(path):
    export(KeepsItsGrid(), torch.randn(1, 3, 4, 4), path, dynamic=["height,width"])
    assert_computes(path, KeepsItsGrid(), torch.randn(5, 3, 6, 9))


def test_a_size_that_tracing_bakes_in_still_fails_and_its_line_is_named(path):
    model = Composed(lambda self, x: x.sum(2) / float(int(x.shape[2])))
    with pytest.raises(ParityError, match=r"a size at .*test_routes.py:\d+"):
        export(model, torch.randn(1, 3, 5), path, dynamic=["2=length"])
    with pytest.raises(ExportError, match="Leave out --no-verify"):
        export(model, torch.randn(1, 3, 5), path, dynamic=["2=length"], check=False)
    assert not path.exists()


class Branches(nn.Module):
    def forward(self, x):
        return x * 2 if bool(x.sum() > 0) else x - 1


def test_a_branch_on_the_data_is_compiled_and_never_traced(path):
    assert export(Branches(), torch.ones(2, 3), path).captured_by == "torch.jit.script"
    for sign in 1, -1:
        assert_computes(path, Branches(), sign * torch.rand(4, 3))


def pads(self, x):
    if x.shape[2] % 4:
        x = F.pad(x, (0, 0, 0, 4 - x.shape[2] % 4))
    return F.avg_pool2d(x, 4)


@pytest.mark.parametrize(
    ("forward", "rule", "wrong_shape"),
    [
        (pads, "(height % 4) == 0", (2, 3, 10, 8)),
        (lambda self, x: x * 2 if x.shape[0] > 16 else x + 1, "batch <= 16", (17, 3, 8, 8)),
    ],
)
def test_a_file_states_the_sizes_at_which_it_is_right(path, forward, rule, wrong_shape):
    model, x = Composed(forward), torch.randn(2, 3, 8, 8)
    report = export(model, x, path, dynamic=["height"])
    (condition,) = report.parity.conditions
    assert condition.rule == rule and condition.place.startswith("test_routes.py:")
    assert f"right only where {rule}" in str(verify(model, path, x))
    wrong = torch.randn(wrong_shape)
    with pytest.raises(Exception, match=f"right only where {re.escape(rule)}"):
        run_file(path, wrong)

    file = onnx.load(path)
    del file.metadata_props[:]  # it then claims every size
    onnx.save(file, path)
    assert not verify(model, path, x).passed


class WithOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x, mask, scale, y, flip=False):
        assert mask is None
        return scale * self.net(x.flip(3) if flip else x) + y


def test_none_bools_and_numbers_are_fixed_in_the_graph(path):
    model, x, y = WithOptions().eval(), torch.randn(2, 3, 8, 8), torch.randn(2, 5)
    report = export(model, (x, None, 2.5, y, True), path)
    assert [spec.name for spec in report.inputs] == ["x", "y"]
    expected = model(x, None, 2.5, y, True).detach().numpy()
    np.testing.assert_allclose(run_file(path, x, y)[0], expected, atol=1e-5)
    assert verify(model, path).passed  # the file remembers them
    assert not verify(model, path, (x, None, 2.5, y, False)).passed


@pytest.mark.parametrize("as_float", [False, True])
def test_attention_with_a_row_that_is_wholly_masked(path, as_float):
    def forward(self, x):
        mask = x[:, None, :, :1] > x[:, None, None, :, 0]  # the smallest sees nothing
        mask = mask.to(x.dtype).log() if as_float else mask
        return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask)

    export(Composed(forward), torch.randn(2, 4, 8), path)
    assert_computes(path, Composed(forward), torch.randn(3, 4, 8))


class Detector(nn.Module):
    """torchvision's interface, and its NMS."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7)

    def forward(self, images):
        found = []
        for rows in self.bn(self.conv(images)).flatten(2).transpose(1, 2).sigmoid():
            scores, labels = rows[:, 4:].max(1)
            boxes = 300 * torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1)
            boxes, scores, labels = (x[scores > 0.6] for x in (boxes, scores, labels))
            kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.7)
            found.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
        return found


def test_a_detector_with_its_nms(path):
    model = randomised(Detector())
    report = export(model, torch.randn(1, 3, 12, 12), path, data=torch.randn(4, 3, 12, 12))
    assert report.inputs[0].shape == [1, 3, 12, 12] and "for each sample" in report.notes[0]
    x = torch.randn(1, 3, 12, 12)
    for actual, expected in zip(run_file(path, x), model(x)[0].values(), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-4)

    file = onnx.load(path)
    (nms,) = (n for g in subgraphs(file.graph) for n in g.node if n.op_type == "NonMaxSuppression")
    file.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.6]), "other"))
    nms.input[3] = "other"
    onnx.save(file, path)
    assert "have no partner" in verify(model, path, x).outputs[0].problem


def subgraphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from subgraphs(attribute.g)


def test_a_hugging_face_folder_with_tokens_from_the_whole_table(path, tmp_path):
    import transformers

    config = transformers.DistilBertConfig(
        vocab_size=90, dim=8, n_layers=1, n_heads=2, hidden_dim=8
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path / "hub")
    model = load_model(f"hf:{tmp_path / 'hub'}")
    report = export(model, None, path, dynamic=["1=length"])
    assert [spec.name for spec in report.inputs] == ["input_ids", "attention_mask"]
    assert report.parity.data == "random inputs, with 90 of 90 tokens in input_ids"
    model.distilbert.embeddings.word_embeddings.weight.data[77, 0] += 0.01
    shapes = [TensorSpec(spec.name, "int64", [2, 8]) for spec in report.inputs]
    assert verify(model, path, shapes).first_divergence.startswith("distilbert.embeddings")
