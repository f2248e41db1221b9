"""How much faster than fp32 each quantised file runs on a CPU."""

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.folding import seconds

ROUNDS = 40


def one_thread(path: Path, as_written: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if as_written:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def speed_ups(fp32: Path, paths: list[Path], feeds: dict[str, np.ndarray]) -> list[str]:
    """The median and the quartiles. The files take turns, so that drift hits them alike."""
    if not paths:
        return []
    runs = [partial(one_thread(path).run, None, feeds) for path in (fp32, *paths)]
    times = np.array([[seconds(run) for run in runs] for _ in range(3 + ROUNDS)][3:])
    quartiles = np.quantile(times[:, :1] / times[:, 1:], [0.5, 0.25, 0.75], axis=0)
    return ["{:.2f} ({:.2f} to {:.2f})".format(*own) for own in quartiles.T]
