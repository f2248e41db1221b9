"""The demo model, through samples/serve_engine.py."""

import sys

import pytest
import torch

from samples import serve_engine
from tests.export.engine.support import builds_engines, trained, without_gpu
from trainops_export import build_engine, export, load_model, load_report

pytestmark = builds_engines


@pytest.fixture
def model(tmp_path, monkeypatch):
    model = trained(load_model(serve_engine.MODEL))
    torch.save(model.state_dict(), tmp_path / "digits.pt")
    monkeypatch.setattr(sys, "argv", ["serve_engine.py", str(tmp_path / "digits.pt")])
    return model


@without_gpu
@pytest.mark.slow
def test_it_builds_a_smaller_engine_and_says_that_it_cannot_serve(model, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        serve_engine.main()
    printed = capsys.readouterr()
    assert "built, not run" in printed.out
    assert "Not served" in printed.err

    export(model, torch.rand(2, 1, 8, 8), tmp_path / "fp32.onnx", check=False)
    full = build_engine(tmp_path / "fp32.onnx", tmp_path / "fp32.engine")
    half = load_report(tmp_path / "digits-fp16.engine.json")
    assert (full.precision, half.precision) == ("fp32", "fp16")
    assert full.bytes - half.bytes > 1.5 * sum(weight.numel() for weight in model.parameters())


@pytest.mark.engine
@pytest.mark.usefixtures("runs_engines", "model")
def test_it_serves(capsys):
    serve_engine.main()
    assert "Served 1797 images" in capsys.readouterr().out
