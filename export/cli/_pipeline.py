"""The options that put the steps before and after a network into its file."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from ..core._errors import ExportError


@dataclass
class PipelineOptions:
    outputs: Annotated[
        list[str] | None,
        Option(metavar="NAME[=NEW],...", help="The outputs to keep, and their names in the file."),
    ] = None
    preprocess: Annotated[
        bool, Option("--preprocess", help="Take uint8 RGB pictures of any size, channels last.")
    ] = False
    nms: Annotated[bool, Option("--nms", help="End in count, boxes, scores and labels.")] = False
    score: Annotated[
        float | None, Option(help="The score that a box must exceed. The model's own, or 0.25.")
    ] = None
    iou: Annotated[
        float | None, Option(help="The overlap that suppresses a box. The model's own, or 0.7.")
    ] = None
    max_detections: Annotated[
        int | None, Option(help="The rows for each picture. The model's own, or 300.")
    ] = None
    mask: Annotated[bool, Option("--mask", help="End in a class for each pixel.")] = False

    def suppression(self) -> dict[str, Any] | None:
        given = {"score": self.score, "iou": self.iou, "max_detections": self.max_detections}
        if not self.nms and any(value is not None for value in given.values()):
            raise ExportError("--score, --iou and --max-detections need --nms.")
        return given if self.nms else None
