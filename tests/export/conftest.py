import pytest
import torch

from tests.export.models import small_net
from trainops_export import export


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """`small_net()` with seed 0, folded: the file and the report. Tests must not change them."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("exported") / "net.onnx"
    return path, export(small_net(), torch.randn(1, 3, 8, 8), path)
