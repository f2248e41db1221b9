"""Chooses the sizes at which each dynamic axis is tried, beside those of the data.

A batch is run at 1 and at another size. Each other axis is run at twice its size, and at the next
size that the model takes. The model also runs on shapes alone, up to a batch of 1,024 and 16 times
each other axis, to find branches such as `batch > 16`. The file is run there too, if that fits.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from ..core._errors import ExportError
from ..graph._terms import axis_sizes, broken, read_terms
from ..load._inputs import Tensors, as_feeds, resized
from ..load._samples import Samples
from ..load._torch_model import Model, inference_copy
from ..report import Condition
from ..runtimes._backend import Backend
from ._outputs import Oracle
from ._paths import other_paths

MAX_VALUES = 2**24  # of an input that is only a probe
_STEPS = (1, 2, 3, 4, 8, 16, 32, 64)  # models with skip connections take multiples of their stride
_FIXED = re.compile(r"(\w+) == \d+")  # Python read the size, and may have made anything of it
_TRIES = 3
_FAR_RUN, _FAR_VALUES = 2**10, 2**19  # of an axis and an input, where a harmless branch is doubted
_FAR = 2**13


def far_branches(model: Model, samples: Samples, place: str) -> list[Condition]:
    """Where a tracer's assumptions are unknown: that no axis grows into other code."""
    inputs = {n: x.to("meta") for n, x in next(samples.split(2)[0].batches()).inputs.items()}
    module, found = inference_copy(model).to("meta"), []
    for label, size in axis_sizes(samples.specs, inputs).items():
        near, at = range(size, size + 4), partial(resized, inputs, samples.specs, label)
        others = other_paths(module, at, [*near, max(16 * size, _FAR)])
        found += [Condition(f"{label} < {other}", place) for other in others if other not in near]
    return found


def check_axes_stay_free(conditions: Sequence[Condition], samples: Samples) -> None:
    """An axis that its conditions leave one size is not dynamic."""
    sizes = axis_sizes(samples.specs, next(samples.split(2)[0].batches()).inputs)
    for label, size in sizes.items():
        own = [condition for condition in conditions if re.search(rf"\b{label}\b", condition.rule)]
        tried = [sizes | {label: n} for n in range(1, min(4 * size, 2**14) + 65)]
        tried += [{axis: 2 * n for axis, n in sizes.items()}]  # it may be tied to another
        if own and len({each[label] for each in tried if not broken(own, each)}) < 2:
            raise ExportError(
                f"The axis {label} cannot be dynamic: the graph is right only where "
                f"{' and '.join(map(str, own))}. Use --static-batch, or leave it out of --dynamic."
            )


def _far(inputs: Tensors, size: int, most: int) -> int:
    values = sum(x.numel() for x in inputs.values())
    return size * max(2, min(_FAR_VALUES // values, _FAR_RUN // size, most))


class Sizes:
    def __init__(self, runtime: Backend) -> None:
        self.runtime, self.specs = runtime, runtime.inputs
        self._stated = read_terms(runtime.graph).conditions
        self.conditions = list(self._stated)
        leading = next((spec.shape[0] for spec in self.specs if spec.shape), None)
        self.batch = leading if isinstance(leading, str) else ""
        self._wrong: list[Tensors] = []  # as the survey found

    def takes_batch(self, size: int) -> bool:
        return self._in_range(self.batch, size) and not broken(self.conditions, {self.batch: size})

    def rules_out(self, inputs: Tensors) -> list[Condition]:
        """A condition that the file only states, as those of 0.1 do, protects nobody."""
        found = broken(self.conditions, axis_sizes(self.specs, inputs))
        if found and all(condition in self._stated for condition in found):
            with suppress(ExportError):
                self.runtime.run(as_feeds(inputs))
                self.runtime.notes.append(
                    f"The file runs where {found[0]} is false. trainops fold makes it refuse that."
                )
                return []
        return found

    def probes(self, oracle: Oracle, inputs: Tensors, batches: set[int]) -> Iterator[Tensors]:
        """`batches` are the batch sizes that the data had."""
        yield from (
            x for x in self._wrong if not broken(self.conditions, axis_sizes(self.specs, x))
        )
        sizes = axis_sizes(self.specs, inputs)
        for condition in self._stated:
            for breach in list(self._breaches(condition, inputs, sizes, []))[:1]:
                if not self.rules_out(x := self._resized(inputs, *breach)) and oracle.runs(x):
                    yield x
        for label, size in sizes.items():
            at = partial(self._resized, inputs, label)
            shapes_at = partial(self._resized, {n: x.to("meta") for n, x in inputs.items()}, label)
            least = self.runtime.ranges.get(label, (1,))[0]
            if label == self.batch:
                wishes = [[3, 2, least, least + 1]] if len(batches) == 1 else []
                wishes, tried, others = [*wishes, [1]], set(batches), [1, 3, 1024]
            else:
                wishes = [[2 * size, size // 2], [size + step for step in _STEPS]]
                tried, others = {size}, [size + 1, size + 2, size + 3, 16 * size]
            wishes += [[other] for other in oracle.other_paths(shapes_at, [size, *others])]
            for wish in wishes:
                for other in (other for other in wish if other not in tried):
                    allowed = not broken(self.conditions, sizes | {label: other})
                    if allowed and self._fits(inputs, label, other) and oracle.runs(at(other)):
                        tried.add(other)
                        yield at(other)
                        break
            if len(tried) == 1 and (label != self.batch or len(self.runtime.ranges) == 0):
                self.runtime.notes.append(
                    f"The dynamic axis {label} was checked at size {size} only."
                )

    def survey(
        self,
        assumptions: Sequence[Condition],
        oracle: Oracle,
        inputs: Tensors,
        is_right: Callable[[Tensors], bool],
    ) -> None:
        """Breaks each of the tracer's assumptions. Those that the file needs become conditions."""
        sizes = axis_sizes(self.specs, inputs)

        @cache
        def verdict(*changes: tuple[str, int]) -> bool | None:
            changed = inputs
            for label, size in changes:
                changed = self._resized(changed, label, size)
            found = is_right(changed) if oracle.runs(changed) else None
            self._wrong += [changed] * (found is False)
            return found

        for assumption in sorted(assumptions, key=lambda a: bool(_FIXED.fullmatch(a.rule))):
            if broken([assumption], sizes):
                continue  # the data itself shows whether that matters
            fixed = _FIXED.fullmatch(assumption.rule)
            breaches = list(self._breaches(assumption, inputs, sizes, self.conditions))
            verdicts = (verdict(breach) for breach in breaches[:_TRIES])
            found = next((v for v in verdicts if v is not None), None)
            if found and assumption.place:  # a branch may be harmless at its border, or by luck
                largest = max(breaches, key=lambda breach: breach[1])
                further = [[breach] for breach in (*breaches[1:_TRIES], largest)]
                if fixed:
                    far = fixed[1], _far(inputs, sizes[fixed[1]], _FAR_RUN)
                    further += [] if broken(self.conditions, sizes | dict([far])) else [[far]]
                else:
                    further += self._with_other_axes(breaches[0], inputs, sizes)
                found = all(verdict(*changes) is not False for changes in further)
            untried = found is None and assumption.place and (breaches or not self.conditions)
            if (found is False and not fixed) or untried:
                self.conditions.append(assumption)

    def _with_other_axes(
        self, breach: tuple[str, int], inputs: Tensors, sizes: dict[str, int]
    ) -> Iterator[list[tuple[str, int]]]:
        """Of `height > 32 and width > 32`, the tracer saw only the part that was false."""
        changed = self._resized({n: x.to("meta") for n, x in inputs.items()}, *breach)
        for label in sorted(sizes.keys() - {breach[0]}):
            for size in _far(changed, sizes[label], 16), max(sizes[label] // 4, 2):
                if not broken(self.conditions, sizes | dict([breach, (label, size)])):
                    yield [breach, (label, size)]

    def _breaches(
        self, assumption: Condition, inputs: Tensors, sizes: dict[str, int], kept: list[Condition]
    ) -> Iterable[tuple[str, int]]:
        """Round sizes come first, as the model is likelier to take them."""
        named = [
            int(number) + d for number in re.findall(r"\d+", assumption.rule) for d in (-1, 0, 1)
        ]
        found = [
            (label, other)
            for label in sizes.keys() & set(re.findall(r"\w+", assumption.rule))
            for other in {*range(1, min(2 * sizes[label], 512) + 66), sizes[label] + 1, *named}
            if broken([assumption], changed := sizes | {label: other})
            if self._fits(inputs, label, other) and not broken(kept, changed)
        ]

        def rank(breach: tuple[str, int]) -> tuple[int, int, str]:
            label, size = breach
            return (
                -math.gcd(size, 1 if label == self.batch else 32),
                abs(size - sizes[label]),
                label,
            )

        return sorted(found, key=rank)

    def _resized(self, inputs: Tensors, label: str, size: int) -> Tensors:
        """Inputs whose first axes have no names share the batch, if they are as long."""
        sizes = axis_sizes(self.specs, inputs)
        unnamed = [f"{spec.name}_0" for spec in self.specs if spec.shape[:1] == [f"{spec.name}_0"]]
        if label in unnamed:
            for other in (other for other in unnamed if sizes[other] == sizes[label]):
                inputs = resized(inputs, self.specs, other, size)
        return resized(inputs, self.specs, label, size)

    def _in_range(self, label: str, size: int) -> bool:
        least, most = self.runtime.ranges.get(label, (1, size))
        return least <= size <= most

    def _fits(self, inputs: Tensors, label: str, size: int) -> bool:
        values = sum(x.numel() for x in inputs.values())
        growth = size / axis_sizes(self.specs, inputs)[label]
        return self._in_range(label, size) and (growth <= 2 or values * growth <= MAX_VALUES)
