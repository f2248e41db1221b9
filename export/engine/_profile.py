"""The sizes that an engine accepts on each dynamic axis."""

from collections.abc import Mapping, Sequence

from ..core._errors import ExportError
from ..report import TensorSpec

Range = int | str | Sequence[int]  # one size, "MIN:OPT:MAX" or (min, opt, max)
DEFAULT_BATCH = "1:8:32"


def parse_range(what: str, given: Range) -> list[int]:
    parts = given if isinstance(given, list | tuple) else str(given).split(":")
    try:
        sizes = [int(str(part)) for part in parts]
    except ValueError:
        sizes = []
    if len(sizes) == 1:
        sizes *= 3
    if len(sizes) != 3 or not 0 < sizes[0] <= sizes[1] <= sizes[2] < 2**31:
        raise ExportError(
            f"The range of {what} must be one size or MIN:OPT:MAX, such as 1:8:32, "
            f"with 0 < MIN <= OPT <= MAX < 2^31. It is {given!r}."
        )
    return sizes


def resolve_profile(
    inputs: Sequence[TensorSpec], batch: Range | None, ranges: Mapping[str, Range]
) -> tuple[dict[str, list[int]], list[str]]:
    """[min, opt, max] for each dynamic axis by name, and notes on what was assumed."""
    axes = list(dict.fromkeys(a for spec in inputs for a in spec.shape if isinstance(a, str)))
    profile = {axis: parse_range(axis, given) for axis, given in ranges.items()}
    if unknown := [axis for axis in profile if axis not in axes]:
        raise ExportError(f"{unknown[0]!r} is no dynamic axis of {_listed(inputs)}.")

    notes = []
    batch_axes = [axis for axis in _batch_axes(inputs) if axis not in profile]
    if batch is not None and not batch_axes:
        sizes = parse_range("the batch", batch)
        if not any(spec.shape[:1] * 3 == sizes for spec in inputs):
            raise ExportError(
                f"--batch has no axis to set in {_listed(inputs)}: the first axis is fixed, or "
                "has a range already. Leave it out, or export with a dynamic batch."
            )
    if batch is None and batch_axes:
        notes.append(f"No batch range was given, so it is {DEFAULT_BATCH}. Set it with --batch.")
    for axis in batch_axes:
        profile[axis] = parse_range("the batch", DEFAULT_BATCH if batch is None else batch)

    if missing := [axis for axis in axes if axis not in profile]:
        flags = " ".join(f"--range {axis}=MIN:OPT:MAX" for axis in missing)
        raise ExportError(f"Every dynamic axis of {_listed(inputs)} needs a range. Add {flags}.")
    return {axis: profile[axis] for axis in axes}, notes


def profile_shapes(spec: TensorSpec, profile: Mapping[str, Sequence[int]]) -> list[list[int]]:
    """The input's smallest, usual and largest shape."""
    return [[profile[a][i] if isinstance(a, str) else a for a in spec.shape] for i in range(3)]


def _batch_axes(inputs: Sequence[TensorSpec]) -> list[str]:
    """The first leading axis that is dynamic, and the leading axes that the file leaves unnamed."""
    leading = [(spec, a) for spec in inputs for a in spec.shape[:1] if isinstance(a, str)]
    return [a for i, (spec, a) in enumerate(leading) if i == 0 or a == f"{spec.name}_0"]


def _listed(inputs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, inputs))
