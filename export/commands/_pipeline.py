"""From the options of `export` to the network that is traced, and the steps around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F

from ..core._errors import ExportError, explained, listing
from ..graph._pipeline import PICTURES, Pipeline, Suppression
from ..load import _torchvision_detectors as torchvision_detectors
from ..load._declared import Preprocessing, inside_detector
from ..load._example import Example, example_for
from ..load._heads import own_suppression, with_anchors
from ..load._images import ImageFolder
from ..load._inputs import Inputs, Tensors, as_specs, listed
from ..load._made_up_pictures import DESCRIPTION, made_up_pictures
from ..load._preprocessing import flags_of, preprocessing_for
from ..load._samples import Data, Samples, as_folder, open_samples
from ..load._torch_model import Model, describe, inference_copy, run_model, user_module
from ..parity._pipeline import foreground_threshold
from ..passes._suppression import MOST_KEPT
from ..report import TensorSpec

RESIZED_AXES = ("resized_height", "resized_width")
# Where the network takes any size. torch.export would fix a feature map that is 1 pixel wide.
_TRACED_SIZE, _CHECKED_SIZE = (272, 336), (160, 224)


@dataclass
class Plan:
    network: Model
    example: Example
    dynamic: list[str]
    pipeline: Pipeline
    pictures: ImageFolder | None = None  # for a file that takes them as they are
    is_made_up: bool = False

    def samples_for(self, specs: list[TensorSpec]) -> Samples:
        """The network's."""
        return self._described(self.example.samples_for(specs))

    def few(self, samples: Samples) -> Samples:
        """For the network's own check in fp32, before that of the file."""
        few = samples.split(2)[0]
        if self.pipeline.fit and self.pipeline.fit.size is None:
            return replace(few, fetch=lambda index: _in_part(samples.fetch(index)))
        return few

    def file_samples(self, samples: Samples) -> Samples:
        """The same, as the file takes them."""
        if self.pictures is None:
            return samples
        spec = TensorSpec(PICTURES, "uint8", [samples.specs[0].shape[0], "height", "width", 3])
        return self._described(open_samples(self.pictures, [spec]))

    def _described(self, samples: Samples) -> Samples:
        if self.is_made_up:
            return replace(samples, description=DESCRIPTION, is_example=True)
        return samples


def plan_for(
    model: Model,
    example_inputs: Inputs | None,
    data: Data | None,
    dynamic: Sequence[str],
    preprocess: bool | ImageFolder,
    fit: str | None,
    nms: bool | Mapping[str, Any] | None,
    mask: bool,
) -> Plan:
    pipeline, folder = Pipeline(), as_folder(data)
    dynamic = [dynamic] if isinstance(dynamic, str) else list(dynamic)
    if nms is not None and nms is not False:
        pipeline.nms = _suppression(model, {} if nms is True else nms)
    pipeline.mask_classes = int(mask)  # until they are counted
    if mask and pipeline.nms:
        raise ExportError("A file ends in boxes or in a mask. Choose --nms or --mask.")
    if (preprocess or mask or pipeline.nms) and user_module(model) is None:
        raise ExportError("--preprocess, --nms and --mask need the model, and not a .pt2 file.")
    if preprocess and data is not None and folder is None:
        raise ExportError("A file with --preprocess takes pictures. Give a folder of them.")
    if fit is not None and not (folder or preprocess):
        raise ExportError("--fit applies to pictures. Add --preprocess, or a folder in --data.")
    resizes_itself = torchvision_detectors.is_one(user_module(model))
    if resizes_itself and bool(preprocess) != bool(pipeline.nms):
        raise ExportError(
            "torchvision's detectors resize and select by themselves. Give both --preprocess and "
            "--nms, which stand in for that."
        )
    network = with_anchors(model) if pipeline.nms else model
    pictures, is_made_up = None, bool(preprocess) and folder is None
    folder = made_up_pictures() if is_made_up else folder
    if folder:
        if isinstance(preprocess, ImageFolder):
            folder = replace(folder, **{n: getattr(preprocess, n) for n in flags_of(preprocess)})
        data = folder = folder if fit is None else replace(folder, fit=fit)
    if folder and (preprocess or mask or pipeline.nms):
        own = _preprocessing(model, example_inputs, folder, pipeline, resizes_itself)
        if preprocess:
            _check_doable(own, mask, dynamic)
            pipeline.fit, pipeline.is_declared = own.fit, own.is_declared
            pictures = ImageFolder(folder.path)
        if preprocess or (folder.transform is None and own.fit and own.fit.size):
            data = ImageFolder(folder.path, own)
    example = example_for(network, example_inputs, data)
    plan = Plan(network, example, dynamic, pipeline, pictures, is_made_up)
    if pipeline.fit and pipeline.fit.size is None:
        plan.dynamic = [f"{axis}={name}" for axis, name in enumerate(RESIZED_AXES, 2)]
        example.inputs = {n: F.interpolate(x, _TRACED_SIZE) for n, x in example.inputs.items()}
    if pipeline.nms or mask:
        _count_classes(model, plan)
    return plan


def _in_part(inputs: Tensors) -> Tensors:
    height, width = _CHECKED_SIZE
    return {name: x[..., :height, :width].contiguous() for name, x in inputs.items()}


def _suppression(model: Model, given: Mapping[str, Any]) -> Suppression:
    known = [field.name for field in fields(Suppression)[:3]]
    if unknown := given.keys() - set(known):
        raise ExportError(f"nms takes {', '.join(known)}, and not {min(unknown)!r}.")
    nms = replace(own_suppression(model), **{n: x for n, x in given.items() if x is not None})
    if not 0 <= nms.score < 1 or not 0 <= nms.iou <= 1:
        raise ExportError(f"--score and --iou are from 0 to 1, unlike {nms.score} and {nms.iou}.")
    if nms.max_detections not in range(1, MOST_KEPT + 1):
        raise ExportError(f"--max-detections is from 1 to {MOST_KEPT:,}.")
    return replace(
        nms, score=float(nms.score), iou=float(nms.iou), max_detections=int(nms.max_detections)
    )


def _preprocessing(
    model: Model,
    example_inputs: Inputs | None,
    folder: ImageFolder,
    pipeline: Pipeline,
    resizes_itself: bool,
) -> Preprocessing:
    if resizes_itself:
        if example_inputs is not None or flags_of(folder) or folder.transform:
            raise ExportError(
                "torchvision's detectors prepare pictures by their own settings, such as --arg "
                "min_size=512. Leave out --input, --fit, --mean and the like."
            )
        return inside_detector(user_module(model))
    channels, size = None, folder.size
    if example_inputs is not None:
        given = example_inputs.values() if isinstance(example_inputs, Mapping) else example_inputs
        given = list(given) if isinstance(example_inputs, Mapping) else listed(given)
        shapes = [[int(n) for n in x.shape] for x in as_specs(given) or given]
        if len(shapes) != 1 or len(shapes[0]) != 4:
            raise ExportError(f"Pictures suit one input like 1x3x224x224, and not {shapes}.")
        channels, size = shapes[0][1], (shapes[0][2], shapes[0][3])
    return preprocessing_for(folder, user_module(model), channels, size, pipeline.usual_fit)


def _check_doable(own: Preprocessing, mask: bool, dynamic: list[str]) -> None:
    fit, fix = own.fit, "Give --input, --fit, --mean and --std in its place."
    if fit is None or (fit.size is None and len(fit.resize) != 1):
        raise ExportError(f"--preprocess cannot put {own.description} into a graph. {fix}")
    if fit.interpolation not in ("bilinear", "bicubic"):
        raise ExportError(
            f"--preprocess has no {fit.interpolation} resizing. Give --interpolation bilinear or "
            "bicubic."
        )
    if mask and fit.mode == "crop":
        raise ExportError("A mask covers the whole picture. Use --fit stretch or letterbox.")
    if dynamic:
        raise ExportError("With --preprocess, pictures have any size. Leave out --dynamic.")


def _count_classes(model: Model, plan: Plan) -> None:
    inputs, nms = plan.example.inputs, plan.pipeline.nms
    if len(inputs) != 1 or next(iter(inputs.values())).ndim != 4:
        raise ExportError(f"--nms and --mask need one input of pictures: {describe(inputs)}.")

    def outputs_of(model: Model) -> Tensors:
        with explained(f"The model fails on the input {describe(inputs)}"):
            return run_model(inference_copy(model), inputs)

    found = outputs_of(plan.network)
    if nms:
        scores = list(found.values())[1]
        nms.classes = scores.shape[2] + nms.first_label
        if not all(((y >= 0) & (y <= 1)).all() for y in list(found.values())[1::2]):
            raise ExportError("--nms needs scores from 0 to 1. Apply the sigmoid in the model.")
        if nms.clip == "never" and outputs_of(model)["logits"].shape[2] > nms.classes:
            nms.candidates = "best"  # of a softmax
        return
    name, scores = next(iter(found.items()))
    if scores.ndim != 4 or not torch.is_floating_point(scores):
        raise ExportError(
            f"--mask needs scores of (batch, classes, height, width), and {name} is "
            f"{list(scores.shape)}. Choose among {listing(list(found), 8)} with --outputs."
        )
    plan.pipeline.mask_classes = scores.shape[1]
    plan.pipeline.mask_threshold = foreground_threshold(scores)
