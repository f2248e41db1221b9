"""What a file does before and after its network. A stored format, within its terms of use."""

from dataclasses import dataclass, field
from typing import Any

PICTURES = "pictures"  # the input
PIXELS = "trainops.pixels"  # the value that holds them fitted, from 0 to 255, channels first
DETECTIONS = ("count", "boxes", "scores", "labels")
MASK = "mask"
GREY = 114  # a letterbox's bars


@dataclass
class Fit:
    """How a picture becomes a network's input.

    A `mode` of "crop" resizes it and cuts out the centre. "stretch" ignores its proportions.
    "letterbox" adds bars. "scale" keeps all of it and its proportions, so has no `size`.
    """

    mode: str
    size: list[int] | None  # height and width
    mean: list[float]  # for each channel, for pixels from 0 to 1
    std: list[float]
    resize: list[int] = field(default_factory=list)  # the short side, or height and width
    longest: int | None = None
    interpolation: str = "bilinear"
    # Whose arithmetic it has. pillow and transformers smooth what they shrink, and round pixels.
    # opencv only rounds. torch, as in torchvision's detectors, does neither.
    library: str = "pillow"

    def __str__(self) -> str:
        size = "x".join(map(str, self.size or ()))
        resized = "resized to cover the input"
        if self.resize:
            sides = "x".join(map(str, self.resize))
            resized = f"{'short side' if len(self.resize) == 1 else 'resized'} to {sides}"
        steps = {
            "crop": f"{resized} ({self.interpolation}), centre {size}",
            "stretch": f"stretched to {size} ({self.interpolation})",
            "letterbox": f"letterboxed in {size} ({self.interpolation})",
            "scale": resized + f", long side to at most {self.longest}" * bool(self.longest),
        }
        return f"{steps[self.mode]}, mean {self.mean}, std {self.std}"


@dataclass
class Suppression:
    """From a box and a score for each anchor and class, to detections."""

    score: float
    iou: float
    max_detections: int
    candidates: str = "all"  # or each anchor's "best" class; or the top of each "class" or "level"
    top: int = 0
    first_label: int = 0  # 1 where the scores leave out a background class
    clip: str = "after"  # suppression; or "before" it; or "never"
    least_side: float = 0.0
    classes: int = 0  # with the background

    def __str__(self) -> str:
        suppressed = f"NMS for each class at an IoU of {self.iou:g}" if self.iou < 1 else "no NMS"
        return (
            f"scores above {self.score:g}, {suppressed}, and at most {self.max_detections} "
            "detections: where count is that, there may be more"
        )


@dataclass
class Pipeline:
    fit: Fit | None = None
    is_declared: bool = False  # `fit` describes the model's own transform
    nms: Suppression | None = None
    mask_classes: int = 0  # 1 for a single map of the foreground
    mask_threshold: float = 0.0  # of that map

    @property
    def usual_fit(self) -> str:
        """Where neither model nor user says. Boxes and masks need the whole picture."""
        return "letterbox" if self.nms else "stretch" if self.mask_classes else "crop"

    def steps(self) -> list[str]:
        mask = self.mask_classes and f"a mask of {max(self.mask_classes, 2)} classes"
        return [str(step) for step in (self.fit, self.nms, mask) if step]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Pipeline":
        fit, nms = stored["fit"], stored["nms"]
        parts: dict[str, Any] = {"fit": fit and Fit(**fit), "nms": nms and Suppression(**nms)}
        return cls(**stored | parts)
