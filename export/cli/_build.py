"""`trainops build`, and the options that it shares with `trainops export --engine`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core._errors import ExportError
from ..report import EngineReport
from ._options import Triton
from ._shell import run


def _option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="TensorRT", show_default=False, **settings)


Batch = Annotated[
    str | None, _option(metavar="MIN:OPT:MAX", help="Batch sizes to accept. Default: 1:8:32.")
]
Ranges = Annotated[
    list[str] | None,
    _option("--range", metavar="AXIS=MIN:OPT:MAX", help="Sizes of another dynamic axis. Repeats."),
]
Tf32 = Annotated[bool, _option("--tf32", help="Allow TF32 in fp32 layers: faster, less exact.")]
Workspace = Annotated[
    int | None, _option(metavar="MIB", min=0, help="Most scratch memory for a layer.")
]
TimingCache = Annotated[
    Path | None, _option(metavar="FILE", help="Read and updated, to make later builds faster.")
]
Edition = Annotated[
    str | None,
    _option(metavar="NAME", help="tensorrt or tensorrt-rtx. Default: the first one installed."),
]
Turing = Annotated[bool, _option("--turing", help="With tensorrt-rtx: serve Turing cards too.")]


def engine_options(
    batch: Batch,
    ranges: Ranges,
    tf32: Tf32,
    workspace: Workspace,
    timing_cache: TimingCache,
    tensorrt: Edition,
    turing: Turing,
) -> dict[str, Any]:
    """The arguments of `build_engine` for the flags that were given."""
    for text in ranges or ():
        if "=" not in text:
            raise ExportError(
                f"Write --range as AXIS=MIN:OPT:MAX, like height=64:224:512, not {text!r}."
            )
    options = {
        "batch": batch,
        "ranges": (ranges and dict(text.rsplit("=", 1) for text in ranges)) or None,
        "tf32": tf32 or None,
        "workspace_bytes": workspace and workspace << 20,
        "timing_cache": timing_cache,
        "tensorrt": tensorrt,
        "turing": turing or None,
    }
    return {name: value for name, value in options.items() if value is not None}


def build(
    onnx: Annotated[Path, typer.Argument(metavar="IN.onnx", help="Its precision is kept.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.engine")],
    batch: Batch = None,
    ranges: Ranges = None,
    tf32: Tf32 = False,
    workspace: Workspace = None,
    timing_cache: TimingCache = None,
    tensorrt: Edition = None,
    turing: Turing = False,
    triton: Triton = None,
) -> None:
    """Build a TensorRT engine, and its record OUT.engine.json, from an ONNX file."""

    def job() -> EngineReport:
        from ..commands._triton import check_repository, write_triton_repository
        from ..engine._build import build_engine

        flags = engine_options(batch, ranges, tf32, workspace, timing_cache, tensorrt, turing)
        if triton:
            check_repository(output, triton)
        report = build_engine(onnx, output, **flags)
        if triton:
            report.notes.append(f"Triton finds it in {write_triton_repository(output, triton)}.")
        return report

    run(job)
