import pytest
import torch
import torch.nn.functional as F

from tests.trt_plugins.support import (
    FLOATS,
    assert_rounds_from,
    batch_norm64,
    runs_plugins,
    statistics,
)
from trainops_export.runtimes._standalone_plugin import StandalonePlugin
from trt_plugins import PluginError, raise_if_failed
from trt_plugins._batch_norm import LEAKY_RELU, RELU, SILU, BatchNorm

pytestmark = runs_plugins

SHAPES = [
    (8, 16, 8, 8),  # whole vectors in every plane
    (5, 64, 7, 7),  # vectors that cross planes; rows in pairs, and one left over
    (16, 3, 5, 5),  # vectors that cross samples
    (3, 65, 3, 3),  # an odd size: no vectors
    (6, 5, 3),  # narrow vectors
    (9, 40),  # a channel in every lane; rows in fours, and one left over
    (8, 1),  # one channel
    (1, 4, 3, 6, 10),
    (65536, 2, 2),
    (2, 65536),
    (0, 4, 2, 2),
]


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_plugin_matches_float64_at_every_shape(dtype):
    plugin = StandalonePlugin(BatchNorm(epsilon=1e-3))
    for shape in SHAPES:
        inputs = torch.randn(shape, device="cuda").to(dtype), *statistics(shape[1])
        (y,) = plugin(*inputs)
        assert y.dtype == dtype
        assert_rounds_from(y, batch_norm64(*inputs, epsilon=1e-3))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("residuals", [0, 1])
@pytest.mark.parametrize(
    ("activation", "function"),
    [(RELU, F.relu), (LEAKY_RELU, lambda y: F.leaky_relu(y, 0.2)), (SILU, F.silu)],
)
def test_activation_follows_the_residual_and_keeps_nan(activation, function, residuals, dtype):
    x, *residual = torch.randn(1 + residuals, 6, 24, 7, 7, device="cuda").to(dtype)
    x[2, 3, 4, 5] = torch.nan
    trained = statistics(24)
    (y,) = StandalonePlugin(BatchNorm(activation=activation, slope=0.2))(x, *trained, *residual)
    assert_rounds_from(y, function(batch_norm64(x, *trained) + sum(residual)))


def test_a_large_mean_does_not_cancel_the_digits():
    x = 1e4 + 0.1 * torch.randn(4, 8, 6, 6, device="cuda")
    trained = [torch.full((8,), value, device="cuda") for value in (1.0, 0.0, 1e4, 0.01)]
    assert_rounds_from(StandalonePlugin(BatchNorm())(x, *trained)[0], batch_norm64(x, *trained))


def test_a_variance_beyond_fp16_serves_fp16_data():
    x = (400 * torch.randn(4, 8, 6, 6, device="cuda")).half()
    trained = *statistics(8)[:3], torch.full((8,), 1.9e5, device="cuda")
    assert_rounds_from(StandalonePlugin(BatchNorm())(x, *trained)[0], batch_norm64(x, *trained))


def test_a_misaligned_tensor():
    x = torch.randn(1 + 4 * 8 * 16, device="cuda").half()[1:].view(4, 8, 16)
    trained = statistics(8)
    assert_rounds_from(StandalonePlugin(BatchNorm())(x, *trained)[0], batch_norm64(x, *trained))


def test_over_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of GPU memory")
    x = torch.randn(2050, 16, 256, 256, device="cuda", dtype=torch.float16)
    trained = statistics(16)
    (y,) = StandalonePlugin(BatchNorm())(x, *trained)
    assert_rounds_from(y[-3:], batch_norm64(x[-3:], *trained))


def test_an_error_in_enqueue_is_kept_and_names_the_layer():
    plugin = StandalonePlugin(BatchNorm(), "stem.bn")
    with pytest.raises(PluginError):
        plugin(torch.randn(2, 4, 3, device="cuda"), *statistics(5))
    with pytest.raises(PluginError, match=r"stem.bn.*\(2, 4, 3\)"):
        raise_if_failed()
