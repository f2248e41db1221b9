from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ..core._errors import ExportError
from ..report import ExportReport, ParityError
from . import _options as options
from ._build import EngineOptions
from ._data import InputOptions
from ._model import ModelOptions
from ._pipeline import PipelineOptions
from ._quantize import AllowSlower, FloatPrecision, KeepFloat, MaxDrop, Target
from ._shell import run


def export(
    model: ModelOptions,
    output: options.Output,
    inputs: InputOptions,
    building: EngineOptions,
    pipeline: PipelineOptions,
    batch_norm: Annotated[
        Literal["fold", "keep", "plugin"], Option(help="What becomes of batch norms.")
    ] = "fold",
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8", "fp8"], Option(help="int8 and fp8 need --data.")
    ] = "fp32",
    target: Target = None,
    float_precision: FloatPrecision = None,
    max_drop: MaxDrop = None,
    keep_float: KeepFloat = None,
    allow_slower: AllowSlower = False,
    cast_io: Annotated[
        bool, Option("--cast-io", help="Give inputs and outputs that precision too.")
    ] = False,
    static_batch: Annotated[
        bool, Option("--static-batch", help="Fix the batch size at that of --input.")
    ] = False,
    dynamic: Annotated[
        list[str] | None,
        Option(metavar="AXES", help="More dynamic axes: height,width or [INPUT:]AXIS=NAME."),
    ] = None,
    opset: Annotated[
        int | None, Option(help="18 by default, 20 for int8 and fp8, and 22 for bf16.")
    ] = None,
    tolerance: options.Tolerance = None,
    metric: options.Metric = None,
    check: options.Verify = True,
    reports: options.Reports = None,
    verbose: options.Verbose = False,
    engine: Annotated[
        Path | None, Option(metavar="FILE", help="Also build a TensorRT engine.")
    ] = None,
    triton: options.Triton = None,
) -> None:
    """Write a model to ONNX with its batch norms folded, and verify it."""

    def job() -> ExportReport:
        from ..commands import _export
        from ..engine._build import check_engine_options

        flags, example, nms = building.given(), inputs.specs(), pipeline.suppression()
        samples = inputs.real(pipeline.preprocess)
        if engine is not None:
            check_engine_options(**flags)
        module, notes = model.load()
        try:
            report = _export.export(
                module,
                example,
                output,
                batch_norm=batch_norm,
                precision=precision,
                cast_io=cast_io,
                static_batch=static_batch,
                dynamic=dynamic or (),
                opset=opset,
                data=samples,
                tolerance=tolerance,
                check=check,
                engine=engine,
                engine_options=flags,
                triton=triton,
                target=target,
                float_precision=float_precision,
                max_drop=max_drop,
                outputs=pipeline.outputs,
                preprocess=pipeline.preprocess and (inputs.settings() or True),
                nms=nms,
                mask=pipeline.mask,
                metric=metric,
                keep_float=keep_float or (),
                allow_slower=allow_slower,
            )
        except (ParityError, ExportError) as failure:
            if isinstance(failure.report, ExportReport):
                failure.report.notes[:0] = notes
            raise
        report.notes[:0] = notes
        return report

    outputs = [output, engine, options.record_of(engine), building.timing_cache]
    sources = [*model.files(), inputs.data, options.file_of(metric)]
    run(job, reports, verbose=verbose, inputs=sources, outputs=outputs)
