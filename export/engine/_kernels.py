"""Reads from a TensorRT-RTX plan which layers it multiplies in 8 bits.

The inspector needs a GPU. But the plan holds its program as text: a line for each tensor with its
type, and a line for each kernel with its inputs and the ONNX nodes that it stands for.
"""

import mmap
import re
from pathlib import Path

import onnx_ir as ir

from ..graph._marks import SHARE_KEY

_LINE = re.compile(
    rb"\n  (tensor|sub_tensor|corrltn|convlt\w*|deconv\w*|fully_connected)=\{([^\n]*)"
)
_TENSOR = re.compile(r' name="([^"]*)".* type=(\w+)')
_NARROW = re.compile(r"int8|.*(fp8|e4m3).*")


def quantised_share(model: ir.Model, plan: Path) -> float | None:
    """Of the multiply-adds. None if the file does not state them, or the plan lists no kernels."""
    shares = {n.name: float(x) for n in model.graph if (x := n.metadata_props.get(SHARE_KEY))}
    with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        lines = [(kind, text.decode(errors="replace")) for kind, text in _LINE.findall(content)]
    types, kernels = {}, []
    for kind, text in lines:
        if not kind.endswith(b"tensor"):
            kernels.append(text)
        elif found := _TENSOR.search(text):
            types[found[1]] = found[2]
    if not (shares and kernels):
        return None
    narrow = set()
    for text in kernels:
        operands = re.search(r' input=\{"([^"]*)" "([^"]*)"', text)
        if operands and all(_NARROW.fullmatch(types.get(name, "")) for name in operands.groups()):
            narrow.update(re.findall(r"\[ONNX Layer: (.*?)\](?=\x1f?\[|\x1e|\")", text))
    return sum(share for name, share in shares.items() if name in narrow)
