import subprocess
import sys

import pytest


@pytest.mark.parametrize("package", ["trainops", "trainops_export", "trt_plugins"])
@pytest.mark.slow
def test_importing_starts_no_cuda_and_loads_nothing_optional(package):
    code = (
        f"import sys, {package}\n"
        "assert 'torch' not in sys.modules or not sys.modules['torch'].cuda.is_initialized()\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    optional = {
        "tensorrt",
        "tensorrt_rtx",
        "pycuda",
        "polygraphy",
        "timm",
        "torchvision",
        "sklearn",
        "lightning",
        "accelerate",
        "transformers",
        "ultralytics",
    }
    assert package in loaded and not loaded & optional
    assert not loaded & {"trainops.cross_entropy", "trainops._groups", "trainops.batchnorm._module"}
