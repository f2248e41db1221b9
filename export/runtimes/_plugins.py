"""`verify --backend plugins`: each batch norm of the model, through the plugin, with no engine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F

from trainops.runtime._torch_private import TorchDispatchMode, named_arguments
from trt_plugins import PluginError
from trt_plugins._batch_norm import BatchNorm
from trt_plugins._gpu import libraries
from trt_plugins._probe import ParityProbe
from trt_plugins._registry import find_tensorrt

from ..core._errors import ExportError
from ..graph._marks import layer_name
from ..graph._nodes import attribute, op_type, required_input
from ..load._inputs import Tensors
from ..load._torch_model import Model, inference_copy, run_model
from ..report import Comparison
from ._backend import LimitFor
from ._onnxruntime import OnnxRuntime
from ._standalone_plugin import StandalonePlugin

_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Statistics(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    epsilon: float


class Plugins(OnnxRuntime):
    """The plugin gets the file's statistics, and its reference the model's.

    ONNX Runtime checks the rest of the file, with any batch norms that were folded into it.
    """

    def __init__(self, path: Path) -> None:
        try:
            find_tensorrt()
            libraries()
        except PluginError as error:
            raise ExportError(str(error)) from error
        if not torch.cuda.is_available():
            raise ExportError("Replaying the plugins needs a CUDA build of torch. Install one.")
        super().__init__(path)

    def replay(self, model: Model, batch: Tensors, limit_for: LimitFor) -> list[Comparison]:
        stored, rows, unmatched = stored_statistics(self.graph), [], set()

        def judge(layer: str, x: torch.Tensor, own: Statistics) -> None:
            rows.append(self._judge(layer, x, own, stored.get(layer, own), limit_for))
            unmatched.update({layer} - stored.keys())

        visit_batch_norms(model, batch, judge)
        if not rows:
            raise ExportError(
                "The model runs no batch norm with running statistics, so there is nothing to "
                "replay. Use another backend."
            )
        self.notes.append(
            f"{len(rows)} batch norms ran through the plugin on {torch.cuda.get_device_name()}. "
            "The outputs are those of ONNX Runtime on the CPU."
        )
        if unmatched:
            self.notes.append(
                f"{len(unmatched)} of them ran with the model's statistics, as the file has no "
                "node of their name. `--batch-norm plugin` keeps them all."
            )
        return rows

    def _judge(
        self,
        layer: str,
        x: torch.Tensor,
        own: Statistics,
        stored: Statistics,
        limit_for: LimitFor,
    ) -> Comparison:
        # What overflows at 16 bits is exported in fp32, too.
        for precision in self.precision, "fp32":
            rounded = x.to("cuda", _TYPES[precision])
            weight, bias, mean, variance = (vector.to("cuda", torch.float64) for vector in own[:4])
            exact = F.batch_norm(rounded.double(), mean, variance, weight, bias, eps=own.epsilon)
            if exact.to(rounded.dtype).isfinite().all():
                break
        limit = limit_for(precision, x.numel())
        try:
            plugin = StandalonePlugin(BatchNorm(stored.epsilon), layer)
            (y,) = plugin(rounded, *(vector.to("cuda", torch.float32) for vector in stored[:4]))
            _, figures = StandalonePlugin(ParityProbe(), layer)(y, exact.float())
        except PluginError as error:
            return Comparison(layer, None, limit, str(error))
        largest, _, non_finite = figures.tolist()
        if non_finite:
            return Comparison(layer, None, limit, f"{non_finite:.0f} values are not finite")
        return Comparison(layer, largest / (exact.abs().max().item() or 1), limit)


def stored_statistics(model: ir.Model) -> dict[str, Statistics]:
    """Those of the graph's batch norms, by layer."""
    found = {}
    for node in model.graph.all_nodes():
        if op_type(node) == "BatchNormalization":
            tensors = [
                ir.convenience.get_const_tensor(required_input(node, i)) for i in range(1, 5)
            ]
            vectors = [
                torch.from_numpy(t.numpy().astype(np.float32)) for t in tensors if t is not None
            ]
            if len(vectors) == 4:
                found[layer_name(node)] = Statistics._make(
                    [*vectors, attribute(node, "epsilon", 1e-5)]
                )
    return found


def visit_batch_norms(
    model: Model, batch: Tensors, visit: Callable[[str, torch.Tensor, Statistics], None]
) -> None:
    """Runs the model, and calls `visit(layer, input, statistics)` at each batch norm.

    Watching the operator finds it in any subclass, and in a captured program.
    """
    module = inference_copy(model)
    owners = {buffer.data_ptr(): name.rpartition(".")[0] for name, buffer in module.named_buffers()}

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            given = named_arguments(op, args)
            mean = given.get("running_mean")
            is_batch_norm = op.namespace == "aten" and "batch_norm" in op.name()
            if is_batch_norm and mean is not None and not given.get("training"):
                weight = torch.ones_like(mean) if given["weight"] is None else given["weight"]
                bias = torch.zeros_like(mean) if given["bias"] is None else given["bias"]
                own = Statistics(weight, bias, mean, given["running_var"], given["eps"])
                visit(owners.get(mean.data_ptr()) or "batch norm", given["input"], own)
            return op(*args, **(kwargs or {}))

    with Watcher():
        run_model(module, batch)
