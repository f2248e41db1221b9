"""Few samples calibrate only if their ranges hold on others."""

import numpy as np
import pytest

from tests.export.passes.fold.graphs import Graph
from tests.export.quantised import quantised_graph, run
from trainops_export import ExportError, ParityError


def dense():
    g = Graph("n", 256)
    return g, g.op("MatMul", "x", g.weight(256, 8))


def samples(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 256)).astype(np.float32)


@pytest.mark.parametrize("scales", [[1], [1, 30], [30, 1]])
def test_ranges_that_another_sample_exceeds_are_refused(tmp_path, scales):
    data = samples(len(scales)) * np.float32(scales)[:, None]
    with pytest.raises((ExportError, ParityError), match="Give --data with 32 or more"):
        quantised_graph(tmp_path, *dense(), data)
    assert not (tmp_path / "out.onnx").exists()


def test_a_few_samples_that_are_alike_suffice(tmp_path):
    source, path, _ = quantised_graph(tmp_path, *dense(), samples(8))
    found, expected = (run(file, samples(64, seed=1)) for file in (path, source))
    assert np.std(found - expected) < 0.1 * np.std(expected)
