from pathlib import Path
from typing import Annotated

from typer import Argument

from ..report import FoldReport
from . import _options as options
from ._data import InputOptions
from ._shell import run


def fold(
    source: Annotated[Path, Argument(metavar="IN.onnx", help="An ONNX file from any framework.")],
    output: options.Output,
    inputs: InputOptions,
    tolerance: options.Tolerance = None,
    check: options.Verify = True,
    reports: options.Reports = None,
    verbose: options.Verbose = False,
) -> None:
    """Fold the batch norms of an ONNX file, and verify the result."""

    def job() -> FoldReport:
        from ..commands import _fold

        given = inputs.real_or_random()
        return _fold.fold(source, output, inputs=given, tolerance=tolerance, check=check)

    sources = [inputs.data, options.unless_replaced(source, output)]
    run(job, reports, verbose=verbose, must_run=check, inputs=sources, outputs=[output])
