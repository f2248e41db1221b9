"""From a decoded picture to its answer: one file, beside the library's own steps in Python.

It needs `transformers` and `ultralytics`, and takes ONNX Runtime's CUDA provider if there is a GPU.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import trainops_export

from .jobs import alone, side_by_side
from .measure import wall_times
from .pipeline_models import FULL_SIZE, Entry
from .pipelines import DEVICE, answer_in, session_of
from .table import Table


def _network(entry: Entry, x: torch.Tensor, folder: Path) -> Callable[[torch.Tensor], Any]:
    if entry.plain is None:
        entry.model.to(DEVICE)
        return lambda x: [{n: y.cpu() for n, y in entry.model(x.to(DEVICE))[0].items()}]
    trainops_export.export(entry.model, x, folder / "plain.onnx", check=False, **entry.plain)
    run = session_of(folder / "plain.onnx")
    return lambda x: found[0] if len(found := run(x.numpy())) == 1 else tuple(found)


def measure(name: str) -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    coarse = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize((640, 480))
    with tempfile.TemporaryDirectory() as temporary:
        entry = FULL_SIZE[name](folder := Path(temporary))
        options: dict[str, Any] = {"example_inputs": None, "preprocess": True} | entry.options
        trainops_export.export(entry.model.eval(), path=folder / "all.onnx", check=False, **options)
        whole = session_of(folder / "all.onnx")
        network = _network(entry, entry.before(picture)[None], folder)

    @torch.no_grad()
    def in_python() -> Any:
        return entry.after(network(entry.before(picture)[None]), picture)

    steps = {"one file": lambda: answer_in(whole(np.asarray(picture)[None])), "Python": in_python}
    found, _ = (step() for step in steps.values())
    torch.set_num_threads(threads)
    with alone():
        times = {way: 1e3 * t for way, t in wall_times(steps, rounds=3, repeats=4).items()}
    count = str(len(found["scores"])) if isinstance(found, dict) else None
    ratio = times["Python"] / times["one file"]
    return {"model": name, **times, "speed-up": ratio, "detections": count}


def run() -> list[Table]:
    if DEVICE == "cuda":
        torch.cuda.init()  # so that the result names the GPU
    return [
        Table(
            "From a picture of 640 x 480 to its answer: milliseconds",
            f"In fp32, on ONNX Runtime's {DEVICE.upper()} provider, with each library's default "
            "sizes. \"Python\" is the network's own file between the library's steps, which run on "
            "the CPU. torchvision's detectors have no such file, and run whole in PyTorch on the "
            "same device. The weights are random, so most detectors leave nothing to suppress.",
            side_by_side([functools.partial(measure, name) for name in FULL_SIZE]),
        )
    ]


if __name__ == "__main__":
    print(*run(), sep="\n")
