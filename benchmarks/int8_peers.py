"""The quantisers that the INT8 benchmark compares with. Each takes the same file and samples."""

import importlib.util
import multiprocessing
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

Quantise = Callable[[Path, Path, np.ndarray], None]


def by_onnxruntime(source: Path, result: Path, samples: np.ndarray, symmetric: bool) -> None:
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = ({"x": sample[None]} for sample in samples)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    q.quantize_static(
        source,
        result,
        Reader(),
        per_channel=True,
        activation_type=q.QuantType.QInt8 if symmetric else q.QuantType.QUInt8,
        extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
    )


def dynamic(source: Path, result: Path) -> Path:
    """As ONNX Runtime advises for transformers."""
    from onnxruntime import quantization as q

    q.quantize_dynamic(source, result)
    return result


def _apart(quantise: Quantise, source: Path, result: Path, samples: np.ndarray) -> None:
    """In a process of its own, as ModelOpt patches ONNX Runtime's quantiser."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(quantise, source, result, samples).result()


def _nncf(source: Path, result: Path, samples: np.ndarray) -> None:
    os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
    import nncf
    import onnx

    model, data = onnx.load(source), nncf.Dataset([{"x": sample[None]} for sample in samples])
    has_attention = any(node.op_type == "Softmax" for node in model.graph.node)
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    onnx.save(nncf.quantize(model, data, subset_size=len(samples), model_type=kind), result)


def _modelopt(source: Path, result: Path, samples: np.ndarray) -> None:
    from modelopt.onnx.quantization import quantize

    quantize(
        str(shutil.copy(source, result.with_suffix(".source.onnx"))),  # it rewrites its input
        calibration_data=samples,
        calibration_shapes=f"x:{'x'.join(map(str, (1, *samples.shape[1:])))}",
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=str(result),
    )


def peers() -> dict[tuple[str, str], Quantise]:
    """By target and name."""
    found: dict[tuple[str, str], Quantise] = {
        ("onnxruntime", "onnxruntime.quantization"): partial(by_onnxruntime, symmetric=False),
    }
    if importlib.util.find_spec("nncf"):
        found["onnxruntime", "NNCF"] = partial(_apart, _nncf)
    if importlib.util.find_spec("modelopt"):
        found["tensorrt", "ModelOpt"] = partial(_apart, _modelopt)
    return found
