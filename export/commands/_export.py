"""`export`: model -> ONNX -> fold -> precision -> parity, and only then the file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from ..calibration._peaks import measure_peaks
from ..capture._trace import capture, convert, dynamic_axes, output_names
from ..core._errors import ExportError, check_choice, listing
from ..core._files import PathLike, staged
from ..core._progress import step
from ..engine._build import build_engine
from ..engine._editions import choose_edition
from ..graph._marks import read_marks, write_marks
from ..graph._onnx_file import save_onnx
from ..graph._specs import tensor_specs
from ..load._inputs import (
    Inputs,
    Tensors,
    as_feeds,
    load_data,
    matched,
    named_inputs,
    random_inputs,
)
from ..load._torch_model import Model, check_weights, inference_copy
from ..parity._batches import batches_for
from ..parity._compare import check_tolerance
from ..passes._precision import lower_precision
from ..passes.fold import fold_graph
from ..passes.plugins._batch_norm import insert_batch_norm_plugins
from ..report import EngineReport, ExportReport, ParityError, TensorSpec
from ._verify import verify

DEFAULT_OPSET = 18
BF16_OPSET = 22  # the first in which Conv and the pools take bf16


def export(
    model: Model,
    example_inputs: Inputs | None,
    path: PathLike,
    *,
    batch_norm: str = "fold",
    precision: str = "fp32",
    cast_io: bool = False,
    static_batch: bool = False,
    dynamic: Sequence[str] = (),
    opset: int | None = None,
    data: Inputs | PathLike | None = None,
    tolerance: float | None = None,
    check: bool = True,
    engine: PathLike | None = None,
    engine_options: Mapping[str, Any] | None = None,
) -> ExportReport:
    """Writes `model`, as it runs in eval mode, to an ONNX file, and proves that the two agree.

    The model is left as it was. If parity fails, this raises ParityError and writes nothing.

    Args:
        example_inputs: A tensor, a tuple of them, or a dict by name. None takes the first
            sample of `data`, or else the example that the model carries.
        batch_norm: "fold" into other layers, "keep" as standard nodes, or a TensorRT "plugin".
        precision: "fp32", "fp16" or "bf16". What would overflow stays in fp32.
        cast_io: Give inputs and outputs that precision too.
        static_batch: Fix the batch size at the example's.
        dynamic: More dynamic axes: "height", "width", "depth" or "[INPUT:]AXIS=NAME".
        data: Real inputs, or a file of them, to measure ranges and parity on.
        tolerance: For parity, in place of the one that follows from PyTorch's own error.
        check: Whether to verify.
        engine: Where to put a TensorRT engine, built once the ONNX file is in place.
        engine_options: Arguments for `build_engine`, such as {"batch": "1:8:32"}.
    """
    check_choice("batch_norm", batch_norm, ("fold", "keep", "plugin"))
    check_choice("precision", precision, ("fp32", "fp16", "bf16"))
    check_tolerance(tolerance)
    least_opset = BF16_OPSET if precision == "bf16" else DEFAULT_OPSET
    if opset is not None and opset < least_opset:
        raise ExportError(f"An export in {precision} needs opset {least_opset} or later.")
    engine_options = engine_options or {}
    if engine is not None:
        choose_edition(engine_options.get("tensorrt"))
    elif engine_options:
        raise ExportError(
            f"{listing(list(engine_options))} only applies to an engine. Add --engine."
        )
    module = inference_copy(model)
    notes = check_weights(module)
    if isinstance(data, str | os.PathLike):
        data = load_data(data)
    elif data is None and precision == "fp16":
        notes.append("Ranges were measured on the example only. Give real data too.")
    inputs = _example(model, module, example_inputs, data)

    with staged(path) as draft:
        with step("Tracing the model"):
            graph = _to_onnx(model, module, inputs, static_batch, dynamic, opset or least_opset)
        samples = matched(inputs if data is None else data, tensor_specs(graph.graph.inputs))
        report = _optimise(graph, str(path), samples, batch_norm, precision, cast_io)
        save_onnx(graph, draft)
        del graph, module  # parity needs the memory

        report.notes += notes
        if not static_batch and all(isinstance(n, int) for s in report.inputs for n in s.shape[:1]):
            report.notes.append("The captured model fixes the batch size.")
        compare = partial(verify, model, inputs=samples, tolerance=tolerance)
        if check:
            report.parity = replace(compare(draft, backend="onnxruntime"), artifact=str(path))
            if not report.parity.passed:
                report.notes.append(f"{path} was not written.")
                raise ParityError(report)
    if engine is not None:
        run = partial(compare, backend="tensorrt") if check else None
        try:
            report.engine = build_engine(path, engine, check=run, **engine_options)
        except ParityError as failure:
            assert isinstance(failure.report, EngineReport)
            raise ParityError(replace(report, engine=failure.report)) from None
    return report


def _optimise(
    graph: ir.Model, path: str, samples: Tensors, batch_norm: str, precision: str, cast_io: bool
) -> ExportReport:
    """Folding comes before precision, so that each weight is rounded from its folded value."""
    marks, as_plugins, kept_in_fp32 = read_marks(graph), batch_norm == "plugin", []
    with step("Folding"):
        folding = fold_graph(graph, path, keep=batch_norm != "fold")
    if precision != "fp32":
        with step(f"Converting to {precision}"):
            batches = batches_for(tensor_specs(graph.graph.inputs), samples)
            peaks = measure_peaks(graph, map(as_feeds, batches))
            kept_in_fp32 = lower_precision(graph, precision, peaks, cast_io, as_plugins)
    write_marks(graph, marks)
    if as_plugins:
        plugins = set(insert_batch_norm_plugins(graph))
        for fate in (fate for fate in folding.batch_norms if fate.name in plugins):
            fate.action, fate.reason = "plugin", ""
    inputs, outputs = tensor_specs(graph.graph.inputs), tensor_specs(graph.graph.outputs)
    return ExportReport(path, precision, inputs, outputs, folding, kept_in_fp32)


def _example(
    model: Model, module: torch.nn.Module, given: Inputs | None, data: Inputs | None
) -> Tensors:
    if given is not None:
        return named_inputs(module, given)
    if isinstance(model, torch.export.ExportedProgram) and model.example_inputs:
        args, kwargs = model.example_inputs
        return named_inputs(module, [*args, *kwargs.values()])
    if data is not None:
        return {name: x[:1] if x.ndim else x for name, x in named_inputs(module, data).items()}
    if size := getattr(module, "pretrained_cfg", {}).get("input_size"):  # timm's models know it
        return named_inputs(module, random_inputs([TensorSpec("", "float32", [1, *size])]))
    raise ExportError("An example input is needed: give --input, like 1x3x224x224, or --data.")


def _to_onnx(
    model: Model,
    module: torch.nn.Module,
    inputs: Tensors,
    static_batch: bool,
    dynamic: Sequence[str],
    opset: int,
) -> ir.Model:
    if not isinstance(model, torch.export.ExportedProgram):
        return capture(module, inputs, dynamic_axes(inputs, not static_batch, dynamic), opset)
    if dynamic or static_batch:
        raise ExportError("A captured program keeps the dynamic axes that torch.export gave it.")
    return convert(model, list(inputs), output_names(module, inputs), {}, opset)
