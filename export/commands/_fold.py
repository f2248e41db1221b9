"""`fold`: the folding pass for an ONNX file from any framework."""

from pathlib import Path

import onnx

from ..core._errors import ExportError, explained, summary
from ..core._files import PathLike, check_outputs, existing_file, staged
from ..core._progress import step
from ..graph._guard import guarded
from ..graph._marks import read_marks, write_marks
from ..graph._onnx_file import check_spares_source, load_onnx, save_onnx
from ..load._samples import Data
from ..parity._source_file import compare_files
from ..parity._tolerance import check_tolerance
from ..passes.fold import fold_graph
from ..report import FoldReport, ParityError


def fold(
    onnx_in: PathLike,
    onnx_out: PathLike,
    *,
    inputs: Data | None = None,
    tolerance: float | None = None,
    check: bool = True,
) -> FoldReport:
    """Folds batch norms and merges parallel branches. The two paths may be the same.

    Both files then run on `inputs`, or on random ones. If they differ, this raises ParityError.
    """
    check_tolerance(tolerance)
    source = existing_file(onnx_in, "ONNX file")
    check_outputs([onnx_out], [inputs])
    model = load_onnx(source)
    check_spares_source(model, source, onnx_out)
    marks = read_marks(model)
    with staged(onnx_out) as draft:
        with (
            step("Folding"),
            explained(f"{source} is not a valid model", "Try onnx.checker on it."),
        ):
            report = fold_graph(model, str(onnx_out))
        if marks:
            write_marks(model, marks)
        save_onnx(guarded(model), draft)
        _check_still_valid(source, draft)
        if check:
            with step("Comparing with the source"):
                report.parity = compare_files(source, draft, inputs, tolerance)
            report.parity.artifact = str(onnx_out)
            replaces = Path(onnx_out).expanduser().exists()
            if replaces and report.parity.status == "not run":
                raise ExportError(
                    f"{onnx_out} stays as it was. {' '.join(report.parity.notes)} To write the "
                    "result all the same, name a new file."
                )
            if report.parity.status == "failed" or (replaces and not report.passed):
                report.notes.append(f"{onnx_out} was not written.")
                raise ParityError(report)
        report.bytes = sum(file.stat().st_size for file in draft.parent.iterdir())
    return report


def _check_still_valid(source: Path, result: Path) -> None:
    if (fault := _fault_of(result)) and not _fault_of(source):
        raise ExportError(f"Folding would make {source} invalid, so nothing was written. {fault}")


def _fault_of(path: Path) -> str:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        return summary(error)
    return ""
