"""INT8 beside onnxruntime.quantization and, if they are installed, ModelOpt and NNCF.

TRAINOPS_PHOTOS names a folder of ImageNet photographs, each named by its class: 007.jpg.
TRAINOPS_BENCHMARK_CACHE keeps trained weights, the peers' files and finished rows between runs.
Delete its `*.rows.json` to measure trainops again. TRAINOPS_MODELS chooses rows: `DETR,ViT-B`.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trainops_export
from benchmarks import int8_others
from benchmarks.int8_peers import peers
from benchmarks.int8_speed import ROUNDS, one_thread, speed_ups
from benchmarks.int8_tasks import CLASSIFIERS, GIVEN, Task, task_of
from benchmarks.table import Table

Rows = list[list[dict[str, Any]]]  # for each table
HAS_VNNI = "vnni" in Path("/proc/cpuinfo").read_text()
LARGE = 100e6  # bytes of a file that only onnxruntime.quantization is compared on


def scores(path: Path, images: np.ndarray, as_written: bool = False) -> np.ndarray:
    session = one_thread(path, as_written)
    return np.concatenate([session.run(None, {"x": x[None]})[0] for x in images])


def kept_scores(path: Path, images: np.ndarray, as_written: bool = False) -> np.ndarray:
    if not (file := path.with_suffix(".npy")).exists():
        np.save(file, scores(path, images, as_written))
    return np.load(file)


def others(task: Task, cache: Path) -> tuple[Path, dict[tuple[str, str], Path]]:
    """The fp32 file, and each peer's."""
    source, files = cache / f"{task.name}.onnx", {}
    if not source.exists():
        trainops_export.export(task.model, task.images[:1], source, opset=19, check=False)
    kept_scores(source, task.images)
    for (target, name), quantise in peers().items():
        if source.stat().st_size < LARGE or name == "onnxruntime.quantization":
            path = files[target, name] = cache / f"{task.name}.{target}.{name}.onnx"
            if not path.exists():
                quantise(source, path, task.calibration)
            kept_scores(path, task.images, as_written=target == "tensorrt" or not HAS_VNNI)
    return source, files


def figures(found: np.ndarray, exact: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    losses = 100 * ((exact.argmax(1) == labels).astype(int) - (found.argmax(1) == labels))
    return {
        "Top-1": f"{100 * np.mean(found.argmax(1) == labels):.1f}",
        "Lost": f"{losses.mean():.1f} ± {losses.std(ddof=1) / math.sqrt(len(losses)):.1f}",
        "Agreement": f"{100 * np.mean(found.argmax(1) == exact.argmax(1)):.1f}",
        "Logit error": f"{100 * np.linalg.norm(found - exact) / np.linalg.norm(exact):.1f}",
    }


def ours(source: Path, path: Path, task: Task, target: str) -> tuple[str, dict[str, Any]]:
    """The name of the row, and the columns that only trainops has."""
    quantise = partial(trainops_export.quantize, source, path, task.calibration, target=target)
    by, start = "trainops", time.perf_counter()
    try:
        found = quantise().quantisation
    except trainops_export.ParityError:  # which raises again unless it was only slower
        by, start = "trainops, `--allow-slower`", time.perf_counter()
        found = quantise(allow_slower=target == "onnxruntime").quantisation
    assert found is not None
    return by, {"INT8 share": 100 * found.share, "Seconds": time.perf_counter() - start}


def engines(name: str, task: Task, folder: Path) -> dict[str, Any]:
    half, small = folder / "fp16.onnx", folder / "tensorrt.onnx"
    trainops_export.export(task.model, task.images[:1], half, precision="fp16", check=False)
    row = {"Model": name, "fp16": trainops_export.build_engine(half, folder / "fp16").bytes / 1e6}
    report: Any
    try:
        report = trainops_export.build_engine(small, folder / "int8")
    except trainops_export.ParityError as refusal:
        report = refusal.report
    own = {"INT8": report.bytes / 1e6, "INT8 share": 100 * report.quantised_share}
    return row | own | {"Verdict": report.status}


def classifier(name: str, cache: Path, folder: Path) -> Rows:
    task, rows = task_of(name), []
    source, files = others(task, cache)
    exact = kept_scores(source, task.images)
    for target in "onnxruntime", "tensorrt":
        by, own = ours(source, path := folder / f"{target}.onnx", task, target)
        paths = {by: path} | {n: file for (t, n), file in files.items() if t == target}
        timed = list(paths.values()) if target == "onnxruntime" else []
        speeds = dict(zip(paths, speed_ups(source, timed, {"x": task.images[:1]}), strict=False))
        for tool, file in paths.items():
            row: dict[str, Any] = {"Model": name, "Target": target, "By": tool}
            row |= figures(kept_scores(file, task.images), exact, task.labels)
            rows.append(row | {"Speed-up": speeds.get(tool)} | (own if tool == by else {}))
    return [rows, [engines(name, task, folder)], []]


def rows_of(name: str, measure: Callable[[Path], Rows], cache: Path) -> Rows:
    if not (file := cache / f"{name}.rows.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            file.write_text(json.dumps(measure(Path(folder))))
    print(file.read_text(), flush=True)
    return json.loads(file.read_text())


def jobs(cache: Path) -> dict[str, Callable[[Path], Rows]]:
    def other(name: str, folder: Path) -> Rows:
        return [[], [], int8_others.measure(name, folder)]

    found = {name: partial(classifier, name, cache) for name in CLASSIFIERS}
    found |= {name: partial(other, name) for name in int8_others.NAMES}
    chosen = os.environ.get("TRAINOPS_MODELS")
    return {name: found[name] for name in (chosen.split(",") if chosen else found)}


def run() -> list[Table]:
    if "TRAINOPS_PHOTOS" not in os.environ:
        raise SystemExit(__doc__)
    accuracy = Table(
        "INT8: pretrained classifiers, in percent",
        f"Each tool gets {GIVEN} of 500 ImageNet photographs (Deng et al., 2009), and the others "
        "judge. The points lost against fp32 have their standard error; agreement and the logits' "
        "relative error are steadier. All settings are the defaults, with weights for each channel "
        "and NNCF's mode for transformers. ModelOpt and NNCF were not run on ViT-B. Files for "
        "TensorRT are rounded as written and multiplied as floats. "
        + "So are the peers', which spares them the overflow of this CPU. "
        * (not HAS_VNNI)
        + "The speed-up over fp32 is at batch 1 on one thread of ONNX Runtime, on a CPU "
        f"{'with' if HAS_VNNI else '**without**'} VNNI: the median of {ROUNDS} turns, with its "
        "quartiles. The share is of the multiply-adds. The seconds are the wall time of the "
        f"whole command on {len(os.sched_getaffinity(0))} cores, with parity.",
    )
    sizes = Table(
        "INT8: engines, in MB",
        "Built by TensorRT-RTX from the files above, and not run. The share is that of the "
        "multiply-adds whose kernel in the plan takes int8. One that is larger than fp16 is "
        "written only with `--allow-larger`.",
    )
    tables = [accuracy, sizes, Table("INT8: other tasks", int8_others.METHOD)]
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(os.environ.get("TRAINOPS_BENCHMARK_CACHE", scratch))
        cache.mkdir(parents=True, exist_ok=True)
        for name, job in jobs(cache).items():
            for table, rows in zip(tables, rows_of(name, job, cache), strict=True):
                table.rows += rows
    return tables
