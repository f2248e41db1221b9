"""Stores each benchmark's tables with the hardware and versions, and makes one page of them."""

import importlib
import importlib.metadata
import json
import os
import platform
import sys
from dataclasses import asdict
from datetime import date
from pathlib import Path

from .table import Table

NAMES = (
    "models",
    "compiled_models",
    "trainers",
    "captured_memory",
    "launches",
    "fused_models",
    "tracing",
    "fold_layers",
    "batchnorm",
    "convergence",
    "scale",
    "loss",
    "pixels",
    "head",
    "folding",
    "zoo",
    "onnx_cases",
    "int8",
    "plugins",
)
_FORMAT = 1
_LIBRARIES = ("cut_cross_entropy", "liger_kernel", "onnxruntime", "onnxslim", "pycuda", "timm")
_INTRODUCTION = """# Benchmarks

`python -m benchmarks` measures everything and writes this page; `python -m benchmarks NAME` renews
one part. Peers run in the same process as trainops. Machines differ, so compare ratios. Liger, Cut
CE and quack are timed if `liger-kernel`, `cut-cross-entropy` and `quack-kernels` are installed.
quack, Liger's Hopper kernel and torch's chunked loss have never been timed here: the first two need
`nvidia-cutlass-dsl`, and the last a torch after 2.11.
`plugins` needs pycuda, `convergence` Debian's `dataset-fashion-mnist`, and the YOLO row
`ultralytics`.
`zoo` and `int8` need further packages or data, which the top of each file in `benchmarks/` names.
`fused_models` compiles every model, and is slow. Its rows here come from its `measure` function,
not from the command: a process for each row, compiled side by side and timed one at a time. Its
memory readings vary between runs in both columns, at batch 16 by as much as they differ.
The rows of `zoo` also come from its functions, in several runs, not from the command.

**With one rank, these figures hold no network latency.** The group is then an explicit NCCL group
of one: every collective is issued, but NCCL has nothing to send. On several GPUs each collective
also waits for the link and for the slowest rank, in trainops and in torch alike. To measure that,
run `torchrun --nproc-per-node 8 -m benchmarks --output my-results`.

**The figures of fused and captured steps are those of trainops 0.1.0**, which captured the whole
step, and whose YOLO row times a mean of squares in place of the loss. `trainers` and `tracing` have
no figures from a GPU.

**Eager steps depend on the host.** Where a step takes much longer than its GPU work, the CPU bounds
it, and hosts differ by a factor of two. A faster CPU narrows the speed-up of a captured step.
"""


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


def write_page(folder: Path) -> Path:
    from .chart import draw

    parts = [_INTRODUCTION]
    for name in NAMES:
        file = folder / "results" / f"{name}.json"
        if not file.exists():
            continue
        result = json.loads(file.read_text())
        tables = [Table(**table) for table in result["tables"]]
        machine = ", ".join(result["machine"].values())
        parts += [f"## `{name}`\n\n{machine}.\n", *(f"#{table}" for table in tables)]
        if name == "models":
            _write(folder / "speed.svg", draw(tables[0], result["machine"]))
    _write(folder / "benchmarks.md", "\n".join(parts))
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
