"""The sharded head as a piece. Dynamo need not read it, since we know all that it reads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..head._classifier import ShardedClassifier
from ..head._custom_margin import CustomMargin
from ..runtime import _torch_private as private
from ._recording import Layout
from ._split import Subgraph

_MOST_BYTES = 64 << 20  # a replay keeps a second gradient, and a larger head keeps the GPU busy
_TENSORS = "weight", "bias", "running_norm", "class_weight", "_report"
_OPTIONS = (
    *("training", "margin", "sample_rate", "sparse_grad", "max_workspace_bytes", "max_batch_size"),
    *("ignore_index", "label_smoothing", "z_loss", "sub_centres", "soft_cap", "reduction"),
    *("interclass_filtering_threshold", "classes", "_group"),
)


def call_head(
    run: Callable[[Any, Subgraph, list[Any]], Any],
    head: ShardedClassifier,
    features: Tensor,
    target: Tensor,
    target_weight: Tensor | None = None,
    *,
    margin_factor: Tensor | float | None = None,
    return_accuracy: bool = False,
) -> Any:
    """Its forward. `run` takes what tells this graph from others, the graph and its inputs."""

    def loss(*inputs: Any) -> tuple[Tensor, ...]:
        given = dict(zip(_TENSORS, inputs, strict=False))
        arguments: Any = *inputs[len(_TENSORS) :], return_accuracy
        result = _with_tensors(head, given)._loss(*arguments)
        return result if return_accuracy else (result,)

    head._check_ranks()
    state = [getattr(head, name, None) for name in _TENSORS]
    batch = features, target, target_weight, margin_factor
    cause, fixed = _obstacle(head, state, batch), frozenset(range(len(state)))
    key = (
        *(getattr(head, name) for name in _OPTIONS),
        *(x is not None and Layout.of(x) for x in state),
        *(isinstance(x, Tensor) and x.requires_grad for x in batch),
        *(*map(type, batch), head.weight.device, return_accuracy, cause),
    )
    subgraph = Subgraph(loss, 0, cause, fixed, "the head", has_quiet_hooks=True)
    outputs = run(key, subgraph, [*state, *batch])
    return tuple(outputs) if return_accuracy else outputs[0]


def _obstacle(head: ShardedClassifier, state: list[Any], batch: tuple[Any, ...]) -> str:
    if not all(isinstance(x, Tensor) for x in batch[:2]):
        return "its features or labels are no tensor"
    if any(isinstance(x, Tensor) and x.device != head.weight.device for x in (*state, *batch)):
        return "it has a tensor on another device"
    if isinstance(head.margin, CustomMargin):
        return "its margin is a function of yours, which must run in each step"
    if head.weight.nbytes > _MOST_BYTES and not head._is_sparse():
        return "it is too large to gain"
    return "" if head._knows_its_sizes(batch[1]) else "it needs a max_batch_size"


def _with_tensors(head: ShardedClassifier, given: dict[str, Any]) -> ShardedClassifier:
    view = object.__new__(type(head))
    for name, value in vars(head).items():
        vars(view)[name] = dict(value) if type(value) is dict else value
    for name, tensor in given.items():
        tables = private.own_parameters(view), private.own_buffers(view)
        if tensor is not None:
            next((table for table in tables if name in table), vars(view))[name] = tensor
    return view
