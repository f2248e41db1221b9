"""A report as one page that needs no script and no network."""

import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ._sections import Section, printable
from ._types import Comparison

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 890, 16, 250
_LEAST_SHOWN = 1e-9  # a logarithmic axis has no zero


@dataclass
class _Point:
    result: Comparison
    x: float
    error_y: float
    tolerance_y: float


@dataclass
class _Plot:
    points: list[_Point]
    ticks: dict[str, float]
    half_step: float
    first_failure: _Point | None


def page(subject: str, sections: list[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        subject=subject, sections=sections, plot=_plot, frame=(_LEFT, _RIGHT, _TOP, _BOTTOM)
    )


def _plot(results: list[Comparison]) -> _Plot:
    numbers = [number for r in results for number in (r.error, r.tolerance) if number]
    exponents = [math.log10(max(number, _LEAST_SHOWN)) for number in numbers] or [0.0]
    low, high = math.floor(min(exponents) - 0.2), math.ceil(max(exponents) + 0.2)

    def height(number: float | None) -> float:
        exponent = high if number is None else max(math.log10(max(number, _LEAST_SHOWN)), low)
        return round(_BOTTOM - (exponent - low) / (high - low) * (_BOTTOM - _TOP), 1)

    step = (_RIGHT - _LEFT) / len(results)
    points = [
        _Point(r, round(_LEFT + (index + 0.5) * step, 1), height(r.error), height(r.tolerance))
        for index, r in enumerate(results)
    ]
    ticks = {
        f"1e{e}": height(10.0**e) for e in range(max(low, -9), high + 1, 1 + (high - low) // 12)
    }
    return _Plot(points, ticks, step / 2, next((p for p in points if not p.result.passed), None))
