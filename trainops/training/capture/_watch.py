"""Finds every Python value that a step can read, since a graph holds only while they stay.

From the step, it follows closures, the globals and attributes that the user's code names, and
everything in containers, modules and other libraries' objects.
"""

import io
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from operator import setitem
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...runtime import _torch_private as private
from ...runtime._groups import HasGroup
from ._code import UserCode, mentions, obstacle
from ._interludes import Uncaptured, eager_methods
from ._snapshot import Snapshot, is_plain, token

MOST_ITEMS = 10_000  # of a container or an array; beyond, only its length is watched
MOST_DEPTH = 12  # not counting modules inside modules
_ABSENT = "<absent>"
_DDP_SETTINGS = ("training", "require_backward_grad_sync", "require_forward_param_sync")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CLOCKS = [
    getattr(time, name + unit)
    for name in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
]
_MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")

Setter = Callable[[Any], None]


class Unwatched:
    """Our own bookkeeping, which changes with every call."""


class Watch:
    """`values` names what was found, and `state` is equal for watches that found the same."""

    def __init__(self, roots: Mapping[str, Any], user_code: UserCode) -> None:
        self.values: dict[str, Any] = {}
        self.setters: dict[str, Setter] = {}  # of the plain values
        self.lines: dict[str, str] = {}
        self.obstacle = ""
        self.ddps: list[DistributedDataParallel] = []
        self.groups: list[ProcessGroup] = []
        self.eager_objects: list[Any] = []  # optimisers, schedulers and scalers
        self.clocks: list[tuple[Any, Setter]] = []  # named, perhaps in a branch that never runs
        self.attributes: dict[str, str] = {}  # that the user's code names, with a line
        self._methods = {"__call__", "forward", "__enter__", "__exit__", "__getattr__"}
        self._user_code, self._snapshot = user_code, Snapshot()
        self.leaves = self._snapshot.leaves
        self.holds = self._snapshot.holds
        self._seen: dict[int, tuple[str, Any]] = {}
        self._by_name: list[tuple[str, Any, Any, int, set[str]]] = []

        for name, root in roots.items():
            self._visit(name, root, 0)
        # Methods that are found name further attributes, also of objects found before.
        known = None
        while known != (known := (len(self.values), len(self.attributes), len(self._methods))):
            for entry in self._by_name:
                self._visit_named(*entry)
        self._snapshot.take()
        self.state = frozenset(self.values.items())

    def knows(self, value: object) -> bool:
        return id(value) in self._seen

    def line_of(self, name: str) -> str:
        """Where the user's code names the last part of `name` that it knows."""
        parts = name.replace("[", ".").split(".")
        lines = [self.attributes.get(part) for part in parts[:0:-1]]
        return next(filter(None, [*lines, self.lines.get(parts[0])]), "")

    def _visit(self, name: str, value: Any, depth: int, setter: Setter | None = None) -> None:
        while name in self.values:  # two functions may each have their own "count"
            name += "'"
        if is_plain(value):
            self.values[name] = token(value)
            if setter:
                self.setters[name] = setter
        elif setter and any(value is clock for clock in _CLOCKS):
            self.values[name] = token(value)
            self.clocks.append((value, setter))
        elif id(value) in self._seen:
            self.values[name] = self._seen[id(value)][0]
        else:
            self._seen[id(value)] = name, value
            self.values[name] = type(value)
            if depth > MOST_DEPTH or not self._look_inside(name, value, depth + 1):
                self.values[name] = token(value)

    def _look_inside(self, name: str, value: Any, depth: int) -> bool:
        """False if only the object's identity can be watched."""
        if isinstance(value, Unwatched | Uncaptured):
            return False
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
        elif isinstance(value, nn.Module):
            self._visit_module(name, value, depth)
        elif isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._visit_items(name, value, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(name, value, depth)
        elif isinstance(value, MethodType):
            if value.__name__ in eager_methods(value.__self__):
                fix = f"Write the call out, as in `owner.{value.__name__}()`."
                self._refuse(f"{name} was bound before the step", name, fix)
            self._visit(f"{name}.__self__", value.__self__, depth)
            self._visit(f"{name}.__func__", value.__func__, depth)
        elif isinstance(value, partial):
            self._visit(f"{name}.parts", (value.func, value.args, value.keywords), depth)
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(f"{name}.function", getattr(value, "fget", None) or value.__func__, depth)  # type: ignore[union-attr]
        elif isinstance(value, np.ndarray) and value.size <= MOST_ITEMS:
            self._probe(name, value.tobytes)
        elif isinstance(value, _GENERATORS):
            self._probe(name, partial(pickle.dumps, value))
        else:
            return self._visit_object(name, value, depth)
        return True

    def _visit_object(self, name: str, value: Any, depth: int) -> bool:
        is_namespace = isinstance(value, ModuleType | type)
        home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        home = value.__module__ if isinstance(value, type) else home
        package = str(home).partition(".")[0]
        if eager_methods(value):
            self._visit_eager_object(name, value, depth)
        elif isinstance(value, ProcessGroup):
            self.groups.append(value)
        elif value is time:
            self.clocks += [(clock, partial(setattr, time, clock.__name__)) for clock in _CLOCKS]
        elif any(value is clock for clock in _CLOCKS):
            self._refuse("it reads the clock", name, "Do that outside the step.")
        elif (
            "next" in self.lines
            and isinstance(value, Iterator)
            and not isinstance(value, io.IOBase)
        ):
            self._refuse(f"it reads the iterator {name}", name, "Pass its items as arguments.")
        elif self._user_code.has_module(str(home)) or package in ("types", "argparse"):
            self._follow_names(name, value, depth)
            return not is_namespace and hasattr(value, "__dict__")
        elif not is_namespace and package not in ("torch", *sys.stdlib_module_names):
            self._visit_items(name, getattr(value, "__dict__", {}), depth, "{}.{}")
            return hasattr(value, "__dict__")
        return False

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or private.has_python_dispatch(tensor):
            self.values[name] = token(tensor)
            if tensor.requires_grad:
                fix = "Sharded parameters, as under FSDP, cannot be captured. Use DDP."
                self._refuse(f"{name} is a {type(tensor).__name__}", name, fix)
            return
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        self.values[name] = layout
        self._snapshot.tensors.append(tensor)
        if tensor.grad_fn is not None:
            fix = "Pass it as an argument, or store it with .detach()."
            self._refuse(f"{name} holds an autograd graph from outside the step", name, fix)
        elif tensor.requires_grad:
            self.leaves.append(tensor)
            self.values[name] = layout, id(tensor), private.tensor_hooks(tensor)
        if tensor.is_cpu and not tensor.is_inference():  # its content is a value on the host
            self._probe(f"{name}.data", partial(private.version, tensor))

    def _visit_module(self, name: str, module: nn.Module, depth: int) -> None:
        state = vars(module)
        if isinstance(module, DistributedDataParallel):
            self.ddps.append(module)
            self.groups.append(module.process_group)
            inner = ("_modules", "_forward_hooks", "_forward_pre_hooks")
            state = {key: state[key] for key in inner}
            for key in _DDP_SETTINGS:
                self._visit_entry(f"{name}.{key}", vars(module), key, depth)
        else:
            self._snapshot.sized.append(state)
            self._snapshot.views.append(state.values())
        if isinstance(module, HasGroup) and module.training and getattr(module, "sync", True):
            self.groups += filter(None, [module._group.resolve()])
        for key, value in state.items():
            if key in _MODULE_CONTENTS:
                self._visit_items(name, value, depth - 1, "{}.{}")
            elif "hooks" in key and not value and isinstance(value, dict):
                self._snapshot.sized.append(value)
            else:
                self._visit(f"{name}.{key}", value, depth, partial(setitem, state, key))
        if self._user_code.has_module(type(module).__module__):
            self._visit(type(module).__name__, type(module), depth)

    def _visit_items(self, name: str, items: Any, depth: int, form: str = "{}[{!r}]") -> None:
        self._snapshot.sized.append(items)
        self.values[name] = self.values[name], len(items)
        if len(items) > MOST_ITEMS:
            self.values[name] = id(items), len(items)
        elif isinstance(items, dict):
            self._snapshot.views += [items.keys(), items.values()] if items else []
            for key, value in list(items.items()):
                label = form.format(name, key if is_plain(key) else id(key))
                self._visit(label, value, depth, partial(setitem, items, key))
        else:
            self._snapshot.views += [items] if items and not isinstance(items, tuple) else []
            for index, value in enumerate(items):
                setter = partial(setitem, items, index) if isinstance(items, list) else None
                self._visit(form.format(name, index), value, depth, setter)

    def _visit_function(self, name: str, function: FunctionType, depth: int) -> None:
        code = self.values[name] = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if not self._user_code.has_file(code.co_filename, function.__module__ or ""):
            for key, cell in cells:  # a decorator holds what it wraps
                if isinstance(_content(cell), FunctionType | MethodType | nn.Module):
                    self._visit(f"{name}.{key}", _content(cell), depth)
            return
        named = mentions(code)
        self.lines = named.variables | self.lines
        self.attributes = named.attributes | self.attributes
        self._methods.update(named.methods)
        self._visit(f"{name}.defaults", (function.__defaults__, function.__kwdefaults__), depth)
        self._visit_items(name, vars(function), depth, "{}.{}")
        for key, cell in cells:
            self._snapshot.readers.append(partial(_content, cell))
            self._visit(key, _content(cell), 0, partial(setattr, cell, "cell_contents"))
        for key in named.globals:
            self._visit_entry(key, function.__globals__, key, 0)

    def _visit_eager_object(self, name: str, owner: Any, depth: int) -> None:
        """Its methods run on every call, so only what the graph itself reads of it matters."""
        self.eager_objects.append(owner)
        if isinstance(owner, Optimizer):
            self._snapshot.readers.append(partial(getattr, owner, "param_groups"))
            self._snapshot.sized.append(owner.param_groups)
            for index, group in enumerate(owner.param_groups):
                self._visit(f"{name}.params[{index}]", group["params"], depth)
        for key, held in vars(owner).items():
            wraps_it = (
                hasattr(held, "__dict__") and not callable(held) and not isinstance(held, dict)
            )
            if wraps_it or key in private.SCALER_STATE:
                self._visit_entry(f"{name}.{key}", vars(owner), key, depth)
        self._by_name.append((name, owner, vars(owner), depth, set(eager_methods(owner))))

    def _follow_names(self, name: str, owner: Any, depth: int) -> None:
        """Watches the attributes that the user's code names, of an instance, class or module."""
        is_class = isinstance(owner, type)
        classes = owner.__mro__ if is_class else type(owner).__mro__
        spaces: list[Any] = [vars(c) for c in classes if self._user_code.has_module(c.__module__)]
        if not is_class and hasattr(owner, "__dict__"):
            spaces.insert(0, vars(owner))
            self._snapshot.sized += [] if isinstance(owner, ModuleType) else [vars(owner)]
        self._by_name += [(name, owner, space, depth, set()) for space in spaces]

    def _visit_named(self, name: str, owner: Any, space: Any, depth: int, done: set[str]) -> None:
        if "get_last_lr" in self._methods:
            self.attributes.setdefault(private.LAST_RATES, "")
        for key, value in list(space.items()):
            # `optimizer.step()` says nothing about a counter that is called self.step.
            is_named = key in self.attributes or (key in self._methods and not is_plain(value))
            if not is_named or key in done or key == "__dict__":
                continue
            done.add(key)
            if isinstance(value, MemberDescriptorType) and not isinstance(owner, type):
                self._snapshot.readers.append(partial(getattr, owner, key, _ABSENT))
                self._visit(f"{name}.{key}", getattr(owner, key, _ABSENT), depth)
            else:
                self._visit_entry(f"{name}.{key}", space, key, depth)

    def _visit_entry(self, name: str, space: Any, key: str, depth: int) -> None:
        self._snapshot.readers.append(partial(space.get, key, _ABSENT))
        setter = partial(setitem, space, key) if isinstance(space, dict) else None
        self._visit(name, space.get(key, _ABSENT), depth, setter)

    def _probe(self, name: str, read: Callable[[], Hashable]) -> None:
        self._snapshot.probes.append(read)
        self.values[name] = read()

    def _refuse(self, cause: str, name: str, fix: str) -> None:
        self.obstacle = self.obstacle or obstacle(cause, self.line_of(name), fix)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT
