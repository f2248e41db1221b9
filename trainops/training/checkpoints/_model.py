"""A model's state dict under names that do not depend on how it is wrapped."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...head.shards._holders import named_tensors, splits_of
from ...head.shards._optimizer_state import parameters_of
from ...head.shards._shard import Shard, unwrap
from ...head.shards._watch import sharded_parameters
from ...runtime import _torch_private as private

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.splits, self.own = model, splits_of(model), model.state_dict()
        self.keys = {self.plain(key): key for key in self.own}
        by_name = {self.plain(name): tensor for name, tensor in named_tensors(model)}
        self.tensors = {name: by_name[name] for name in self.keys if name in by_name}
        self.values = {name: self.own[key] for name, key in self.keys.items()}
        for name, tensor in self.tensors.items():
            if tensor in self.splits:  # under a tied weight's second name too
                self.values[name] = Shard.of(unwrap(self.values[name]), self.splits[tensor])

    def plain(self, key: str) -> str:
        return ".".join(part for part, _, is_wrapper in self._walk(key) if not is_wrapper)

    def modules_above(self, key: str) -> list[nn.Module]:
        return [owner for _, owner, _ in self._walk(key) if owner is not None]

    def _walk(self, key: str) -> list[tuple[str, Any, bool]]:
        """Each part of the key, the module that it is a name in, and whether a wrapper added it."""
        found = []
        module: Any = self.model
        for part in key.split("."):
            # Some wrappers leave their name out of the key.
            while module is not None and part not in (children := private.children(module)):
                if not (inner := [name for name in children if _is_wrapped(module, name)]):
                    break
                module = children[inner[0]]
            found.append((part, module, _is_wrapped(module, part)))
            module = None if module is None else private.children(module).get(part)
        return found

    def module_metadata(self) -> dict[str, Any]:
        """Such as each module's version. Of a wrapper and its module, the latter comes last."""
        return {
            self.plain(path): {key: value for key, value in entry.items() if key != "classes"}
            for path, entry in private.all_metadata(self.own).items()
        }

    def optimizers(self, optimizer: Optimizer | Sequence[Optimizer]) -> Sequence[Optimizer]:
        """Refuses an optimiser of classes that the model does not hold."""
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        outside = [p for each in optimizers for p in parameters_of(each) if p not in self.splits]
        for (module, watch), *_ in sharded_parameters(outside).values():
            if watch.split.is_shared():
                raise ValueError(
                    f"the optimiser trains a sharded {type(module).__name__} that is not in "
                    'the model. Pass both, as nn.ModuleDict({"backbone": ..., "head": ...}).'
                )
        return optimizers


def _is_wrapped(parent: Any, name: str) -> bool:
    return name in _WRAPPED or (name == "module" and isinstance(parent, DistributedDataParallel))


def is_distributed(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")
