from pathlib import Path
from typing import Annotated

from typer import Argument

from ..report import FoldReport
from . import _options as options
from ._shell import run


def fold(
    source: Annotated[Path, Argument(metavar="IN.onnx", help="An ONNX file from any framework.")],
    output: options.Output,
    shapes: options.Shapes = None,
    data: options.Data = None,
    tolerance: options.Tolerance = None,
    check: options.Verify = True,
    reports: options.Reports = None,
) -> None:
    """Fold the batch norms of an ONNX file, and verify the result."""

    def job() -> FoldReport:
        from ..commands import _fold

        inputs = data or options.example_from(shapes)
        return _fold.fold(source, output, inputs=inputs, tolerance=tolerance, check=check)

    run(job, reports)
