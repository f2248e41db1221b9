"""An output never costs the user a file, or what was set on one."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.export.models import run_file
from tests.export.passes.fold.graphs import Graph
from trainops_export import ExportError, add_validation_loss, fold, quantize

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """m.onnx, with its weights in w.onnx.data."""
    monkeypatch.chdir(tmp_path)
    g = Graph("n", 3, 8, 8)
    model = g.model(g.bn(g.conv("x", 3, 4), 4))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.onnx.data", size_threshold=0)


@pytest.mark.parametrize("output", ["w.onnx.data", "w.onnx"])
@pytest.mark.parametrize("command", [fold, add_validation_loss, lambda a, b: quantize(a, b, X)])
def test_the_sources_weights_are_no_output(command, output):
    before = Path("w.onnx.data").read_bytes()
    with pytest.raises(ExportError, match=r"holds the weights of m\.onnx"):
        command("m.onnx", output)
    assert Path("w.onnx.data").read_bytes() == before


def test_a_replaced_file_keeps_its_mode_and_its_link():
    Path("store").mkdir()
    (target := Path("store/v1.onnx")).write_text("old")
    target.chmod(0o640)
    Path("current.onnx").symlink_to(target)
    fold("m.onnx", "current.onnx")
    assert Path("current.onnx").is_symlink() and target.stat().st_mode & 0o777 == 0o640
    np.testing.assert_allclose(run_file(target, X)[0], run_file("m.onnx", X)[0], atol=1e-5)


def test_a_source_that_is_links_as_in_hugging_faces_cache():
    expected = run_file("m.onnx", X)[0]
    for folder in "blobs", "snapshot":
        Path(folder).mkdir()
    for name, blob in ("m.onnx", "aa"), ("w.onnx.data", "bb"):
        Path(name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    assert fold("snapshot/m.onnx", "out.onnx").passed
    np.testing.assert_allclose(run_file("out.onnx", X)[0], expected, atol=1e-5)
