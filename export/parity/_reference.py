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
from ..load._torch_model import Model, describe, inference_copy, run_model
from ._compare import error_of

_SIGNIFICANT_BITS = {"tf32": 11, "fp16": 11, "bf16": 8}
_BITS_BESIDE_FP32 = 22  # stands in for fp32 where the reference itself is fp32

Observer = Callable[[str, int, torch.Tensor], None]  # module, number of its call, result


class Reference:
    def __init__(self, model: Model, precision: str, example: Tensors) -> None:
        check_memory(model, example)
        self.notes: list[str] = []
        self._is_program = isinstance(model, torch.export.ExportedProgram)
        self.dtype, self.module = torch.float32, inference_copy(model)
        self._bits = _SIGNIFICANT_BITS.get(precision)
        with explained(f"The model fails on the input {describe(example)}"):
            run_model(self.module, example)
        try:
            exact = inference_copy(model, torch.float64)
            run_model(exact, _as(example, torch.float64))
            self.dtype, self.module = torch.float64, exact
        except (RuntimeError, TypeError, AssertionError) as error:
            self.notes.append(f"The reference is float32. In float64 it fails: {summary(error)}")
            self._bits = self._bits or _BITS_BESIDE_FP32
        self._rough = inference_copy(model)
        if self._bits:
            for weight in self._rough.parameters():
                weight.data = _rounded(weight.data, self._bits)

    def outputs(self, inputs: Tensors) -> dict[str, np.ndarray]:
        with explained(f"The model fails on the input {describe(inputs)}"):
            return _arrays(run_model(self.module, _as(inputs, self.dtype)))

    def runs(self, inputs: Tensors) -> bool:
        try:
            run_model(self._rough, inputs)
        except Exception:
            return False
        return True

    def rough_outputs(self, inputs: Tensors) -> dict[str, np.ndarray]:
        """What PyTorch computes at the artifact's precision."""
        with self._rounding():
            return _arrays(run_model(self._rough, inputs))

    def layers(
        self, inputs: Tensors, marks: Sequence[Mark]
    ) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        """By marked value: the reference, and PyTorch's own error against it."""
        values = {(mark.module, mark.call): mark.value for mark in marks}
        modules = {mark.module for mark in marks}
        expected: dict[str, np.ndarray] = {}
        own_errors: dict[str, float] = {}

        def keep(module: str, call: int, result: torch.Tensor) -> None:
            if (module, call) in values:  # fp32 halves the memory, far below any tolerance
                expected[values[module, call]] = result.to(torch.float32, copy=True).numpy()

        def measure(module: str, call: int, result: torch.Tensor) -> None:
            if (value := values.get((module, call))) in expected:
                own_errors[value] = error_of(result.numpy(), expected[value])

        calls = self._observe(self.module, _as(inputs, self.dtype), modules, keep)
        with self._rounding():
            self._observe(self._rough, inputs, modules, measure)
        # Tracing drops unused calls, which would shift the numbers of the others.
        sure = [mark.value for mark in marks if calls[mark.module] == mark.calls]
        sure = [value for value in sure if np.isfinite(own_errors.get(value, np.inf))]
        return {value: expected[value] for value in sure}, own_errors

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

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if getattr(op, "is_view", False):
            return result
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and first.dtype == torch.float32:
            first.copy_(_rounded(first, self.bits))
        return result


def _rounded(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    dropped = 1 << (24 - bits)
    return ((tensor.view(torch.int32) + dropped // 2) & -dropped).view(torch.float32)


def _as(inputs: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _arrays(outputs: Tensors) -> dict[str, np.ndarray]:
    return {
        name: (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True).copy()
        for name, x in outputs.items()
    }
