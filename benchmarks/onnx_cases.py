"""ONNX's own test cases through `fold`: how many right files pass, and how many wrong ones do."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import trainops_export
from benchmarks.faults import a_tenth_larger
from benchmarks.table import Table
from trainops_export.parity._source_file import compare_files

METHOD = (
    "The node and model test cases of the `onnx` package, where they take and return numeric "
    "tensors and ONNX Runtime gives their stored outputs. Each is folded and checked on its own "
    "inputs. A result is wrong if it is invalid, or a default session no longer gives the stored "
    "outputs. Then the source's first floating-point output is made a tenth larger, unless it is "
    "all zeros, and that file goes through the same check. Inputs that are empty or hold NaN are "
    "refused, and outputs that are empty or constant are inconclusive."
)
Arrays = list[np.ndarray]


def cases(kind: str) -> Iterator[tuple[str, onnx.ModelProto, Arrays, Arrays]]:
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind=kind)
    for case in found:
        if case.model is not None and case.data_sets:
            model, data = case.model, [list(side) for side in case.data_sets[0]]
        else:
            folder = Path(case.model_dir or "")
            model = onnx.load(folder / "model.onnx")
            if not all(
                x.type.HasField("tensor_type") for x in (*model.graph.input, *model.graph.output)
            ):
                continue
            files = (sorted(folder.glob(f"*_0/{side}_*.pb")) for side in ("input", "output"))
            data = [[numpy_helper.to_array(onnx.load_tensor(f)) for f in side] for side in files]
        if data[0] and all(map(_is_numeric, data[0] + data[1])):
            yield case.name, model, list(map(np.asarray, data[0])), list(map(np.asarray, data[1]))


def _is_numeric(x: Any) -> bool:
    return (
        isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 and x.dtype.kind in "fiub"
    )


def outputs_of(path: Path, inputs: Arrays) -> Arrays | None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnx.checker.check_model(path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = (spec.name for spec in session.get_inputs())
        return session.run(None, dict(zip(names, inputs, strict=True)))
    except Exception:
        return None


def gives(path: Path, inputs: Arrays, expected: Arrays) -> bool:
    outputs = outputs_of(path, inputs)
    return outputs is not None and all(
        a.shape == b.shape and np.allclose(a, b, 2e-3, 1e-6, equal_nan=True)
        for a, b in zip(outputs, expected, strict=True)
    )


def outcome(call: Any, *arguments: Any, **options: Any) -> str:
    try:
        report = call(*arguments, **options)
    except trainops_export.ParityError as failure:
        report = failure.report
    except trainops_export.ExportError:
        return "refused"
    return getattr(report, "parity", report).status


def measure(kind: str, folder: Path) -> dict[str, Any]:
    source, result, faulty = (folder / f"{name}.onnx" for name in ("source", "result", "faulty"))
    right: Counter[str] = Counter()
    wrong: Counter[str] = Counter()
    for name, model, inputs, expected in cases(kind):
        onnx.save(model, source)
        if not gives(source, inputs, expected):
            continue
        result.unlink(missing_ok=True)
        status = outcome(trainops_export.fold, source, result, inputs=inputs)
        status = "wrong" if result.exists() and not gives(result, inputs, expected) else status
        right[status] += 1
        if status != "passed":
            print(name, status, flush=True)
        if larger := a_tenth_larger(model, outputs_of(source, inputs) or []):
            onnx.save(larger, faulty)
            wrong[status := outcome(compare_files, source, faulty, inputs, None)] += 1
            if status == "passed":
                print(name, "passes with a fault", flush=True)
    return {
        "Cases": kind,
        "Files": right.total(),
        "Passed": right["passed"],
        "Inconclusive": right["inconclusive"],
        "Refused or not run": right["refused"] + right["not run"],
        "Failed": right["failed"],
        "Written wrong": right["wrong"],
        "Faults": wrong.total(),
        "Faults that pass": wrong["passed"],
    }


def run() -> list[Table]:
    table = Table("Parity: ONNX's own test cases", METHOD)
    with tempfile.TemporaryDirectory() as folder:
        table.rows += [measure(kind, Path(folder)) for kind in ("node", "simple")]
    return [table]
