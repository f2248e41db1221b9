import pytest
import torch

from tests.trt_plugins.support import FLOATS, runs_plugins
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins._probe import ParityProbe

pytestmark = runs_plugins


def figures(x, reference):
    tensors = (torch.tensor(values, device="cuda") for values in (x, reference))
    return StandalonePlugin(ParityProbe())(*tensors)[1].tolist()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (3, 5, 7), (3, 1_000_003)])  # up to many rounds of the grid
def test_passes_through_and_matches_float64(shape, dtype):
    reference = torch.randn(shape, device="cuda")
    x = (reference + 0.01 * torch.randn_like(reference)).to(dtype)
    x.view(-1)[-1] += 1
    probe = StandalonePlugin(ParityProbe())
    y, measured = probe(x, reference)
    error = x.double() - reference.double()
    expected = [error.abs().max().item(), (error.norm() / reference.double().norm()).item(), 0]
    assert torch.equal(y, x)
    assert measured.tolist() == pytest.approx(expected, rel=1e-7)
    assert torch.equal(probe(x, reference)[1], measured)


def test_counts_what_is_not_finite_on_either_side():
    inf, nan = torch.inf, torch.nan
    assert figures([nan, inf, -inf, 1, 3], [1, 1, -inf, nan, 4.0]) == [1, 0.25, 4]


def test_squares_neither_overflow_nor_vanish():
    for scale in 1e30, 1e-30:
        assert figures([3 * scale], [2 * scale])[1] == pytest.approx(0.5)


def test_a_zero_or_empty_reference():
    assert figures([0.0], [0.0]) == figures([], []) == [0, 0, 0]
    assert figures([1.0], [0.0]) == [1, torch.inf, 0]
