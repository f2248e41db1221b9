"""`verify --backend tensorrt`."""

import tempfile
import weakref
from pathlib import Path

import onnx_ir as ir

from ...core._errors import ExportError
from ...engine._build import build_engine
from ...engine._record import record_path, source_of
from ...graph._onnx_file import load_onnx, save_onnx
from ...passes.plugins._probes import figures_name, insert_probes, largest_error, reference_name
from ...report import EngineReport
from .._backend import Arrays, Backend
from ._engine import Engine


class TensorRT(Backend):
    def __init__(self, path: Path) -> None:
        self.engine = engine = Engine(path)
        weakref.finalize(self, engine.close)
        super().__init__(
            inputs=engine.inputs,
            outputs=engine.output_names,
            precision="tf32",  # TensorRT's default, and as coarse as fp16
            ranges={axis: (least, most) for axis, (least, _, most) in engine.profile.items()},
        )
        if (record := engine.record) is None:
            self.notes.append(f"With no {record_path(path).name}, the tolerance is that of TF32.")
            return
        if record.precision in ("int8", "fp8"):
            self.quantised, self.precision = record.precision, "fp16"
        elif not record.tf32 or record.precision != "fp32":
            self.precision = record.precision
        if source := source_of(path, record):
            self.graph = load_onnx(source)
        else:
            needs = "Layers and the tolerance need" if self.quantised else "Layers need"
            self.notes.append(f"{needs} {record.onnx}, which is missing or has changed.")

    def run(self, feeds: Arrays) -> Arrays:
        outputs = self.engine(**feeds)
        return {n: (x.float() if x.is_floating_point() else x).numpy() for n, x in outputs.items()}

    def layer_results(self, feeds: Arrays, references: Arrays) -> dict[str, float]:
        graph, record = self.graph, self.engine.record
        assert graph is not None and record is not None
        probes = {reference_name(name): array for name, array in references.items()}
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "probed.engine")
                probed = build_probed_engine(graph, record, feeds, references, path)
                with Engine(path) as engine:
                    given = {**feeds, **probes}
                    outputs = engine(**{spec.name: given[spec.name] for spec in engine.inputs})
        except ExportError as error:  # The outputs have been compared, and their verdict stands.
            self.notes.append(f"No layer was compared, as the probes could not run. {error}")
            return {}
        self.notes.append("Layers were probed in a second engine, in which less is fused.")
        return {
            name: largest_error(outputs[figures_name(name)].tolist(), references[name])
            for name in probed
        }


def build_probed_engine(
    graph: ir.Model, record: EngineReport, feeds: Arrays, references: Arrays, path: Path
) -> list[str]:
    """Builds as `record` says, for these feeds only. Returns the values that have a probe."""
    model = graph.clone()
    probed = insert_probes(model, {name: array.shape for name, array in references.items()})
    save_onnx(model, path.with_suffix(".onnx"))
    sizes = {
        axis: size
        for spec in record.inputs
        for axis, size in zip(spec.shape, feeds[spec.name].shape, strict=True)
        if isinstance(axis, str)
    }
    build_engine(
        path.with_suffix(".onnx"),
        path,
        ranges=sizes,
        tf32=record.tf32,
        workspace_bytes=record.workspace_bytes,
        tensorrt=record.tensorrt,
        turing=record.turing,
        allow_larger=True,
    )
    return probed
