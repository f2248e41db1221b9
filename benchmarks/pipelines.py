"""Files that go from a picture to its answer, against each library's own pipeline."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torchmetrics.classification import MulticlassJaccardIndex
from torchmetrics.detection import MeanAveragePrecision

import trainops_export
from benchmarks import shapes
from benchmarks.int8_tasks import photographs
from benchmarks.pipeline_models import MODELS, Entry

JUDGED, VERIFIED = 200, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
METHOD = (
    f"Each is one `export` with `preprocess`, a dynamic batch, and `nms` or `mask`, verified on "
    f"{VERIFIED} pictures. It is then run on {JUDGED} ImageNet photographs (Deng et al., 2009) "
    "beside PyTorch with the library's own pre- and post-processing, whose answers are the labels. "
    "The figure is torchmetrics' mAP or mIoU, or top-1 agreement. ResNet-18 and DETR are "
    "pretrained. The others are trained briefly to find shapes that are drawn on the photographs, "
    "and the model's own figure is against those. DETR resizes to a side of 256, ResNet-18 and "
    "SSDlite to their own, and the others to 128. "
    "Engines are TensorRT-RTX's, built and not run."
)


def session_of(path: Path) -> Callable[[np.ndarray], list[torch.Tensor]]:
    if DEVICE == "cuda":
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, [f"{DEVICE.upper()}ExecutionProvider"])
    assert session.get_providers()[0].startswith(DEVICE.upper())
    name = session.get_inputs()[0].name
    return lambda x: list(map(torch.from_numpy, session.run(None, {name: x})))


def answer_in(outputs: list[torch.Tensor]) -> Any:
    if len(outputs) == 1:
        return outputs[0][0].argmax() if outputs[0].is_floating_point() else outputs[0][0]
    count, *rows = (y[0] for y in outputs)
    return {name: y[:count] for name, y in zip(("boxes", "scores", "labels"), rows, strict=True)}


def figure(answers: list[Any], labels: list[Any]) -> float:
    if isinstance(answers[0], dict):
        precision = MeanAveragePrecision(max_detection_thresholds=[1, 100, 300])
        precision.extended_summary, precision.warn_on_many_detections = True, False
        precision.update(*(list(map(_with_an_area, side)) for side in (answers, labels)))
        found = precision.compute()["precision"][..., 0, -1]
        return 100 * float(found[found >= 0].mean())
    if not answers[0].ndim:
        return 100 * float((torch.stack(answers) == torch.stack(labels)).double().mean())
    overlap = MulticlassJaccardIndex(len(shapes.NAMES) + 1)
    for answer, mask in zip(answers, labels, strict=True):
        overlap.update(answer, mask)
    return 100 * float(overlap.compute())


def _with_an_area(found: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Any other box does not even overlap itself."""
    real = (found["boxes"][:, 2:] > found["boxes"][:, :2]).all(1)
    return {name: y[real] for name, y in found.items()}


def trained(name: str, folder: Path) -> Entry:
    torch.manual_seed(0)
    entry = MODELS[name](folder)
    kept = Path(os.environ.get("TRAINOPS_BENCHMARK_CACHE", folder), f"{name}.shapes.pt")
    if entry.loss and kept.exists():
        entry.model.load_state_dict(torch.load(kept))
    elif entry.loss:
        side, size, steps = entry.training
        data = shapes.batches(photographs()[JUDGED:], side, size)
        shapes.train(entry.model, entry.loss, data, steps)
        vars(entry.model).pop("criterion", None)
        torch.save(entry.model.state_dict(), kept)
    entry.model.eval()
    return entry


def measure(name: str, folder: Path) -> dict[str, Any]:
    entry, path, pictures, truth = trained(name, folder), folder / "model.onnx", [], list[Any]()
    for seed, photo in enumerate(photographs()[:JUDGED]):
        picture, boxes, labels, mask = shapes.with_shapes(photo, seed)
        pictures.append(picture if entry.loss else Image.open(photo).convert("RGB"))
        objects = {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels) + entry.first_label}
        truth.append(objects if "nms" in entry.options else torch.tensor(np.array(mask)))
    (data := folder / "pictures").mkdir()
    for index, picture in enumerate(pictures[:VERIFIED]):
        picture.save(data / f"{index}.png")

    start = time.process_time()
    options: dict[str, Any] = {"example_inputs": None, "preprocess": True} | entry.options
    report = trainops_export.export(entry.model, path=path, data=data, **options)
    row = {"Model": name, "Captured by": report.captured_by, "Seconds": time.process_time() - start}
    whole = session_of(path)
    with torch.no_grad():
        own = [entry.after(entry.model(entry.before(p)[None]), p) for p in pictures]
    answers = [answer_in(whole(np.asarray(picture)[None])) for picture in pictures]
    row["Detections"] = sum(len(y["scores"]) for y in own) if "nms" in options else None
    row["The model's figure"] = f"{figure(own, truth):.1f}" if entry.loss else None
    row["The file's, on its answers"] = f"{figure(answers, own):.2f}"
    try:
        trainops_export.build_engine(path, folder / "model.engine")
        row["Engine"] = "built"
    except trainops_export.ExportError as error:
        print(error)
        row["Engine"] = "refused"
    return row
