"""Released pickles name this module."""

from ..head._margins import ArcFace, CosFace, CosineClassifier

__all__ = ["ArcFace", "CosFace", "CosineClassifier"]
