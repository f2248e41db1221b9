"""The kernels that run a whole pass, for small channels-last tensors of 16 bits."""

import pytest
import torch
import torch.nn.functional as F

from tests.trainops.batchnorm.reference import Case, assert_near, check, lay_out
from trainops import SyncBN

pytestmark = pytest.mark.gpu
SMALL = [
    (2, 8, 1, 1),  # fewer rows than share an origin
    (3, 24, 9, 11),  # a tile that is half empty
    (2, 64, 30, 31),  # clusters of eight
    (2, 320, 25, 25),  # and of an odd size
    (3, 2056, 5, 5),  # the widest tiles
]
LARGE = [
    (16, 1024, 14, 14),
    (2, 256, 64, 128),  # only forward fits
    (5, 4096, 7, 7),
]


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("dtype", "activation"), [(torch.bfloat16, "relu"), (torch.half, "silu")])
@pytest.mark.parametrize(
    "shape", [*(pytest.param(s, marks=pytest.mark.sanitize) for s in SMALL), *LARGE], ids=str
)
def test_against_float64(shape, dtype, activation, residual):
    check(Case(shape, "channels_last", None, dtype, False, activation, residual), "cuda")


@pytest.mark.parametrize("kind", ["large mean", "outlier first", "constant"])
def test_the_variance_keeps_its_digits(kind):
    x = torch.randn(8, 64, 56, 56, device="cuda")
    if kind == "outlier first":
        x[0, :, 0, 0] = 3e4
    x = lay_out(
        {"large mean": x + 1000, "constant": 0 * x + 777}.get(kind, x).half(), "channels_last"
    )
    layer = SyncBN(64, momentum=1.0).cuda()
    assert_near(layer(x), F.batch_norm(x.double(), None, None, training=True))
    assert_near(layer.running_var, x.double().var((0, 2, 3)), scale=0)


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] not in (9, 10),
    reason="needs Hopper or Blackwell",
)
def test_each_pass_is_one_kernel():
    x = lay_out(torch.randn(4, 128, 14, 14, device="cuda").bfloat16(), "channels_last")
    layer, dy = SyncBN(128, activation="relu").cuda(), torch.randn_like(x)
    with torch.profiler.profile(acc_events=True) as profiler:
        torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], dy)
        torch.cuda.synchronize()
    assert sum("trainops::batchnorm" in event.name for event in profiler.events()) == 2
