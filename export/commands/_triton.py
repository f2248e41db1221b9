"""Writes a model repository for Triton Inference Server."""

import shutil
from pathlib import Path

from ..core._errors import ExportError, listing
from ..core._files import PathLike, check_writable, existing_file, staged
from ..engine._record import ENGINE_ENDINGS, read_record, record_path, source_of
from ..graph._guard import is_guarded
from ..graph._onnx_file import load_onnx, side_files
from ..report import EngineReport
from ._triton_config import config_text, may_replace
from ._triton_interface import Interface, of_engine, of_onnx_file

_RTX = "Triton cannot load an engine of tensorrt-rtx, so it gets the ONNX file."


def write_triton_repository(artifact_path: PathLike, folder: PathLike) -> Path:
    """Puts an ONNX file or an engine into `folder` as a model named after the file.

    Returns the model's folder. Other models stay as they are.
    """
    path = existing_file(artifact_path, "artifact")
    home = check_repository(path, folder)
    if record := read_record(path):
        interface, files = _of_engine(path, record), {"model.plan": path}
    elif path.suffix.lower() in ENGINE_ENDINGS:
        raise ExportError(f"{record_path(path)} is missing, so the engine's sizes are unknown.")
    else:
        interface, files = _of_onnx_file(path)
    config = config_text(home.name, path.stem, interface)
    replaces = may_replace(home / "config.pbtxt", config)
    with staged(home / "config.pbtxt") as draft, staged(home / "1" / list(files)[-1]) as copy:
        if replaces:
            draft.write_text(config, encoding="utf-8")
        for name, source in files.items():
            shutil.copyfile(source, copy.with_name(name))
    return home


def check_repository(artifact: PathLike, folder: PathLike) -> Path:
    """The model's folder, if it can be written."""
    letters = (
        c if c.isalnum() or c in "_.-" or (c.isprintable() and not c.isascii()) else "_"
        for c in Path(artifact).stem
    )
    return check_writable(
        Path(folder, "".join(letters).lstrip(".") or "model", "config.pbtxt")
    ).parent


def add_to_repository(
    onnx: PathLike, engine: EngineReport | None, folder: PathLike
) -> tuple[Path, list[str]]:
    """The engine if Triton can load it, and else the ONNX file. Also returns notes."""
    if engine is not None and engine.tensorrt == "tensorrt":
        return write_triton_repository(engine.path, folder), []
    return write_triton_repository(onnx, folder), [_RTX] if engine else []


def _of_engine(path: Path, record: EngineReport) -> Interface:
    _refuse_plugins([name for name in record.plugins if name.startswith("Trainops")])
    if record.tensorrt != "tensorrt":
        raise ExportError(
            f"Triton cannot load an engine of {record.tensorrt}, such as {path}. Give it the ONNX "
            "file, or build with `pip install tensorrt` on the GPU that will serve."
        )
    return of_engine(record, source_of(path, record))


def _of_onnx_file(path: Path) -> tuple[Interface, dict[str, Path]]:
    model = load_onnx(path)
    _refuse_plugins([node.op_type for node in model.graph.all_nodes() if node.domain == "trainops"])
    if any(Path(name).name != name for name in side_files(model)):
        raise ExportError(f"{path} keeps weights in a subfolder. Run trainops fold on it.")
    if not is_guarded(model):
        raise ExportError(
            f"{path} is wrong at some sizes, and takes them. Run trainops fold on it."
        )
    return of_onnx_file(path, model), {**side_files(model), "model.onnx": path}


def _refuse_plugins(names: list[str]) -> None:
    if names:
        raise ExportError(
            f"Triton cannot load {listing(names, 1)}. Export with folded batch norms."
        )
