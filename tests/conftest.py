import functools
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.ranks import Ranks

os.environ["TRAINOPS_REQUIRE_CUDA"] = "1"
# The workers and ranks fill the cores. With threads that spin for each other, tests take up to four
# times as long.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    gc.freeze()  # each collection would go through all the libraries that the tests import
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """The largest tests leave tens of gigabytes in the cache, which other processes need."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function)`, or `ranks(2, "nccl")`. Tests share the processes."""
    pools = []

    @functools.cache
    def pool(size, backend):
        pools.append(Ranks(size, backend))
        return pools[-1]

    yield lambda size, backend="gloo": pool(size, backend)
    for started in pools:
        started.close()


@pytest.fixture
def ranks_on_device(ranks, device):
    """`ranks_on_device(2).run(function, device)`: gloo for the CPU and NCCL for the GPU."""
    return lambda size: ranks(size, "nccl" if device == "cuda" else "gloo")
