"""Lists the calls of a forward that is sure to make the same ones every time.

Unlike a trace, the list is run, so nothing may be missing from it. The forward's bytecode must
consist of reads, calls, arithmetic and jumps. It then runs on stand-ins, which note each thing that
it reads and refuse all else: no branch can depend on a tensor, and no effect can be lost.
"""

import dis
import functools
import inspect
import operator
from collections.abc import Callable, Collection
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from torch import nn

from ...runtime import _torch_private as private
from ._facts import Facts

# By how their names begin. A new Python's other instructions only keep a forward from being listed.
_INSTRUCTIONS = (
    *("RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "SWAP", "RETURN_VALUE"),
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR"),
    *("LOAD_METHOD", "PUSH_NULL", "PRECALL", "KW_NAMES", "CALL"),
    *("BINARY_OP", "COMPARE_OP", "UNARY_NOT", "TO_BOOL", "POP_JUMP", "JUMP_FORWARD", "JUMP_IF"),
)
_STANDARD = "__call__", "__getattr__", "__getattribute__"
_TRUSTED = "torch.nn.", "torch._C.", "torchvision.ops.stochastic_depth.", "trainops."


class NotStraight(Exception):
    pass


class Watched(Exception):
    """Its argument is a module whose hooks or replaced forward expect the calls of the model."""


def _refuse(*_: Any) -> NoReturn:
    raise NotStraight


class _Opaque:
    __slots__ = ()
    __bool__ = __eq__ = __ne__ = __repr__ = _refuse
    __hash__ = object.__hash__


class Value(_Opaque):
    """The input, a parameter, or the result of a step."""

    __slots__ = ("_listing",)

    def __init__(self, listing: "Listing") -> None:
        self._listing = listing

    def mean(self, *options: Any, **named: Any) -> "Value":
        return self._listing.note(mean_of, self, *options, **named)


def mean_of(x: Any, /, *options: Any, **named: Any) -> Any:
    return x.mean(*options, **named)


def _operator(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def note(own: Value, other: Any) -> Value:
        return own._listing.note(function, *((other, own) if is_reflected else (own, other)))

    return note


for _name in "add", "sub", "mul":
    setattr(Value, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(Value, f"__r{_name}__", _operator(getattr(operator, _name), is_reflected=True))
    setattr(Value, f"__i{_name}__", _operator(getattr(operator, f"i{_name}")))


def _stand_in(call: Callable[..., Any] = _refuse, read: Callable[[str], Any] = _refuse) -> Any:
    members = {"__call__": staticmethod(call), "__getattribute__": staticmethod(read)}
    return type("StandIn", (_Opaque,), members)()


class Step(NamedTuple):
    function: Callable[..., Any]  # or a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]  # constants
    result: Value


class Listing:
    """The steps of `module`, with those of its straight children in place of their calls.

    `whole` modules stay calls. Hooks that are methods of `ours` do not count as watching.
    """

    def __init__(self, whole: Collection[nn.Module], ours: type) -> None:
        self._whole, self._ours = whole, ours
        self.facts, self.input = Facts(), Value(self)
        self.steps: list[Step] = []
        self.parameters: dict[Value, nn.Parameter] = {}
        self.has_other_code = False  # than torch's and ours

    def of(self, module: nn.Module) -> Value:
        """The output. Raises Watched, or NotStraight for as long as the facts hold."""
        self._know(module)
        return self._enter(module, self.input)

    def note(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        options = [arg for arg in args if type(arg) is not Value]
        if not _is_constant((*options, *kwargs.values())):
            raise NotStraight
        self.steps.append(Step(function, args, kwargs, Value(self)))
        return self.steps[-1].result

    def _know(self, module: nn.Module) -> None:
        if private.is_watched(module, self._ours):
            raise Watched(module)
        self.facts.module(module)

    def _enter(self, module: nn.Module, x: Value) -> Value:
        kind = module.__class__
        if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _STANDARD):
            raise NotStraight
        if kind.forward is nn.Sequential.forward and kind.__iter__ is nn.Sequential.__iter__:  # type: ignore[attr-defined]
            for child in private.children(module).values():
                x = self._call(child, x)
            return x
        output = self._run(module, kind.forward, x)
        return output if type(output) is Value else _refuse()

    def _run(self, module: nn.Module, method: Any, *args: Any) -> Any:
        code = self.facts.attribute(method, "__code__")
        if type(method) is not FunctionType or (names := _globals_of(code)) is None:
            raise NotStraight
        found = {name: self._wrap(self.facts.entry(method.__globals__, name)) for name in names}
        try:
            own = _stand_in(read=functools.partial(self._read, module))
            return FunctionType(code, found)(own, *args)
        except (TypeError, AttributeError, ArithmeticError, NameError) as error:
            raise NotStraight from error

    def _call(self, module: Any, *args: Any, **kwargs: Any) -> Value:
        if not isinstance(module, nn.Module):
            raise NotStraight
        outer, steps = self.facts, len(self.steps)
        self.facts = Facts()
        try:
            self._know(module)
            if module not in self._whole and not kwargs and [*map(type, args)] == [Value]:
                try:
                    return self._enter(module, args[0])
                except NotStraight:
                    del self.steps[steps:], self.facts.modules[1:]
            if not _is_trusted(type(module)) or private.children(module):
                self.has_other_code = True
                if module not in self._whole:  # it is called as usual, and may change itself
                    self.facts = Facts()
            return self.note(module, *args, **kwargs)
        finally:
            outer.add(self.facts)
            self.facts = outer

    def _read(self, module: nn.Module, name: str) -> Any:
        if hasattr(kind := module.__class__, name):
            self.facts.inherited(module, name)
            if name in vars(module) or type(inspect.getattr_static(kind, name)) is not FunctionType:
                raise NotStraight
            return _stand_in(call=functools.partial(self._run, module, getattr(kind, name)))
        if name in vars(module):
            return self._wrap(self.facts.attribute(module, name))
        if name in (parameters := private.own_parameters(module)):
            # A plan keeps it alive even if it is replaced, so it must be as small as a PReLU's.
            if type(value := parameters[name]) is not nn.Parameter or value.dim() > 1:
                raise NotStraight
            return self._wrap(self.facts.attribute(module, name))
        if name not in (children := private.children(module)):
            raise NotStraight
        return self._wrap(children[name])

    def _wrap(self, value: Any) -> Any:
        if _is_constant(value):
            return value
        if isinstance(value, nn.Module):
            return _stand_in(call=functools.partial(self._call, value))
        if isinstance(value, ModuleType):
            return _stand_in(read=lambda name: self._wrap(self.facts.attribute(value, name)))
        if type(value) is nn.Parameter:
            self.parameters[stand_in := Value(self)] = value
            return stand_in
        if type(value) not in (FunctionType, type(len)):
            raise NotStraight
        self.has_other_code |= not _is_trusted(value)
        return _stand_in(call=functools.partial(self.note, value))


@functools.cache
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """Those that the code reads, or None if it may do more than stand-ins would notice."""
    instructions = list(dis.get_instructions(code))
    if code.co_exceptiontable:
        return None
    for before, each in pairwise(instructions):
        # `is None` asks no stand-in, so it is left to attributes.
        is_blind = each.opname.endswith("NONE") and before.opname != "LOAD_ATTR"
        is_known = all(i.opname.startswith(_INSTRUCTIONS) for i in (before, each))
        if is_blind or not is_known:
            return None
    return tuple(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float, str)


def _is_trusted(code: Any) -> bool:
    return code.__module__ == "torch" or f"{code.__module__}.".startswith(_TRUSTED)
