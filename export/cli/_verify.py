from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core._files import existing_file
from ..report import ParityReport
from . import _options as options
from ._data import InputOptions
from ._model import ModelOptions
from ._shell import run


def verify(
    model: ModelOptions,
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="An ONNX file or an engine.")],
    inputs: InputOptions,
    backend: Annotated[
        Literal["onnxruntime", "onnxruntime-cuda", "tensorrt", "plugins"] | None,
        Option(help="What runs it. Default: tensorrt for an engine, or else onnxruntime."),
    ] = None,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    reports: options.Reports = None,
    verbose: options.Verbose = False,
) -> None:
    """Compare an exported file with its PyTorch model, layer by layer."""

    def job() -> ParityReport:
        existing_file(artifact, "artifact")
        from ..commands import _verify

        given = inputs.real_or_random()
        module, notes = model.load()
        report = _verify.verify(
            module, artifact, given, backend=backend, tolerance=tolerance, metric=metric
        )
        report.notes[:0] = notes
        return report

    sources = [
        *model.files(),
        inputs.data,
        artifact,
        options.record_of(artifact),
        options.file_of(metric),
    ]
    run(job, reports, verbose=verbose, must_run=True, inputs=sources)
