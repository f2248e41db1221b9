"""What follows from the times. A count of kernels stands in for the clock."""

import itertools

import numpy as np
import pytest

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import quantised_graph
from trainops_export import ParityError
from trainops_export.timing._race import Contestant

pytestmark = pytest.mark.slow


def quantise(tmp_path, monkeypatch, milliseconds, lucky=(), **options):
    """`milliseconds` has what each layer adds to the 10 of fp32 if it is quantised.

    Graphs with a `lucky` number of quantised layers meet one quiet moment in each race.
    """
    start = Contestant.__init__

    def remember(self, model, samples):
        start(self, model, samples)
        convs = (node for node in model.graph if node.op_type == "Conv")
        own = [milliseconds[n.name] for n in convs if n.inputs[1].producer()]
        usual = 10 + sum(own)
        self.times = itertools.cycle([usual / 2 if len(own) in lucky else usual, *[usual] * 49])

    monkeypatch.setattr(Contestant, "__init__", remember)
    monkeypatch.setattr(Contestant, "milliseconds", lambda self: next(self.times))
    g = Graph("n", 16, 4, 4)
    y = g.conv(g.conv("x", 16, 16, name="a"), 16, 16, (3, 3), group=16, name="depthwise")
    x = g.random.normal(size=(64, 16, 4, 4)).astype(np.float32)
    y = g.conv(y, 16, 16, name="b")
    return quantised_graph(tmp_path, g, y, x, target="onnxruntime", check=False, **options)[2]


def test_a_part_where_integers_lose_stays_in_floats(tmp_path, monkeypatch):
    report = quantise(tmp_path, monkeypatch, {"a": -2, "depthwise": 5, "b": -2})
    left = {layer.name: layer.reason for layer in report.quantisation.layers if layer.reason}
    assert left == {"depthwise": "it is faster in floats"}
    assert (report.latency.ms, report.latency.fp32_ms) == (6, 10)


def test_a_quiet_moment_on_a_busy_machine_decides_nothing(tmp_path, monkeypatch):
    times = dict.fromkeys(["a", "depthwise", "b"], -1)
    report = quantise(tmp_path, monkeypatch, times, lucky=(0, 1, 2))
    assert report.quantisation.share == pytest.approx(1)


def test_a_slower_file_is_written_only_on_request(tmp_path, monkeypatch):
    times = dict.fromkeys(["a", "depthwise", "b"], 1)
    with pytest.raises(ParityError, match=r"Verdict: slower than fp32(.|\n)*--allow-slower"):
        quantise(tmp_path, monkeypatch, times)
    assert not (tmp_path / "out.onnx").exists()
    report = quantise(tmp_path, monkeypatch, times, allow_slower=True)
    assert report.quantisation.share == pytest.approx(1) and "it is no faster" in str(report)


def test_a_layer_that_the_runtime_does_not_fuse_is_not_counted(tmp_path, monkeypatch):
    """With its Clip's range beyond the Clip, the first conv has no integer kernel."""
    monkeypatch.setattr("trainops_export.passes.quantise._grid.Grid.within", widened)
    g = Graph("n", 16, 4, 4)
    y = g.conv(g.op("Clip", g.conv("x", 16, 16, name="clipped"), 0.0, 6.0), 16, 48)
    x = g.random.normal(size=(64, 16, 4, 4)).astype(np.float32)
    options = {"target": "onnxruntime", "allow_slower": True, "check": False}
    found = quantised_graph(tmp_path, g, y, x, **options)[2].quantisation
    left = [layer for layer in found.layers if layer.reason]
    assert found.share == 0.75 and "no integer kernel" in left[0].reason


def widened(grid, low, high):
    return type(grid)(1.1 * high / 255, 0, grid.dtype)
