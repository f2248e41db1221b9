"""The user's model in float64, and the error that PyTorch itself makes at a lower precision."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from trainops.runtime._torch_private import TorchDispatchMode

from ..capture._layers import module_outputs
from ..core._errors import explained, summary
from ..graph._marks import Mark
from ..load._inputs import Tensors
from ..load._memory import check_memory
from ..load._torch_model import Model, describe, inference_copy, run_model, runs
from ._controls import other_weight
from ._paths import other_paths
from ._yardstick import Yardstick

_SIGNIFICANT_BITS = {"tf32": 11, "fp16": 11, "bf16": 8}
_BITS_BESIDE_FP32 = 22  # stands in for fp32 where the reference itself is fp32
_SHAKEN_BITS = 2  # coarser, so that what rounding can tip over, some look does tip
# Runtimes get these right to a fixed number of places, which reorders small scores that nearly tie.
_APPROXIMATED = ("aten::sigmoid", "aten::tanh")

Observer = Callable[[str, int, torch.Tensor], None]  # module, number of its call, result


class Reference:
    shakes_each_step = True

    def __init__(self, model: Model, precision: str, example: Tensors, exact: bool = True) -> None:
        """Without `exact` it is float32, which is ample beside 8 bits."""
        check_memory(model, example)
        self.notes: list[str] = []
        self._model = model
        self._last: tuple[Tensors | None, dict[str, np.ndarray]] = None, {}
        self._is_program = isinstance(model, torch.export.ExportedProgram)
        self.dtype, self.module = torch.float32, inference_copy(model)
        self._bits = _SIGNIFICANT_BITS.get(precision)
        with explained(f"The model fails on the input {describe(example)}"):
            run_model(self.module, example)
        try:
            if exact:
                wide = inference_copy(model, torch.float64)
                run_model(wide, _as(example, torch.float64))
                self.dtype, self.module = torch.float64, wide
        except (RuntimeError, TypeError, AssertionError) as error:
            self.notes.append(f"The reference is float32. In float64 it fails: {summary(error)}")
            self._bits = self._bits or _BITS_BESIDE_FP32
        self._rough = inference_copy(model)
        if self._bits:
            for weight in self._rough.parameters():
                weight.data = _rounded(weight.data, self._bits)

    def results(self, inputs: Tensors) -> dict[str, np.ndarray]:
        if self._last[0] is not inputs:  # an fp16 file is run twice on each batch
            with explained(f"The model fails on the input {describe(inputs)}"):
                self._last = inputs, _arrays(run_model(self.module, _as(inputs, self.dtype)))
        return self._last[1]

    def other_results(self, inputs: Tensors) -> dict[str, np.ndarray] | None:
        module, random = inference_copy(self._model), np.random.default_rng(0)
        weights = [weight for weight in module.parameters() if weight.is_floating_point()]
        for weight in [weight for weight in weights if weight.ndim > 1] or weights:
            weight.data = torch.from_numpy(other_weight(weight.numpy(force=True), random))
        try:
            return _arrays(run_model(module, inputs)) if weights else None
        except Exception:  # which no check would miss
            return {}

    def runs(self, inputs: Tensors) -> bool:
        return runs(self._rough, inputs)

    def rough_results(self, inputs: Tensors, look: int) -> dict[str, np.ndarray]:
        """What PyTorch computes at the artifact's precision. Later looks round at random."""
        bits = (self._bits or 24) - _SHAKEN_BITS
        with _Rounding(bits, torch.Generator().manual_seed(look)) if look else self._rounding():
            return _arrays(run_model(self._rough, inputs))

    def other_paths(self, inputs_at: Callable[[int], Tensors], sizes: list[int]) -> list[int]:
        if self._is_program:  # which has one path
            return []
        return other_paths(inference_copy(self._model).to("meta"), inputs_at, sizes)

    def layers(self, inputs: Tensors, marks: Sequence[Mark]) -> dict[str, np.ndarray]:
        """What each marked value should hold."""
        expected: dict[str, np.ndarray] = {}

        def keep(mark: Mark, result: torch.Tensor) -> None:
            # fp32 halves the memory, far below any tolerance
            expected[mark.value] = mark.applied_to(result.to(torch.float32, copy=True).numpy())

        calls = self._observe_marks(self.module, _as(inputs, self.dtype), marks, keep)
        # Tracing drops unused calls, which would shift the numbers of the others.
        sure = [mark.value for mark in marks if calls[mark.module] == mark.calls]
        return {value: expected[value] for value in sure if value in expected}

    def own_errors(
        self, inputs: Tensors, marks: Sequence[Mark], expected: dict[str, np.ndarray]
    ) -> tuple[dict[str, Yardstick], dict[str, float]]:
        """By marked value: a yardstick that knows PyTorch's own error, and the largest of that."""
        yardsticks, largest = {}, {}

        def measure(mark: Mark, result: torch.Tensor) -> None:
            if (wanted := expected.get(mark.value)) is not None:
                channels = [-1] if wanted.ndim == 3 else []  # a transformer's come last
                yardsticks[mark.value] = Yardstick(wanted, fine=False, axes=[1, *channels])
                largest[mark.value] = yardsticks[mark.value].add_noise(
                    mark.applied_to(result.numpy())
                )
                yardsticks[mark.value].level_noise()

        with self._rounding():
            self._observe_marks(self._rough, inputs, marks, measure)
        return yardsticks, largest

    def _observe_marks(
        self,
        model: nn.Module,
        inputs: Tensors,
        marks: Sequence[Mark],
        observer: Callable[[Mark, torch.Tensor], None],
    ) -> Counter[str]:
        by_call = {(mark.module, mark.call): mark for mark in marks}

        def observe(module: str, call: int, result: torch.Tensor) -> None:
            if mark := by_call.get((module, call)):
                observer(mark, result)

        return self._observe(model, inputs, {mark.module for mark in marks}, observe)

    def each_layer(self, inputs: Tensors, observer: Observer) -> Counter[str]:
        modules = {name for name, _ in self.module.named_modules() if name}
        return self._observe(self.module, _as(inputs, self.dtype), modules, observer)

    def _rounding(self) -> Any:
        return _Rounding(self._bits) if self._bits else nullcontext()

    def _observe(
        self, model: nn.Module, inputs: Tensors, modules: set[str], observer: Observer
    ) -> Counter[str]:
        calls: Counter[str] = Counter()

        def hook(name: str, module: Any, args: Any, result: Any) -> None:
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                observer(name, calls[name], result)
            calls[name] += 1

        if self._is_program:
            assert isinstance(model, fx.GraphModule)
            return _ProgramObserver(model, observer).observe(inputs)
        with ExitStack() as hooks:
            for name, module in model.named_modules(remove_duplicate=False):
                if name in modules:
                    hooks.enter_context(module.register_forward_hook(partial(hook, name)))
            run_model(model, inputs)
        return calls


class _ProgramObserver(fx.Interpreter):
    """A captured program has no modules left to hook, but its nodes remember them."""

    def __init__(self, program: fx.GraphModule, observer: Observer) -> None:
        super().__init__(program)
        self.marks = {mark.value: mark for mark in module_outputs(program.graph)}
        self.observer = observer

    def observe(self, inputs: Tensors) -> Counter[str]:
        with torch.no_grad():
            self.run(*(x.clone() for x in inputs.values()), enable_io_processing=False)
        return Counter({mark.module: mark.calls for mark in self.marks.values()})

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if mark := self.marks.get(n.name):
            self.observer(mark.module, mark.call, result)
        return result


class _Rounding(TorchDispatchMode):
    """Computes each operator in fp32 and rounds its result, as a GPU does at 16 bits.

    Unlike `.half()`, this is quick on any CPU, and an overflow cannot pass for rounding error.
    """

    supports_higher_order_operators = True  # torch.cond counts as one operator

    def __init__(self, bits: int, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.bits, self.generator = bits, generator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if getattr(op, "is_view", False):
            return result
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and first.dtype == torch.float32:
            if self.generator is not None and op.name().rstrip("_") in _APPROXIMATED:
                first += (torch.rand(first.shape, generator=self.generator) - 0.5) * 2**-21
                first.clamp_(-1 if "tanh" in op.name() else 0, 1)
            first.copy_(_rounded(first, self.bits, self.generator))
        return result


def _rounded(
    tensor: torch.Tensor, bits: int, generator: torch.Generator | None = None
) -> torch.Tensor:
    """To the nearest, or with a generator up or down at random. Exact values stay."""
    if tensor.dtype != torch.float32:
        return tensor
    dropped = 1 << (24 - bits)
    push: torch.Tensor | int = dropped // 2
    if generator is not None:
        push = torch.randint(dropped, tensor.shape, generator=generator, dtype=torch.int32)
    return ((tensor.view(torch.int32) + push) & -dropped).view(torch.float32)


def _as(inputs: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _arrays(outputs: Tensors) -> dict[str, np.ndarray]:
    return {
        name: (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True).copy()
        for name, x in outputs.items()
    }
