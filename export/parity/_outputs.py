"""Compares outputs as the batches stream by, and keeps only the worst result of each."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ..core._errors import ExportError, listing
from ..graph._flow import after_selection
from ..graph._pipeline import DETECTIONS
from ..graph._terms import read_terms
from ..load._inputs import Tensors, as_feeds
from ..load._samples import Batch
from ..report import Comparison
from ..runtimes._backend import Arrays, Backend, CannotRunHere, largest_difference
from ._controls import MOST_GAIN, Gain, Variety, would_fail
from ._detections import Scale, compare_table, tables_in
from ._task import TaskFigures
from ._tolerance import MAX_TOLERANCE, margin_for, tolerance_for
from ._yardstick import Yardstick

LOOKS = 8  # at the reference's own error, before a difference counts as a fault
_CONTROLS = 4  # batches on which other weights are tried


class Oracle(Protocol):
    """What an artifact is held against."""

    @property
    def shakes_each_step(self) -> bool:
        """Whether `rough_results` tells the noise of each single value."""

    def results(self, inputs: Tensors) -> Arrays: ...

    def rough_results(self, inputs: Tensors, look: int) -> Arrays:
        """Look 0 is at the artifact's precision. Each later one is shaken in another way."""

    def other_results(self, inputs: Tensors) -> Arrays | None:
        """With other weights. None if it has no weights."""

    def runs(self, inputs: Tensors) -> bool: ...

    def other_paths(self, inputs_at: Callable[[int], Tensors], sizes: list[int]) -> list[int]:
        """Sizes at which it runs other code than at the first. The inputs are only shapes."""


@dataclass
class _Pooled:
    """Of one output, over the batches so far."""

    peak: float = 0.0
    noise: float = 0.0
    values: int = 0
    looked: bool = False
    has_rows: bool = False
    signal: float = 0.0  # sums of squares, for a quantised artifact
    lost: float = 0.0
    gain: Gain = field(default_factory=Gain)
    variety: Variety = field(default_factory=Variety)
    scale: Scale | None = None  # of a table's rows, which have no gain

    @property
    def size(self) -> Gain | Scale:
        return self.scale if self.scale and not self.gain.is_wrong else self.gain


class OutputJudge:
    def __init__(self, oracle: Oracle, runtime: Backend, tolerance: float | None) -> None:
        self.oracle, self.runtime, self.tolerance = oracle, runtime, tolerance
        self.precision = runtime.quantised or runtime.precision
        self.selected = after_selection(runtime.graph) if runtime.graph else set()
        pipeline = read_terms(runtime.graph).pipeline
        self.count = DETECTIONS[0] if pipeline and pipeline.nms else ""
        self.figures: dict[str, TaskFigures] = defaultdict(TaskFigures)
        self.notes: list[str] = []
        self.unmatched: list[str] = []  # the artifact's outputs that the model does not have
        self.failing_inputs: Tensors | None = None  # the worst on which the artifact ran
        self._failing = 1.0
        self._worst: dict[str, Comparison] = {}
        self._pooled: dict[str, _Pooled] = defaultdict(_Pooled)
        self.catches_other_weights, self._controls = False, 0

    def add(self, batch: Batch, controlled: bool = False) -> bool:
        """Whether the artifact is right on this batch. `controlled` asks if it could be wrong."""
        expected = self.oracle.results(batch.inputs)
        actual, sources = self._run(batch.inputs, list(expected))
        others = functools.cache(functools.partial(self.oracle.rough_results, batch.inputs))
        picked = [name for name in actual if sources[name] in self.selected]
        size = len(np.atleast_1d(next(iter(batch.inputs.values()))))
        results = {}
        count = self.count if np.shape(actual.get(self.count, 0)) == (size,) else ""
        tables = [(list(DETECTIONS[1:]), 1)] if count else tables_in(expected, picked, size)
        for names, axis in tables:
            table = names, axis, actual, expected, others, LOOKS, self.precision, self.tolerance
            if found := compare_table(*table, count):
                results.update({result.name: result for result in found[0]})
                is_sharp = found[0][0].tolerance <= MOST_GAIN and not found[1]
                for name in (
                    n for n in names if expected[n].dtype.kind == "f" and expected[n].any()
                ):
                    scale = self._pooled[name].scale = self._pooled[name].scale or Scale()
                    scale.is_sharp |= is_sharp
                    if not scale.is_sharp:
                        scale.add(name, names, axis, actual, expected, count)
                if found[1] and found[0][0].passed:
                    self.notes.append(
                        f"Some rows of {', '.join(names)} have no partner, as in the model itself "
                        "when it is rounded in another way."
                    )
        for name, wanted in expected.items():
            self._pooled[name].has_rows |= bool(expected[count].any() if count else wanted.size)
            if name not in results:
                results[name] = self._compare(name, actual.get(name), wanted, others)
                if name in actual and wanted.ndim and len(wanted) == size:
                    own = slice(batch.samples)
                    self.figures[name].add(
                        np.atleast_1d(actual[name])[own], wanted[own], batch.labels
                    )
            if name not in self._worst or _excess(results[name]) > _excess(self._worst[name]):
                self._worst[name] = results[name]
            self._pooled[name].variety.add(wanted, size, results[name].tolerance)
        excess = max(map(_excess, results.values()), default=0)
        if actual and excess > self._failing:
            self.failing_inputs, self._failing = batch.inputs, excess
        if controlled and excess <= 1:
            self._try_other_weights(batch.inputs, expected, others, results)
        return excess <= 1

    @property
    def has_failed(self) -> bool:
        wrong_gain = any(pooled.size.is_wrong for pooled in self._pooled.values())
        return wrong_gain or not all(result.passed for result in self._worst.values())

    def doubt(self, layers_are_checked: bool = False) -> str:
        """Why these inputs could not have shown a wrong artifact, if they could not."""
        pooled = self._pooled
        if self.count and not pooled[self.count].has_rows:
            return "the model found nothing in any picture"
        if empty := [name for name in pooled if not pooled[name].has_rows]:
            return f"{listing(empty)} stayed empty"
        if blunt := [n for n, p in pooled.items() if not (p.size.is_right and p.gain.is_right)]:
            return (
                f"rounding to {self.precision} would hide it if {listing(blunt)} were a tenth off"
            )
        if layers_are_checked or self.catches_other_weights:
            return ""
        if not any(found.variety.is_varied for found in pooled.values()):
            return f"{listing(list(pooled)) or 'the output'} stayed the same on every input"
        return "a model with other weights would have passed too"

    def _try_other_weights(
        self,
        inputs: Tensors,
        expected: Arrays,
        others: Callable[[int], Arrays],
        results: dict[str, Comparison],
    ) -> None:
        varied = [name for name in expected if self._pooled[name].variety.is_varied]
        if varied and not self.catches_other_weights and self._controls < _CONTROLS:
            self._controls += 1
            other = self.oracle.other_results(inputs)
            self.catches_other_weights = other is None or any(
                name not in other
                or would_fail(
                    other[name],
                    expected[name],
                    others(0)[name],
                    results[name].tolerance,
                    self.precision,
                )
                for name in varied
            )

    def results(self) -> list[Comparison]:
        for name, result in self._worst.items():
            pooled = self._pooled[name]
            if result.passed and pooled.lost > MAX_TOLERANCE**2 * pooled.signal > 0:
                share = math.sqrt(pooled.lost / pooled.signal)
                result.error, result.problem = None, f"rounding moves it by {share:.0%}"
                self.notes.append(
                    "The accuracy has collapsed. --max-drop finds the layers at fault."
                )
            elif result.passed and pooled.gain.is_wrong:
                result.error, result.problem = None, f"{1 + pooled.gain.value:.2f} times its size"
            elif result.passed and pooled.size.is_wrong:
                result.error, result.problem = None, "its rows fit better a tenth larger or smaller"
        figures = self.figures
        return [
            replace(r, top1_agreement=figures[n].agreement, worst_cosine=figures[n].worst_cosine)
            for n, r in self._worst.items()
        ]

    def _compare(
        self,
        name: str,
        actual: np.ndarray | None,
        expected: np.ndarray,
        others: Callable[[int], Arrays],
    ) -> Comparison:
        pooled = self._pooled[name]
        if problem := _problem(actual, expected):
            return Comparison(name, None, self._limit(pooled), problem)
        assert actual is not None
        pooled.values += expected.size
        if expected.dtype.kind in "iub":
            return self._compare_integers(name, actual, expected, others)
        fine = self.oracle.shakes_each_step and self.tolerance is None
        yardstick = Yardstick(expected.astype(np.float64), fine)
        differences = yardstick.differences(actual)
        pooled.peak = max(pooled.peak, yardstick.peak)

        clips = bool(self.runtime.quantised) and self.tolerance is None
        if clips:
            finite = np.isfinite(expected)
            pooled.signal += float(np.square(expected[finite], dtype=np.float64).sum())
            pooled.lost += float(
                np.square(actual[finite] - expected[finite], dtype=np.float64).sum()
            )

        def result() -> Comparison:
            limit = self._limit(pooled)
            error = yardstick.error(
                differences, pooled.peak, limit, margin_for(self.precision), clips
            )
            return Comparison(name, error, limit)

        for look in range(LOOKS if fine else 1):
            if pooled.looked and result().passed:
                break
            noise = yardstick.add_noise(others(look)[name])
            # One clipped sample must not widen the tolerance for all that follow.
            if look == 0 and noise < math.inf and not (clips and pooled.looked):
                pooled.noise = max(pooled.noise, noise)
            pooled.looked = True
        # Clipping shrinks an output, and that is rounding's doing. It takes two runs to know.
        if abs(pooled.gain.add(actual, expected)) > MOST_GAIN / 2 and self.runtime.quantised:
            pooled.gain.excuse(others(0)[name], expected)
        return result()

    def _compare_integers(
        self, name: str, actual: np.ndarray, expected: np.ndarray, others: Callable[[int], Arrays]
    ) -> Comparison:
        """The error is the share of values that differ."""
        share, own = float(np.mean(actual != expected)) if expected.size else 0.0, 0.0

        def limit() -> float:
            derived = tolerance_for(own, self.precision, expected.size)
            return derived if self.tolerance is None else self.tolerance

        for look in range(LOOKS):
            if share > limit() and others(look)[name].shape == expected.shape:
                own = max(own, float(np.mean(others(look)[name] != expected)))
        return Comparison(name, share, limit())

    def _limit(self, pooled: _Pooled) -> float:
        derived = tolerance_for(pooled.noise / (pooled.peak or 1), self.precision, pooled.values)
        return derived if self.tolerance is None else self.tolerance

    def _run(self, inputs: Tensors, names: list[str]) -> tuple[Arrays, dict[str, str]]:
        """The artifact's outputs under the model's names: by name if it can be, else in order."""
        try:
            results = self.runtime.run(as_feeds(inputs))
        except CannotRunHere:
            raise
        except ExportError as error:  # the model takes this batch, so the artifact is at fault
            self.notes.append(str(error))
            return {}, {}
        sources = {name: name for name in names if name in results}
        spare = [name for name in self.runtime.outputs if name not in sources]
        sources.update(zip([name for name in names if name not in sources], spare, strict=False))
        self.unmatched = [name for name in self.runtime.outputs if name not in sources.values()]
        return {name: np.asarray(results[source]) for name, source in sources.items()}, sources


def _excess(result: Comparison) -> float:
    """Above 1, it fails."""
    return math.inf if result.error is None else result.error / max(result.tolerance, 1e-30)


def _problem(actual: np.ndarray | None, reference: np.ndarray) -> str:
    if actual is None:
        return "missing"
    if actual.shape != reference.shape:
        return f"shape {list(actual.shape)}, expected {list(reference.shape)}"
    if (actual.dtype.kind in "iub") != (reference.dtype.kind in "iub"):
        return f"type {actual.dtype}, expected {reference.dtype}"
    if np.isnan(reference).any():
        return "the reference itself holds NaN"
    if math.isinf(largest_difference(actual, reference)):
        return "holds NaN" if np.isnan(actual).any() else "infinite values differ"
    return ""
