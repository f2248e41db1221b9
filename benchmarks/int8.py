"""INT8 beside onnxruntime.quantization and, if `nvidia-modelopt[onnx]` is installed, ModelOpt.

TRAINOPS_PHOTOS names a folder of ImageNet photographs, each named by its class: 007.jpg.
RepVGG needs Debian's `dataset-fashion-mnist`, or its files in $FASHION_MNIST.
TRAINOPS_BENCHMARK_CACHE keeps trained weights, the peers' files and finished rows between runs.
"""

import hashlib
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import trainops_export
from benchmarks.folding import latencies, seconds
from benchmarks.int8_peers import peers
from benchmarks.int8_tasks import (
    CALIBRATION,
    JUDGED_FASHION,
    PRETRAINED,
    TRAINED,
    Task,
    photographs,
    task_of,
)
from benchmarks.table import Table

Rows = list[list[dict[str, Any]]]  # for each table


def scores(path: Path, images: np.ndarray, as_served: bool = False) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not as_served:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    batches = np.array_split(images, max(images.size // 2**18, 1))
    return np.concatenate([session.run(None, {"x": x})[0] for x in batches if len(x)])


def kept_scores(path: Path, images: np.ndarray) -> np.ndarray:
    if not (file := path.with_suffix(".npy")).exists():
        np.save(file, scores(path, images))
    return np.load(file)


def others(task: Task, cache: Path) -> tuple[Path, dict[tuple[str, str], Path]]:
    """The fp32 file, and each peer's."""
    source, files = cache / f"{task.name}.onnx", {}
    if not source.exists():
        trainops_export.export(task.model, task.images[:1], source, opset=19, check=False)
    kept_scores(source, task.images)
    for (target, name), quantise in peers().items():
        path = files[target, name] = cache / f"{task.name}.{target}.{name}.onnx"
        if not path.exists():
            quantise(source, path, task.calibration)
        kept_scores(path, task.images)
    return source, files


def figures(found: np.ndarray, exact: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    top1, before = (100 * float(np.mean(y.argmax(1) == labels)) for y in (found, exact))
    return {
        "Top-1": f"{top1:.2f}",
        "Lost": f"{before - top1:.2f}",
        "Agreement": f"{100 * np.mean(found.argmax(1) == exact.argmax(1)):.2f}",
        "Logit error": f"{100 * np.linalg.norm(found - exact) / np.linalg.norm(exact):.1f}",
    }


def engine_bytes(path: Path, folder: Path) -> int:
    return trainops_export.build_engine(path, folder / "model.engine", batch=1).bytes


def whole_command(task: Task, folder: Path) -> float:
    """Processor seconds from the model and 256 pictures to a verified file."""
    (pictures := folder / "pictures").mkdir()
    for file in photographs()[:256]:
        (pictures / file.name).symlink_to(file.resolve())
    export = partial(trainops_export.export, task.model, None, folder / "whole.onnx")
    return seconds(partial(export, data=pictures, precision="int8"))


def measure(task: Task, cache: Path, folder: Path) -> Rows:
    accuracy, costs = [], []
    source, files = others(task, cache)
    exact = kept_scores(source, task.images)
    for target in "onnxruntime", "tensorrt":
        path, start = folder / f"{target}.onnx", time.process_time()
        report = trainops_export.quantize(
            source, path, task.calibration, target=target, check=False
        )
        assert report.quantisation is not None
        own = {
            "INT8 share": 100 * report.quantisation.share,
            "Seconds": time.process_time() - start,
        }
        results = {"trainops": scores(path, task.images, as_served=True)}
        results |= {
            n: kept_scores(file, task.images) for (t, n), file in files.items() if t == target
        }
        for name, found in results.items():
            row: dict[str, Any] = {"Model": task.name, "Target": target, "By": name}
            row |= figures(found, exact, task.labels) | (own if name == "trainops" else {})
            accuracy.append(row)
            print(row, flush=True)
    if task.name in PRETRAINED:
        peer = files["onnxruntime", "onnxruntime.quantization"]
        times = latencies([source, peer, folder / "onnxruntime.onnx"])
        cost: dict[str, Any] = {"Model": task.name}
        cost |= dict(zip(["fp32, ms", "Peer, ms", "trainops, ms"], times, strict=True))
        cost["Engine size"] = engine_bytes(folder / "tensorrt.onnx", folder) / engine_bytes(
            source, folder
        )
        cost["256 pictures, s"] = whole_command(task, folder) if "50" in task.name else None
        costs.append(cost)
        print(cost, flush=True)
    return [accuracy, costs]


def rows_of(name: str, cache: Path) -> Rows:
    """Kept until trainops' code changes, so that a run which was stopped goes on."""
    sources = sorted(Path(trainops_export.__file__).parent.rglob("*.py"))
    version = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    if not (file := cache / f"{name}.{version}.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            file.write_text(json.dumps(measure(task_of(name, cache), cache, Path(folder))))
    return json.loads(file.read_text())


def run() -> list[Table]:
    torch.set_num_threads(1)
    if "TRAINOPS_PHOTOS" not in os.environ:
        raise SystemExit(__doc__)
    accuracy = Table(
        "INT8: accuracy in percent, and points lost against fp32",
        f"All but RepVGG are pretrained. {CALIBRATION} of 500 ImageNet photographs (Deng et al., "
        "2009) calibrate, and the others judge, so one picture is 0.23 points: agreement and the "
        "logits' relative error are the steadier figures. RepVGG is trained for one "
        f"epoch on Fashion-MNIST (Xiao et al., 2017) at 32x32, calibrated on {4 * CALIBRATION} "
        f"training pictures and judged on {JUDGED_FASHION:,} test pictures. There is no accuracy "
        "budget. The peers have their default calibration, with weights for each channel. "
        "trainops' files run in a default session. The peers' are rounded as written and "
        "multiplied as floats, which spares the peer the overflow of a CPU without VNNI. The share "
        "is of the multiply-adds, and the seconds are the processor's, without verification.",
    )
    has_vnni = "vnni" in Path("/proc/cpuinfo").read_text()
    costs = Table(
        "INT8: latency, size of the engine, and time to export",
        "Latency is processor time at batch 1 on one thread of ONNX Runtime's CPU provider, beside "
        f"`onnxruntime.quantization`, on a CPU {'with' if has_vnni else '**without**'} VNNI. The "
        "size is that of the TensorRT-RTX engine over the fp32 one's. The last column is the "
        "processor time of `export` from the model and a folder to a verified INT8 file.",
    )
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(os.environ.get("TRAINOPS_BENCHMARK_CACHE", scratch))
        cache.mkdir(parents=True, exist_ok=True)
        for name in PRETRAINED + TRAINED:
            for table, rows in zip((accuracy, costs), rows_of(name, cache), strict=True):
                table.rows += rows
    return [accuracy, costs]
