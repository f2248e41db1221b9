"""ONNX's other kinds of output as numbers, so that parity compares them too."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def as_numbers(outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A sequence or a map becomes its values in a row, and NAME.layout for its shapes and keys."""
    found = {}
    for name, output in outputs.items():
        if isinstance(output, np.ndarray):
            found[name] = _hashed(output) if output.dtype.kind in "OUS" else output
            continue
        parts, layout = [], []
        for entry in output if isinstance(output, list) else [] if output is None else [output]:
            keys = sorted(entry) if isinstance(entry, dict) else []
            part = np.asarray([entry[key] for key in keys] if isinstance(entry, dict) else entry)
            parts.append(as_numbers({name: part})[name].ravel())
            layout.append(repr((part.shape, keys)))
        if sum(part.size for part in parts):
            found[name] = np.concatenate(parts)
        found[f"{name}.layout"] = _hashed(np.array([repr(layout)]))
    return found


def _hashed(texts: np.ndarray) -> np.ndarray:
    codes = [zlib.crc32(repr(text).encode()) for text in texts.ravel().tolist()]
    return np.array(codes, np.int64).reshape(texts.shape)
