"""Every private API of torch that our Python uses.

Each is looked up when it is called, so a torch that has dropped one breaks only what needs it.
tests/trainops/runtime/test_torch_private.py has a test for each, which then tells which.
"""

import dataclasses
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel


class _OnFirstUse:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(importlib.import_module(self._module), name))


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    BatchNorm, pytree = nn.BatchNorm2d.__base__, _OnFirstUse("torch.utils._pytree")

    def __getattr__(name: str) -> Any:
        if name != "TorchDispatchMode":
            raise AttributeError(name)
        return importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode


# Attributes of a module.
CHILDREN = "_modules"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in module.__dict__


def override_calls(choose: Callable[[nn.Module], Callable[..., Any] | None]) -> None:
    """Lets `choose` answer a module's call, from the place that `Module.compile` can still take."""

    global _choose_call  # Dynamo of torch 2.11 cannot guard a descriptor's closure
    _choose_call = choose
    torch._dynamo.eval_frame.skip_code(_Override.__get__.__code__)
    nn.Module._compiled_call_impl = _Override()  # type: ignore[assignment]


_choose_call: Callable[[nn.Module], Any]


class _Override:
    def __get__(self, module: nn.Module | None, kind: Any = None) -> Any:
        return None if module is None else _choose_call(module)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def call_with_forward(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """The module's call, with its hooks, around another forward."""
    state = module.__dict__
    if not (any(map(state.__getitem__, _HOOK_TABLES)) or has_global_hooks()):
        return forward(*args, **kwargs)
    earlier = state.get("forward")

    def restore() -> None:
        if state.get("forward") is restoring:
            state.update(forward=earlier) if earlier else state.pop("forward", None)

    def restoring(*args: Any, **kwargs: Any) -> Any:
        restore()
        return forward(*args, **kwargs)

    state["forward"] = restoring
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        restore()


def remove_hooks_of(module: nn.Module, ours: type) -> None:
    """Removes the hooks that are methods of `ours`. Their handles do not survive a pickle."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(getattr(hook, "__self__", None), ours):
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)


def replica_outcomes() -> dict[int, Any]:
    """In a thread of DataParallel: each ended replica's result, or its error with a `reraise`."""
    worker: Any = getattr(threading.current_thread(), "_target", None)
    if getattr(worker, "__module__", "") != "torch.nn.parallel.parallel_apply":
        return {}
    return inspect.getclosurevars(worker).nonlocals.get("results", {})


def answer_fuse_modules(kind: type, fuser: Callable[..., Any]) -> None:
    """Has fuse_modules call `fuser` where a layer of `kind` stands in a batch norm's place."""
    try:
        from torch.ao.quantization.fuser_method_mappings import _DEFAULT_OP_LIST_TO_FUSER_METHOD
    except ImportError:  # fuse_modules then refuses the layer in its own words, or is gone
        return
    table: Any = _DEFAULT_OP_LIST_TO_FUSER_METHOD
    for kinds in list(table):
        table.setdefault(tuple(kind if issubclass(k, BatchNorm) else k for k in kinds), fuser)


def state_dict_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """What the module under `prefix` gets back as `local_metadata`. A plain dict keeps none."""
    return state_dict._metadata[prefix[:-1]] if hasattr(state_dict, "_metadata") else {}


def all_metadata(state_dict: Any) -> dict[str, Any]:
    """Of each module, by its path."""
    return getattr(state_dict, "_metadata", {})


def has_own_loading(module: nn.Module) -> bool:
    """Whether it may take a state dict whose keys or shapes are not its own."""
    is_overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return bool(
        is_overridden or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    )


# Pickles


def names_for_weights_only() -> dict[str, Any]:
    """What torch.load allows by default: tensors' types, and the functions that rebuild them."""
    from torch._weights_only_unpickler import _get_allowed_globals

    return _get_allowed_globals()


@functools.cache
def names_in_dcp_index() -> dict[str, type]:
    from torch.distributed.checkpoint import filesystem, metadata

    classes = [each for each in vars(metadata).values() if isinstance(each, type)]
    records = [each for each in classes if each.__module__ == metadata.__name__]
    return {f"{c.__module__}.{c.__name__}": c for c in (*records, filesystem._StorageInfo)}


# Autograd and tracing


def backward_id() -> int:
    """The number of the running backward pass, or -1."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def wants_all_gradients() -> bool:
    """Whether the running pass is a plain `backward()`, which fills every leaf's `.grad`."""
    return torch.autograd._is_checkpoint_valid()


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_turn(node: Any, number: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number."""
    node._set_sequence_nr(number)


def has_saved_tensor_hooks() -> bool:
    """As under a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextmanager
def outside_vmap() -> Iterator[None]:
    """For a forward inside a batched backward, which may draw no random numbers."""
    keys = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
    with (
        torch._C._ExcludeDispatchKeyGuard(keys),
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
    ):
        yield


def is_transformed() -> bool:
    """That, or TorchScript's tracer, in one call."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """Whether a tracer, a transform, a dispatch mode or anomaly detection expects the plain ops."""
    if torch._C._len_torch_dispatch_stack():
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        if not all(mode.ignore_compile_internals() for mode in modes):
            return True
    is_fx = torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return is_fx or has_tangents or is_transformed() or torch.is_anomaly_enabled()


def is_traced(tensor: Tensor) -> bool:
    """Whether it stands for others, in a compiler or in TorchScript's tracer."""
    return torch._C._is_tracing() or torch._subclasses.fake_tensor.is_fake(tensor)


def will_run(node: Any) -> bool:
    """Whether the running backward pass wants a gradient for it."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf that autograd.grad was asked for
        return True


def saved_modes() -> Callable[[], None]:
    """What puts the gradient mode and autocast back as they are now."""
    is_on, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    casts = {
        d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    }

    def restore() -> None:
        torch._C._set_grad_enabled(is_on)
        for device, (is_cast, dtype) in casts.items():
            torch.set_autocast_enabled(device, is_cast)
            torch.set_autocast_dtype(device, dtype)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            pass
        torch.clear_autocast_cache()

    return restore


def size_guards(example: Any) -> list[tuple[str, str, int]]:
    """What torch.export assumed of the sizes, given an input's fake value: rule, file and line."""
    from torch.utils._sympy.printers import PythonPrinter

    found = []
    for guard in getattr(getattr(example.fake_mode, "shape_env", None), "guards", ()):
        frame = guard.sloc.framework_loc
        place = getattr(frame, "filename", ""), getattr(frame, "lineno", 0)
        found.append((PythonPrinter().doprint(guard.expr), *place))
    return found


def script(module: nn.Module) -> nn.Module:
    """TorchScript's compiler, for which torch 2.16 has no public name."""
    return torch.jit._script.script(module)


def add_pre_grad_pass(function: Callable[[torch.fx.Graph], None], file: str) -> None:
    """Has Inductor call it on every graph from now on, after any pass of the user's."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    earlier: Any = config.pre_grad_custom_pass
    others = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
    if any(getattr(other, "function", None) is function for other in others):
        return
    sources = tuple(sorted(map(str, Path(file).parent.rglob("*.py"))))
    CustomGraphPass.register(_GraphPass)
    config.pre_grad_custom_pass = _GraphPass(others, function, get_hash_for_files(sources))  # type: ignore[assignment]


@dataclasses.dataclass(eq=False)
class _GraphPass:
    """torch 2.11 pickles it into the key of its cache, and later versions ask for its `uuid`."""

    others: list[Any]
    function: Callable[[torch.fx.Graph], None]
    digest: bytes

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in *self.others, self.function:
            each(graph)

    def uuid(self) -> Any:
        keys = [getattr(other, "uuid", lambda: None)() for other in self.others]
        return None if None in keys else (*keys, self.digest)


# Ops and tensors


def bare_op(op: Any) -> Callable[..., Any]:
    """An op without the Python wrapper around it."""
    return op._op


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def named_arguments(op: Any, args: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))


def assert_async(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def _foreach(name: str) -> Any:
    public = getattr(torch, "foreach", None)  # torch 2.11 has none
    return getattr(public, name) if public else getattr(torch, f"_foreach_{name}")


def foreach_mul_(tensors: list[Tensor], factor: Tensor) -> None:
    _foreach("mul_")(tensors, factor)


def foreach_add_(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        _foreach("add_")(targets, sources)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        _foreach("copy_")(targets, sources)


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return _foreach("norm")(tensors, ord=2, dtype=dtype)


def foreach_clone(tensors: list[Tensor]) -> Sequence[Tensor]:
    """One launch for all, if they are of one floating type."""
    if len(tensors) > 2 and all(tensor.is_floating_point() for tensor in tensors):
        return _foreach("mul")(tensors, 1)
    return [tensor.clone() for tensor in tensors]


# Counts the changes in place. It is read often, so it is no Python function.
version: Callable[[Tensor], int] = attrgetter("_version")


_hook_tables = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def have_hooks(leaves: Sequence[Tensor]) -> bool:
    """Whether any has one, before or after its gradient is accumulated."""
    return any(any(map(table, leaves)) for table in _hook_tables)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the loop in Python that serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def has_storage(tensor: Tensor) -> bool:
    """A sparse or batched one has none."""
    return torch._C._has_storage(tensor)


def storage_at(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """A storage of the same memory that does not own it."""
    construct = torch._C._construct_storage_from_data_pointer
    return construct(storage.data_ptr(), storage.device, storage.nbytes())  # type: ignore[return-value]


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they are. The public ones need a coalesce, which waits for the GPU."""
    return tensor._indices(), tensor._values()


def wrapper_tensor(
    cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, hooks: Any = None
) -> Any:
    """An instance of a tensor subclass that has no memory. Given `hooks`, it takes a gradient."""
    if hooks is None:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    leaf = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, requires_grad=True)
    with torch._C.DisableTorchFunctionSubclass():
        leaf._backward_hooks = hooks
    return leaf


# Process groups and DDP


def group_by_name(name: str) -> ProcessGroup:
    """Custom ops take names, since their schemas cannot hold a group."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def is_alive(group: ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def shows_communicators() -> bool:
    return any(hasattr(dist.ProcessGroupNCCL, name) for name in ("comm_ptr", "_comm_ptr"))


def _backend(group: ProcessGroup, device: torch.device) -> Any:
    return (getattr(group, "get_backend", None) or group._get_backend)(device)


def communicator(group: ProcessGroup, device: torch.device) -> int:
    """The address of the group's NCCL communicator, or 0 if it is hidden or may be replaced."""
    backend = _backend(group, device)
    if getattr(getattr(backend, "options", None), "enable_reconfigure", False):
        return 0
    return getattr(backend, "comm_ptr", None) or getattr(backend, "_comm_ptr", int)()


def has_failed(group: ProcessGroup, device: torch.device) -> bool:
    """Whether torch's watchdog has seen an error, after which it may free the communicator."""
    backend = _backend(group, device)
    is_nccl = dist.is_nccl_available() and isinstance(backend, dist.ProcessGroupNCCL)
    return is_nccl and backend.get_error().name != "SUCCESS"


def timeout_of(group: ProcessGroup, device: torch.device | None = None) -> float:
    """As it is now, in seconds. A backend that hides it is taken to have torch's default."""
    options = getattr(_backend(group, device or group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()


def before_group_ends(callback: Callable[[ProcessGroup], None], ways: Sequence[str]) -> None:
    """`ways` are "shutdown" and "abort". torch has no hook in either."""

    def wrapped(end: Callable[[ProcessGroup], None]) -> Callable[[ProcessGroup], None]:
        def call_first(group: ProcessGroup) -> None:
            callback(group)
            end(group)

        return call_first

    for way in ways:
        setattr(ProcessGroup, way, wrapped(getattr(ProcessGroup, way)))


def let_ddp_take_on_cpu(kind: type) -> None:
    """DDP refuses every SyncBatchNorm on a CPU, where torch's own cannot run."""
    if not hasattr(DistributedDataParallel, "_passing_sync_batchnorm_handle"):
        return
    check = DistributedDataParallel._passing_sync_batchnorm_handle

    def check_others(ddp: DistributedDataParallel, model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and not isinstance(layer, kind):
                check(ddp, layer)

    DistributedDataParallel._passing_sync_batchnorm_handle = check_others  # type: ignore[method-assign,assignment]


def joinables(join: Any) -> list[Any]:
    return join._joinables


def throw_on_early_termination(join: Any) -> None:
    join._throw_on_early_termination = True
    join._set_joinable_configs()


def running_ddp() -> DistributedDataParallel | None:
    return DistributedDataParallel._active_ddp_module


def divides_by_all_ranks(ddp: DistributedDataParallel) -> bool:
    """As it does but for an option of `join`, which a communication hook does not see."""
    return getattr(ddp, "_divide_by_initial_world_size", True)


def divide_whole_buckets(ddp: DistributedDataParallel) -> bool:
    """Without a hook, DDP divides each gradient by itself. False if the user has one."""
    if ddp._get_ddp_logging_data().get("comm_hook"):
        return False
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    return True


def parameters_of_ddp(ddp: DistributedDataParallel | None) -> Sequence[Tensor]:
    """Those that it averages."""
    return getattr(ddp, "_module_parameters", ())


def parameters_of_running_ddp() -> Sequence[Tensor]:
    return parameters_of_ddp(running_ddp())


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    """The first FSDP leaves each rank a slice in a plain parameter."""
    return getattr(parameter, "_fsdp_flattened", False)


def ignore_in_ddp(model: nn.Module, names: list[str]) -> None:
    names = [*names, *getattr(model, "_ddp_params_and_buffers_to_ignore", [])]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
