import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from trainops_export import Comparison, ExportError, load_report

NAME = "<script>alert(1)</script>[bold red]\x1b[2J:smile:"

VERSION_1 = """{"format": "ExportReport", "version": 1, "path": "m.onnx", "precision": "fp16",
"inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}], "outputs": [],
"folding": {"path": "m.onnx", "weight_bytes_before": 8, "weight_bytes_after": 4, "parity": null,
  "batch_norms": [{"name": "bn", "kind": "batch norm", "action": "folded", "into": ["conv"],
                   "reason": "", "copied_bytes": 0}],
  "merges": [{"into": "conv", "branches": ["conv", "bn"], "copied_bytes": 0}], "notes": []},
"kept_in_fp32": [{"name": "fc", "op": "Gemm", "reason": "large"}],
"parity": {"artifact": "m.onnx", "backend": "onnxruntime", "status": "passed", "precision": "fp16",
  "reference": "PyTorch float64", "input_shapes": ["x=1x3"], "samples": 1, "layers": [],
  "outputs": [{"name": "y", "error": 0.001, "tolerance": 0.01, "problem": "",
               "top1_agreement": 1.0, "folded": []}], "first_divergence": null, "notes": []},
"engine": null, "notes": []}"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_json_round_trip(exported, tmp_path):
    report = exported[1]
    for part in report, report.folding, report.parity:
        part.save(tmp_path / "report.json")
        assert load_report(tmp_path / "report.json") == part


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    (tmp_path / "report.json").write_text(VERSION_1)
    report = load_report(tmp_path / "report.json")
    assert report.passed and report.folding.folded[0].into == ["conv"]
    assert report.inputs[0].shape == ["batch", 3]
    assert "Gemm" in str(report) and "Gemm" in report.to_html()
    (tmp_path / "report.json").write_text(json.dumps(json.loads(VERSION_1) | {"version": 2}))
    with pytest.raises(ExportError, match="newer trainops"):
        load_report(tmp_path / "report.json")


def test_the_page_has_the_folds_and_a_dot_for_each_layer_and_loads_nothing(exported):
    report = exported[1]
    page = Page(report.to_html())
    assert "into conv2" in page.text
    assert page.tags.count("circle") == len(report.parity.layers) + 1
    assert not re.search(r"src=|href=|url\(|@import|<script", report.to_html())


def test_names_stay_text(exported):
    layers = [
        Comparison("exact", 0.0, 1e-5),
        Comparison(NAME, None, 1e-5, "holds NaN", None, [NAME]),
    ]
    report = replace(
        exported[1].parity, artifact=NAME, status="failed", layers=layers, notes=[NAME]
    )
    shown = NAME.replace("\x1b", "\\x1b")
    page = Page(report.to_html())
    assert "script" not in page.tags
    for text in page.text, str(report):
        assert f"the first that differs is {shown}" in text
        assert "\x1b" not in text
