"""What a trace assumed of the sizes. An ONNX file has lost that, so parity makes it conditions."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainops.runtime._torch_private import size_guards

from ..load._inputs import Tensors, call_arguments
from ..load._torch_model import plain_attention
from ..report import Condition
from ._axes import Axes
from ._captured import is_models_code, place_text, quiet

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def examples_of(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    names = program.graph_signature.user_inputs
    return [n.meta["val"] for n in program.graph.nodes if n.op == "placeholder" and n.name in names]


def assumptions_of(
    program: torch.export.ExportedProgram, labels: dict[str, str], is_given: bool
) -> list[Condition]:
    """`labels` name the tracer's symbols. The ranges count only if the program `is_given`."""
    tensors = [x for x in examples_of(program) if isinstance(x, torch.Tensor)]
    found: dict[str, Condition] = {}
    for rule, file, line in size_guards(tensors[0]) if tensors else ():
        if (symbols := set(re.findall(r"\b[su]\d+\b", rule))) and symbols <= labels.keys():
            rule = re.sub(r"\bs\d+\b", lambda symbol: labels[symbol[0]], rule)
            rule = re.sub(r"\b(math\.|torch\.sym_)", "", rule)
            place = place_text(file, line, whole=False) if is_models_code(file) else ""
            found.setdefault(rule, Condition(rule, place))
    for symbol, span in program.range_constraints.items() if is_given else ():
        if label := labels.get(str(symbol)):
            rules = [f"{label} >= {span.lower}"] * bool(span.lower > 2)
            rules += [f"{label} <= {span.upper}"] * bool(span.upper < 2**31)
            for rule in rules:
                found.setdefault(rule, Condition(rule, "the program's range"))
    return sorted(found.values(), key=lambda condition: not condition.place)


def decisions_on_sizes(
    module: nn.Module, inputs: Tensors, axes: Axes, place: str
) -> tuple[list[Condition], bool]:
    """What TorchScript's tracer does not tell, from a run on symbolic sizes.

    Also whether that is all: the run ends where Python needs a value, and may fix an axis,
    for which `place` is blamed.
    """
    ends: list[bool] = []

    class OnSymbols(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
            args, kwargs = call_arguments(self.model, dict(zip(inputs, tensors, strict=True)))
            with suppress(Exception), _AsTraced():  # what it decided until then still counts
                self.model(*args, **kwargs)
                ends.append(True)
            return tensors[0].clone()

    tensors, shapes = tuple(x.clone() for x in inputs.values()), torch.export.ShapesCollection()
    for name, x in zip(inputs, tensors, strict=True):
        shapes[x] = dict.fromkeys(axes[name], torch.export.Dim.AUTO)
    try:
        with quiet(), torch.no_grad(), plain_attention():
            program = torch.export.export(
                OnSymbols(), (tensors,), dynamic_shapes=shapes, strict=False
            )
    except Exception:
        return [], False
    symbols = {
        label: str(x.shape[axis])
        for name, x in zip(inputs, examples_of(program), strict=True)
        for axis, label in axes[name].items()
    }
    fixed = [Condition(f"{label} == {n}", place) for label, n in symbols.items() if n.isdigit()]
    found = assumptions_of(program, {s: label for label, s in symbols.items()}, is_given=False)
    return found + fixed, bool(ends) and not fixed


class OneStep(TorchFunctionMode):
    """On shapes alone, recurrent layers loop in Python. Here one step stands in for all."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RECURRENT and args[0].ndim == 3:
            axis, x = 1 if args[-1] else 0, args[0]  # the last argument is batch_first
            output, *state = func(x.narrow(axis, 0, 1), *args[1:])
            return output.new_empty(*x.shape[:2], output.shape[2]), *state
        return func(*args, **(kwargs or {}))


class _AsTraced(OneStep):
    """torch.export keeps Python's min and max of two sizes open. The tracer picks one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sym_min, torch.sym_max):
            return args[bool(args[0] > args[1]) == (func is torch.sym_min)]
        return super().__torch_function__(func, types, args, kwargs)
