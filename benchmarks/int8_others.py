"""INT8 for a detector, a segmenter and a text classifier, on the float model's own answers."""

import itertools
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

import trainops_export
from benchmarks import shapes
from benchmarks.int8_tasks import GIVEN, photographs
from benchmarks.pipelines import JUDGED, answer_in, figure, session_of, trained

NAMES = "DeepLabV3", "DistilBERT", "DETR"
_GROUPS = 8
METHOD = (
    f"Each is one `export` for `onnxruntime` with the default budget, on {GIVEN} samples. The "
    "seconds are the processor's for all of it, with tracing and parity. DETR, at a side of 256, "
    "and DeepLabV3, which is trained briefly to find drawn shapes, are the pipelines of "
    f"[`zoo`](#zoo). Their figure is mAP or mIoU on {JUDGED - GIVEN} other photographs, with the "
    f"fp32 file's answers as labels, and its standard error is from {_GROUPS} groups of them. "
    "DistilBERT is the one for SST-2, and its figure is agreement on sentences that are put "
    "together from a few phrases. The speed-up is the one in the report."
)


def measure(name: str, folder: Path) -> dict[str, Any]:
    report, seconds, answers, own = (_text if name == "DistilBERT" else _pictures)(name, folder)
    assert report.quantisation and report.latency and report.latency.fp32_ms and report.bytes
    groups = [figure(answers[i::_GROUPS], own[i::_GROUPS]) for i in range(_GROUPS)]
    error = np.std(groups, ddof=1) / math.sqrt(_GROUPS)
    return {
        "Model": name,
        "Figure": f"{figure(answers, own):.1f} ± {error:.1f}",
        "INT8 share": 100 * report.quantisation.share,
        "Speed-up": report.latency.fp32_ms / report.latency.ms,
        "MB": report.bytes / 1e6,
        "Seconds": seconds,
    }


Result = tuple[trainops_export.ExportReport, float, list[Any], list[Any]]


def _both(model: Any, folder: Path, **options: Any) -> tuple[trainops_export.ExportReport, float]:
    trainops_export.export(model, path=folder / "fp32.onnx", check=False, **options)
    start, path = time.process_time(), folder / "int8.onnx"
    report = trainops_export.export(
        model, path=path, precision="int8", target="onnxruntime", **options
    )
    return report, time.process_time() - start


def _pictures(name: str, folder: Path) -> Result:
    entry, files = trained(name, folder), photographs()[:JUDGED]
    pictures = [
        shapes.with_shapes(files[n], n)[0] if entry.loss else Image.open(files[n]).convert("RGB")
        for n in np.random.default_rng(0).permutation(JUDGED).tolist()
    ]
    (data := folder / "pictures").mkdir()
    for index, picture in enumerate(pictures[:GIVEN]):
        picture.save(data / f"{index}.png")
    options = {"example_inputs": None, "preprocess": True, "data": data} | entry.options
    report, seconds = _both(entry.model, folder, **options)
    answers, own = (
        [answer_in(run(np.asarray(picture)[None])) for picture in pictures[GIVEN:]]
        for run in (session_of(folder / f"{stem}.onnx") for stem in ("int8", "fp32"))
    )
    return report, seconds, answers, own


def _text(name: str, folder: Path) -> Result:
    import torch
    import transformers

    source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    parts = itertools.product(
        ["the film", "her second novel", "this little restaurant", "the last hour", "the score"],
        ["is", "is never", "was at times", "seems rather", "turns out to be"],
        ["dull", "moving", "long", "clever", "ordinary", "a mess", "strange", "a delight"],
        [".", ", but i would go again .", ", and nobody will remember it .", ", as we expected ."],
    )
    sentences = np.random.default_rng(0).permutation([" ".join(words) for words in parts])[:500]
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokeniser(sentences.tolist(), padding="max_length", max_length=32, return_tensors="np")
    columns = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    data = {key: column[:GIVEN] for key, column in columns.items()}
    example = {key: torch.tensor(column[:2]) for key, column in columns.items()}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    report, seconds = _both(model, folder, example_inputs=example, data=data)
    answers, own = (
        list(
            torch.tensor(session.run(None, {k: x[GIVEN:] for k, x in columns.items()})[0].argmax(1))
        )
        for session in (
            onnxruntime.InferenceSession(
                folder / f"{stem}.onnx", providers=["CPUExecutionProvider"]
            )
            for stem in ("int8", "fp32")
        )
    )
    return report, seconds, answers, own
