"""From an ONNX file to an engine and its record."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ..core._errors import ExportError
from ..core._files import PathLike, existing_file, staged
from ..graph._onnx_file import load_onnx
from ..graph._specs import precision_of, tensor_specs
from ..report import EngineReport, ParityError, ParityReport
from ._editions import MODULES, choose_edition
from ._process import run_builder
from ._profile import Range, profile_shapes, resolve_profile
from ._record import record_path, sha256


def build_engine(
    onnx_path: PathLike,
    engine_path: PathLike,
    *,
    batch: Range | None = None,
    ranges: Mapping[str, Range] | None = None,
    tf32: bool = False,
    workspace_bytes: int | None = None,
    timing_cache: PathLike | None = None,
    tensorrt: str | None = None,
    check: Callable[[Path], ParityReport] | None = None,
) -> EngineReport:
    """Builds a strongly typed engine, so its precision is that of the ONNX graph.

    Writes a plain plan to `engine_path` and the returned report to `engine_path + ".json"`.
    A failed build changes no file.

    Args:
        batch: The batch sizes to accept: one size, "MIN:OPT:MAX" or a tuple. Default: 1:8:32.
        ranges: The same for every other dynamic axis, by its name.
        tf32: Lets fp32 convolutions and products round their inputs to 10 bits, for speed.
        workspace_bytes: The most scratch memory that a layer may use.
        timing_cache: A file that makes later builds faster. It is read and then updated.
        tensorrt: "tensorrt" or "tensorrt-rtx". Default: the first of them that is installed.
        check: Verifies the new engine before it replaces an old one, given its path. If the
            verdict is "failed", this raises ParityError. Without it, the engine is not run.
    """
    source, engine = existing_file(onnx_path, "ONNX file"), Path(engine_path).expanduser()
    cache = None if timing_cache is None else Path(timing_cache).expanduser()
    edition = choose_edition(tensorrt)
    if workspace_bytes is not None and not 0 <= workspace_bytes < 2**63:
        raise ExportError(
            f"The workspace cannot be {workspace_bytes} bytes. Give a size from 0 up."
        )
    model = load_onnx(source)
    _check_distinct(model, source, engine, cache)
    inputs = tensor_specs(_true_inputs(model))
    profile, notes = resolve_profile(inputs, batch, ranges or {})
    if cache and edition == "tensorrt-rtx":
        notes.append(f"tensorrt-rtx times no kernels while it builds, so {cache} was not used.")
        cache = None

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        draft = stack.enter_context(staged(engine))
        job = {
            "module": MODULES[edition],
            "onnx": str(source),
            "engine": str(draft),
            "shapes": {spec.name: profile_shapes(spec, profile) for spec in inputs},
            "tf32": tf32,
            "workspace_bytes": workspace_bytes,
            "timing_cache": cache and str(cache),
            "new_timing_cache": cache and str(stack.enter_context(staged(cache))),
        }
        built, warnings = run_builder(job, scratch)
        operators = {node.op_type for node in model.graph.all_nodes()}
        report = EngineReport(
            path=str(engine),
            tensorrt=edition,
            tensorrt_version=built["version"],
            precision=precision_of(model),
            tf32=tf32,
            workspace_bytes=workspace_bytes,
            inputs=inputs,
            outputs=tensor_specs(list(model.graph.outputs)),
            profile=profile,
            plugins=sorted(operators.intersection(built["creators"])),
            bytes=draft.stat().st_size,
            sha256=sha256(draft),
            onnx=str(source.resolve()),
            onnx_sha256=sha256(source),
            notes=notes + [f"TensorRT warned: {warning}" for warning in warnings[:10]],
        )
        report.save(record_path(draft))
        parity = check and replace(check(draft), artifact=str(engine))
        if parity and parity.status == "failed":
            report.notes.append(f"{engine} was not written.")
            raise ParityError(replace(report, parity=parity))
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            report.onnx = Path(os.path.relpath(report.onnx, engine.parent.resolve())).as_posix()
        report.save(record_path(draft))
    return replace(report, parity=parity)


def _true_inputs(model: ir.Model) -> list[ir.Value]:
    """Old files also list their weights as inputs."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def _check_distinct(model: ir.Model, source: Path, engine: Path, cache: Path | None) -> None:
    weights = (value.const_value for value in model.graph.initializers.values())
    taken = {Path(w.path).resolve() for w in weights if isinstance(w, ir.ExternalTensor)}
    taken.add(source.resolve())
    for path in filter(None, (engine, engine.name and record_path(engine), cache)):
        if Path(path).resolve() in taken:
            raise ExportError(f"{path} would be overwritten by this build. Choose another name.")
        taken.add(Path(path).resolve())
