"""From what the user names to a model with its weights."""

from ._checkpoint import load_weights
from ._model import load_model
from ._tensors import read_tensors

__all__ = ["load_model", "load_weights", "read_tensors"]
