from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core._files import existing_file
from ..report import ParityError, ParityReport
from . import _options as options
from ._shell import run


def verify(
    model: options.ModelSpec,
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="An ONNX file or an engine.")],
    weights: options.Weights = None,
    arguments: options.FactoryArguments = None,
    ema: options.Ema = False,
    weights_key: options.WeightsKey = None,
    allow_pickle: options.AllowPickle = False,
    skip_keys: options.SkipKeys = None,
    backend: Annotated[
        Literal["onnxruntime", "onnxruntime-cuda", "tensorrt", "plugins"] | None,
        Option(help="What runs it. Default: tensorrt for an engine, or else onnxruntime."),
    ] = None,
    shapes: options.Shapes = None,
    data: options.Data = None,
    mean: options.Mean = None,
    std: options.Std = None,
    resize: options.Resize = None,
    interpolation: options.Interpolation = None,
    tolerance: options.Tolerance = None,
    reports: options.Reports = None,
) -> None:
    """Compare an exported file with its PyTorch model, layer by layer."""

    def job() -> ParityReport:
        existing_file(artifact, "artifact")
        from ..commands import _verify

        inputs = options.data_from(data, mean, std, resize, interpolation)
        inputs = inputs or options.shapes_from(shapes)
        module, notes = options.model_from(
            model, arguments, weights, ema, weights_key, allow_pickle, skip_keys
        )
        report = _verify.verify(module, artifact, inputs, backend=backend, tolerance=tolerance)
        report.notes[:0] = notes
        if report.status == "failed":
            raise ParityError(report)
        return report

    sources = [*options.model_files(model), *(weights or ()), data, artifact]
    run(job, reports, must_run=True, inputs=[*sources, options.record_of(artifact)])
