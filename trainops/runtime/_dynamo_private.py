"""Every private API of TorchDynamo that we use. See `_torch_private.py`."""

import functools
import logging
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx, nn

# A graph must hold only while all that its forward read stays, and do what the forward does.
_EXACT = {
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "specialize_int": True,
    "specialize_float": True,
    "suppress_errors": False,
    "optimize_ddp": False,
    "automatic_dynamic_shapes": False,
    "run_gc_after_compile": False,
    "use_lazy_graph_module": False,
    "error_on_recompile": False,
    "recompile_limit": 256,  # the caller keeps its own
}
CHECKPOINTED = "trainops_checkpointed"  # marks a node that the user's code gave to a checkpoint
_LOGGERS = "torch._dynamo", "torch._subclasses.fake_tensor", "torch.fx.experimental.recording"


def set_callback(callback: Any) -> Any:
    """It is asked about each new frame of this thread that has no valid graph. Returns the last."""
    return torch._C._dynamo.eval_frame.set_eval_frame(callback)


def callback() -> Any:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback()


def never_trace(*functions: Any) -> None:
    """Their frames reach no callback, and those that they call do."""
    for function in functions:
        torch._dynamo.eval_frame.skip_code(function.__code__)


def is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def run_as_written(with_callees: bool) -> Any:
    """A callback's answer for this frame alone: the user's compiler may yet want its code."""
    types = torch._dynamo.types
    inner = types.FrameAction.SKIP if with_callees else types.FrameAction.DEFAULT
    return types.ConvertFrameReturn(types.FrameExecStrategy(types.FrameAction.SKIP, inner), False)


@functools.cache
def _converter(backend: Callable[..., Any]) -> Any:
    return getattr(torch._dynamo.optimize(backend), "callback", None)


def trace(
    backend: Callable[..., Any], request: tuple[Any, ...], *, whole: bool, dynamic: bool, dry: bool
) -> Any:
    """The answer to a callback's `request`, or an error that says why there is no graph.

    Unless it must be `whole`, the graph ends at a break. A `dry` one also ends at a failing op, and
    at a break inside a call, so it shows all that can be seen.
    """
    dynamo = torch._dynamo
    if dynamo.config.disable or (convert := _converter(backend)) is None:
        raise RuntimeError("TorchDynamo is switched off")
    settings = {**_EXACT, "assume_static_by_default": not dynamic, "nested_graph_breaks": dry}
    with ExitStack() as stack:
        stack.enter_context(dynamo.convert_frame.compile_lock)
        stack.enter_context(dynamo.config.patch(settings))
        stack.enter_context(fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        stack.enter_context(_quiet())
        stack.enter_context(_exact_semantics(dry))
        stack.enter_context(_classes_guarded_once())
        if torch.__version__ < "2.16":
            stack.enter_context(_mended_guards())
        stack.callback(
            dynamo.utils._set_error_on_graph_break, dynamo.utils._get_error_on_graph_break()
        )
        dynamo.utils._set_error_on_graph_break(whole)
        answer = convert(*request)
    if answer.guarded_code is None:
        raise RuntimeError("TorchDynamo cannot resume it after a graph break")
    return answer


@contextmanager
def _quiet() -> Iterator[None]:
    """Whatever is wrong with the model shows when it runs. TORCH_LOGS still works."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, _LOGGERS):
            if not logger.isEnabledFor(logging.INFO):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _exact_semantics(dry: bool) -> Iterator[None]:
    """Dynamo has no settings for these. It breaks the graph at what it would only approximate."""
    variables = torch._dynamo.variables
    # Libraries skip checks and side effects under a compiler.
    answers = {f: value and False for f, value in variables.torch.tracing_state_functions().items()}
    checkpoints = variables.higher_order_ops.CheckpointHigherOrderVariable
    wrappers = variables.functions.WrapperUserFunctionVariable
    trace_checkpoint, trace_wrapper = checkpoints.call_function, wrappers.call_function
    fake_value = variables.builder.get_fake_value

    def checkpoint(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_plain = "use_reentrant" in kwargs and not kwargs["use_reentrant"].as_python_constant()
        if not is_plain or "context_fn" in kwargs:
            _break("a checkpoint that is reentrant or selective")
        for each in args[1:]:
            if isinstance(each.realize(), variables.TensorVariable):
                each.as_proxy().node.meta[CHECKPOINTED] = True
        return trace_checkpoint(self, tx, args, kwargs)

    def wrapper(self: Any, *args: Any) -> Any:
        function = self.wrapper_obj
        if hasattr(function, "cache_info") and not function.__module__.startswith("torch."):
            _break("a cached function")
        return trace_wrapper(self, *args)

    def value(node: fx.Node, *args: Any, **kwargs: Any) -> Any:
        return _in_eager_dtype(node, fake_value(node, *args, **kwargs))

    def value_or_break(*args: Any, **kwargs: Any) -> Any:
        try:
            return value(*args, **kwargs)
        except Exception as error:
            _break(str(error))

    def function(*_: Any) -> None:
        _break("a custom autograd function")  # its backward would be read now, and only once

    with (
        mock.patch.object(variables.torch, "tracing_state_functions", lambda: answers),
        mock.patch.object(variables.misc.AutogradFunctionVariable, "call_apply", function),
        mock.patch.object(checkpoints, "call_function", checkpoint),
        mock.patch.object(wrappers, "call_function", wrapper),
        mock.patch.object(variables.builder, "get_fake_value", value_or_break if dry else value),
    ):
        yield


def _in_eager_dtype(node: fx.Node, value: Any) -> Any:
    """Dynamo decomposes a resize before autocast sees it. At fixed sizes, torch does not."""
    is_resize = any(word in str(node.target) for word in ("interpolate", "upsample"))
    if not (is_resize and isinstance(value, torch.Tensor)):
        return value
    if not torch.is_autocast_enabled(value.device.type):
        return value

    def fixed(source: fx.Node) -> Any:
        found = source.meta["example_value"]
        if isinstance(found, torch.Tensor):
            return torch.empty([*map(hint, found.shape)], dtype=found.dtype, device=found.device)
        return fx.node.map_aggregate(found, number)

    def number(x: Any) -> Any:
        return x.node.hint if isinstance(x, torch.SymInt | torch.SymFloat) else x

    with torch._subclasses.FakeTensorMode():
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), fixed)
        dtype = node.target(*args, **kwargs).dtype  # type: ignore[operator]
    with value.fake_mode:  # type: ignore[attr-defined]
        return value.to(dtype)


def _classes_guarded_once() -> Any:
    """Dynamo would check a class's methods again for each instance: half of all guards."""
    guards, objects = torch._dynamo.guards, torch._dynamo.variables.UserDefinedObjectVariable
    make = objects.__init__

    def made(self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        make(self, value, *args, **kwargs)
        kind, own = type(value), self.cls_source
        is_common = isinstance(value, nn.Module) or kind.__module__.startswith("trainops.")
        if is_common and isinstance(own, guards.TypeSource) and own.base == self.source:
            guards.install_guard(own.base.make_guard(guards.GuardBuilder.TYPE_MATCH))
            firsts = vars(torch._guards.TracingContext.get()).setdefault("trainops_classes", {})
            self.cls_source = firsts.setdefault(kind, own)

    return mock.patch.object(objects, "__init__", made)


@contextmanager
def _mended_guards() -> Iterator[None]:
    """Older versions miss a class's new method, take dropout to copy, and guard a pool's parity."""
    variables, guards = torch._dynamo.variables, torch._dynamo.guards
    functions, objects = variables.UserFunctionVariable, variables.UserDefinedObjectVariable
    trace_function, find_in_classes = functions.call_function, objects.get_source_by_walking_mro
    fake_value = variables.builtin.extract_fake_example_value

    def function(self: Any, *args: Any) -> Any:
        if (source := self.get_source()) and "__get__" not in source.name:
            guards.install_guard(source.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
        return trace_function(self, *args)

    def in_classes(self: Any, *args: Any) -> Any:
        builder: Any = guards.GuardBuilder
        absent = functools.partial(builder.DICT_CONTAINS, invert=True)
        if (name := args[-1]) not in vars(type(self.value)):
            lacks = functools.partial(getattr(builder, "DICT_NOT_CONTAINS", absent), key=name)
            guards.install_guard(guards.TypeDictSource(self.cls_source).make_guard(lacks))
        return find_in_classes(self, *args)

    def identity(node: fx.Node) -> Any:
        if "dropout" in str(node.target):
            _break("a dropout's result is compared with `is`")
        return fake_value(node)

    with (
        mock.patch.object(functions, "call_function", function),
        mock.patch.object(objects, "get_source_by_walking_mro", in_classes),
        mock.patch.object(variables.builtin, "extract_fake_example_value", identity),
        mock.patch("torch._meta_registrations.div_rtn", operator.floordiv),
    ):
        yield


def _break(cause: str) -> None:
    torch._dynamo.exc.unimplemented(gb_type=cause, context="", explanation=cause, hints=[])


def user_stack(error: BaseException) -> list[Any]:
    """Where in the traced code an error arose, from the outside in."""
    return list(getattr(error, "real_stack", None) or ())


def is_checkpoint(node: fx.Node) -> bool:
    """Its first argument is the subgraph, and its keywords are the user's."""
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def hint(size: Any) -> int:
    """What a symbolic size was in the traced call. This adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def switches_mode(node: fx.Node) -> bool:
    """Whether it enters or leaves no_grad, autocast or the like."""
    name = str(getattr(node.target, "__name__", ""))
    return name.startswith(("_set_", "_enter_", "_exit_", "set_"))


def is_compiled(module: Any) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule)


def wrap_compiled_graphs(module: Any, wrap: Callable[..., Any]) -> None:
    """From now on, `wrap(graph, compile)` compiles each graph of this result of torch.compile."""
    backend = torch._dynamo.eval_frame.innermost_backend(module.dynamo_ctx.callback)
    kind = getattr(backend, "unwrapped", type(backend))
    if not kind.__name__.startswith("_TorchCompile"):
        return
    if getattr(backend, "config", {}).get("triton.cudagraphs"):  # it has graphs of its own
        return

    def call(self: Any, graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        return wrap(graph, lambda: kind.__call__(self, graph, *args, **kwargs))

    members = {
        "unwrapped": kind,
        "__call__": call,
        "__eq__": lambda self, other: self is other,  # equal backends share their graphs
        "__hash__": object.__hash__,
        "__reduce_ex__": lambda self, _: (object.__new__, (kind,), vars(self)),
    }
    backend.__class__ = type(kind.__name__, (kind,), members)
