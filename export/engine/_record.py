"""The record beside an engine: the build's report as JSON, in ENGINE.json."""

import hashlib
from pathlib import Path

from ..core._errors import ExportError
from ..report import EngineReport, load_report

ENGINE_ENDINGS = (".engine", ".plan", ".trt")


def record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_record(engine: Path) -> EngineReport | None:
    """None if there is no record. Raises if there is one, but the engine is not what it says."""
    path = record_path(engine)
    if not path.exists():
        return None
    record = load_report(path)
    if not isinstance(record, EngineReport):
        raise ExportError(f"{path} is not the record of an engine. Move it, or build again.")
    if sha256(engine) != record.sha256:
        raise ExportError(
            f"{engine} is cut short, damaged or replaced: it has {engine.stat().st_size:,} bytes, "
            f"and its record describes another file, of {record.bytes:,}. Copy or build it again. "
            f"If another tool built it, delete {path.name}."
        )
    return record


def source_of(engine: Path, record: EngineReport) -> Path | None:
    """The ONNX file that the engine was built from, if it is still there and unchanged."""
    path = engine.resolve().parent / record.onnx
    return path if path.is_file() and sha256(path) == record.onnx_sha256 else None
