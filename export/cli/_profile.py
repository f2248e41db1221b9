from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..report import ProfileReport
from . import _options as options
from ._data import InputOptions
from ._shell import run


def profile(
    artifacts: Annotated[
        list[Path], Argument(metavar="ARTIFACT...", help="ONNX files or engines.")
    ],
    inputs: InputOptions,
    backend: Annotated[
        Literal["onnxruntime", "onnxruntime-cuda", "tensorrt"] | None,
        Option(help="What runs the ONNX files. Default: onnxruntime, on the CPU."),
    ] = None,
    batch: Annotated[str | None, Option(metavar="SIZES", help="Like 1,8,32. Default: 1.")] = None,
    seconds: Annotated[float, Option(help="How long to time each batch size.")] = 2.0,
    threads: Annotated[int | None, Option(help="On a CPU. Default: one for each core.")] = None,
    reports: options.Reports = None,
) -> None:
    """Measure latency, throughput and the slowest layers, side by side."""

    def job() -> ProfileReport:
        from ..commands import _profile

        return _profile.profile(
            artifacts,
            backend=backend,
            batch=options.numbers("--batch", batch, int),
            inputs=inputs.real_or_random(),
            seconds=seconds,
            threads=threads,
        )

    run(job, reports, inputs=[*artifacts, *map(options.record_of, artifacts), inputs.data])
