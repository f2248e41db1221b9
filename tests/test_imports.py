import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("trainops", {"trainops_export", "export", "trt_plugins"}),
        ("trt_plugins", {"trainops_export", "export", "trainops", "torch"}),
        ("export", {"trainops_export", "export"}),  # relative imports only
    ],
)
def test_imports_run_one_way(folder, forbidden):
    imported = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module)
    assert imported and not {name.split(".")[0] for name in imported} & forbidden


@pytest.mark.parametrize("package", ["trainops", "trainops_export", "trt_plugins"])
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
    }
    assert package in loaded and not loaded & optional
