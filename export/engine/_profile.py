"""The sizes that an engine accepts on each dynamic axis."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ..core._errors import ExportError
from ..graph._pipeline import PICTURES
from ..graph._terms import broken
from ..report import Condition, TensorSpec

Range = int | str | Sequence[int]  # one size, "MIN:OPT:MAX" or (min, opt, max)
_PICTURE_SIDES = "32:640:2048"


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
    inputs: Sequence[TensorSpec],
    batch: Range | None,
    ranges: Mapping[str, Range],
    conditions: Sequence[Condition] = (),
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
        batch = _default_batch(conditions, batch_axes)
        notes.append(f"No batch range was given, so it is {batch}. Set it with --batch.")
    if batch is not None:
        profile.update(dict.fromkeys(batch_axes, parse_range("the batch", batch)))

    if any((spec.name, spec.dtype) == (PICTURES, "uint8") for spec in inputs):
        for axis in (axis for axis in ("height", "width") if axis in axes and axis not in profile):
            profile[axis] = parse_range(axis, _PICTURE_SIDES)
            notes.append(f"The {axis} of a picture may be {_PICTURE_SIDES}. Set it with --range.")

    if missing := [axis for axis in axes if axis not in profile]:
        flags = " ".join(f"--range {axis}=MIN:OPT:MAX" for axis in missing)
        raise ExportError(f"Every dynamic axis of {_listed(inputs)} needs a range. Add {flags}.")
    _check_within(conditions, profile)
    return {axis: profile[axis] for axis in axes}, notes


def _default_batch(conditions: Sequence[Condition], axes: list[str]) -> str:
    """1:8:32, or as much of that as the conditions allow."""
    sizes = [n for n in range(1, 33) if not broken(conditions, dict.fromkeys(axes, n))] or [1, 32]
    return f"{sizes[0]}:{min(sizes, key=lambda size: abs(size - 8))}:{sizes[-1]}"


def _check_within(conditions: Sequence[Condition], profile: Mapping[str, Sequence[int]]) -> None:
    """The engine itself refuses a size between these that breaks one."""
    for condition in conditions:
        axes = [axis for axis in profile if axis in condition.rule][:6]
        if "==" in condition.rule:  # it may tie one axis to another
            corners: Iterable[tuple[int, ...]] = zip(*(profile[a] for a in axes), strict=True)
        else:
            corners = itertools.product(*(profile[axis] for axis in axes))
        for sizes in (dict(zip(axes, corner, strict=True)) for corner in corners):
            if broken([condition], sizes):
                at = ", ".join(f"{axis} {size}" for axis, size in sizes.items())
                raise ExportError(
                    f"The file is right only where {condition}, and the engine's profile has "
                    f"{at}. Change --batch or --range."
                )


def profile_shapes(spec: TensorSpec, profile: Mapping[str, Sequence[int]]) -> list[list[int]]:
    """The input's smallest, usual and largest shape."""
    return [[profile[a][i] if isinstance(a, str) else a for a in spec.shape] for i in range(3)]


def _batch_axes(inputs: Sequence[TensorSpec]) -> list[str]:
    """The first leading axis that is dynamic, and the leading axes that the file leaves unnamed."""
    leading = [(spec, a) for spec in inputs for a in spec.shape[:1] if isinstance(a, str)]
    return [a for i, (spec, a) in enumerate(leading) if i == 0 or a == f"{spec.name}_0"]


def _listed(inputs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, inputs))
