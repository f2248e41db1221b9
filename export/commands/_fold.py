"""`fold`: the folding pass for an ONNX file from any framework."""

from ..core._errors import explained
from ..core._files import PathLike, check_outputs, existing_file, staged
from ..core._progress import step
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

    Unless `check` is off, both files then run on `inputs`, or on random ones. If they differ,
    this raises ParityError and writes nothing.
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
        save_onnx(model, draft)
        if check:
            with step("Comparing with the source"):
                report.parity = compare_files(source, draft, inputs, tolerance)
            report.parity.artifact = str(onnx_out)
            if report.parity.status == "failed":
                report.notes.append(f"{onnx_out} was not written.")
                raise ParityError(report)
    return report
