"""What an exported file remembers of its PyTorch model, so that parity can go layer by layer.

Marks refer to values by name. So every pass keeps one rule: a value keeps its name only while it
keeps its content, or its mark says by what each channel was multiplied.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from ..core._errors import ExportError, explained

VERSION = 2  # adds `scale`. A file with no scale is written as version 1, for older releases.
MARKS_KEY = "trainops.layers"  # on the model
MODULE_KEY = "trainops.module"  # on a node: the module that it came from
FOLDED_KEY = "trainops.folded"  # on a node: the batch norms inside it, one a line
SHARE_KEY = "trainops.share"  # on a quantised layer: its share of all multiply-adds
STORED_KEY = "trainops.stored"  # of the Cast that restores a weight from its codes
STEP_KEY = "trainops.step"  # on a QuantizeLinear: the step that calibration chose


@dataclass(frozen=True)
class Mark:
    """`value` is what `module` returns on call number `call` (from 0) out of `calls`."""

    value: str
    module: str
    call: int
    calls: int
    scale: Sequence[float] = ()  # the value is the module's result times this, along axis 1

    def applied_to(self, result: np.ndarray) -> np.ndarray:
        if not self.scale or result.shape[1:2] != (len(self.scale),):
            return result
        return result * np.array(self.scale, result.dtype).reshape(-1, *[1] * (result.ndim - 2))


def write_marks(model: ir.Model, marks: list[Mark]) -> None:
    layers = [asdict(mark) for mark in _present(model, marks)]
    for layer in (layer for layer in layers if not layer["scale"]):
        del layer["scale"]
    version = VERSION if any("scale" in layer for layer in layers) else 1
    model.metadata_props[MARKS_KEY] = json.dumps({"version": version, "layers": layers})


def read_marks(model: ir.Model) -> list[Mark]:
    """The marks whose values still exist, in the graph's order. Other tools' files have none."""
    if MARKS_KEY not in model.metadata_props:
        return []
    with explained("The layer names in the ONNX file are damaged", "Export it again."):
        stored = json.loads(model.metadata_props[MARKS_KEY])
        if stored["version"] > VERSION:
            raise ExportError("A newer trainops wrote this ONNX file. Upgrade trainops.")
        return _present(model, [Mark(**layer) for layer in stored["layers"]])


def _present(model: ir.Model, marks: list[Mark]) -> list[Mark]:
    by_value = {mark.value: mark for mark in marks}
    names = (value.name for node in model.graph for value in node.outputs)
    return [by_value[name] for name in names if name in by_value]


def folded_before(model: ir.Model, marks: list[Mark]) -> dict[str, list[str]]:
    """For each marked value, the batch norms folded into the nodes since the previous marks."""
    marked = {mark.value for mark in marks}
    pending: dict[str | None, list[str]] = {}
    for node in model.graph:
        sources = (value.name for value in node.inputs if value and value.name not in marked)
        names = [name for source in sources for name in pending.get(source, ())]
        names += node.metadata_props.get(FOLDED_KEY, "").splitlines()
        if node.op_type != "Shape":
            pending.update((value.name, list(dict.fromkeys(names))) for value in node.outputs)
    return {value: pending.get(value, []) for value in marked}


def layer_name(node: ir.Node) -> str:
    """The node's PyTorch module where the file tells it, or else its own name."""
    if module := module_of(node):
        return module
    for value in node.inputs[1:]:
        owner, _, role = ((value and value.name) or "").rpartition(".")
        if owner and role in ("weight", "running_mean"):
            return owner
    return node.name or node.outputs[0].name or node.op_type


def module_of(node: ir.Node) -> str:
    if MODULE_KEY in node.metadata_props:
        return node.metadata_props[MODULE_KEY]
    # torch.onnx.export writes "['', 'layer1', 'layer1.conv', 'conv2d']".
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("', '")
    return scopes[-2] if len(scopes) > 2 else ""
