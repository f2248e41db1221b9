import pytest
import torch
import torch.nn.functional as F

from tests.trt_plugins.support import FLOATS, assert_rounds_from, runs_plugins
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins._cross_entropy import CrossEntropy

pytestmark = runs_plugins


def losses(logits, labels):
    tensors = (torch.tensor(values, device="cuda") for values in (logits, labels))
    return StandalonePlugin(CrossEntropy())(*tensors)[0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("label_type", [torch.int64, torch.int32])
@pytest.mark.parametrize(("smoothing", "z_loss"), [(0.0, 0.0), (0.1, 1e-2)])
def test_matches_float64(dtype, label_type, smoothing, z_loss):
    plugin = StandalonePlugin(CrossEntropy(-7, smoothing, z_loss))
    # One class; fewer than threads; a face head; a sequence; more rows than a grid's y; no row.
    for shape in (3, 1), (7, 10), (4, 1_000_003), (2, 5, 300), (70_000, 3), (0, 4):
        logits = (4 * torch.randn(shape, device="cuda")).to(dtype)
        labels = torch.randint(shape[-1], shape[:-1], device="cuda")
        labels.view(-1)[:1], labels.view(-1)[-1:] = -7, shape[-1] - 1
        rows, flat = logits.double().flatten(0, -2), labels.flatten()
        expected = F.cross_entropy(
            rows, flat, ignore_index=-7, label_smoothing=smoothing, reduction="none"
        )
        expected += z_loss * rows.logsumexp(1) ** 2 * (flat != -7)
        (loss,) = plugin(logits, labels.to(label_type))
        assert loss.dtype == torch.float32
        assert_rounds_from(loss, expected.view(labels.shape))


def test_no_floor_on_probabilities_and_masked_classes_add_nothing():
    assert losses([[200.0, 0.0, -torch.inf]], [1]).tolist() == [200]


def test_a_bad_label_or_logit_gives_nan():
    assert losses([[0.0, 1.0], [0.0, 1.0], [0.0, torch.nan]], [2, -1, 0]).isnan().all()
