"""A private copy of the user's model to trace and run, so that theirs stays as it was."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from trainops import ShardedClassifier
from trainops.runtime._torch_private import children, named_arguments, pytree, schema_of

from ..core._errors import ExportError, explained, listing
from ..core._statistics import check_statistics
from . import _inputs
from ._inputs import Tensors, call_arguments


@dataclass
class WithConstants:
    """A model of which some arguments are fixed. It takes the others in order."""

    model: nn.Module
    arguments: list[str]
    constants: dict[str, Any]


@dataclass
class Changed:
    """A model with another forward. A wrapper module would change the names of the layers."""

    model: "Model"
    change: Callable[[nn.Module, torch.dtype], Callable[..., Any]]  # gives a copy's new forward


Model = nn.Module | torch.export.ExportedProgram | WithConstants | Changed


def split_constants(model: Model, inputs: Any) -> tuple[Model, Any]:
    """Moves any None, bool, number or text among the inputs into the model."""
    if not (isinstance(model, nn.Module) and isinstance(inputs, list | tuple | Mapping)):
        return model, inputs
    given = _inputs.named_arguments(_unwrapped(model), inputs)
    constants = {n: x for n, x in given.items() if x is None or isinstance(x, int | float | str)}
    if not constants:
        return model, inputs
    tensors = {name: x for name, x in given.items() if name not in constants}
    return WithConstants(model, list(given), constants), tensors


def user_module(model: Model) -> nn.Module | None:
    """The module itself, which may declare its preprocessing."""
    if isinstance(model, WithConstants | Changed):
        return user_module(model.model)
    return _unwrapped(model) if isinstance(model, nn.Module) else None


def inference_copy(model: Model, dtype: torch.dtype = torch.float32) -> nn.Module:
    """On the CPU, in eval mode, without DDP or torch.compile. Weights are shared if they can be."""
    if isinstance(model, Changed):
        module = inference_copy(model.model, dtype)
        module.forward = model.change(module, dtype)
        return module
    if isinstance(model, WithConstants):
        return _bound(inference_copy(model.model, dtype), model)
    if isinstance(model, torch.export.ExportedProgram):
        _refuse_training_graph(model.graph)
        return _converted(model.module(), dtype)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(
            f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}."
        )
    _refuse_integer_layers(model)
    clone = _converted(_unwrapped(model), dtype)
    for parent in list(clone.modules()):
        for name, child in parent.named_children():
            if (plain := _unwrapped(child)) is not child:
                parent.add_module(name, plain)
    with explained("Cannot put the model in eval mode", "For a program, pass the ExportedProgram."):
        try:
            clone.eval()
        except NotImplementedError:  # a program's module, as in PT2E, has its mode in its graph
            if not isinstance(clone, fx.GraphModule):
                raise
            _refuse_training_graph(clone.graph)
    for module in clone.modules():
        if callable(stop := getattr(module, "disable_observer", None)):
            stop()  # eval mode does not stop a FakeQuantize from learning its range
    return clone


def has_fake_quantisers(model: Model) -> bool:
    """Whether it may: only the graph tells for sure."""
    module = user_module(model)
    return module is None or any(
        "Quantize" in type(layer).__name__
        or (isinstance(layer, fx.GraphModule) and "quantize_per_" in layer.code)
        for layer in module.modules()
    )


def _bound(module: nn.Module, fixed: WithConstants) -> nn.Module:
    names = [name for name in fixed.arguments if name not in fixed.constants]
    args, kwargs = call_arguments(module, {name: name for name in fixed.arguments})
    original = module.forward

    def forward(*tensors: torch.Tensor) -> Any:
        values = fixed.constants | dict(zip(names, tensors, strict=True))
        return original(*(values[name] for name in args), **{name: values[name] for name in kwargs})

    module.forward = forward
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if type(module).__module__.startswith("ultralytics.") and hasattr(module, "predictor"):
        return _unwrapped(children(module)["model"])  # calling YOLO(...) itself reads files
    compiled = children(module).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _converted(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A deep copy. Its memo converts tensors on the way, and spares what cannot be copied."""
    memo: dict[int, Any] = {}
    for name, module in model.named_modules():
        if isinstance(module, ShardedClassifier):
            if len(module.weight) != module.num_classes:  # gathering here would hang other ranks
                raise ExportError(
                    f"{name or 'The model'} holds only this rank's classes. Call its gather() on "
                    "every rank, and export a model with the result in its place."
                )
            memo[id(module)] = module.gather("cpu").to(dtype)
    attributes = (value for module in model.modules() for value in vars(module).values())
    for value in itertools.chain(model.parameters(), model.buffers(), attributes):
        if isinstance(value, torch.Tensor):
            if nn.parameter.is_lazy(value) or value.is_meta or hasattr(value, "full_tensor"):
                raise ExportError(
                    "The model has lazy, meta or sharded weights. Build it in one process and "
                    "load a checkpoint into it."
                )
            is_weight = isinstance(value, nn.Parameter)
            own_type = dtype if value.is_floating_point() else value.dtype
            tensor = value.detach().to("cpu", own_type, copy=not is_weight).contiguous()
            memo[id(value)] = nn.Parameter(tensor, requires_grad=False) if is_weight else tensor
        elif type(value).__name__ == "ProcessGroup":
            memo[id(value)] = value
    with explained("Cannot copy the model", "Remove what copy.deepcopy cannot handle."):
        return copy.deepcopy(model, memo)


def _refuse_integer_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        home = type(module).__module__
        is_integer = re.match(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(modules|dynamic)", home)
        if is_integer and "FloatFunctional" not in type(module).__name__:
            raise ExportError(
                f"{name or 'The model'} runs on torch's own integer kernels, which ONNX lacks. "
                "Export the model as it was before convert, with its FakeQuantize modules, or the "
                "float model with --precision int8."
            )


def _refuse_training_graph(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if schema := schema_of(node.target):
            given = named_arguments(node.target, node.args)
            updates_statistics = given.get("training") and given.get("running_mean") is not None
            if updates_statistics or (given.get("train") and "dropout" in schema.name):
                raise ExportError(
                    "The program was captured in train mode. Call model.eval() before torch.export."
                )


def check_weights(model: nn.Module) -> list[str]:
    """Refuses weights and statistics that are not finite. Returns warnings."""
    fresh = []
    for name, module in model.named_modules():
        mean, variance = getattr(module, "running_mean", None), getattr(module, "running_var", None)
        if isinstance(mean, torch.Tensor) and isinstance(variance, torch.Tensor):
            arrays = {"running mean": mean.numpy(), "running variance": variance.numpy()}
            check_statistics(name or "The model", arrays)
            if (mean == 0).all() and (variance == 1).all():
                fresh.append(name)
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ExportError(f"{name} holds NaN or inf. Use an earlier checkpoint.")
    warning = f"The running statistics of {listing(fresh)} were never updated."
    return [f"{warning} Were the trained weights loaded?"] if fresh else []


def named_outputs(result: Any, strict: bool = True) -> Tensors:
    """Tensors in the order that torch.export gives them, named by key, field or position."""
    outputs = {}
    leaves = pytree.tree_flatten_with_path(_with_plain_dicts(result))[0]
    for index, (path, leaf) in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            parts = [str(key).strip("[].'\"") for key in path]
            if not parts or parts[0].isdigit():
                parts.insert(0, "output")
            name = "_".join(parts)
            outputs[f"{name}_{index}" if name in outputs else name] = leaf
        elif leaf is not None and strict:
            raise ExportError(
                f"The model returns a {type(leaf).__name__}. It must return tensors, alone or in "
                "tuples, lists or dicts. --outputs chooses those to keep."
            )
    if not outputs:
        raise ExportError("The model returns no tensor in eval mode.")
    return outputs


def _with_plain_dicts(result: Any) -> Any:
    """Not every library that registers its own kind of dict tells torch the keys."""
    return pytree.tree_map(
        lambda x: {k: _with_plain_dicts(v) for k, v in x.items()} if isinstance(x, dict) else x,
        result,
        is_leaf=lambda x: isinstance(x, dict),
    )


def run_model(model: nn.Module, inputs: Tensors) -> Tensors:
    """The model gets copies, as it may change its inputs in place."""
    args, kwargs = call_arguments(model, {name: x.clone() for name, x in inputs.items()})
    with torch.no_grad(), plain_attention():
        return named_outputs(model(*args, **kwargs))


@contextmanager
def plain_attention() -> Iterator[None]:
    """The fast path hides its layers, and blanks padded positions, as no export does."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def runs(model: nn.Module, inputs: Tensors) -> bool:
    try:
        run_model(model, inputs)
    except Exception:
        return False
    return True


def describe(inputs: Tensors) -> str:
    return ", ".join(f"{name}={'x'.join(map(str, x.shape))}" for name, x in inputs.items())
