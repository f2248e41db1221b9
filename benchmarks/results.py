"""Stores each benchmark's tables with the hardware and versions, and writes the pages."""

import importlib
import importlib.metadata
import json
import os
import platform
import sys
from dataclasses import asdict
from datetime import date
from pathlib import Path

from .headlines import with_headlines
from .page import page
from .table import Result, Table

NAMES = (
    "models",
    "trainers",
    "captured_memory",
    "launches",
    "fused_models",
    "tracing",
    "fold_layers",
    "batchnorm",
    "convergence",
    "exchange",
    "scale",
    "loss",
    "pixels",
    "head",
    "folding",
    "zoo",
    "pipeline_speed",
    "onnx_cases",
    "int8",
    "plugins",
)
DOCS = Path(__file__).resolve().parents[1] / "docs"
_FORMAT = 1
_LIBRARIES = ("cut_cross_entropy", "liger_kernel", "onnxruntime", "onnxslim", "pycuda", "timm")


def measure(name: str, folder: Path) -> None:
    import torch.distributed as dist

    from .jobs import alone

    os.environ["TRAINOPS_BENCHMARK"] = name
    tables = importlib.import_module(f"{__package__}.{name}").run()
    if os.environ.get("RANK", "0") == "0":
        print(*tables, sep="\n", flush=True)
        with alone():
            machine = _machine()
        result = {"format": _FORMAT, "machine": machine, "tables": list(map(asdict, tables))}
        _write(folder / "results" / f"{name}.json", json.dumps(result, indent=1) + "\n")
    if dist.is_initialized():
        dist.destroy_process_group()


def stored(folder: Path) -> dict[str, Result]:
    files = {name: folder / "results" / f"{name}.json" for name in NAMES}
    found = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    return {
        name: Result(result["machine"], [Table(**table) for table in result["tables"]])
        for name, result in found.items()
    }


def write_pages(folder: Path) -> Path:
    from .chart import draw

    results = stored(folder)
    _write(folder / "benchmarks.md", page(results))
    if "models" in results:
        _write(folder / "speed.svg", draw(results["models"].tables[0], results["models"].machine))
    if folder.resolve() == DOCS:
        _write(readme := DOCS.parent / "README.md", with_headlines(readme.read_text(), results))
    return folder / "benchmarks.md"


def _machine() -> dict[str, str]:
    import torch
    import torch.distributed as dist

    import trainops

    from .measure import copy_rate

    machine = {}
    if torch.cuda.is_initialized():
        machine["gpu"] = torch.cuda.get_device_name()
        machine["copy rate"] = f"copy rate {copy_rate() / 1e12:.2f} TB/s"
    if dist.is_initialized():
        machine["ranks"] = f"{dist.get_world_size()} rank(s)"
        machine["nccl"] = "NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
    return machine | {
        "cpu": f"{os.cpu_count()} {platform.machine()} cores",
        "trainops": f"trainops {trainops.__version__}",
        "torch": f"torch {torch.__version__}",
        **{
            name: f"{name} {importlib.metadata.version(package)}"
            for name in _LIBRARIES
            if name in sys.modules
            for package in importlib.metadata.packages_distributions().get(name, [])[:1]
        },
        "python": f"Python {platform.python_version()}",
        "date": date.today().isoformat(),
    }


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text)
    draft.replace(path)
