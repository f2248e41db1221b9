"""INT8 for a detector, a segmenter and a text classifier, on the float model's own answers."""

import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import trainops_export
from benchmarks import shapes
from benchmarks.int8_peers import dynamic
from benchmarks.int8_speed import one_thread, speed_ups
from benchmarks.int8_tasks import GIVEN, photographs
from benchmarks.pipelines import JUDGED, answer_in, figure, session_of, trained

NAMES = "U-Net", "DeepLabV3", "DistilBERT", "DETR"
_GROUPS = 8
_ALLOWED = "trainops, `--allow-slower`"
METHOD = (
    f"Each is one `export` for `onnxruntime` with the default budget, on {GIVEN} samples. The "
    "seconds include tracing and parity. DETR, at a side of 256, and the segmenters are the "
    "pipelines of [`zoo`](#zoo). Their figure is mAP or mIoU on "
    f"{JUDGED - GIVEN} other photographs, with the fp32 file's answers as labels, and its "
    f"standard error is from {_GROUPS} groups of them. "
    "DistilBERT is the one for SST-2, and its figure is agreement on sentences that are put "
    "together from a few phrases. The speed-up is timed as above."
)


Answers = Callable[[Path], list[Any]]  # of a file, on the samples that judge
Result = tuple[trainops_export.ExportReport, float, Answers, dict[str, np.ndarray]]


def measure(name: str, folder: Path) -> list[dict[str, Any]]:
    report, seconds, answers_of, feeds = (_text if name == "DistilBERT" else _pictures)(
        name, folder
    )
    ours = _ALLOWED if _ALLOWED in report.notes else "trainops"
    source, files = folder / "fp32.onnx", {ours: folder / "int8.onnx"}
    if name == "DistilBERT":
        files["onnxruntime.quantization, dynamic"] = dynamic(source, folder / "peer.onnx")
    own, rows = answers_of(source), list[dict[str, Any]]()
    speeds = speed_ups(source, list(files.values()), feeds)
    for (tool, file), speed in zip(files.items(), speeds, strict=True):
        answers = answers_of(file)
        groups = [figure(answers[i::_GROUPS], own[i::_GROUPS]) for i in range(_GROUPS)]
        error = np.std(groups, ddof=1) / math.sqrt(_GROUPS)
        row = {"Model": name, "By": tool, "Figure": f"{figure(answers, own):.1f} ± {error:.1f}"}
        rows.append(row | {"Speed-up": speed, "MB": file.stat().st_size / 1e6})
    assert report.quantisation
    rows[0] |= {"INT8 share": 100 * report.quantisation.share, "Seconds": seconds}
    return rows


def _both(model: Any, folder: Path, **options: Any) -> tuple[trainops_export.ExportReport, float]:
    trainops_export.export(model, path=folder / "fp32.onnx", check=False, **options)
    options |= {"path": folder / "int8.onnx", "precision": "int8", "target": "onnxruntime"}
    start = time.perf_counter()
    try:
        report = trainops_export.export(model, **options)
    except trainops_export.ParityError:  # which raises again unless it was only slower
        start = time.perf_counter()
        report = trainops_export.export(model, allow_slower=True, **options)
        report.notes.append(_ALLOWED)
    return report, time.perf_counter() - start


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
    judged = [np.asarray(picture)[None] for picture in pictures[GIVEN:]]

    def answers_of(path: Path) -> list[Any]:
        return list(map(answer_in, map(session_of(path), judged)))

    return report, seconds, answers_of, {report.inputs[0].name: judged[0]}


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

    def answers_of(path: Path) -> list[Any]:
        logits = one_thread(path).run(None, {key: x[GIVEN:] for key, x in columns.items()})[0]
        return list(torch.tensor(logits.argmax(1)))

    return report, seconds, answers_of, {key: x[:1] for key, x in columns.items()}
