"""torchvision's detectors with fixed shapes, which torch.export can trace.

Their own forward loops over pictures and filters by score. These call the same parts on a whole
batch, already resized and normalised, and leave the selection to the graph's last steps. Parity
holds the finished file against the model's own forward.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core._errors import ExportError
from ..graph._pipeline import Suppression
from ._declared import is_of
from ._inputs import Tensors
from ._torch_model import inference_copy

_KINDS = ("SSD", "RetinaNet", "FCOS", "GeneralizedRCNN")
_SIDE = 256  # of the picture on which the strides of the feature maps are measured


def is_one(module: object) -> bool:
    return any(is_of(module, "torchvision", kind) for kind in _KINDS)


def selector_of(module: Any) -> Any:
    """What holds `score_thresh`, `nms_thresh` and `detections_per_img`."""
    return getattr(module, "roi_heads", module)


def suppression_of(module: Any) -> Suppression:
    own = selector_of(module)
    found = Suppression(own.score_thresh, own.nms_thresh, own.detections_per_img, clip="before")
    if own is not module:
        found.first_label, found.least_side = 1, 1e-2
    else:
        is_ssd = is_of(module, "torchvision", "SSD")
        found.candidates, found.first_label = ("class", 1) if is_ssd else ("level", 0)
        found.top = module.topk_candidates
    return found


def without_selection(module: Any) -> Callable[[nn.Module, torch.dtype], Callable[..., Tensors]]:
    network: Callable[..., list[tuple[Tensor, Tensor]]] = _one_stage
    if (heads := selector_of(module)) is not module:
        if heads.has_mask() or heads.has_keypoint():
            raise ExportError("--nms gives boxes alone, and would drop the masks or keypoints.")
        with torch.no_grad():
            blank = torch.zeros(1, len(module.transform.image_mean), _SIDE, _SIDE)
            maps = _features(inference_copy(module), blank)[1]
        taken = (y for name, y in maps.items() if name in heads.box_roi_pool.featmap_names)
        network = partial(_two_stages, [round(math.log2(_SIDE / y.shape[2])) for y in taken])

    def change(module: nn.Module, dtype: torch.dtype) -> Callable[..., Tensors]:
        def forward(x: Tensor) -> Tensors:
            return {
                f"anchor_{name}_{level}": y
                for level, pair in enumerate(network(module, x))
                for name, y in zip(("boxes", "scores"), pair, strict=True)
            }

        return forward

    return change


def _features(module: Any, x: Tensor) -> tuple[Any, Tensors]:
    """A list of one picture's size, which is all that anchors depend on, and the feature maps."""
    from torchvision.models.detection.image_list import ImageList

    step = module.transform.size_divisible
    height, width = ((n + step - 1) // step * step for n in x.shape[2:])
    padded = F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))
    maps = module.backbone(padded)
    return ImageList(padded, [x.shape[2:]]), {"0": maps} if isinstance(maps, Tensor) else maps


def _one_stage(module: Any, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    pictures, named = _features(module, x)
    maps = list(named.values())
    found, (anchors,) = module.head(maps), module.anchor_generator(pictures, maps)
    logits, offsets = found["cls_logits"], found["bbox_regression"]
    if "bbox_ctrness" in found:
        boxes = module.box_coder.decode(offsets, anchors)
        # The root of two sigmoids' product. ONNX Runtime's sigmoid is 1e-7 off near 0, and the
        # root would make 3e-4 of that.
        scores = (-0.5 * (F.softplus(-logits) + F.softplus(-found["bbox_ctrness"]))).exp()
    else:
        boxes, scores = _moved(module.box_coder, offsets, anchors), logits.sigmoid()
    if is_of(module, "torchvision", "SSD"):
        return [(boxes, logits.softmax(-1)[..., 1:])]
    counts = _anchor_counts(module.anchor_generator, maps)
    return list(zip(boxes.split(counts, 1), scores.split(counts, 1), strict=True))


def _anchor_counts(generator: Any, maps: list[Tensor]) -> list[int]:
    each = generator.num_anchors_per_location()
    return [count * y.shape[2] * y.shape[3] for count, y in zip(each, maps, strict=True)]


def _moved(coder: Any, offsets: Tensor, anchors: Tensor) -> Tensor:
    """The coder's `decode_single`, on any leading axes."""
    anchors, offsets = anchors.to(offsets.dtype), offsets / offsets.new_tensor(coder.weights)
    sides = anchors[..., 2:] - anchors[..., :2]
    centres = anchors[..., :2] + sides * (0.5 + offsets[..., :2])
    halves = sides * offsets[..., 2:].clamp(max=coder.bbox_xform_clip).exp() / 2
    return torch.cat([centres - halves, centres + halves], -1)


def _two_stages(octaves: list[int], module: Any, x: Tensor) -> list[tuple[Tensor, Tensor]]:
    pictures, maps = _features(module, x)
    proposals, is_real = _proposals(module.rpn, pictures, list(maps.values()), x)
    heads = module.roi_heads
    pooled = _pooled(heads.box_roi_pool, maps, octaves, proposals)
    logits, offsets = heads.box_predictor(heads.box_head(pooled))
    rows, classes = proposals.shape[1], logits.shape[1]
    offsets = offsets.reshape(-1, rows, classes, 4)[:, :, 1:]
    scores = logits.softmax(-1).reshape(-1, rows, classes)[..., 1:] * is_real[..., None]
    return [(_moved(heads.box_coder, offsets, proposals[:, :, None]), scores)]


def _proposals(rpn: Any, pictures: Any, maps: list[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Always `post_nms_top_n` for each picture, and which of them are not padding."""
    (anchors,), count = rpn.anchor_generator(pictures, maps), rpn.pre_nms_top_n()
    by_level = anchors.split(_anchor_counts(rpn.anchor_generator, maps))
    all_boxes, all_scores = [], []
    for logits, offsets, own in zip(*rpn.head(maps), by_level, strict=True):
        logits = logits.permute(0, 2, 3, 1).flatten(1)
        offsets = offsets.permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4)
        best, places = F.pad(logits, (0, count), value=-math.inf).topk(count)
        boxes = F.pad(_moved(rpn.box_coder, offsets, own), (0, 0, 0, count))
        all_boxes.append(_at(boxes, places))
        all_scores.append(best.sigmoid())
    boxes, scores = torch.cat(all_boxes, 1), torch.cat(all_scores, 1)
    boxes = torch.stack([boxes[..., i].clamp(0, x.shape[3 - i % 2]) for i in range(4)], -1)
    is_large = (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= rpn.min_size
    scores = torch.where(is_large & (scores >= rpn.score_thresh), scores, -1)
    levels = (torch.arange(scores.shape[1], device=x.device) // count).expand_as(scores)
    scores, places = _suppressed(boxes, scores, levels, rpn.nms_thresh, rpn.post_nms_top_n())
    return _at(boxes, places) * (scores >= 0)[..., None], scores >= 0


def _at(boxes: Tensor, places: Tensor) -> Tensor:
    return boxes.gather(1, places[..., None].expand(-1, -1, 4))


def _suppressed(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, limit: int
) -> tuple[Tensor, Tensor]:
    """Scores and places, of which those with a score below 0 are padding."""
    from torchvision.ops import batched_nms

    shape = scores.shape[0], limit
    if torch.compiler.is_exporting():  # a pass writes it out
        kept, places = torch.onnx.ops.symbolic_multi_out(
            "trainops.draft::Suppress",
            (boxes, scores, groups),
            {"iou": float(iou), "limit": limit},
            dtypes=(scores.dtype, torch.int64),
            shapes=(shape, shape),
            version=1,
        )
        return kept, places
    kept, places = scores.new_full(shape, -1), groups.new_zeros(shape)
    for index, own in enumerate(scores):
        (real,) = torch.where(own >= 0)
        found = real[batched_nms(boxes[index, real], own[real], groups[index, real], iou)[:limit]]
        kept[index, : len(found)], places[index, : len(found)] = own[found], found
    return kept, places


def _pooled(pool: Any, maps: Tensors, octaves: list[int], proposals: Tensor) -> Tensor:
    """Each box is pooled from every map, and takes the one that suits its size."""
    from torchvision.ops import roi_align

    samples = torch.arange(proposals.shape[0], dtype=proposals.dtype, device=proposals.device)
    rows = torch.cat([samples[:, None, None].expand_as(proposals[..., :1]), proposals], -1)
    rows = rows.flatten(0, 1)
    side = ((rows[:, 3] - rows[:, 1]) * (rows[:, 4] - rows[:, 2])).sqrt()
    taken = [y for name, y in maps.items() if name in pool.featmap_names]
    found = None
    for level, octave in enumerate(range(octaves[0], octaves[-1] + 1)):
        y = roi_align(
            taken[level], rows, pool.output_size, 2 ** -octaves[level], pool.sampling_ratio
        )
        least = pool.canonical_scale * 2 ** (octave - pool.canonical_level - 1e-6)
        found = y if found is None else torch.where((side >= least)[:, None, None, None], y, found)
    assert found is not None
    return found
