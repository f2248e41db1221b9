"""From an ONNX file to an engine and its record."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..core._errors import ExportError
from ..core._files import PathLike, existing_file, scratch_folder, staged
from ..graph._guard import guarded
from ..graph._onnx_file import load_onnx, save_onnx, side_files
from ..graph._specs import input_specs, precision_of, quantised_as, tensor_specs
from ..graph._terms import read_terms
from ..passes.tensorrt._respell import respell_for_tensorrt
from ..report import EngineReport, ParityError, ParityReport
from ._editions import MODULES, choose_edition
from ._in_fp16 import in_fp16, least_bytes
from ._kernels import quantised_share
from ._process import run_builder
from ._profile import Range, parse_range, profile_shapes, resolve_profile
from ._record import read_record, record_path, sha256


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
    turing: bool = False,
    allow_larger: bool = False,
) -> EngineReport:
    """Builds a strongly typed engine, so its precision is that of the ONNX graph.

    The report also goes to `engine_path + ".json"`. A failed build changes no file.

    Args:
        batch: The batch sizes to accept: one size, "MIN:OPT:MAX" or a tuple. Default: 1:8:32.
        ranges: The same for every other dynamic axis, by its name.
        tf32: Lets fp32 convolutions and products round their inputs to 10 bits, for speed.
        workspace_bytes: The most scratch memory that a layer may use.
        timing_cache: A file that makes later builds faster. It is read and then updated.
        tensorrt: "tensorrt" or "tensorrt-rtx". Default: the first of them that is installed.
        check: Verifies the new engine, given its path, before it replaces an old one.
        turing: Makes a tensorrt-rtx engine serve Turing cards too, and not only later ones.
        allow_larger: Writes a quantised engine even if it is larger than the fp16 one.
    """
    source, engine = existing_file(onnx_path, "ONNX file"), Path(engine_path).expanduser()
    cache = None if timing_cache is None else Path(timing_cache).expanduser()
    edition = check_engine_options(
        batch=batch,
        ranges=ranges,
        workspace_bytes=workspace_bytes,
        tensorrt=tensorrt,
        turing=turing,
    )
    model = load_onnx(source)
    _check_distinct(model, source, engine, cache)
    inputs = input_specs(model)
    profile, notes = resolve_profile(inputs, batch, ranges or {}, read_terms(model).conditions)
    if turing and {precision_of(model), quantised_as(model)} & {"bf16", "fp8"}:
        raise ExportError("Turing cards have neither bf16 nor fp8. Export in fp16 or int8.")
    if cache and edition == "tensorrt-rtx":
        notes.append(f"tensorrt-rtx times no kernels while it builds, so {cache} was not used.")
        cache = None

    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        draft = stack.enter_context(staged(engine))
        respelled = guarded(model).clone()
        padded, remarks = respell_for_tensorrt(respelled, fixed_shapes=edition == "tensorrt-rtx")
        save_onnx(respelled, scratch / "model.onnx")  # in which no axis is named "?" either
        job = {
            "module": MODULES[edition],
            "onnx": str(scratch / "model.onnx"),
            "engine": str(draft),
            "shapes": {spec.name: profile_shapes(spec, profile) for spec in inputs},
            "tf32": tf32,
            "turing": turing,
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
            precision=quantised_as(model) or precision_of(model),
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
            notes=notes + remarks + [f"TensorRT warned: {warning}" for warning in warnings[:10]],
            conditions=read_terms(model).conditions,
            turing=turing,
            padded=padded,
            quantised_share=quantised_share(respelled, draft) if quantised_as(model) else None,
        )
        if quantised_as(model) and not allow_larger:
            _check_size(report, in_fp16(respelled), job)
        report.save(record_path(draft))
        parity = check and replace(check(draft), artifact=str(engine))
        if parity and parity.status in ("failed", "inconclusive"):
            report.notes.append(f"{engine} was not written.")
            raise ParityError(replace(report, parity=parity))
        if parity and not parity.passed and _has_passed(engine):
            raise ExportError(
                f"{engine} has passed parity, and stays: the new engine cannot be run here. "
                "Delete it, or choose another name."
            )
        report.parity = parity
        with suppress(ValueError):  # On Windows, no relative path leads to another drive.
            report.onnx = Path(os.path.relpath(report.onnx, engine.parent.resolve())).as_posix()
        report.save(record_path(draft))
    return report


def check_engine_options(**options: Any) -> str:
    """Refuses what can be refused without the graph. Returns the edition."""
    if unknown := options.keys() - list(inspect.signature(build_engine).parameters)[2:]:
        raise ExportError(f"build_engine has no option {min(unknown)!r}.")
    edition = choose_edition(options.get("tensorrt"))
    for axis, given in {"the batch": options.get("batch"), **(options.get("ranges") or {})}.items():
        if given is not None:
            parse_range(axis, given)
    if not 0 <= (workspace := options.get("workspace_bytes") or 0) < 2**63:
        raise ExportError(f"The workspace cannot be {workspace} bytes. Give a size from 0 up.")
    if options.get("turing") and edition != "tensorrt-rtx":
        raise ExportError("--turing is for tensorrt-rtx. tensorrt builds for the GPU that it sees.")
    return edition


def _check_size(report: EngineReport, half: ir.Model, job: dict[str, Any]) -> None:
    """TensorRT-RTX stores the source of a kernel for each quantised layer, of about 150 kB."""
    if report.bytes <= least_bytes(half):
        return
    with scratch_folder() as folder:
        save_onnx(half, source := folder / "fp16.onnx")
        files = {"onnx": str(source), "engine": str(plan := folder / "fp16.engine")}
        run_builder(job | files | {"timing_cache": None}, folder)
        report.fp16_bytes = plan.stat().st_size
    if report.is_larger:
        report.notes.append(
            f"Its kernels take more room than its weights save, so {report.path} was not written. "
            f"Export in fp16, or add --allow-larger if {report.precision} is for speed."
        )
        raise ParityError(report)


def _has_passed(engine: Path) -> bool:
    with suppress(ExportError, OSError):  # a damaged one is no loss
        return (record := read_record(engine)) is not None and record.passed
    return False


def _check_distinct(model: ir.Model, source: Path, engine: Path, cache: Path | None) -> None:
    taken = {path.resolve() for path in (source, *side_files(model).values())}
    for path in filter(None, (engine, engine.name and record_path(engine), cache)):
        if Path(path).resolve() in taken:
            raise ExportError(f"{path} would be overwritten by this build. Choose another name.")
        taken.add(Path(path).resolve())
