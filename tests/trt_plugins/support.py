import importlib.util

import pytest
import torch
import torch.nn.functional as F

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def installed(*modules):
    return any(importlib.util.find_spec(module) for module in modules)


needs_tensorrt = pytest.mark.skipif(
    not installed("tensorrt", "tensorrt_rtx", "tensorrt_lean"),
    reason="needs tensorrt, tensorrt-rtx or tensorrt-lean",
)
runs_plugins = [
    pytest.mark.gpu,
    needs_tensorrt,
    pytest.mark.skipif(not installed("pycuda"), reason="needs pycuda"),
]


def statistics(channels):
    """Weight, bias, mean and variance, as after training."""
    return [*torch.randn(3, channels, device="cuda"), torch.rand(channels, device="cuda") + 0.1]


def batch_norm64(x, weight, bias, mean, variance, epsilon=1e-5):
    x, weight, bias, mean, variance = (t.double() for t in (x, weight, bias, mean, variance))
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def assert_rounds_from(actual, exact):
    """Within one rounding to the tensor's type, plus what fp32 arithmetic loses."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 1e-6
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=5e-6, equal_nan=True)
