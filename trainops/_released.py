"""Keeps the module paths that released pickles and programs name.

A class goes on calling itself by its released path, wherever it lives: `safe_globals` allows a
class under that one name, and it must be the name in old files and new ones alike.
"""

import importlib
import sys
import types

# Released path: (present path, the classes that pickles name).
_MOVED = {
    "_groups": ("runtime._groups", "GroupHandle"),
    "batchnorm._module": ("batchnorm._converted", "SyncBN SyncBNAct"),
    "batchnorm._plain": ("batchnorm.conversion._plain", "PlainBatchNorm"),
    "batchnorm._scope": ("batchnorm.fusion._scope", "Scope"),
    "cross_entropy._classifier": ("head._classifier", "ShardedClassifier"),
    "cross_entropy._loss": ("loss._sharded", "ShardedCrossEntropyLoss"),
    "cross_entropy._margins": ("head._margins", "ArcFace CosFace CosineClassifier"),
    "cross_entropy._model_parallel": ("loss._model_parallel", "ModelParallelCrossEntropy"),
    "cross_entropy._sampling": ("training._sparse_sgd", "SparseSGD"),
}
_CROSS_ENTROPY = (
    "ArcFace CosFace CosineClassifier ModelParallelCrossEntropy ShardedClassifier "
    "ShardedCrossEntropyLoss SparseSGD class_range clip_grad_norm_ exclude_from_ddp "
    "load_checkpoint save_checkpoint sharded_cross_entropy"
)


def keep_old_paths() -> None:
    names, root = _CROSS_ENTROPY.split(), sys.modules["trainops"]
    package = types.ModuleType("trainops.cross_entropy")
    vars(package).update({name: getattr(root, name) for name in names}, __all__=names, __path__=[])
    _register(package.__name__, package)
    for released, (present, classes) in _MOVED.items():
        module = importlib.import_module(f"trainops.{present}")
        _register(f"trainops.{released}", module)
        for name in classes.split():
            getattr(module, name).__module__ = f"trainops.{released}"


def _register(path: str, module: types.ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    sys.modules[path] = module
    setattr(sys.modules[parent], name, module)
