import sys

import pytest
import torch
from torch import nn

from trainops_export import ExportError, load_model

FACTORIES = """
from __future__ import annotations
import dataclasses
from torch import nn
from neighbour_of_model import WIDTH

@dataclasses.dataclass
class Settings:
    width: int = WIDTH

def build(classes=2):
    return nn.Linear(Settings().width, classes)

def broken():
    raise KeyError("no such backbone")

def leaves():
    raise SystemExit(1)

ready = build()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/json.py").write_text(FACTORIES)  # the name of a module in use
    (tmp_path / "code/neighbour_of_model.py").write_text("WIDTH = 3")
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def test_a_file_with_neighbours():
    assert load_model("code/json.py:build", {"classes": 7}).weight.shape == (7, 3)
    assert load_model("code/json.py:ready").weight.shape == (2, 3)
    assert hasattr(sys.modules["json"], "dumps")


def test_a_module_and_the_libraries():
    assert load_model("tests.export.models:small_net", {"classes": 7}).head.out_features == 7
    for library in "timm", "torchvision":
        model = load_model(f"{library}:resnet18", {"num_classes": 7}, pretrained=False)
        assert model.fc.out_features == 7


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("weights.pt", "MODEL must be .* A checkpoint goes in --weights"),
        ("absent.py:build", "absent.py does not exist"),
        ("no_such.module:build", "No module named"),
        ("code/json.py:bild", "defines no bild"),
        ("code/json.py:broken", "KeyError: 'no such backbone'"),
        ("code/json.py:leaves", "SystemExit"),
        ("code/json.py:Settings", "must return an nn.Module, not Settings"),
        ("timm:resnet19", "Unknown model"),
        ("torchvision:resnet19", "Unknown model"),
        ("cut.pt2", "cut short"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(ExportError, match=message):
        load_model(spec)


def test_a_whole_pickled_model_needs_consent(tmp_path):
    raw, averaged = nn.Linear(2, 3), nn.Linear(2, 4)
    torch.save({"model": raw, "ema": averaged.half(), "epoch": 3}, "both.pt")
    torch.save({"model": None, "ema": averaged}, "last.pt")  # as Ultralytics saves while training
    torch.save(raw.state_dict(), "state.pt")
    with pytest.raises(ExportError, match="--allow-pickle"):
        load_model("both.pt")
    assert torch.equal(load_model("both.pt", allow_pickle=True).weight, raw.weight)
    assert load_model("both.pt", allow_pickle=True, ema=True).out_features == 4
    assert load_model("last.pt", allow_pickle=True).out_features == 4
    with pytest.raises(ExportError, match=r"no whole model\. A checkpoint goes in --weights"):
        load_model("state.pt", allow_pickle=True)
