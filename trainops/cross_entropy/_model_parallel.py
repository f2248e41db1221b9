"""Released pickles name this module."""

from ..loss._model_parallel import ModelParallelCrossEntropy

__all__ = ["ModelParallelCrossEntropy"]
