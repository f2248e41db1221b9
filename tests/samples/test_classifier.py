import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests import manual
from tests.samples.commands import run_trainops

SAMPLE = Path(__file__).parents[2] / "samples" / "classifier.py"


def train(device, arguments):
    sample = runpy.run_path(str(SAMPLE))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        sample["train"](sample["parse"](arguments), torch.device(device))
    return printed.getvalue()


@pytest.mark.slow
def test_the_file_has_the_accuracy_that_training_printed(
    ranks_on_device, device, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for split, colour, count in ("train", 0, 4), ("train", 2, 4), ("val", 0, 1), ("val", 2, 2):
        (folder := Path("pictures", split, str(colour))).mkdir(parents=True)
        for number in range(count):
            pixels = torch.randint(100, (40, 50, 3), dtype=torch.uint8)
            pixels[..., colour] += 150
            Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
    options = f"--model resnet18 --epochs 2 --batch 2 --workers 0 --output {tmp_path}/outputs"
    printed, _ = ranks_on_device(2).run(train, device, [f"{tmp_path}/pictures", *options.split()])
    accuracy = re.findall(r"top-1 ([\d.]+)%", printed)[1]

    shipping = manual.examples("docs/classifier.md")[-1]
    report = run_trainops(shipping.replace("resnet50", "resnet18").replace("=10", "=2"))
    assert "never updated" not in report
    assert re.search(rf"top-1 {accuracy}%? in the model and {accuracy}%? in the file", report), (
        report
    )
