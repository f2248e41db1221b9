"""config.pbtxt, within the rules by which Triton and its backends check it."""

import hashlib
import re
from pathlib import Path

from ..core._errors import ExportError
from ..report import TensorSpec
from ._triton_interface import Interface

_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_TYPES |= {f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
_TYPES |= {"bool": "BOOL", "object": "STRING"}
_HEADER = re.compile(r'# trainops wrote this for (".*"), with the digest (\w+)\n')
_WITHOUT_TF32 = (
    'optimization { execution_accelerators { gpu_execution_accelerator { name: "cuda" '
    'parameters { key: "use_tf32" value: "0" } } } }'
)


def config_text(name: str, source: str, interface: Interface) -> str:
    most = interface.most_batch
    lines = [f"name: {_quoted(name)}", f'platform: "{interface.platform}"']
    lines.append(f"max_batch_size: {most}")
    lines += [_tensor("input", spec, bool(most)) for spec in interface.inputs]
    lines += [_tensor("output", spec, bool(most)) for spec in interface.outputs]
    if most > 1:
        usual = interface.usual_batch
        lines.append(f"dynamic_batching {{ {f'preferred_batch_size: [{usual}] ' * bool(usual)}}}")
    if interface.on_cpu:
        lines.append("instance_group { kind: KIND_CPU }")
    elif interface.platform == "onnxruntime_onnx":
        lines.append(_WITHOUT_TF32)
    body = "\n".join(lines) + "\n"
    return f"# trainops wrote this for {_quoted(source)}, with the digest {_digest(body)}\n{body}"


def may_replace(path: Path, config: str) -> bool:
    """One that was edited stays if it still fits. Raises if it does not, or is another model's."""
    if not path.exists():
        return True
    old = path.read_text("utf-8", "replace")
    was, now = _HEADER.match(old), _HEADER.match(config)
    if was and now and was[1] != now[1]:
        raise ExportError(f"{path.parent} holds the model {was[1]}. Give this file another name.")
    if was and was[2] == _digest(old[was.end() :]):
        return True
    needed = (
        line for line in config.splitlines() if line.startswith(("platform", "input", "output"))
    )
    if all("".join(line.split()) in "".join(old.split()) for line in needed):
        return False
    raise ExportError(
        f"{path} was edited or written by another program, and its platform, inputs or outputs "
        "differ from this model's. It stays as it was. Move it away, and add your changes again."
    )


def _tensor(kind: str, spec: TensorSpec, is_batched: bool) -> str:
    if spec.dtype not in _TYPES or 0 in spec.shape:
        raise ExportError(f"Triton cannot carry the {kind} {spec}. Change it in the model.")
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape[is_batched:]]
    # Unbatched, Triton refuses an empty reshape, and takes dims of [1] for a scalar.
    shape = f"dims: {sizes or [1]}" + " reshape { shape: [] }" * (is_batched and not sizes)
    return f"{kind} {{ name: {_quoted(spec.name)} data_type: TYPE_{_TYPES[spec.dtype]} {shape} }}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _quoted(text: str) -> str:
    """As a string of protobuf's text format."""
    data = text.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'
