"""`trainops build`, and the options that it shares with `trainops export --engine`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core._errors import ExportError
from ..report import EngineReport
from ._options import Triton
from ._shell import run


def _option(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="TensorRT", show_default=False, **settings)


@dataclass
class EngineOptions:
    batch: Annotated[
        str | None, _option(metavar="MIN:OPT:MAX", help="Batch sizes to accept. Default: 1:8:32.")
    ] = None
    ranges: Annotated[
        list[str] | None,
        _option(
            "--range", metavar="AXIS=MIN:OPT:MAX", help="Sizes of another dynamic axis. Repeats."
        ),
    ] = None
    tf32: Annotated[
        bool, _option("--tf32", help="Allow TF32 in fp32 layers: faster, less exact.")
    ] = False
    workspace: Annotated[
        int | None, _option(metavar="MIB", min=0, help="Most scratch memory for a layer.")
    ] = None
    timing_cache: Annotated[
        Path | None, _option(metavar="FILE", help="Read and updated, to make later builds faster.")
    ] = None
    tensorrt: Annotated[
        str | None,
        _option(metavar="NAME", help="tensorrt or tensorrt-rtx. Default: the first one installed."),
    ] = None
    turing: Annotated[
        bool, _option("--turing", help="With tensorrt-rtx: serve Turing cards too.")
    ] = False
    allow_larger: Annotated[
        bool, _option("--allow-larger", help="Keep a quantised engine that is larger than in fp16.")
    ] = False

    def given(self) -> dict[str, Any]:
        """The arguments of `build_engine` for the flags that were given."""
        for text in self.ranges or ():
            if "=" not in text:
                raise ExportError(
                    f"Write --range as AXIS=MIN:OPT:MAX, like height=64:224:512, not {text!r}."
                )
        options = {
            "batch": self.batch,
            "ranges": dict(text.rsplit("=", 1) for text in self.ranges or ()) or None,
            "tf32": self.tf32 or None,
            "workspace_bytes": self.workspace and self.workspace << 20,
            "timing_cache": self.timing_cache,
            "tensorrt": self.tensorrt,
            "turing": self.turing or None,
            "allow_larger": self.allow_larger or None,
        }
        return {name: value for name, value in options.items() if value is not None}


def build(
    onnx: Annotated[Path, typer.Argument(metavar="IN.onnx", help="Its precision is kept.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.engine")],
    building: EngineOptions,
    triton: Triton = None,
) -> None:
    """Build a TensorRT engine, and its record OUT.engine.json, from an ONNX file."""

    def job() -> EngineReport:
        from ..commands._triton import add_to_repository, check_repository
        from ..engine._build import build_engine

        flags = building.given()
        if triton:
            check_repository(output, triton)
        report = build_engine(onnx, output, **flags)
        if triton:
            home, notes = add_to_repository(onnx, report, triton)
            report.notes += [*notes, f"Triton finds it in {home}."]
        return report

    run(job)
