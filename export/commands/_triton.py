"""Writes a model repository for Triton Inference Server."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core._errors import ExportError, listing
from ..core._files import PathLike, check_writable, existing_file, staged
from ..engine._record import ENGINE_ENDINGS, read_record, record_path
from ..graph._onnx_file import load_onnx, side_files
from ..graph._specs import input_specs, tensor_specs
from ..graph._terms import broken, read_terms
from ..report import Condition, TensorSpec

ONNX_BATCH = 32  # an ONNX file has no largest batch of its own
_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}


def write_triton_repository(artifact_path: PathLike, folder: PathLike) -> Path:
    """Puts an ONNX file or an engine into `folder` as a model named after the file.

    Returns the model's folder. Other models in the repository stay as they are.
    """
    path = existing_file(artifact_path, "artifact")
    home = check_repository(path, folder)
    if record := read_record(path):
        platform, files = "tensorrt_plan", {"model.plan": path}
        inputs, outputs, profile = record.inputs, record.outputs, record.profile
        plugins = [name for name in record.plugins if name.startswith("Trainops")]
        conditions = record.conditions
    elif path.suffix.lower() in ENGINE_ENDINGS:
        raise ExportError(f"{record_path(path)} is missing, so the engine's sizes are unknown.")
    else:
        model = load_onnx(path)
        platform, files = "onnxruntime_onnx", {**side_files(model), "model.onnx": path}
        inputs, outputs, profile = input_specs(model), tensor_specs(model.graph.outputs), {}
        plugins = [node.op_type for node in model.graph.all_nodes() if node.domain == "trainops"]
        conditions = read_terms(model).conditions
    if plugins:
        raise ExportError(
            f"Triton cannot load {listing(plugins, 1)}. Export with folded batch norms."
        )
    config = _config(home.name, platform, inputs, outputs, profile, conditions)
    with staged(home / "config.pbtxt") as draft, staged(home / "1" / list(files)[-1]) as copy:
        draft.write_text(config, encoding="utf-8")
        for name, source in files.items():
            if Path(name).name != name:
                raise ExportError(f"{path} keeps weights in a subfolder. Run trainops fold on it.")
            shutil.copyfile(source, copy.with_name(name))
    return home


def check_repository(artifact: PathLike, folder: PathLike) -> Path:
    """The model's folder, if it can be written."""
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", Path(artifact).stem).lstrip(".") or "model"
    return check_writable(Path(folder, name, "config.pbtxt")).parent


def _config(
    name: str,
    platform: str,
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    profile: Mapping[str, Sequence[int]],
    conditions: list[Condition],
) -> str:
    usual, most = _batch_sizes(inputs, outputs, profile, conditions)
    lines = [f"name: {_quoted(name)}", f'platform: "{platform}"', f"max_batch_size: {most}"]
    for kind, specs in ("input", inputs), ("output", outputs):
        for spec in specs:
            sizes = [_size(size, profile) for size in spec.shape[bool(most) :]]
            shape = f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }"
            type_ = _TYPES.get(spec.dtype, spec.dtype.upper())
            lines.append(f"{kind} {{ name: {_quoted(spec.name)} data_type: TYPE_{type_} {shape} }}")
    if most > 1:
        preferred = f"preferred_batch_size: [{usual}] " if usual else ""
        lines.append(f"dynamic_batching {{ {preferred}}}")
    lines += [f"# Right only where {json.dumps(condition.rule)}" for condition in conditions]
    return "\n".join(lines) + "\n"


def _batch_sizes(
    inputs: list[TensorSpec],
    outputs: list[TensorSpec],
    profile: Mapping[str, Sequence[int]],
    conditions: list[Condition],
) -> tuple[int, int]:
    """The usual and the largest. Triton forms any batch from 1 up, or else none: (0, 0)."""
    leading = {tuple(spec.shape[:1]) for spec in (*inputs, *outputs)}
    label = next(iter(leading)) if len(leading) == 1 else ()
    if not label or not isinstance(label[0], str):
        return 0, 0
    least, usual, most = profile.get(label[0], (1, 0, ONNX_BATCH))
    wrong = (
        size for size in range(1, min(most, 2**16) + 1) if broken(conditions, {label[0]: size})
    )
    most = next(wrong, most + 1) - 1
    return (min(usual, most), most) if least == 1 else (0, 0)


def _size(size: int | str, profile: Mapping[str, Sequence[int]]) -> int:
    if isinstance(size, int):
        return size
    return profile[size][0] if len(set(profile.get(size, ()))) == 1 else -1


def _quoted(text: str) -> str:
    """As a string of protobuf's text format."""
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'
