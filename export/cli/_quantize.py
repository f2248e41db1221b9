from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..report import QuantizeReport
from . import _options as options
from ._data import DataOptions
from ._shell import run

Target = Annotated[
    Literal["tensorrt", "onnxruntime"] | None,
    Option(help="What is to fuse the Q/DQ nodes. Default: tensorrt. onnxruntime is for a CPU."),
]
FloatPrecision = Annotated[
    Literal["fp32", "fp16"] | None,
    Option(help="Of what is not quantised. Default: fp16 for tensorrt, and else fp32."),
]
MaxDrop = Annotated[
    float | None,
    Option(metavar="POINTS", help="Of --metric that may be lost. Default: 1 of the variance."),
]
KeepFloat = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Layers or modules to leave in floats, as head,blocks.*.attn."),
]
AllowSlower = Annotated[
    bool, Option("--allow-slower", help="Write a file for a CPU even if fp32 is faster.")
]


def quantize(
    source: Annotated[Path, Argument(metavar="IN.onnx", help="An fp32 file from any framework.")],
    output: options.Output,
    inputs: DataOptions,
    precision: Annotated[Literal["int8", "fp8"], Option(help="fp8 needs Ada or later.")] = "int8",
    target: Target = None,
    float_precision: FloatPrecision = None,
    max_drop: MaxDrop = None,
    metric: options.Metric = None,
    keep_float: KeepFloat = None,
    allow_slower: AllowSlower = False,
    tolerance: options.Tolerance = None,
    check: options.Verify = True,
    reports: options.Reports = None,
    verbose: options.Verbose = False,
) -> None:
    """Fold an ONNX file, quantise it on real data, and verify the result."""

    def job() -> QuantizeReport:
        from ..commands import _quantize

        samples = inputs.real()
        _quantize.check_real(samples)
        assert samples is not None
        return _quantize.quantize(
            source,
            output,
            samples,
            precision=precision,
            target=target or "tensorrt",
            float_precision=float_precision,
            max_drop=max_drop,
            tolerance=tolerance,
            check=check,
            metric=metric,
            keep_float=keep_float or (),
            allow_slower=allow_slower,
        )

    sources = [inputs.data, options.file_of(metric), options.unless_replaced(source, output)]
    run(job, reports, verbose=verbose, inputs=sources, outputs=[output])
