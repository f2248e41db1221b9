"""Real models, exported beside plain torch.onnx.export, and faults planted in their files.

It needs `pip install transformers ultralytics`, and downloads five models. TRAINOPS_PHOTOS names a
folder of 500 photographs, and TRAINOPS_BENCHMARK_CACHE keeps trained weights between runs.
"""

import contextlib
import copy
import io
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

import trainops_export
from benchmarks import faults, pipelines
from benchmarks.table import Table
from trainops_export import ExportError, ParityError, TensorSpec


@dataclass
class Entry:
    build: Callable[[], Any]
    shapes: dict[str, list[int | str]]
    dynamic: list[str] = field(default_factory=list)
    ranges: dict[str, str] = field(default_factory=dict)

    def specs(self) -> list[TensorSpec]:
        return [
            TensorSpec(name, "int64" if len(shape) == 2 else "float32", shape)
            for name, shape in self.shapes.items()
        ]

    def example(self, batch: int) -> list[torch.Tensor]:
        shapes = [[batch, *map(int, shape[1:])] for shape in self.shapes.values()]
        return [torch.randint(2, s) if len(s) == 2 else torch.randn(s) for s in shapes]


class Speaker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(40, 128, 5, padding=2), nn.ReLU(), nn.BatchNorm1d(128))
        self.lstm, self.embed = nn.LSTM(128, 128, 2, batch_first=True), nn.Linear(128, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.embed(self.lstm(self.front(x).transpose(1, 2))[0].mean(1))


def _yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


def _segmenter() -> Any:
    return trainops_export.load_model("torchvision:lraspp_mobilenet_v3_large", pretrained=False)


def _detector(name: str, **arguments: float) -> Entry:
    build = partial(trainops_export.load_model, f"torchvision:{name}", arguments, pretrained=False)
    return Entry(build, {"images": [1, 3, 320, 320]})


def _hub(name: str) -> Callable[[], Any]:
    return partial(trainops_export.load_model, f"hf:{name}")


_SIDES = {"height": "64:128:256", "width": "64:128:256"}
ZOO = {
    "microsoft/resnet-50": Entry(_hub("microsoft/resnet-50"), {"pixel_values": [1, 3, 128, 128]}),
    "facebook/detr-resnet-50": Entry(
        _hub("facebook/detr-resnet-50"), {"pixel_values": [1, 3, 128, 128]}
    ),
    "DistilBERT": Entry(
        _hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        {"input_ids": [1, 8], "attention_mask": [1, 8]},
        ["1=length"],
        {"length": "8:64:512"},
    ),
    "LR-ASPP": Entry(_segmenter, {"input": [1, 3, 64, 64]}, ["height,width"], _SIDES),
    "YOLO11n": Entry(_yolo, {"x": [1, 3, 128, 128]}, ["height,width"], _SIDES),
    "Speaker LSTM": Entry(Speaker, {"x": [1, 40, 100]}, ["2=frames"], {"frames": "20:200:800"}),
    "SSDlite": _detector("ssdlite320_mobilenet_v3_large"),
    "RetinaNet": _detector("retinanet_resnet50_fpn", min_size=160, score_thresh=0.01),
    "Faster R-CNN": _detector("fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0.01),
}


def built(entry: Entry) -> nn.Module:
    """Random weights get the statistics of one batch: fresh ones make any fold look right."""
    torch.manual_seed(0)
    model = entry.build().eval()
    if not hasattr(model, "name_or_path"):
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.train().momentum = 1.0
                layer.weight.data.uniform_(0.25, 0.75)
                layer.bias.data.normal_(0, 0.2)
        with torch.no_grad():
            model(*entry.example(8))
    return model.eval()


def plain_export(model: nn.Module, entry: Entry, inputs: list[TensorSpec], path: Path) -> str:
    """With the same dynamic axes."""
    axes = [
        {axis: torch.export.Dim.DYNAMIC for axis, n in enumerate(spec.shape) if isinstance(n, str)}
        for spec in inputs
    ]
    example = entry.example(2 if 0 in axes[0] else 1)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(
                copy.deepcopy(model), tuple(example), path, dynamic_shapes=axes, verbose=False
            )
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception:
        return "fails"
    finally:
        logging.disable(logging.NOTSET)
    shapes = zip((given.shape for given in session.get_inputs()), axes, strict=True)
    is_fixed = any(isinstance(shape[axis], int) for shape, dynamic in shapes for axis in dynamic)
    return "fixes an axis" if is_fixed else "written"


def engine_result(path: Path, entry: Entry) -> str:
    try:
        trainops_export.build_engine(path, path.with_suffix(".engine"), ranges=entry.ranges)
    except ExportError as error:
        print(error)
        return "refused"
    return "built"


def measure(name: str, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    entry, path = ZOO[name], folder / "model.onnx"
    model = built(entry)
    export = partial(trainops_export.export, model, entry.specs(), dynamic=entry.dynamic)
    start = time.process_time()
    report = export(path)
    middle = time.process_time()
    plain = plain_export(model, entry, report.inputs, folder / "plain.onnx")
    exported = {
        "Model": name,
        "trainops": "verified",
        "Captured by": report.captured_by,
        "Seconds": middle - start,
        "Engine": engine_result(path, entry),
        "`torch.onnx.export`": plain,
        "Its seconds": time.process_time() - middle,
    }
    judged: dict[str, Any] = {"Model": name, "Right, fp32": "passes"}
    try:
        export(folder / "half.onnx", precision="fp16")
        judged["Right, fp16"] = "passes"
    except ParityError as failure:
        print(failure)
        judged["Right, fp16"] = "FAILS"
    judged |= faults.verdicts(model, path, entry.example(1))
    if judged["Right, fp16"] == "passes":
        judged |= faults.half_verdicts(model, folder / "half.onnx", entry.example(1))
    return exported, judged


def tables() -> list[Table]:
    exports = Table(
        "Real models: result, and processor seconds",
        "trainops' time includes verification at several sizes; the peer's file is only loaded. "
        "The first three are pretrained, and the others have random weights with the statistics "
        "of one batch. DistilBERT has a dynamic length, LR-ASPP and YOLO a dynamic height and "
        "width, and the LSTM a dynamic number of frames. torchvision's detectors include their "
        "NMS, and are traced as they are, without `nms`. Engines are "
        "TensorRT-RTX's, built and not run.",
    )
    judge = Table("Parity: right files, and faults planted in them", faults.METHOD)
    return [exports, judge, Table("Whole pipelines, in fp32", pipelines.METHOD)]


def run() -> list[Table]:
    torch.set_num_threads(1)
    if "TRAINOPS_PHOTOS" not in os.environ:
        raise SystemExit(__doc__)
    exports, judge, whole = tables()
    for name in ZOO:
        with tempfile.TemporaryDirectory() as folder:
            exported, judged = measure(name, Path(folder))
        print(exported, judged, flush=True)
        exports.rows.append(exported)
        judge.rows.append(judged)
    for name in pipelines.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            whole.rows.append(pipelines.measure(name, Path(folder)))
        print(whole.rows[-1], flush=True)
    return [exports, judge, whole]
