"""From a PyTorch model to a file: interface, modes and refusals."""

import copy
from collections import namedtuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.export.models import Composed, assert_computes, operators, run_file, small_net
from trainops_export import ExportError, ParityError, export

IMAGE = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_one_folded_file_that_runs_at_any_batch_size(exported):
    path, report = exported
    model = small_net()
    assert [(f.name, f.into) for f in report.folding.folded] == [
        ("bn1", ["conv1"]),
        ("bn2", ["conv2"]),
    ]
    assert report.passed and not report.notes
    assert report.parity.input_shapes == ["input=1x3x8x8", "input=3x3x8x8"]
    assert list(path.parent.iterdir()) == [path]
    assert "BatchNormalization" not in operators(path)
    onnx.checker.check_model(path, full_check=True)
    for batch in 1, 3, 17:
        assert_computes(path, model, torch.randn(batch, 3, 8, 8))


def test_the_file_holds_no_path_of_this_machine(exported):
    assert b"site-packages" not in exported[0].read_bytes()


@pytest.mark.slow
def test_keep_writes_standard_inference_nodes(path):
    model = small_net()
    report = export(model, IMAGE, path, batch_norm="keep")
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "BatchNormalization"]
    assert [node.input[3] for node in nodes] == ["bn1.running_mean", "bn2.running_mean"]
    assert not any(a.name == "training_mode" and a.i for node in nodes for a in node.attribute)
    assert [fate.name for fate in report.folding.kept] == ["bn1", "bn2"]
    assert_computes(path, model, IMAGE)


@pytest.mark.slow
def test_a_model_in_train_mode_exports_as_in_eval_and_is_left_as_it_was(path):
    model = small_net().train()
    model.bn2.eval()
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    export(model, IMAGE, path, precision="fp16")
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(p.requires_grad for p in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    assert_computes(path, model.eval(), IMAGE, tolerance=5e-3)


@pytest.mark.slow
def test_wrappers_and_half_weights_are_seen_through(path):
    model = small_net().bfloat16()
    report = export(nn.DataParallel(torch.compile(model)), IMAGE.bfloat16(), path)
    assert report.folding.folded[0].name == "bn1"
    assert_computes(path, model, IMAGE)


@pytest.mark.slow
def test_a_linear_layer_and_a_batch_norm_on_different_axes(path):
    model = Composed(lambda s, x: s.bn(s.fc(x)), fc=nn.Linear(8, 8), bn=nn.BatchNorm1d(8))
    (fate,) = export(model, torch.randn(2, 8, 8), path).folding.kept
    assert "another axis than those of fc" in fate.reason
    assert_computes(path, model, torch.randn(8, 8, 8))


@pytest.mark.slow
def test_batch_statistics_are_never_folded(path):
    model = small_net(norm=lambda c: nn.BatchNorm2d(c, track_running_stats=False))
    report = export(model, IMAGE, path)
    assert not report.folding.folded
    assert "bn1 has no running statistics in use, so the output depends on the batch" in str(report)
    assert_computes(path, model, torch.randn(5, 3, 8, 8))


@pytest.mark.slow
def test_statistics_that_were_never_updated_get_a_warning(path):
    model = small_net()
    model.bn2.reset_running_stats()
    assert "statistics of bn2 were never updated" in export(model, IMAGE, path).notes[0]


@pytest.mark.parametrize("value", [float("nan"), -1.0])
def test_bad_variance_is_refused_by_layer_and_channel(path, value):
    model = small_net()
    model.bn2.running_var[5] = value
    with pytest.raises(ExportError, match=r"bn2 has a running variance of .* in channel 5"):
        export(model, IMAGE, path)


def test_weights_that_are_not_finite_are_refused(path):
    model = small_net()
    model.head.weight.data[0, 0] = float("inf")
    with pytest.raises(ExportError, match=r"head\.weight holds NaN or inf"):
        export(model, IMAGE, path)


Pair = namedtuple("Pair", "best ids")


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.words = small_net(), nn.Embedding(10, 5)

    def forward(self, image, scale=None, *, ids):
        logits = self.image(image) + self.words(ids).mean(1)
        return {"logits": logits, "nothing": None, "more": Pair(logits.argmax(1), ids), "ids": ids}


@pytest.mark.slow
def test_named_inputs_integers_nested_outputs_and_dynamic_axes(path):
    model, dynamic = TwoTowers().eval(), ["height,width", "ids:1=length"]
    inputs = {"ids": torch.tensor([[1, 7, 3]]), "image": IMAGE}
    report = export(model, inputs, path, dynamic=dynamic)
    assert list(map(str, report.inputs)) == [
        "ids int64[batch, length]",
        "image float32[batch, 3, height, width]",
    ]
    assert [spec.name for spec in report.outputs] == ["logits", "more_best", "more_ids", "ids_out"]
    assert "ids=1x3, image=1x3x16x8" in report.parity.input_shapes

    ids, image = torch.randint(10, (4, 6)), torch.randn(4, 3, 11, 5)
    logits, best, *copies = run_file(path, ids, image)
    expected = model(image, ids=ids)["logits"].detach().numpy()
    assert np.allclose(logits, expected, atol=1e-5)
    assert np.array_equal(best, expected.argmax(1))
    assert np.array_equal(copies, [ids, ids])


@pytest.mark.slow
def test_a_model_that_changes_its_input_in_place(path):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), -torch.ones(2, 4)
    assert export(model, x, path).passed
    assert (x == -1).all()


@pytest.mark.slow
def test_a_batch_size_fixed_in_the_code_is_named_and_can_be_accepted(path):
    model = Composed(lambda s, x: s.fc(x.view(2, 4)), fc=nn.Linear(4, 2))
    with pytest.raises(ExportError, match=r"fixes axis 0 \(batch\) of x at 2. Use --static-batch"):
        export(model, torch.randn(2, 4), path)
    assert export(model, torch.randn(2, 4), path, static_batch=True).inputs[0].shape == [2, 4]


@pytest.mark.slow
def test_a_captured_program(path):
    model = small_net()
    shapes = [{0: torch.export.Dim("n")}]
    program = torch.export.export(model, (torch.randn(2, 3, 8, 8),), dynamic_shapes=shapes)
    report = export(program, None, path)
    assert report.parity.reference == "PyTorch float64"
    assert "bn2" in [layer.name for layer in report.parity.layers]
    assert_computes(path, model, torch.randn(5, 3, 8, 8))
    with pytest.raises(ExportError, match="captured in train mode"):
        export(torch.export.export(model.train(), (IMAGE,)), None, path)


@pytest.mark.slow
def test_a_graph_that_differs_from_the_model_leaves_the_earlier_file(path):
    def forward(self, x):
        return self.last(self.odd(self.first(x)))

    odd = Composed(lambda s, x: x * (2 if torch.compiler.is_exporting() else 3))
    model = Composed(forward, first=nn.Linear(4, 4), odd=odd, last=nn.Linear(4, 4))
    path.write_text("good")
    with pytest.raises(ParityError) as failure:
        export(model, torch.randn(1, 4), path)
    assert failure.value.report.parity.first_divergence == "odd"
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "good"


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (small_net(), torch.randn(2, 4, 8, 8), {}, "fails on the input input=2x4x8x8.*3 channels"),
        (small_net(), ([IMAGE],), {}, "must be tensors"),
        (small_net(), None, {}, "example input is needed"),
        (small_net(), IMAGE, {"precision": "int4"}, "one of fp32, fp16, bf16"),
        (small_net(), IMAGE, {"precision": "bf16", "opset": 18}, "opset 22 or later"),
        (small_net(), IMAGE, {"dynamic": ["7=size"]}, "No input has the dynamic axis"),
        (small_net(), IMAGE, {"tolerance": float("nan")}, "finite number"),
        (small_net().state_dict(), IMAGE, {}, "must be an nn.Module"),
        (nn.LazyLinear(2), IMAGE, {}, "lazy, meta or sharded"),
        (Composed(lambda s, x: (x, "text")), IMAGE, {}, "returns a str"),
        (Composed(lambda s, x: None), IMAGE, {}, "returns no tensor"),
        (
            Composed(lambda s, x: x if x.sum() > 0 else -x),
            IMAGE,
            {},
            r"cannot trace the model at .*test_export.py:\d+.*\n.*data-dependent decision at",
        ),
        (
            Composed(lambda s, x: x.digamma()),
            IMAGE,
            {},
            r"cannot convert the model at .*models.py:\d+.*digamma",
        ),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_short_message(path, model, inputs, options, message):
    with pytest.raises(ExportError, match=message) as refusal:
        export(model, inputs, path, **options)
    assert len(str(refusal.value)) < 800
    assert not list(path.parent.iterdir())


@pytest.mark.slow
def test_torch_transformers_with_masks_in_fp16(path):
    def forward(self, ids):
        return self.encoder(self.words(ids), src_key_padding_mask=ids == 0)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    model, ids = Composed(forward, words=nn.Embedding(9, 16), encoder=encoder), [[3, 1, 4, 0, 0]]
    report = export(model, torch.tensor(ids), path, precision="fp16", dynamic=["1=length"])
    assert report.passed and len(report.parity.layers) >= 8
    assert torch.backends.mha.get_fastpath_enabled()
