"""Which nodes of a graph a replay cannot stand for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..batchnorm.fusion._backend import run_checkpoint
from ..batchnorm.fusion.rules._graph import line_of, name_of, value_of
from ..runtime import _dynamo_private as dynamo
from ..runtime._torch_private import pytree

_BY_NAME = {
    **dict.fromkeys(("get_data_attr", "set", "shallow_copy_data"), "it uses a tensor's .data"),
    **dict.fromkeys(("tensor", "as_tensor", "new_tensor"), "it makes a tensor on the CPU"),
    **dict.fromkeys(("requires_grad", "grad", "backward"), "it calls autograd"),
}
_LIBRARIES = {"aten", "prims", "torchvision"}  # of ops
_PACKAGES = {"torch", "trainops", "builtins", "math", "operator", "_operator"}
_NOT_ONLY_KERNELS = "torch.distributed", "torch.cuda", "torch._dynamo", "torch._functorch"


def device_of(graph: fx.Graph) -> torch.device | None:
    devices = [tensor.device for node in graph.nodes for tensor in _tensors(node)]
    return next((each for each in devices if each.type != "cpu"), devices[0] if devices else None)


def obstacle(node: fx.Node, device: torch.device | None) -> str:
    """With the user's line. It is empty if the node only launches kernels on `device`."""
    cause, line = _cause(node, device), line_of(node)
    return f"{cause} ({line})" if cause and line else cause


def _cause(node: fx.Node, device: torch.device | None) -> str:
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in _tensors(each)]
    options = pytree.tree_leaves((node.args, node.kwargs))
    if any(tensor.device != device for tensor in tensors):
        return "it has a tensor on another device"
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return "it has a sparse or nested tensor"
    if node.target is run_checkpoint or dynamo.is_higher_order(node):
        return "it has a subgraph, such as a checkpoint's"
    if node.kwargs.get("generator") or any(isinstance(x, torch.Generator) for x in options):
        return "it draws from a generator of its own"
    if node.target is F.embedding and node.kwargs.get("sparse", node.args[6:] == (True,)):
        return "it has a sparse gradient"
    if name_of(node) in ("getitem", "setitem") and tensors and _has_list(node.args[1]):
        return "it indexes by a list, which is on the CPU"
    if node.op == "call_module" or not (node.op == "call_method" or _is_known(node.target)):
        return f"{name_of(node)} may do more than launch kernels"
    return _BY_NAME.get(name_of(node), "")


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value_of(node)) if isinstance(leaf, Tensor)]


def _has_list(index: Any) -> bool:
    return any(isinstance(each, list) for each in (index if type(index) is tuple else [index]))


def _is_known(function: Any) -> bool:
    home = getattr(function, "__module__", None) or "torch"
    if home.startswith("torch._ops."):
        return home.removeprefix("torch._ops.") in _LIBRARIES
    return home.partition(".")[0] in _PACKAGES and not home.startswith(_NOT_ONLY_KERNELS)
