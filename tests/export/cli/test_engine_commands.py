"""`trainops build`, `trainops export --engine`, and their refusals."""

import sys

import pytest
import torch
from typer.testing import CliRunner

from tests.export.engine.support import builds_engines, only_rtx, without_gpu
from trainops_export import ExportError, add_validation_loss, load_report
from trainops_export.cli import app

MODEL = "tests.export.engine.support:Net"


def trainops(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@builds_engines
def test_build_passes_its_flags_on(pooling):
    flags = "--batch 1:2:3 --range height=8:12:16 --range width=12 --tf32 --workspace 256"
    code, output = trainops("build", pooling, "-o", "net.engine", *flags.split())
    assert code == 0, output
    assert "built, not run" in output
    record = load_report("net.engine.json")
    assert record.profile == {"batch": [1, 2, 3], "height": [8, 12, 16], "width": [12] * 3}
    assert (record.tf32, record.workspace_bytes) == (True, 256 << 20)


@builds_engines
@without_gpu
@pytest.mark.slow
def test_export_builds_an_engine_and_nothing_claims_that_it_passed(net, tmp_path):
    torch.save(net.state_dict(), "net.pt")
    flags = "--weights net.pt --input 2x3x12x12 --report report.json --report report.html"
    engine = "--engine net.engine --batch 1:2:4 --precision fp16 --batch-norm plugin"
    code, output = trainops("export", MODEL, "-o", "net.onnx", *flags.split(), *engine.split())
    assert code == 0, output
    assert "5 as plugins" in output
    assert "built, not run" in output
    assert "built, not run" in (tmp_path / "report.html").read_text()
    report = load_report("report.json").engine
    assert (report.precision, report.profile) == ("fp16", {"batch": [1, 2, 4]})
    assert report.parity.status == "built, not run"

    code, output = trainops("verify", MODEL, "net.engine", *flags.split())
    assert code == 2
    assert "built, not run" in output
    assert "passed" not in output


@pytest.mark.parametrize(
    "command",
    ["build relu.onnx -o e", f"export {MODEL} --input 2x3x12x12 -o net.onnx --engine e"],
)
def test_without_tensorrt_the_fix_is_named(relu, tmp_path, monkeypatch, command):
    for module in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, module, None)
    code, output = trainops(*command.split())
    assert code == 2
    assert "pip install tensorrt" in output
    assert list(tmp_path.iterdir()) == [relu]


@builds_engines
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o relu.onnx", "would be overwritten"),
        ("-o e --timing-cache e.json", "would be overwritten"),
        ("-o .", "not a regular file"),
        ("-o e --batch 8:4:2", "MIN <= OPT <= MAX"),
        ("-o e --range 1:2:3", "AXIS=MIN:OPT:MAX"),
        ("-o e --tensorrt 11", "tensorrt, tensorrt-rtx"),
    ],
)
def test_bad_flags(relu, tmp_path, flags, message):
    code, output = trainops("build", relu, *flags.split())
    assert code == 2
    assert message in output
    assert list(tmp_path.iterdir()) == [relu]


def test_a_loss_needs_logits_sound_options_and_free_names(relu):
    with pytest.raises(ExportError, match=r"outputs of .* are y"):
        add_validation_loss(relu, "loss.onnx", logits="scores")
    with pytest.raises(ExportError, match="label_smoothing"):
        add_validation_loss(relu, "loss.onnx", label_smoothing=2)
    with pytest.raises(ExportError, match="32 bits"):
        add_validation_loss(relu, "loss.onnx", ignore_index=2**31)
    add_validation_loss(relu, "loss.onnx")
    with pytest.raises(ExportError, match="already has a value named 'labels'"):
        add_validation_loss("loss.onnx", "twice.onnx")


@only_rtx
def test_a_file_whose_engine_fails_is_reported_as_written(tmp_path):
    (tmp_path / "places.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x): return x[x > 0].cumsum(0)\n"
    )
    files = f"-o {tmp_path}/m.onnx --engine {tmp_path}/e --report {tmp_path}/r.json"
    result = CliRunner().invoke(app, f"export {tmp_path}/places.py:Net --input 2x8 {files}")
    assert result.exit_code == 2 and "m.onnx itself was written" in result.stderr
    assert "cudaError" not in result.output and load_report(tmp_path / "r.json").passed
