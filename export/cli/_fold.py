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
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    interpolation: options.Interpolation = None,
    tolerance: options.Tolerance = None,
    check: options.Verify = True,
    reports: options.Reports = None,
) -> None:
    """Fold the batch norms of an ONNX file, and verify the result."""

    def job() -> FoldReport:
        from ..commands import _fold

        inputs = options.data_from(data, mean, std, resize, interpolation)
        inputs = inputs or options.shapes_from(shapes)
        return _fold.fold(source, output, inputs=inputs, tolerance=tolerance, check=check)

    # The output may replace the source, but no report may replace either.
    run(
        job,
        reports,
        inputs=[data, None if source.resolve() == output.resolve() else source],
        outputs=[output],
    )
