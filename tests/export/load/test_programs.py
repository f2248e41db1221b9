"""A .pt2 file runs no code unless that is asked for."""

import io
import os
import zipfile

import pytest
import torch
from torch import nn

from trainops_export import ExportError, load_model

pytestmark = pytest.mark.slow


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.constant = nn.Linear(4, 4), torch.ones(4)

    def forward(self, x, kind="tanh"):
        y = nn.functional.gelu(self.dense(x) + self.constant, approximate=kind)
        pairs = y.reshape(x.shape[0] // 2, -1)
        return {"a": torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "b": pairs.nonzero()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Varied(), tmp_path_factory.mktemp("program") / "plain.pt2"
    shapes = [{0: torch.export.Dim.AUTO}, None]
    example = (torch.ones(6, 4),), {"kind": "tanh"}
    torch.export.save(torch.export.export(model, *example, dynamic_shapes=shapes), path)
    return model, path


def test_a_plain_program_needs_no_consent(saved):
    model, x = saved[0], torch.randn(8, 4)
    torch.testing.assert_close(load_model(str(saved[1])).module()(x, kind="tanh"), model(x))


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def pickled(content):
    torch.save(((Marker(),), {}), file := io.BytesIO())
    return file.getvalue()


def replacing(old, new):
    return lambda content: content.replace(old.encode(), new.encode(), 1)


CALL = "__import__('os').mkdir('marker')"


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("sample_inputs", pickled),
        ("weights_config", replacing('"use_pickle": false', '"use_pickle": true')),
        ("models/", replacing('"expr_str": "', f'"expr_str": "{CALL} or ')),
        ("models/", replacing('"guards_code": [', f'"guards_code": ["{CALL}", ')),
        ("models/", replacing("torch.ops.aten.nonzero.default", "torch.os.mkdir")),
        ("models/", replacing('"dense.weight"', f'"dense.{CALL}"')),
    ],
)
def test_a_part_that_could_run_code_is_refused(saved, tmp_path, monkeypatch, part, change):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(saved[1]) as old, zipfile.ZipFile("m.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if part in name else old.read(name))
    with pytest.raises(ExportError, match="pass --allow-pickle"):
        load_model("m.pt2")
    assert not os.path.exists("marker")
    if part == "sample_inputs":
        load_model("m.pt2", allow_pickle=True)
        assert os.path.exists("marker")
