"""A file's whole pipeline in plain torch, and the check of its first steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes import common as passes
from PIL import Image
from torch import Tensor, nn

from ..core._errors import ExportError
from ..graph._pipeline import MASK, PICTURES, PIXELS, Fit, Pipeline, Suppression
from ..load import _torchvision_detectors as torchvision_detectors
from ..load._declared import Preprocessing, declared_by, inside_detector
from ..load._fit import in_picture, normalised, over_picture, prepared
from ..load._heads import with_anchors
from ..load._inputs import Tensors, as_tensor
from ..load._samples import Samples
from ..load._torch_model import Changed, Model, named_outputs, user_module
from ..report import Comparison
from ..runtimes._onnxruntime import run_session, session_of, with_outputs

Prepare = Callable[[Tensor], Tensor]  # from a batch of pictures to the network's input
Detections = tuple[Tensor, Tensor, Tensor]  # one picture's boxes, scores and labels
# Of 255. Libraries resize bytes with weights of 11 to 22 bits, and round after each axis.
_MOST_LEVELS, _MOST_ON_AVERAGE = 2.5, 0.3


def own_preprocessing(model: Model, pipeline: Pipeline) -> Preprocessing:
    fit, module = pipeline.fit, user_module(model)
    assert fit is not None
    if pipeline.nms and torchvision_detectors.is_one(module):
        return inside_detector(module)
    size = (fit.size[0], fit.size[1]) if fit.size else None
    declared = declared_by(module, size) if pipeline.is_declared and module else None
    return declared or Preprocessing(partial(prepared, fit), str(fit), fit, is_declared=False)


def by_library(own: Preprocessing) -> Prepare:
    return lambda pictures: torch.stack(
        [as_tensor(own.apply(Image.fromarray(picture.numpy()))) for picture in pictures]
    )


def by_file(graph: ir.Model, fit: Fit, shaken: bool) -> Callable[[torch.dtype], Prepare]:
    """The file's own pixels, so that a level of rounding in them hides no fault behind them.

    On another device a few in 10,000 round the other way. If `shaken`, they do so in fp32 here.
    """
    if PIXELS not in ir.convenience.create_value_mapping(graph.graph):
        raise ExportError("Another tool has renamed the values in this file. Export it again.")
    start = with_outputs(graph, [PIXELS])
    passes.RemoveUnusedNodesPass()(start)
    session = session_of(start, optimised=True)

    def prepare(dtype: torch.dtype, pictures: Tensor) -> Tensor:
        pixels = run_session(session, {PICTURES: pictures.numpy()})[PIXELS]
        if shaken and dtype == torch.float32:
            pixels += np.random.default_rng(0).random(pixels.shape) < 5e-4
        return normalised(fit, torch.from_numpy(pixels).to(dtype))

    return lambda dtype: partial(prepare, dtype)


def compare_pixels(in_file: Prepare, own: Prepare, fit: Fit, samples: Samples) -> Comparison:
    """Also turned on its side, and as a strip, which meets a limit on the long side."""
    result = Comparison("preprocessing", 0.0, _MOST_LEVELS / 255)
    first = next(samples.split(1)[0].batches()).inputs[PICTURES]
    strip = first[:, : max(first.shape[2] // 3, 1)]
    batches = (batch.inputs[PICTURES] for batch in samples.batches())
    for pictures in (x for part in (batches, [first.transpose(1, 2), strip]) for x in part):
        actual, expected = in_file(pictures.contiguous()), own(pictures.contiguous())
        if actual.shape != expected.shape:
            problem = f"shape {list(actual.shape)}, expected {list(expected.shape)}"
            return Comparison(result.name, None, result.tolerance, problem)
        off = (actual - expected) * torch.tensor(fit.std).view(-1, 1, 1)
        if (average := 255 * float(off.mean((0, 2, 3)).abs().max())) > _MOST_ON_AVERAGE:
            problem = f"{average:.2g} levels off on average"
            return Comparison(result.name, None, result.tolerance, problem)
        result.error = max(result.error or 0, float(off.abs().max()))
    return result


def whole_pipeline(
    model: Model, pipeline: Pipeline, preparer: Callable[[torch.dtype], Prepare] | None
) -> Model:
    """It takes and gives what the file does."""
    nms, fit = pipeline.nms, pipeline.fit
    if nms and torchvision_detectors.is_one(user_module(model)):
        return Changed(model, partial(_as_torchvision_runs_it, nms))

    def change(module: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        network, prepare = module.forward, preparer(dtype) if preparer else None

        def forward(x: Tensor) -> Any:
            size = (x.shape[1], x.shape[2]) if fit else (x.shape[2], x.shape[3])
            found = network(prepare(x).to(dtype) if prepare else x)
            if nms:
                pairs = zip(*found.values(), strict=True)
                return _padded([_selected(b, s, nms, fit, size) for b, s in pairs], nms)
            if not pipeline.mask_classes:
                return found
            scores = next(iter(named_outputs(found).values()))
            if fit:
                scores = over_picture(scores, fit, size)
            else:
                scores = F.interpolate(scores, size, mode="bilinear")
            return {MASK: classes_in(scores, pipeline.mask_threshold).int()}

        return forward

    return Changed(with_anchors(model) if nms else model, change)


def foreground_threshold(scores: Tensor) -> float:
    """Of a single map, which holds probabilities or else logits."""
    return 0.5 if bool(((scores >= 0) & (scores <= 1)).all()) else 0.0


def classes_in(scores: Tensor, threshold: float) -> Tensor:
    return scores[:, 0] > threshold if scores.shape[1] == 1 else scores.argmax(1)


def _as_torchvision_runs_it(
    nms: Suppression, module: Any, dtype: torch.dtype
) -> Callable[[Tensor], Tensors]:
    own, detect = torchvision_detectors.selector_of(module), module.forward
    own.score_thresh, own.nms_thresh = nms.score, nms.iou
    own.detections_per_img = nms.max_detections

    def forward(pictures: Tensor) -> Tensors:
        if pictures.is_meta:  # a search for sizes that run other code would go through each
            return {}
        found = detect(list(pictures.permute(0, 3, 1, 2).to(dtype) / 255))
        return _padded([(each["boxes"], each["scores"], each["labels"]) for each in found], nms)

    return forward


def _selected(
    boxes: Tensor, scores: Tensor, nms: Suppression, fit: Fit | None, size: tuple[int, int]
) -> Detections:
    """The textbook's greedy suppression, one box at a time."""
    counts = scores > nms.score
    if nms.candidates == "best":
        counts &= F.one_hot(scores.argmax(1), scores.shape[1]).bool()
    anchors, labels = torch.where(counts)
    boxes = boxes[anchors, labels] if boxes.ndim == 3 else boxes[anchors]
    scores, kept = scores[anchors, labels], list[int]()
    left = scores.argsort(descending=True, stable=True).numpy()
    corners, classes = boxes.numpy(), labels.numpy()
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    while len(left) and len(kept) < nms.max_detections:
        kept.append(best := left[0])
        left = left[1:]
        low = np.maximum(corners[left, :2], corners[best, :2])
        shared = (np.minimum(corners[left, 2:], corners[best, 2:]) - low).clip(0).prod(1)
        overlaps = shared > nms.iou * (areas[left] + areas[best] - shared)
        left = left[~(overlaps & (classes[left] == classes[best]) & (nms.iou < 1))]
    rows = torch.tensor(kept, dtype=torch.int64)
    boxes = in_picture(boxes[rows], fit, size) if fit else boxes[rows]
    if nms.clip == "after":
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor(2 * size[::-1]))
    return boxes, scores[rows], labels[rows]


def _padded(found: list[Detections], nms: Suppression) -> Tensors:
    def column(index: int) -> Tensor:
        rows = [each[index] for each in found]
        spare = [x.new_zeros(nms.max_detections - len(x), *x.shape[1:]) for x in rows]
        return torch.stack([torch.cat(pair) for pair in zip(rows, spare, strict=True)])

    count = torch.tensor([len(scores) for _, scores, _ in found], dtype=torch.int32)
    return {"count": count, "boxes": column(0), "scores": column(1), "labels": column(2).int()}
