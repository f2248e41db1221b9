"""Which axes of the inputs are dynamic, and their names."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..core._errors import ExportError
from ..load._inputs import Tensors
from ..load._torch_model import describe

Axes = dict[str, dict[int, str]]  # for each input, the names of its dynamic axes
BATCH = "batch"
_IMAGE_AXES = {"depth": -3, "height": -2, "width": -1}


def dynamic_axes(inputs: Tensors, batch: bool, others: Sequence[str]) -> Axes:
    """Inputs as long as the first share its batch. `others` are like "height" or "ids:1=len"."""
    axes: Axes = {name: {} for name in inputs}
    sizes = [x.shape[:1] for x in inputs.values() if x.ndim]
    for name, x in inputs.items():
        if batch and x.ndim and x.shape[:1] == sizes[0]:
            axes[name][0] = BATCH
    texts = [others] if isinstance(others, str) else others
    for text in (part.strip() for part in ",".join(texts).split(",") if part):
        if text in _IMAGE_AXES:
            axis, label = _IMAGE_AXES[text], text
            names = [name for name, x in inputs.items() if x.ndim >= max(4, 2 - axis)]
        elif found := re.fullmatch(r"(?:(.+):)?(-?\d+)=([A-Za-z_]\w*)", text):
            axis, label = int(found[2]), found[3]
            names = [name for name, x in inputs.items() if -x.ndim <= axis < x.ndim]
            names = [name for name in names if found[1] in (None, name)]
        else:
            raise ExportError(
                f"Cannot read the dynamic axis {text!r}. Write height, width, depth, or "
                "[INPUT:]AXIS=NAME, like tokens:1=length."
            )
        if not names:
            raise ExportError(f"No input has the dynamic axis {text!r}: {describe(inputs)}.")
        for name in names:
            axes[name][axis % inputs[name].ndim] = label
    sizes_by_label = defaultdict(set)
    for name, labels in axes.items():
        for axis, label in labels.items():
            sizes_by_label[label].add(inputs[name].shape[axis])
    for label, seen in sizes_by_label.items():
        if len(seen) > 1 or (seen == {1} and label != BATCH):
            raise ExportError(
                f"The dynamic axis {label} needs one size above 1 in the example: "
                f"{describe(inputs)}. Name axes that differ one by one, as INPUT:AXIS=NAME."
            )
    return axes
